"""What is in a cache folder, and deleting from it. Only files with names of our making are ever touched."""

from __future__ import annotations

import contextlib
import os
import re
import time
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

from .files import warn_about_cache
from .legacy import Workload
from .lines import MAX_LINE_BYTES, parse_json
from .records import InvalidRecord, NewerRecord, Record
from .store import RecordStore

_NAMES = {
    "records": r"[0-9a-f]{24}\.json",
    "workloads": r"[0-9a-f]{24}\.json",
    "kernels": r"tvm_\w+_[0-9a-f]{16}\.(so|graph)",
}
_DEFAULT_KERNEL_MB = 1024
_DRAFT_SECONDS = 3600  # a younger draft may still have its writer


@dataclass(frozen=True)
class Entry:
    path: Path
    size: int
    modified: float  # for a kernel, when it was last loaded


def _scan(folder: Path, pattern: str) -> list[Entry]:
    found = []
    with contextlib.suppress(OSError):
        for item in os.scandir(folder):
            with contextlib.suppress(OSError):
                if re.fullmatch(pattern, item.name) and item.is_file(follow_symlinks=False):
                    found.append(Entry(Path(item.path), item.stat().st_size, item.stat().st_mtime))
    return sorted(found, key=lambda entry: entry.modified, reverse=True)


def entries(root: Path, kind: str) -> list[Entry]:
    """The "records", "workloads" or "kernels", newest first."""
    return _scan(root / kind, _NAMES[kind])


def _drafts(root: Path) -> list[Entry]:
    return [entry for kind, name in _NAMES.items() for entry in _scan(root / kind, rf"\.{name}\.[0-9a-f]{{32}}\.tmp")]


def records(root: Path, newest: int | None = None) -> Iterator[Record]:
    store = RecordStore(root)
    for entry in entries(root, "records")[:newest]:
        with contextlib.suppress(OSError, InvalidRecord):
            yield store.read(entry.path.stem)


def workloads(root: Path) -> Iterator[Workload]:
    for entry in entries(root, "workloads"):
        with contextlib.suppress(OSError, ValueError), entry.path.open() as file:
            yield Workload.from_json(parse_json(file.read(MAX_LINE_BYTES + 1)))


def kernel_cap(root: Path) -> int:
    """The most bytes that the cached kernels may take."""
    wanted = os.environ.get("TORCH_TVM_CACHE_MAX_MB", "")
    if wanted and not wanted.isdecimal():
        warn_about_cache(root, f"TORCH_TVM_CACHE_MAX_MB={wanted} was ignored because it is not a whole number")
    return (int(wanted) if wanted.isdecimal() else _DEFAULT_KERNEL_MB) * 2**20


def _delete(doomed: Iterable[Entry]) -> list[Entry]:
    gone = list(doomed)
    for entry in gone:
        entry.path.unlink(missing_ok=True)
    return gone


def _over_cap(root: Path, cap: int) -> Iterator[Entry]:
    total = 0
    for entry in entries(root, "kernels"):
        total += entry.size
        if total > cap:
            yield entry


def trim_kernels(root: Path) -> None:
    with contextlib.suppress(OSError):
        _delete(_over_cap(root, kernel_cap(root)))


def _is_damaged(store: RecordStore, entry: Entry) -> bool:
    try:
        store.read(entry.path.stem)
    except (OSError, InvalidRecord) as error:
        return not isinstance(error, NewerRecord | OSError)
    return False


def prune(root: Path, cap: int, older_than: float | None = None) -> list[Entry]:
    """Delete abandoned drafts, damaged records, kernels over the cap, and kernels unused for so many seconds."""
    now, store = time.time(), RecordStore(root)
    doomed = [entry for entry in _drafts(root) if now - entry.modified > _DRAFT_SECONDS]
    doomed += [entry for entry in entries(root, "records") if _is_damaged(store, entry)]
    doomed += [entry for entry in entries(root, "kernels") if older_than and now - entry.modified > older_than]
    return _delete(doomed) + _delete(_over_cap(root, cap))


def clear(root: Path, *, kernels_only: bool = False) -> list[Entry]:
    if kernels_only:
        return _delete(entries(root, "kernels"))
    return _delete([*_drafts(root), *(entry for kind in _NAMES for entry in entries(root, kind))])
