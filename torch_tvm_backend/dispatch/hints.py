"""What to try early, going by records of other devices, other toolchains and nearby shapes."""

from __future__ import annotations

import functools
import math
import re
from collections import defaultdict
from pathlib import Path

from ..cache import inventory
from ..cache.legacy import Tiles
from ..cache.records import Record
from ..cache.store import all_shipped_records, shipped_records
from ..ir.instances import typical
from ..ir.steps import Step
from ..ops.contraction import Contraction, Conv, Matmul
from ..toolchain.machine import toolchain
from .candidates import FAMILIES, Option
from .task import Task

_OPERANDS = re.compile(r" ([0-9x]{1,99}) \* ([0-9x]{1,99})")
_THREADS = re.compile(r", \d+ threads")
_NEAR = math.log(4.5)  # the product of the ratios between two ops' sizes


def _kind_and_sizes(summary: str) -> tuple[str, list[float]]:
    """A conv's or matmul's summary without its sizes and epilogue, and the logarithms of those sizes."""
    found = _OPERANDS.search(summary)
    sizes = [math.log(max(int(size), 1)) for size in re.findall("[0-9]+", found[0])] if found else []
    return _OPERANDS.sub("", summary).partition(" [")[0], sizes


class Hints:
    """It reads the user's records once, and only when it is first asked."""

    def __init__(self, root: Path) -> None:
        self._root = root

    @functools.cached_property
    def _local(self) -> dict[str, list[Record]]:
        by_op = defaultdict(list)
        for record in inventory.records(self._root, newest=2000):
            by_op[record.op].append(record)
        return by_op

    @functools.cached_property
    def _by_kind(self) -> dict[str, list[tuple[list[float], Record]]]:
        found = defaultdict(list)
        for record in (*(record for each in self._local.values() for record in each), *all_shipped_records()):
            kind, sizes = _kind_and_sizes(record.summary)
            if sizes and record.effort != "off":
                found[kind].append((sizes, record))
        return found

    def other_threads(self, task: Task) -> list[Record]:
        """This very op's records from this CPU, with another number of threads. A container may be given any."""
        here = _THREADS.sub("", task.target.name), toolchain(task.target)
        records = [] if task.target.is_gpu else self._local.get(task.op, [])
        return [record for record in records if (_THREADS.sub("", record.device), record.toolchain) == here]

    def same_op(self, task: Task, saved: Record | None, freeze: bool) -> list[Option]:
        """The winners on other devices of this architecture, with other toolchains, or after less effort."""
        records = filter(None, (saved, *self._local.get(task.op, [])[:2], *shipped_records(task.op)))
        measured = (r for r in records if r.arch == task.target.arch and any(t.us is not None for t in r.trials))
        return [option for record in measured for option in task.favourites(record.trials, freeze)]

    def nearby(self, task: Task, freeze: bool) -> list[Option]:
        """The fastest config of the nearest op that has one which this op is offered too."""
        if not isinstance(task.step, Contraction):
            return []
        kind, sizes = _kind_and_sizes(typical(task.step).summary())
        distances = (
            (sum(abs(a - b) for a, b in zip(sizes, others, strict=True)), record)
            for others, record in self._by_kind.get(kind, ())
            if record.arch == task.target.arch and record.op != task.op and len(others) == len(sizes)
        )
        fit_one_op = {name for name, family in FAMILIES.items() if family.search_space}
        for distance, record in sorted(distances, key=lambda pair: pair[0])[:4]:
            timed = (trial for trial in record.trials if trial.us is not None and trial.family not in fit_one_op)
            if distance <= _NEAR and (options := task.favourites(timed, freeze)):
                return options[:1]
        return []

    @functools.cached_property
    def _old_tiles(self) -> dict[object, Tiles | None]:
        return {(w.x, w.weight, w.stride): w.tiles for w in inventory.workloads(self._root) if w.tiles}

    def old_tiles(self, step: Step) -> Tiles | None:
        """What an imported Ansor or AutoTVM log chose for a layer of this shape."""
        if isinstance(step, Matmul):
            return self._old_tiles.get((step.x.shape[1:], step.weight.shape[:0:-1], (1, 1)))
        return self._old_tiles.get((step.x.shape, step.weight.shape, step.stride)) if isinstance(step, Conv) else None
