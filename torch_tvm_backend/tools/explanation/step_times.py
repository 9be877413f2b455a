"""The time of each step of a program, in the model's own order and on its own data.

In a CUDA graph kernels overlap, so a profile of one cannot say whose time is whose. The steps therefore run one at a
time, with a mark between them: a clock reading on the CPU, an empty kernel on a GPU.
"""

from __future__ import annotations

import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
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
_MARK_KERNEL = "spin_kernel"  # what torch.cuda._sleep launches


class DeviceEvent(NamedTuple):
    """A kernel or a copy."""

    name: str
    us: float
    start: float


class StepTimes(NamedTuple):
    us: dict[Step, float]  # medians; empty if the profiler missed kernels
    kernels: set[str]  # the names of all that the steps ran on a GPU


def time_steps(compilation: Compilation, args: Sequence[Any], load: KernelLoader) -> StepTimes:
    program, graph = compilation.program, compilation.graph
    main, steps = program.main, graph.steps
    arguments = [*args, *program.prepare(args)] if program.prepare else args

    def marked(mark: Callable[[], None]) -> Callable[[], object]:
        first, second, *later = (Call("mark", mark, (), (), pure=False) for _ in range(len(steps) + 2))
        sequence = [first, second, *(each for pair in zip(steps, later, strict=True) for each in pair)]
        executable = link(replace(graph, steps=sequence), load, main.device)
        return lambda: executable(arguments)

    if main.device.type == "cuda":
        with torch.cuda.device(main.device):
            events = profile_device(marked(lambda: torch.cuda._sleep(1)), main.device)
        runs = split_at_marks([(event.name, event.us) for event in events], steps)
    else:
        events, runs = [], _clock(marked)
    medians = dict(zip(steps, map(median, zip(*runs, strict=True)), strict=True)) if runs else {}
    return StepTimes(medians, {event.name for event in events})


def _clock(marked: Callable[[Callable[[], None]], Callable[[], object]]) -> list[list[float]]:
    readings: list[float] = []
    run, runs = marked(lambda: readings.append(time.perf_counter())), []
    for _ in range(PROFILED_RUNS):
        readings.clear()
        run()
        runs.append([(end - start) * 1e6 for start, end in pairwise(readings)])
    mark_us = min(map(min, runs))  # nothing lies between the first two marks
    return [[us - mark_us for us in times[1:]] for times in runs]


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
