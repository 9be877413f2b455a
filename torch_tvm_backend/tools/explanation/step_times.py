"""The time of each step of a program, in the model's own order and on its own data.

In a CUDA graph kernels overlap, so a profile of one cannot say whose time is whose. The steps therefore run one at a
time, with a mark between them: a clock reading on the CPU, an empty kernel on a GPU.
"""

from __future__ import annotations

import time
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from itertools import pairwise
from statistics import median
from typing import Any, NamedTuple
from unittest import mock

import torch

from ...compat.torch_internals import launch_marker_kernel
from ...compiler import Compilation
from ...dispatch.linking import KernelLoader, link
from ...ir.steps import Call, Launch, Step
from ...kernels.searched import schedules
from ...runtime.executable import Executable
from ..bench.timing import profiled

PROFILED_RUNS = 7
_MARK_KERNEL = "spin_kernel"  # what `launch_marker_kernel` launches


class DeviceEvent(NamedTuple):
    """A kernel or a copy."""

    name: str
    us: float
    start: float


def _marked(compilation: Compilation, load: KernelLoader, mark: Callable[[], None]) -> Executable:
    """The program with a mark after each step. Two more at the start delimit a run."""
    graph = compilation.graph
    first, second, *later = (Call("mark", mark, (), (), pure=False) for _ in range(len(graph.steps) + 2))
    sequence = [first, second, *(each for pair in zip(graph.steps, later, strict=True) for each in pair)]
    return link(replace(graph, steps=sequence), load, compilation.program.main.device)


class StepClock:
    """Times a CPU program's steps inside real calls, whose caches and page faults a replay would not have."""

    def __init__(self, compilation: Compilation, load: KernelLoader) -> None:
        self._program, self._steps = compilation.program, compilation.graph.steps
        self._ticks: list[float] = []
        self._executable = _marked(compilation, load, lambda: self._ticks.append(time.perf_counter()))

    def installed(self) -> AbstractContextManager[object]:
        return mock.patch.object(self._program, "main", self._executable)

    def read(self) -> Counter[Step]:
        """Microseconds in each step since the last reading, over all runs of the program."""
        ticks, self._ticks, period = self._ticks, [], len(self._steps) + 2
        runs = [[(b - a) * 1e6 for a, b in pairwise(ticks[n : n + period])] for n in range(0, len(ticks), period)]
        mark_us, times = min(map(min, runs), default=0), Counter[Step]()
        for run in runs:
            times.update({step: us - mark_us for step, us in zip(self._steps, run[1:], strict=True)})
        return times


@torch.no_grad()
def profile_steps(
    compilation: Compilation, args: Sequence[Any], sizes: Sequence[int], load: KernelLoader
) -> tuple[dict[Step, float], set[str]]:
    """Times a GPU program's steps in separate runs, on a real call's arguments.

    Returns their medians, or none if the profiler missed kernels, and the names of all the kernels that they ran.
    """
    program, steps = compilation.program, compilation.graph.steps
    with torch.cuda.device(program.main.device):
        arguments = [*args, *program.prepare(args)] if program.prepare else args
        executable = _marked(compilation, load, launch_marker_kernel).at(sizes)
        events = profile_device(lambda: executable(arguments), program.main.device)
    runs = split_at_marks([(event.name, event.us) for event in events], steps)
    medians = dict(zip(steps, map(median, zip(*runs, strict=True)), strict=True)) if runs else {}
    return medians, {event.name for event in events}


def profile_device(run: Callable[[], object], device: torch.device) -> list[DeviceEvent]:
    """The GPU's events in PROFILED_RUNS runs, in order."""
    with torch.cuda.device(device):
        events = sorted(profiled(run, PROFILED_RUNS, device), key=lambda event: event.time_range.start)
    return [DeviceEvent(event.name, event.time_range.elapsed_us(), event.time_range.start) for event in events]


def split_at_marks(events: Iterable[tuple[str, float]], steps: Sequence[Step]) -> list[list[float]]:
    """Each step's time in each whole run. Runs are counted from the end, since a profile may lack its first events."""
    groups: list[list[tuple[str, float]]] = []
    for name, us in events:
        if _MARK_KERNEL in name:
            groups.append([])
        elif groups:
            groups[-1].append((name, us))

    def fits(step: Step, group: list[tuple[str, float]]) -> bool:
        if not isinstance(step, Launch):
            return True
        prefix = "" if step.name == schedules.NAME else f"tvm_{step.name}_"  # TVM names those itself
        return any(name.startswith(prefix) for name, _ in group)

    period = len(steps) + 2
    runs = (groups[start : start + period] for start in range(len(groups) % period, len(groups), period))
    whole = (run[1:-1] for run in runs if not run[0] and all(map(fits, steps, run[1:])))
    return [[sum(us for _, us in group) for group in run] for run in whole]
