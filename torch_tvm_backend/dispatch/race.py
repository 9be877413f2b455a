"""Checks and times the candidates for one fused op."""

from __future__ import annotations

import contextlib
import functools
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from math import inf
from typing import Any

import torch

from ..cache.records import Trial
from ..checking.indices import NoIndexInRange, with_longer_tables
from ..checking.sample import Sample
from ..compat.torch_internals import is_out_of_memory
from ..ir.canonical import buffers_of
from ..ir.graph import Graph
from ..ir.instances import at, symbols_of
from ..ir.size import Point, Symbol, highest
from ..ir.steps import Call, Step, views_in
from ..ir.view import whole
from ..kernels.family import Config
from ..passes.memory.weights import mark_static, split_off_weights
from ..runtime.executable import Executable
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

    def __init__(self, candidate: Candidate, step: Step, kernels: KernelStore, device: torch.device) -> None:
        from_calls = {value for each in candidate.steps if isinstance(each, Call) for value in each.writes()}
        inputs: list[Any] = [None if b in from_calls else whole(b) for b in buffers_of(step)]
        outputs, used = [view.without_repeats() for view in views_in(step.outputs())], symbols_of(step)
        numbered = {each.number: each for each in used}
        symbols = tuple(numbered.get(n, Symbol(n, 0, 0)) for n in range(max(numbered, default=-1) + 1))
        graph = Graph(inputs, {}, candidate.steps, outputs, symbols=symbols)
        mark_static(graph)
        early, late = split_off_weights(graph)
        self.prepare, self._main = link(early, kernels.load, device), link(late, kernels.load, device)

    def main(self, point: Point) -> Executable:
        return self._main.at([point.get(each, 0) for each in self._main.plan.symbols])

    def arguments(self, tensors: list[torch.Tensor]) -> list[Any]:
        return tensors + self.prepare(tensors)


def _points(step: Step) -> list[tuple[Point, float]]:
    """Where its kernels are checked and timed, each with its weight: both ends of its range and a ragged size.

    One size would not do for the time, since one more row can add a wave of tiles.
    """
    weights: dict[tuple[int, ...], float] = defaultdict(float)
    for end, weight in (("high", 0.25), ("low", 0.25), ("example", 0.5)):
        weights[tuple(getattr(each, end) for each in symbols_of(step))] += weight
    return [(dict(zip(symbols_of(step), values, strict=True)), weight) for values, weight in weights.items()]


def _sample_near(step: Step, wanted: Point, device: torch.device) -> tuple[Sample, Point]:
    for point in with_longer_tables(step, wanted):
        with contextlib.suppress(NoIndexInRange):
            return Sample(at(step, point) if point else step, device), point
    raise NoIndexInRange


def _series(sample: Sample) -> list[list[torch.Tensor]]:
    count = max(2, min(_SERIES, _SERIES_BYTES // sum(buffer.nbytes for buffer in sample.tensors)))
    return [
        [t.clone() if b.static and n and b.nbytes < _SERIES_BYTES else t for b, t in sample.tensors.items()]
        for n in range(count)
    ]


class Race:
    def __init__(self, kernels: KernelStore, device: torch.device) -> None:
        self._kernels, self._device, self._timer = kernels, device, Timer(device)
        self._weight_times: dict[tuple[str, ...], float] = {}

    def run(self, step: Step, candidates: Sequence[Candidate], *, timed: bool) -> list[Trial]:
        """`step` is canonical. Untimed, this stops at the first candidate that is right."""
        self._kernels.wait([step for candidate in candidates for step in candidate.steps])
        make_room(_ROOM * sum(highest(buffer.nbytes) for buffer in buffers_of(step)))
        entrant = functools.cache(lambda number: _Entrant(candidates[number], step, self._kernels, self._device))
        trials: dict[int, Trial] = {}
        points, times = _points(step), [0.0] * len(candidates)
        with alone_on(self._device):
            while len(trials) < len(candidates) and all(trial.error for trial in trials.values()):
                numbers = range(len(candidates)) if timed or len(points) == 1 else [len(trials)]
                for wanted, weight in points:  # one sample at a time is in memory
                    sample, point = _sample_near(step, wanted, self._device)
                    series = _series(sample) if timed else [list(sample.tensors.values())]
                    best = inf
                    for n in (n for n in numbers if n not in trials or not trials[n].error):
                        trials[n] = self._trial(candidates[n], partial(entrant, n), sample, point, series, best)
                        best = min(best, trials[n].us or inf)
                        times[n] += weight * (trials[n].us or 0)
                        if not timed and not trials[n].error:
                            break
        return [trial if trial.us is None else replace(trial, us=round(times[n], 2)) for n, trial in trials.items()]

    def _trial(
        self,
        candidate: Candidate,
        link: Callable[[], _Entrant],
        sample: Sample,
        point: Point,
        series: list[list[torch.Tensor]],
        best: float,
    ) -> Trial:
        """It is timed if there is a series of several runs."""
        try:
            entrant = link()
            main = entrant.main(point)
            sample.poison_outputs()
            sample.check(main(entrant.arguments(series[0])))
            if len(series) == 1:
                return Trial(candidate.family, candidate.config)
            us = self._timer(main, [entrant.arguments(tensors) for tensors in series], best)
            return Trial(candidate.family, candidate.config, us, self._time_weights(entrant, series))
        except Exception as error:  # TVM raises many kinds
            if is_out_of_memory(error):  # which is not the candidate's fault, and must not be recorded against it
                raise (
                    error if isinstance(error, torch.OutOfMemoryError) else torch.OutOfMemoryError(str(error))
                ) from None
            if self._device.type == "cuda":
                torch.cuda.current_stream(self._device).synchronize()  # a fault on the device must be raised
            where = f"at {point}: " if point else ""
            return Trial(
                candidate.family, candidate.config, error=where + (str(error).strip()[:300] or type(error).__name__)
            )

    def _time_weights(self, entrant: _Entrant, series: list[list[torch.Tensor]]) -> float:
        plan = entrant.prepare.plan
        if not plan.instructions or plan.calls():
            return self._timer(entrant.prepare, series) if plan.instructions else 0.0
        key = tuple(launch.name for launch in plan.instructions)
        if key not in self._weight_times:
            self._weight_times[key] = self._timer(entrant.prepare, series)
        return self._weight_times[key]
