"""Takes exported records and old tuning logs into a cache."""

from __future__ import annotations

import json
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path

from . import inventory, legacy
from .files import write_atomically
from .lines import parse_json, read_lines
from .records import MAX_RECORD_BYTES, InvalidRecord, NewerRecord, Record, merged, record_from_json
from .store import RecordStore


@dataclass
class Imported:
    added: int = 0
    kept: int = 0  # records that added nothing to the cache's
    workloads: dict[str, legacy.Workload] = field(default_factory=dict)
    skipped: list[tuple[int, str]] = field(default_factory=list)  # line numbers and reasons


def _merge_into(store: RecordStore, record: Record) -> bool:
    """Whether the record added anything. Where both have timed a candidate, this machine's time stays."""
    try:
        ours = store.read(record.key)
    except NewerRecord:
        return False
    except (OSError, InvalidRecord):
        store.write(record)
        return True
    timed_or_new = (t for t in record.trials if t.us is not None or all(t.label != own.label for own in ours.trials))
    both = merged(ours, replace(record, trials=tuple(timed_or_new)))
    is_news = both.effort != ours.effort or any(trial not in ours.trials for trial in both.trials)
    if not is_news or len(both.to_line()) >= MAX_RECORD_BYTES:  # a longer one could not be read again
        return False
    store.write(both)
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
        elif _merge_into(store, item.from_elsewhere()):
            result.added += 1
        else:
            result.kept += 1
    known = {workload.key: workload for workload in inventory.workloads(root)}
    for key, workload in result.workloads.items():
        if key not in known or workload.beats(known[key]):
            write_atomically(root / "workloads" / f"{key}.json", json.dumps(asdict(workload)).encode())
    return result
