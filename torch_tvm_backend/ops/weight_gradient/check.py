"""The reference of a weight's gradient, and sample operands whose sums are near 1."""

from __future__ import annotations

import torch

from ..comparison import precisions
from ..pieces import spans
from ..reference import Noise, Tensors, expected, prepare_inputs, read, rounded
from . import WeightGradient
from .library import conv_weight_gradient


@expected.register
def _(step: WeightGradient, tensors: Tensors, noise: Noise = None) -> list[torch.Tensor]:
    """A few images at a time. TF32 holds the 16-bit operands exactly."""
    x, grad = read(tensors, step.x), read(tensors, step.grad)
    total = x.new_zeros(step.out.shape, dtype=torch.float32)
    for span in spans(len(x), max(x.numel(), grad.numel())):
        some, theirs = (each.narrow(0, *span).float() for each in (x, grad))
        total += conv_weight_gradient(some, theirs, total.shape, step.stride, step.padding, step.dilation, step.groups)
    return [rounded(total, step.out.dtype)]


@prepare_inputs.register
def _(step: WeightGradient, tensors: Tensors, generator: torch.Generator) -> None:
    tensors[step.x.buffer].normal_(generator=generator)
    tensors[step.grad.buffer].normal_(0, step.depth**-0.5, generator=generator)


@precisions.register
def _(step: WeightGradient, dtype: str) -> list[str]:
    return [step.x.dtype]  # the library rounds its result to the operands' type
