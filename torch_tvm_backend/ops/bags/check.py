"""Made-up offsets for bags, and their sums."""

from __future__ import annotations

import torch

from ...ir.steps import Loop
from ...ir.view import allocate
from ..reference import Noise, Tensors, expected, prepare_inputs, read, rounded
from . import Bags


@prepare_inputs.register
def _(step: Bags, tensors: Tensors, generator: torch.Generator) -> None:
    offsets = read(tensors, step.offsets)
    offsets.copy_(torch.randint(step.items + 1, offsets.shape, generator=generator, device=offsets.device).sort()[0])


@expected.register
def _(step: Bags, tensors: Tensors, noise: Noise = None) -> list[torch.Tensor]:
    (terms,) = expected(Loop(allocate("float32", step.terms.shape), step.term), tensors, noise)
    offsets, (bags, features) = read(tensors, step.offsets).long().contiguous(), step.out.shape
    # Items before the first offset and after the last bag's end go to rows of their own.
    rows = torch.bucketize(torch.arange(step.items, device=terms.device), offsets, right=True)
    sums = terms.new_zeros(bags + 2, features).index_add_(0, rows, terms)
    if step.averages:
        sums /= rows.bincount(minlength=bags + 2).clamp(min=1)[:, None]
    return [rounded(sums[1:-1], step.out.dtype)]
