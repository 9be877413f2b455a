"""Made-up groups, and their products."""

from __future__ import annotations

import itertools
import math

import torch

from ..comparison import precisions
from ..loop.interpreter import Interpreter
from ..reference import Noise, Tensors, distinct, expected, prepare_inputs, read, with_result
from . import GroupedGradient, GroupedMatmul
from .forms import unfused
from .library import group_by_group


def _deal_rows(step: GroupedMatmul | GroupedGradient, tensors: Tensors, generator: torch.Generator) -> torch.Tensor:
    """Each row picks its group at random, as under a balanced router."""
    ends = distinct(tensors, step.ends)
    picks = torch.randint(len(ends), step.x.shape[:1], generator=generator, device=ends.device)
    return ends.copy_((picks <= torch.arange(len(ends), device=ends.device)[:, None]).sum(1))


@prepare_inputs.register
def _(step: GroupedMatmul, tensors: Tensors, generator: torch.Generator) -> None:
    _deal_rows(step, tensors, generator)
    if step.rows:
        distinct(tensors, step.rows).random_(step.x.shape[2], generator=generator)
    for buffer in {weight.buffer for weight in step.weights.values()} - {step.x.buffer}:
        tensors[buffer].mul_(1 / math.sqrt(step.x.shape[1]))


@prepare_inputs.register
def _(step: GroupedGradient, tensors: Tensors, generator: torch.Generator) -> None:
    if len(ends := _deal_rows(step, tensors, generator)) > 2:
        ends[1] = ends[0]  # an empty group's zeros are checked too
    tensors[step.x.buffer].mul_(math.sqrt(len(ends) / max(step.x.shape[0], len(ends))))


@expected.register
def _(step: GroupedMatmul, tensors: Tensors, noise: Noise = None) -> list[torch.Tensor]:
    if step.rows or step.gate:
        *earlier, last = unfused(step, "float32")
        for part in earlier:
            tensors = with_result(part, tensors, expected(part, tensors, noise)[0])
        return expected(last, tensors, noise)
    x, weight, ends = (read(tensors, view) for view in (step.x, step.weight, step.ends))
    exact = torch.float64 if x.dtype == torch.float32 else torch.float32  # whatever the TF32 switch says
    return [Interpreter(step.epilogue, tensors, group_by_group(x, weight, ends, exact).float(), noise).run()]


@expected.register
def _(step: GroupedGradient, tensors: Tensors, noise: Noise = None) -> list[torch.Tensor]:
    x, y, ends = (read(tensors, view) for view in (step.x, step.y, step.ends))
    sums = x.new_empty(step.epilogue.shape, dtype=torch.float32)
    for group, (start, end) in enumerate(itertools.pairwise([0, *ends.tolist()])):
        torch.mm(x[start:end].T.float(), y[start:end].float(), out=sums[group])
    return [Interpreter(step.epilogue, tensors, sums, noise).run()]


@precisions.register
def _(step: GroupedMatmul | GroupedGradient, dtype: str) -> list[str]:
    return [step.x.dtype]
