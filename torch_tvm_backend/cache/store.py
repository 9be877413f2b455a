"""Where records live: a file each in the user's cache, above the read-only ones that ship with the package."""

from __future__ import annotations

import functools
import os
from collections import defaultdict
from pathlib import Path

from .files import warn_about_cache, write_atomically
from .records import MAX_RECORD_BYTES, InvalidRecord, NewerRecord, Record, merged, parse_record

_PACKAGE = Path(__file__).parents[1]
_SHIPPED_FOLDERS = (_PACKAGE / "tuning_cache", _PACKAGE.parent / "tuning_cache")  # in a wheel, and in a checkout


@functools.cache
def _shipped_by_op() -> dict[str, list[Record]]:
    records = defaultdict(list)
    folder = next((folder for folder in _SHIPPED_FOLDERS if folder.is_dir()), None)
    for path in sorted(folder.glob("*.jsonl")) if folder else ():
        for line in path.read_text().splitlines():
            record = parse_record(line)
            records[record.op].append(record)
    return records


def _shipped() -> dict[str, list[Record]]:
    return {} if os.environ.get("TORCH_TVM_SHIPPED_RECORDS") == "0" else _shipped_by_op()


def shipped_records(op: str) -> list[Record]:
    return _shipped().get(op, [])


def all_shipped_records() -> list[Record]:
    return [record for records in _shipped().values() for record in records]


class RecordStore:
    def __init__(self, root: Path) -> None:
        self.root = root
        self._unsaved: dict[str, Record] = {}

    def path(self, key: str) -> Path:
        return self.root / "records" / f"{key}.json"

    def read(self, key: str) -> Record:
        with self.path(key).open("rb") as file:
            record = parse_record(file.read(MAX_RECORD_BYTES + 1))
        if record.key != key:
            raise InvalidRecord("it belongs under another name")
        return record

    def get(self, key: str) -> Record | None:
        if key in self._unsaved:
            return self._unsaved[key]
        try:
            return self.read(key)
        except (FileNotFoundError, NotADirectoryError):
            return None
        except (OSError, InvalidRecord) as error:
            warn_about_cache(self.root, f"record {key} was ignored because {error}")
            return None

    def write(self, record: Record) -> None:
        write_atomically(self.path(record.key), f"{record.to_line()}\n".encode())

    def put(self, record: Record, replaces: Record | None = None) -> None:
        """What another process saved since `replaces` was read is kept too. An unsaved record serves this process."""
        try:
            saved = self.read(record.key)
            if saved != replaces:
                record = merged(record, saved)
        except NewerRecord:
            self._unsaved[record.key] = record
            return
        except (OSError, InvalidRecord):
            pass
        try:
            self.write(record)
            self._unsaved.pop(record.key, None)
        except OSError as error:
            self._unsaved[record.key] = record
            warn_about_cache(self.root, f"it cannot be written ({error.strerror})")


@functools.cache
def record_store(root: Path) -> RecordStore:
    return RecordStore(root)
