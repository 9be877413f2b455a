"""The time of a whole call, of its parts on the host, and of the same call in eager."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from statistics import median

import torch

from ..bench.timing import time_calls
from .step_times import StepClock
from .timeline import Reading
from .trace import Trace

_ROUNDS = 5
_CALLS = {"cpu": 2, "cuda": 20}


@dataclass(frozen=True)
class CallTimes:
    call_us: float
    host_us: float
    eager_us: float
    parts: Reading


def _eager_ms(call: Callable[[], object], device: torch.device) -> float:
    with torch.compiler.set_stance("force_eager"):  # also for the parts that are compiled
        return time_calls(call, 2, device)[0]


def time_call(
    trace: Trace, eager: Callable[[], object], device: torch.device, clocks: Sequence[StepClock]
) -> CallTimes:
    """A shared CPU's speed drifts, so the times that are compared are interleaved.

    On a GPU eager comes last, since its allocations would move the addresses on which our CUDA graphs were captured.
    """
    rounds, readings, eager_rounds = [], [], []
    for _ in range(_ROUNDS):
        rounds.append(time_calls(trace.call, _CALLS[device.type], device))
        readings += trace.stopwatch.readings(trace.call, device, clocks)
        if device.type == "cpu":
            eager_rounds.append(_eager_ms(eager, device))
    eager_us = median(eager_rounds or [_eager_ms(eager, device) for _ in range(_ROUNDS)]) * 1e3
    parts, (call_us, host_us) = Reading.typical(readings), (median(each) * 1e3 for each in zip(*rounds, strict=True))
    if device.type == "cpu" and parts.is_undisturbed:  # long calls vary too much to be compared with other ones
        call_us = host_us = parts.call
    return CallTimes(call_us, host_us, eager_us, parts)
