"""Reads files of JSON lines that came from elsewhere, within limits."""

from __future__ import annotations

import codecs
import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ..input_errors import InputError

MAX_FILE_BYTES = 2**28
MAX_LINE_BYTES = 2**20
MAX_NESTING = 16

_MARKS = {codecs.BOM_UTF16_LE: "utf-16", codecs.BOM_UTF16_BE: "utf-16"}
_STRING = re.compile(r'"(?:[^"\\]++|\\.)*+"?')


def read_lines(path: Path) -> Iterator[tuple[int, str]]:
    """Each line that is neither blank nor a comment, with its number."""
    try:
        with path.open("rb") as file:
            too_large = path.stat().st_size > MAX_FILE_BYTES
            content = b"" if too_large else file.read(MAX_FILE_BYTES + 1)  # a pipe has no size
    except OSError as error:
        raise InputError(f"cannot read {path} ({error.strerror}); give the path of an export or a log") from None
    if too_large or len(content) > MAX_FILE_BYTES:
        raise InputError(f"{path} is larger than {MAX_FILE_BYTES // 2**20} MiB; split it between lines")
    text = content.decode(_MARKS.get(content[:2], "utf-8"), errors="replace")
    if "\0" in text.rstrip("\0"):  # a crash can leave zeros at the end of a log
        raise InputError(f"{path} is a binary file; give an export or a log, which are lines of JSON")
    for number, line in enumerate(re.split(r"\r\n|\r|\n", text), 1):
        line = line.strip().lstrip("\ufeff")  # joined files have a byte-order mark at each seam
        if line and not line.startswith("#"):
            yield number, line


def parse_json(line: str) -> Any:
    """Raises ValueError with a reason that completes "skipped because"."""
    if len(line) > MAX_LINE_BYTES:
        raise ValueError(f"it is longer than {MAX_LINE_BYTES} bytes")
    depth = 0
    for bracket in re.findall(r"[][{}]", _STRING.sub("", line)):
        depth += 1 if bracket in "[{" else -1
        if depth > MAX_NESTING:
            raise ValueError(f"it is nested more than {MAX_NESTING} deep")
    try:
        return json.loads(line)
    except ValueError:
        raise ValueError("it is cut short" if depth > 0 else "it is not JSON") from None
