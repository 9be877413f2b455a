"""Made-up offsets for bags, and their sums."""

from __future__ import annotations

from collections.abc import Mapping

import torch

from ...ir.view import Buffer
from ...runtime.frame import torch_dtype, window
from . import Bags


def shape_bags(step: Bags, tensors: Mapping[Buffer, torch.Tensor], generator: torch.Generator) -> None:
    offsets = window(tensors[step.offsets.buffer], step.offsets)
    offsets.copy_(torch.randint(step.items + 1, offsets.shape, generator=generator, device=offsets.device).sort()[0])


def bag_sums(step: Bags, tensors: Mapping[Buffer, torch.Tensor], terms: torch.Tensor) -> torch.Tensor:
    offsets, (bags, features) = window(tensors[step.offsets.buffer], step.offsets).long().contiguous(), step.out.shape
    # Items before the first offset and after the last bag's end go to rows of their own.
    rows = torch.bucketize(torch.arange(step.items, device=terms.device), offsets, right=True)
    sums = terms.new_zeros(bags + 2, features).index_add_(0, rows, terms)
    if step.averages:
        sums /= rows.bincount(minlength=bags + 2).clamp(min=1)[:, None]
    return sums[1:-1].to(torch_dtype(step.out.dtype))
