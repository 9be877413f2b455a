"""The time of each step of a program, in the model's own order and on its own data.

In a CUDA graph kernels overlap, so a profile of one cannot say whose time is whose. The steps therefore run one at a
time, with a mark between them: a clock reading on the CPU, an empty kernel on a GPU.
"""

from __future__ import annotations

import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import cached_property
from itertools import pairwise
from statistics import median
from typing import Any, NamedTuple

import torch
from torch.autograd import DeviceType
from torch.profiler import ProfilerActivity, profile

from ...compiler import Compilation
from ...dispatch.linking import KernelLoader, link
from ...ir.steps import Call, Launch, Step
from ...kernels.searched import schedules

PROFILED_RUNS = 7
_CLOCKED_RUNS = 5
_MARK_KERNEL = "spin_kernel"  # what torch.cuda._sleep launches


class DeviceEvent(NamedTuple):
    """A kernel or a copy."""

    name: str
    us: float
    start: float


class StepTimes(NamedTuple):
    us: dict[Step, float]  # medians; empty if the profiler missed kernels
    kernels: set[str]  # the names of all that the steps ran on a GPU


class StepTimer:
    def __init__(self, compilation: Compilation, args: Sequence[Any], load: KernelLoader) -> None:
        self._compilation, self._args, self._load = compilation, args, load
        self._readings: list[float] = []
        self._clocked_runs: list[list[float]] = []

    def _marked(self, mark: Callable[[], None]) -> Callable[[], object]:
        program, graph = self._compilation.program, self._compilation.graph
        arguments = [*self._args, *program.prepare(self._args)] if program.prepare else self._args
        first, second, *later = (Call("mark", mark, (), (), pure=False) for _ in range(len(graph.steps) + 2))
        sequence = [first, second, *(each for pair in zip(graph.steps, later, strict=True) for each in pair)]
        executable = link(replace(graph, steps=sequence), self._load, program.main.device)
        return lambda: executable(arguments)

    @cached_property
    def _run_clocked(self) -> Callable[[], object]:
        return self._marked(lambda: self._readings.append(time.perf_counter()))

    @torch.no_grad()
    def clock(self) -> None:
        """Adds one run on the CPU to those that `medians` reports."""
        self._run_clocked()  # takes back the caches from whatever ran last
        self._readings.clear()
        self._run_clocked()
        self._clocked_runs.append([(end - start) * 1e6 for start, end in pairwise(self._readings)])

    @torch.no_grad()
    def medians(self) -> StepTimes:
        steps, device = self._compilation.graph.steps, self._compilation.program.main.device
        if device.type == "cuda":
            with torch.cuda.device(device):
                events = profile_device(self._marked(lambda: torch.cuda._sleep(1)), device)
            runs = split_at_marks([(event.name, event.us) for event in events], steps)
        else:
            while len(self._clocked_runs) < _CLOCKED_RUNS:
                self.clock()
            mark_us = min(map(min, self._clocked_runs))  # nothing lies between the first two marks
            events, runs = [], [[us - mark_us for us in times[1:]] for times in self._clocked_runs]
        medians = dict(zip(steps, map(median, zip(*runs, strict=True)), strict=True)) if runs else {}
        return StepTimes(medians, {event.name for event in events})


def profile_device(run: Callable[[], object], device: torch.device) -> list[DeviceEvent]:
    """Of PROFILED_RUNS runs, in order."""
    run()
    torch.cuda.synchronize(device)
    with profile(activities=[ProfilerActivity.CUDA]) as profiler:
        for _ in range(PROFILED_RUNS):
            run()
        torch.cuda.synchronize(device)
    events = [e for e in profiler.events() if e.device_type == DeviceType.CUDA and not e.is_user_annotation]
    events.sort(key=lambda event: event.time_range.start)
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
