"""Checks and times the candidates for one fused op."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from ..cache.records import Trial
from ..checking.sample import Sample
from ..compat.torch_internals import is_out_of_memory
from ..ir.canonical import buffers_of
from ..ir.graph import Graph
from ..ir.steps import Call, Step
from ..ir.view import whole
from ..kernels.family import Config
from ..passes.memory.weights import mark_static, split_off_weights
from ..toolchain.builds import KernelStore
from .linking import link
from .parking import make_room
from .timing import Timer
from .turns import alone_on

_SERIES = 8
_SERIES_BYTES = 2**27  # a larger op is run fewer times, and a larger weight needs no copy to miss the cache
_ROOM = 3  # what a check takes, in multiples of the op's own tensors


@dataclass(frozen=True)
class Candidate:
    family: str
    config: Config
    steps: list[Step]


class _Entrant:
    """A candidate as the runtime would run it."""

    def __init__(self, candidate: Candidate, sample: Sample, kernels: KernelStore, device: torch.device) -> None:
        from_calls = {value for step in candidate.steps if isinstance(step, Call) for value in step.writes()}
        inputs: list[Any] = [None if b in from_calls else whole(b) for b in buffers_of(sample.step)]
        graph = Graph(inputs, {}, candidate.steps, list(sample.outputs))
        mark_static(graph)
        early, late = split_off_weights(graph)
        self.prepare, self.main = link(early, kernels.load, device), link(late, kernels.load, device)

    def arguments(self, tensors: list[torch.Tensor]) -> list[Any]:
        return tensors + self.prepare(tensors)


class Race:
    def __init__(self, kernels: KernelStore, device: torch.device) -> None:
        self._kernels, self._device, self._timer = kernels, device, Timer(device)
        self._weight_times: dict[tuple[str, ...], float] = {}

    def run(self, step: Step, candidates: Sequence[Candidate], *, timed: bool) -> list[Trial]:
        """`step` is canonical. Untimed, this stops at the first candidate that is right."""
        self._kernels.wait([step for candidate in candidates for step in candidate.steps])
        size = sum(buffer.nbytes for buffer in buffers_of(step))
        make_room(_ROOM * size)
        with alone_on(self._device):
            sample = Sample(step, self._device)
            count = max(2, min(_SERIES, _SERIES_BYTES // size))
            series = [
                [t.clone() if b.static and n and b.nbytes < _SERIES_BYTES else t for b, t in sample.tensors.items()]
                for n in range(count if timed else 1)
            ]
            trials = []
            for candidate in candidates:
                trials.append(self._trial(candidate, sample, series, timed))
                if not timed and not trials[-1].error:
                    break
            return trials

    def _trial(self, candidate: Candidate, sample: Sample, series: list[list[torch.Tensor]], timed: bool) -> Trial:
        try:
            entrant = _Entrant(candidate, sample, self._kernels, self._device)
            sample.poison_outputs()
            sample.check(entrant.main(entrant.arguments(series[0])))
            if not timed:
                return Trial(candidate.family, candidate.config)
            us = self._timer(entrant.main, [entrant.arguments(tensors) for tensors in series])
            return Trial(candidate.family, candidate.config, us, self._time_weights(entrant, series))
        except Exception as error:  # TVM raises many kinds
            if is_out_of_memory(error):  # which is not the candidate's fault, and must not be recorded against it
                raise (
                    error if isinstance(error, torch.OutOfMemoryError) else torch.OutOfMemoryError(str(error))
                ) from None
            if self._device.type == "cuda":
                torch.cuda.synchronize(self._device)  # a fault on the device is not this candidate's alone
            return Trial(candidate.family, candidate.config, error=str(error).strip()[:300] or type(error).__name__)

    def _time_weights(self, entrant: _Entrant, series: list[list[torch.Tensor]]) -> float:
        plan = entrant.prepare.plan
        if not plan.instructions or plan.calls():
            return self._timer(entrant.prepare, series) if plan.instructions else 0.0
        key = tuple(launch.name for launch in plan.instructions)
        if key not in self._weight_times:
            self._weight_times[key] = self._timer(entrant.prepare, series)
        return self._weight_times[key]
