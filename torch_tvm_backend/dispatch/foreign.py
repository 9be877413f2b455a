"""Dispatch for a device that is not here, so that nothing can be checked or timed."""

from __future__ import annotations

import functools
from collections import defaultdict
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
import tvm

from ..cache import inventory
from ..cache.records import Record, Trial
from ..cache.store import all_shipped_records
from ..ir.graph import Graph
from ..ir.steps import Launch, Step
from ..ir.target import Target
from ..kernels.loops import Loops
from ..ops.group import Tentative, pattern_of
from ..passes.memory.weights import is_weight_step
from ..toolchain.built import built_kernels
from ..toolchain.machine import target_for
from ..toolchain.x86 import X86_LEVELS
from .candidates import shortlist
from .choose import Dispatcher, _Progress
from .linking import link
from .standalone import StandaloneDispatcher
from .task import Findings, Task

_HERE = torch.device("cpu")


@functools.cache
def _x86_level(cpu: str) -> str | None:
    """The highest of a processor, given LLVM's name for it."""
    x86 = {"kind": "llvm", "mtriple": "x86_64-linux-gnu"}
    if cpu not in tvm.target.codegen.llvm_get_cpu_archlist(tvm.target.Target(x86)):
        return None
    present = set(tvm.target.codegen.llvm_get_cpu_features(tvm.target.Target(x86 | {"mcpu": cpu})))
    return next((name for name, needed in reversed(X86_LEVELS.values()) if present.issuperset(needed)), None)


def _is_from(record: Record, target: Target) -> bool:
    if " as " in record.device:  # it was held to an older architecture's kernels
        return False
    if target.is_gpu or record.arch.startswith("sm_"):
        return record.arch == target.arch
    return target.arch == ("aarch64" if record.toolchain.endswith("aarch64") else _x86_level(record.arch))


class ForeignDispatcher(StandaloneDispatcher):
    """It takes the winner of the newest record from such a device, with any toolchain, or else the likeliest kernel.

    It writes no record, and leaves the work on weights to `prepare`.
    """

    def __init__(self, target: Target, cache_dir: Path, *, strict: bool) -> None:
        how: dict[str, Any] = {"effort": "off", "freeze": True, "strict": strict, "uses_records": False}
        super().__init__(_HERE, target, cache_dir, **how)
        self.kernels = built_kernels(cache_dir, target)  # it only names them
        self._local = Dispatcher(_HERE, target_for(_HERE), cache_dir, **how)
        self._imported: dict[str, list[Record]] = defaultdict(list)
        for record in (*inventory.records(cache_dir), *all_shipped_records()):
            if record.effort != "off" and _is_from(record, target):
                self._imported[record.op].append(record)

    def tasks(self, graph: Graph) -> dict[Step, Task]:
        def is_left(step: Step) -> bool:
            return any(map(is_weight_step, step.members if pattern_of(step, Tentative) else [step]))

        return {step: task for step, task in super().tasks(graph).items() if not is_left(step)}

    def _look_up(self, task: Task) -> _Progress:
        for record in (*self._imported[task.op], *self._imported[self._ordinary_ops.get(task.op, "")]):
            if task.ranked(record.trials, freeze=True):
                return _Progress(Findings(record.trials, record.effort), "record")
        return _Progress(Findings(tuple(Trial(*each) for each in shortlist(task.configs, "off")[:1])), "heuristic")

    def prepare(self, graph: Graph, arguments: list[Any]) -> list[Any]:
        """Runs the work on weights on this CPU. Its launches are the loops that lay weights out for other kernels."""
        ops = (step.op if isinstance(step, Launch) else step for step in graph.steps)
        steps = [part for op in ops for part in (op.loops if isinstance(op, Loops) else op.members)]
        self._local.run(graph := replace(graph, steps=steps))
        return link(graph, self._local.kernels.load, _HERE)(arguments)
