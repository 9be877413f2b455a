"""Results, written out for people and for programs."""

import os
from collections.abc import Callable
from pathlib import Path

from torch_tvm_backend.cache.files import write_atomically
from torch_tvm_backend.input_errors import InputError, as_input_error
from torch_tvm_backend.tools.bench.reports.documents import to_html, to_markdown
from torch_tvm_backend.tools.bench.results import Results, to_json

_FORMATS: dict[str, Callable[[Results], str]] = {".json": to_json, ".md": to_markdown, ".html": to_html}


def check_destination(path: Path) -> None:
    """Fail now, and not after the minutes that a run takes."""
    if path.suffix.lower() not in _FORMATS:
        raise InputError(f"cannot tell which format {path} should have; end its name in .json, .md or .html")
    if not path.parent.is_dir():
        raise InputError(f"there is no folder {path.parent}; create it first")
    if path.is_dir() or not os.access(path.parent, os.W_OK):
        raise InputError(f"cannot write {path}; choose another path")


def write_report(results: Results, path: Path) -> None:
    """Replace the file in one step, so that a kill never leaves half a report."""
    with as_input_error(f"cannot write {path}", "choose another path", OSError):
        write_atomically(path, _FORMATS[path.suffix.lower()](results).encode())
