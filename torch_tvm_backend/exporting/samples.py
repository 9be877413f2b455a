"""Sample calls with eager's answers, which `native/samples.h` runs on the machine that the file is for.

They are kept small: an input repeats a short block, and only some of each result's elements are compared.
"""

from __future__ import annotations

import contextlib
import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from ..errors import ExportError
from ..ir.view import round_up
from ..runtime.frame import flat
from . import checking
from .grid import Grid, Point
from .reference import Outcome, Reference, Trial
from .regions import Region
from .storage import ALIGNMENT, Storage, bytes_of

_BLOCK = 4093  # elements. A prime, so that no two rows or planes of an input are alike.
_PROBES, _LEAST_PROBES = 2048, 32  # elements that are compared: in a sample, and in each of its results
_PROBE = np.dtype([("at", "<i8"), ("value", "<f8")])
_STYLES = 4
_FLOAT64_WEIGHTS_BYTES = 2**30  # a larger model is not copied into float64


@dataclass(frozen=True)
class Answer:
    name: str
    dtype: torch.dtype
    operand: int | None  # None for state
    offset: int  # into the state
    probes: bytes
    count: int
    limit: float


@dataclass(frozen=True)
class Sample:
    function: int
    description: str
    shapes: list[tuple[int, ...]]  # of the inputs and the outputs
    offsets: list[int]  # of those in the scratch memory, and then its end
    blocks: list[bytes]  # each input repeats one
    answers: list[Answer]
    is_one_of_three: bool  # in a row, for one plan, of which one may differ


class Sampler:
    """Made-up inputs have only the example's shapes and dtypes, since its values may be private."""

    def __init__(self, reference: Reference, storage: Storage, limit: float, *, keep_inputs: bool) -> None:
        self._reference, self._storage, self._limit, self._keeps_inputs = reference, storage, limit, keep_inputs

    def _run(self, number: int, grid: Grid, point: Point, seed: int) -> tuple[Trial, Outcome, list[bytes]]:
        """The first style of inputs for which eager's results are finite, or else the first that it accepts."""
        accepted = []
        for style in range(1 if self._keeps_inputs else _STYLES):
            example, blocks = grid.example_at(point), []
            for place, (name, x) in enumerate(self._reference.inputs_of(number, example).items()):
                block = x.flatten().clone()
                if not self._keeps_inputs and x.numel():
                    generator = torch.Generator().manual_seed(3 * place + seed)
                    block = self._reference.variations.made_up(name, x, _BLOCK, style, generator)
                    x.copy_(block.repeat(math.ceil(x.numel() / len(block)))[: x.numel()].view(x.shape))
                blocks.append(bytes_of(block).tobytes())
            trial = Trial(self._reference.example.state, [example], number)
            with contextlib.suppress(Exception):
                accepted.append((trial, outcome := self._reference.run(trial), blocks))
                if all(each.float().isfinite().all() for each in outcome.calls[0].outputs.values()):
                    return accepted[-1]
        if not accepted:
            fix = "To store the example's own, which must then not be private, use keep_inputs=True or --keep-inputs"
            raise ExportError(f"cannot store sample inputs in the file, because the model refuses made-up ones. {fix}")
        return accepted[0]

    def _results(self, outcome: Outcome) -> dict[str, tuple[int | None, int, torch.Tensor]]:
        """By name: each tensor's operand, its offset into the state, and its memory."""
        (call,), whole = outcome.calls, np.zeros(self._storage.state_bytes, np.uint8)
        named = [*((f"the input {name}", x) for name, x in call.inputs.items()), *call.outputs.items()]
        results: dict[str, Any] = {name: (operand, 0, x.flatten()) for operand, (name, x) in enumerate(named)}
        for name, place in self._storage.states.items():
            results[f"the state {name}"] = None, place.offset, flat(place.view_in(whole).copy_(outcome.state[name]))
        return results

    def _answers(self, trial: Trial, eager: Outcome) -> list[Answer]:
        """Of a tensor that is written in place, only what changed counts."""
        assert eager.before is not None
        is_small = self._storage.weights_bytes <= _FLOAT64_WEIGHTS_BYTES
        exact = self._results((is_small and self._reference.run_in_float64(trial)) or eager)
        before, results, answers = self._results(eager.before), self._results(eager), []
        changed = {name: (results[name][2].double() != x.double()).nonzero()[:, 0] for name, (*_, x) in before.items()}
        counts = {name: len(changed.get(name, x)) for name, (*_, x) in results.items()}
        each = max(_PROBES // max(sum(map(bool, counts.values())), 1), _LEAST_PROBES)
        for name in filter(counts.__getitem__, results):
            (operand, offset, x), count = results[name], counts[name]
            chosen = {0, count - 1, *np.random.default_rng(0).choice(count, min(each, count), replace=False).tolist()}
            at = changed[name][sorted(chosen)] if name in changed else torch.tensor(sorted(chosen))
            probes = np.empty(len(at), _PROBE)
            probes["at"], probes["value"] = at.numpy(), x.double()[at].numpy()
            truth = exact[name][2]
            limit = checking.limit_beside(x, truth if truth.shape == x.shape else x, self._limit)
            answers.append(Answer(name, x.dtype, operand, offset, probes.tobytes(), len(at), limit))
        return answers

    def _sample(self, number: int, grid: Grid, point: Point, seed: int, *, is_one_of_three: bool) -> Sample:
        trial, eager, blocks = self._run(number, grid, point, seed)
        tensors = [*eager.calls[0].inputs.values(), *eager.calls[0].outputs.values()]
        offsets = np.cumsum([0, *(round_up(x.nbytes, ALIGNMENT) for x in tensors)]).tolist()
        description = f"{grid.name}({grid.describe(point)})".removesuffix("()")
        shapes = [tuple(x.shape) for x in tensors]
        return Sample(number, description, shapes, offsets, blocks, self._answers(trial, eager), is_one_of_three)

    def samples(self, divided: Sequence[tuple[Grid, Sequence[Region]]], makes_decisions: bool) -> list[Sample]:
        """One for each plan. Where rounding may tip a decision there are three, of which one may differ."""
        has_three = makes_decisions and not self._keeps_inputs
        sample = functools.partial(self._sample, is_one_of_three=has_three)
        return [
            sample(number, grid, region.points[1], seed)
            for number, (grid, regions) in enumerate(divided)
            for region in regions
            for seed in range(3 if has_three else 1)
        ]
