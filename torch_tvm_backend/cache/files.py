"""Files that several processes write at once, and any of which may die."""

from __future__ import annotations

import contextlib
import hashlib
import os
import uuid
from collections.abc import Iterator
from pathlib import Path

from ..errors import warn_once


def digest(*parts: object) -> str:
    return hashlib.sha256("\0".join(map(str, parts)).encode()).hexdigest()[:24]


@contextlib.contextmanager
def _draft_of(path: Path, content: bytes) -> Iterator[Path]:
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".{path.name}.{uuid.uuid4().hex}.tmp")
    try:
        with os.fdopen(os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o644), "wb") as file:
            file.write(content)
        yield draft
    finally:
        with contextlib.suppress(OSError):
            draft.unlink()


def write_atomically(path: Path, content: bytes) -> None:
    with _draft_of(path, content) as draft:
        draft.replace(path)


def write_if_absent(path: Path, content: bytes) -> None:
    """Of several writers, the first one's file stays. A hard link is the exclusive rename that works over NFS."""
    with _draft_of(path, content) as draft:
        try:
            os.link(draft, path)
        except FileExistsError:
            pass
        except OSError:  # a file system without hard links
            if not path.exists():
                draft.replace(path)


def warn_about_cache(root: Path, problem: str) -> None:
    """Warns once for each cache folder, whatever else goes wrong with it."""
    warn_once(("cache", root), f"torch-tvm-backend's cache in {root}: {problem}. Results are not affected.")
