"""The reference of a sort, whose results must be exact."""

from __future__ import annotations

import torch

from ..comparison import compare, require_same
from ..reference import Noise, Tensors, expected, read
from . import Sort


@expected.register
def _(step: Sort, tensors: Tensors, noise: Noise = None) -> list[torch.Tensor]:
    results = torch.sort(read(tensors, step.x), stable=True, descending=step.descending)
    return [result[:, : step.values.shape[1]] for result in results]


@compare.register
def _(step: Sort, tensors: Tensors, results: list[torch.Tensor], wanted: list[torch.Tensor]) -> None:
    pairs = list(zip(results, wanted, strict=True))
    if not step.stable:  # ties may come in any order
        pairs[1] = read(tensors, step.x).gather(1, results[1].clamp(0, step.x.shape[1] - 1)), wanted[0]
    for got, want in pairs:
        require_same((got == want) | (got.isnan() & want.isnan()))
