"""Takes exported records and old tuning logs into a cache."""

from __future__ import annotations

import json
from dataclasses import dataclass, field, replace
from pathlib import Path

from . import inventory, legacy
from .files import write_atomically
from .lines import parse_json, read_lines
from .records import EFFORTS, InvalidRecord, NewerRecord, Record, record_from_json
from .store import RecordStore


@dataclass
class Imported:
    added: int = 0
    kept: int = 0  # records for which the cache had one at least as good
    workloads: dict[str, legacy.Workload] = field(default_factory=dict)
    skipped: list[tuple[int, str]] = field(default_factory=list)  # line numbers and reasons


def _improves(store: RecordStore, record: Record) -> bool:
    def worth(each: Record) -> tuple[int, int]:
        return EFFORTS.index(each.effort), len(each.trials)

    try:
        return worth(record) > worth(store.read(record.key))
    except NewerRecord:
        return False
    except (OSError, InvalidRecord):
        return True


def import_file(root: Path, path: Path) -> Imported:
    store, result = RecordStore(root), Imported()
    for number, line in read_lines(path):
        try:
            data = parse_json(line)
            item = legacy.recover(data) if legacy.is_log_entry(data) else record_from_json(data)
        except ValueError as reason:
            result.skipped.append((number, str(reason)))
            continue
        if isinstance(item, legacy.Workload):
            if item.key not in result.workloads or item.beats(result.workloads[item.key]):
                result.workloads[item.key] = item
        elif _improves(store, item):
            store.write(replace(item, checked=False))
            result.added += 1
        else:
            result.kept += 1
    known = {workload.key: workload for workload in inventory.workloads(root)}
    for key, workload in result.workloads.items():
        if key not in known or workload.beats(known[key]):
            write_atomically(root / "workloads" / f"{key}.json", json.dumps(workload.to_json()).encode())
    return result
