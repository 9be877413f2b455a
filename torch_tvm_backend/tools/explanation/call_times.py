"""The time of a whole call and of the same call in eager, and where it goes other than into the ops."""

from __future__ import annotations

import contextlib
import time
from collections import Counter
from collections.abc import Callable, Collection, Sequence
from statistics import fmean, median
from typing import Any, NamedTuple
from unittest import mock

import torch

from ...ir.steps import Step
from ...runtime.executable import Executable
from ...runtime.program import Program
from ..bench.timing import synchronize, time_calls
from .report import BEFORE_GRAPHS, BETWEEN_GRAPHS, COPIES, EAGER_KERNELS, GAPS, OVERLAP, RUNTIME, WRAPPERS
from .step_times import PROFILED_RUNS, DeviceEvent, StepClock

_ROUNDS, _READINGS = 5, 2
_CALLS = {"cpu": 2, "cuda": 20}
_SLIGHT = 0.02  # of a call
Span = tuple[float, float]  # its start and end, in microseconds


class Reading(NamedTuple):
    """Microseconds of the host's time in one call. On the CPU `host` leaves out the steps, and their marks."""

    call: float
    host: dict[str, float]
    steps: dict[Step, float]


def timed(function: Callable[..., Any], spans: list[Span]) -> Callable[..., Any]:
    """The function, with the span of each of its calls added to `spans`."""

    def run(*args: Any, **named: Any) -> Any:
        start = time.perf_counter()
        result = function(*args, **named)
        spans.append((start * 1e6, time.perf_counter() * 1e6))
        return result

    return run


def _readings(
    call: Callable[[], object], graphs: list[Span], device: torch.device, clocks: Sequence[StepClock]
) -> list[Reading]:
    whole, programs, steps, readings = list[Span](), list[Span](), list[Span](), []
    with (
        mock.patch.object(Program, "__call__", timed(Program.__call__, programs)),
        mock.patch.object(Executable, "run", timed(Executable.run, steps)),
        contextlib.ExitStack() as stack,
    ):
        for clock in clocks:
            stack.enter_context(clock.installed())
        for _ in range(1 + _READINGS):
            for spans in (whole, graphs, programs, steps):
                spans.clear()
            synchronize(device)  # a full launch queue would stall the host
            timed(call, whole)()
            host = split_call(whole[0], graphs, programs)
            host[RUNTIME] -= covered(steps) if device.type == "cpu" else 0
            readings.append(Reading(covered(whole), host, {s: us for each in clocks for s, us in each.read().items()}))
    return readings[1:]  # the first warms the caches


def time_call(
    call: Callable[[], object],
    eager: Callable[[], object],
    graphs: list[Span],
    device: torch.device,
    clocks: Sequence[StepClock],
) -> tuple[Reading, float]:
    """A typical call, and the microseconds of eager's. `clocks` belong to the CPU's programs.

    A shared CPU's speed drifts, so the times that are compared are interleaved. On a GPU eager comes last, since its
    allocations would move the addresses on which our CUDA graphs were captured.
    """

    def eager_ms() -> float:
        with torch.compiler.set_stance("force_eager"):  # also for the parts that are compiled
            return time_calls(eager, 2, device)[0]

    rounds, readings, eager_rounds = [], [], []
    for _ in range(_ROUNDS):
        rounds.append(time_calls(call, _CALLS[device.type], device)[0])
        readings += _readings(call, graphs, device, clocks)
        if device.type == "cpu":
            eager_rounds.append(eager_ms())
    eager_us = median(eager_rounds or [eager_ms() for _ in range(_ROUNDS)]) * 1e3

    # The mean of the middle half: each part's own median would come from another call, and not add up.
    middle = sorted(readings, key=lambda each: each.call)[len(readings) // 4 : -(len(readings) // 4)]
    host = {name: fmean(each.host[name] for each in middle) for name in middle[0].host}
    steps = {step: fmean(each.steps.get(step, 0) for each in middle) for step in middle[0].steps}
    marked_us = fmean(each.call for each in middle)
    # Long calls vary too much to be compared with other ones, and in them the marks take next to nothing.
    is_long = device.type == "cpu" and sum(host.values()) + sum(steps.values()) > (1 - _SLIGHT) * marked_us
    return Reading(marked_us if is_long else median(rounds) * 1e3, host, steps), eager_us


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


def gpu_overheads(
    typical: Reading, ops_us: float, events: Sequence[DeviceEvent], in_ops: Collection[str]
) -> dict[str, float]:
    """The host counts only for as long as the GPU waits for it. `in_ops` names the kernels that the ops launch."""
    parts: dict[str, float] = Counter()  # type: ignore[assignment]
    for event in events:
        if event.name not in in_ops:
            parts[COPIES if "memcpy" in event.name.lower() else EAGER_KERNELS] += event.us / PROFILED_RUNS
    busy = covered([(event.start, event.start + event.us) for event in events]) / PROFILED_RUNS
    parts[OVERLAP] = min(0, busy - ops_us - sum(parts.values()))
    idle, host = max(0, typical.call - busy), sum(typical.host.values())
    if host < 0.8 * typical.call:  # the host runs ahead, so the GPU never waits for it
        return parts | {GAPS: idle}
    return parts | {name: us * min(1, idle / host) for name, us in typical.host.items()}
