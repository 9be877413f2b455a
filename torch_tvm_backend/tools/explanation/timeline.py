"""Where one real call's time goes, other than into its ops: on the host's clock, and on the GPU's."""

from __future__ import annotations

import contextlib
import time
from collections import Counter
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import Any
from unittest import mock

import torch

from ...ir.steps import Step
from ...runtime.executable import Executable
from ...runtime.program import Program
from ..bench.timing import synchronize
from .report import BEFORE_GRAPHS, BETWEEN_GRAPHS, COPIES, EAGER_KERNELS, GAPS, OVERLAP, RUNTIME, WRAPPERS
from .step_times import PROFILED_RUNS, DeviceEvent, StepClock, profile_device

_CALLS = 2
_SLIGHT = 0.02  # of a call
Span = tuple[float, float]  # its start and end, in microseconds


@dataclass(frozen=True)
class Reading:
    """Microseconds of the host's time in one real call. On the CPU `host` leaves out the steps, and their marks."""

    call: float
    host: dict[str, float]
    steps: dict[Step, float]

    @classmethod
    def typical(cls, readings: Sequence[Reading]) -> Reading:
        """The mean of the middle half. Each part's own median would come from another call, and not add up."""
        outliers = len(readings) // 4
        middle = sorted(readings, key=lambda reading: reading.call)[outliers : len(readings) - outliers]
        host = {name: fmean(each.host[name] for each in middle) for name in middle[0].host}
        steps = {step: fmean(each.steps.get(step, 0) for each in middle) for step in middle[0].steps}
        return cls(fmean(each.call for each in middle), host, steps)

    @property
    def is_undisturbed(self) -> bool:
        """Whether the marks between the steps took next to nothing, so that it stands for a plain call."""
        return self.call - sum(self.host.values()) - sum(self.steps.values()) < _SLIGHT * self.call


class Stopwatch:
    """Notes when the host is in a graph, which is what the backend gave Dynamo, and when in a graph's program."""

    def __init__(self) -> None:
        self._is_on = False
        self._graphs: list[Span] = []
        self._programs: list[Span] = []
        self._steps: list[Span] = []

    def watching_graph(self, graph: Callable[..., Any]) -> Callable[..., Any]:
        return self._watching(graph, self._graphs)

    def _watching(self, function: Callable[..., Any], spans: list[Span]) -> Callable[..., Any]:
        def watched(*args: Any, **named: Any) -> Any:
            if not self._is_on:
                return function(*args, **named)
            start = time.perf_counter()
            result = function(*args, **named)
            spans.append((start * 1e6, time.perf_counter() * 1e6))
            return result

        return watched

    def readings(self, call: Callable[[], object], device: torch.device, clocks: Sequence[StepClock]) -> list[Reading]:
        """Times a few calls. `clocks` belong to the programs on the CPU."""
        with (
            mock.patch.object(self, "_is_on", True),
            mock.patch.object(Program, "__call__", self._watching(Program.__call__, self._programs)),
            mock.patch.object(Executable, "run", self._watching(Executable.run, self._steps)),
            contextlib.ExitStack() as stack,
        ):
            for clock in clocks:
                stack.enter_context(clock.installed())
            return [self._reading(call, device, clocks) for _ in range(1 + _CALLS)][1:]  # the first warms the caches

    def _reading(self, call: Callable[[], object], device: torch.device, clocks: Sequence[StepClock]) -> Reading:
        for spans in (self._graphs, self._programs, self._steps):
            spans.clear()
        synchronize(device)  # a full launch queue would stall the host
        start = time.perf_counter()
        call()
        end = time.perf_counter()
        host = split_call((start * 1e6, end * 1e6), self._graphs, self._programs)
        if device.type == "cpu":
            host[RUNTIME] -= covered(self._steps)
        return Reading((end - start) * 1e6, host, {step: us for each in clocks for step, us in each.read().items()})


def covered(spans: Sequence[Span]) -> float:
    """The length of the spans' union."""
    total, reached = 0.0, -float("inf")
    for start, end in sorted(spans):
        total += max(0, end - max(start, reached))
        reached = max(reached, end)
    return total


def split_call(call: Span, graphs: Sequence[Span], programs: Sequence[Span]) -> dict[str, float]:
    """A backward graph is called by autograd, so its program lies in no graph's span."""
    inside, in_programs = covered([*graphs, *programs]), covered(programs)
    before = min((start for start, _ in (*graphs, *programs)), default=call[1]) - call[0]
    between = call[1] - call[0] - before - inside
    return {BEFORE_GRAPHS: before, BETWEEN_GRAPHS: between, WRAPPERS: inside - in_programs, RUNTIME: in_programs}


@dataclass(frozen=True)
class Measured:
    """Microseconds for one call."""

    call: float
    ops: float  # with the preparation of weights, run one at a time
    host: dict[str, float]


def gpu_overheads(measured: Measured, events: Sequence[DeviceEvent], in_ops: Collection[str]) -> dict[str, float]:
    """The host counts only for as long as the GPU waits for it. `in_ops` names the kernels that the ops launch."""
    parts: dict[str, float] = Counter()  # type: ignore[assignment]
    for event in events:
        if event.name not in in_ops:
            parts[COPIES if "memcpy" in event.name.lower() else EAGER_KERNELS] += event.us / PROFILED_RUNS
    busy = covered([(event.start, event.start + event.us) for event in events]) / PROFILED_RUNS
    parts[OVERLAP] = min(0, busy - measured.ops - sum(parts.values()))
    idle, host = max(0, measured.call - busy), sum(measured.host.values())
    if host < 0.8 * measured.call:  # the host runs ahead, so the GPU never waits for it
        return parts | {GAPS: idle}
    return parts | {name: us * min(1, idle / host) for name, us in measured.host.items()}


def overheads(
    measured: Measured, call: Callable[[], object], device: torch.device, in_ops: Collection[str]
) -> dict[str, float]:
    if device.type != "cuda":
        return measured.host
    with torch.cuda.device(device):
        return gpu_overheads(measured, profile_device(call, device), in_ops)
