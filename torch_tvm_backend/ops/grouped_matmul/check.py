"""Made-up groups, and their products."""

from __future__ import annotations

import math

import torch

from ..comparison import precisions
from ..loop.interpreter import Interpreter
from ..reference import Noise, Tensors, distinct, expected, prepare_inputs, read
from . import GroupedMatmul
from .library import group_by_group


@prepare_inputs.register
def _(step: GroupedMatmul, tensors: Tensors, generator: torch.Generator) -> None:
    """Each row picks its group at random, as under a balanced router."""
    ends = distinct(tensors, step.ends)
    picks = torch.randint(len(ends), step.x.shape[:1], generator=generator, device=ends.device)
    ends.copy_((picks <= torch.arange(len(ends), device=ends.device)[:, None]).sum(1))
    if step.weight.buffer is not step.x.buffer:
        tensors[step.weight.buffer].mul_(1 / math.sqrt(step.x.shape[1]))


@expected.register
def _(step: GroupedMatmul, tensors: Tensors, noise: Noise = None) -> list[torch.Tensor]:
    x, weight, ends = (read(tensors, view) for view in (step.x, step.weight, step.ends))
    exact = torch.float64 if x.dtype == torch.float32 else torch.float32  # whatever the TF32 switch says
    return [Interpreter(step.epilogue, tensors, group_by_group(x, weight, ends, exact).float(), noise).run()]


@precisions.register
def _(step: GroupedMatmul, dtype: str) -> list[str]:
    return [step.x.dtype]
