"""Where one real call's time goes, other than into its ops: on the host's clock, and on the GPU's."""

from __future__ import annotations

import contextlib
import time
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass
from statistics import median
from typing import Any
from unittest import mock

import torch

from ...runtime.executable import Executable
from ...runtime.program import Program
from ..bench.timing import synchronize
from .report import BEFORE_GRAPHS, BETWEEN_GRAPHS, COPIES, EAGER_KERNELS, GAPS, OVERLAP, RUNTIME, WRAPPERS
from .step_times import PROFILED_RUNS, DeviceEvent, profile_device

_CALLS = 9
Span = tuple[float, float]  # its start and end, in microseconds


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
        def watched(*args: Any) -> Any:
            if not self._is_on:
                return function(*args)
            start = time.perf_counter()
            result = function(*args)
            spans.append((start * 1e6, time.perf_counter() * 1e6))
            return result

        return watched

    @contextlib.contextmanager
    def _running(self) -> Iterator[None]:
        self._is_on = True
        try:
            with (
                mock.patch.object(Program, "__call__", self._watching(Program.__call__, self._programs)),
                mock.patch.object(Executable, "run", self._watching(Executable.run, self._steps)),
            ):
                yield
        finally:
            self._is_on = False

    def host_parts(self, call: Callable[[], object], device: torch.device) -> dict[str, float]:
        """Medians. On the CPU, where the host runs the ops itself, their time is left out."""
        rounds = []
        with self._running():
            for _ in range(_CALLS):
                for spans in (self._graphs, self._programs, self._steps):
                    spans.clear()
                synchronize(device)  # a full launch queue would stall the host
                start = time.perf_counter()
                call()
                parts = split_call((start * 1e6, time.perf_counter() * 1e6), self._graphs, self._programs)
                if device.type == "cpu":
                    parts[RUNTIME] -= covered(self._steps)
                rounds.append(parts)
        return {name: median(parts[name] for parts in rounds) for name in rounds[0]}


def covered(spans: Sequence[Span]) -> float:
    """The length of their union."""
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
