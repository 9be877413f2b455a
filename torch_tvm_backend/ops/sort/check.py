"""The reference of a sort, whose results must be exact."""

from __future__ import annotations

import torch

from ...ir.steps import views_in
from ..comparison import compare, require_same
from ..reference import Noise, Tensors, distinct, expected, prepare_inputs, read
from . import CountingSort, Sort
from .top_rows import TopRows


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


@prepare_inputs.register
def _(step: CountingSort, tensors: Tensors, generator: torch.Generator) -> None:
    distinct(tensors, step.x).random_(step.bound, generator=generator)


@expected.register
def _(step: CountingSort, tensors: Tensors, noise: Noise = None) -> list[torch.Tensor]:
    values, indices = torch.sort(read(tensors, step.x).contiguous(), stable=True)
    numbers = torch.arange(step.bound, device=values.device).repeat(len(values), 1)
    more = (step.ranks, indices.argsort()), (step.ends, torch.searchsorted(values.long(), numbers, right=True))
    return [values, indices, *(result.to(tensors[view.buffer].dtype) for view, result in more if view)]


@compare.register
def _(step: TopRows, tensors: Tensors, results: list[torch.Tensor], wanted: list[torch.Tensor]) -> None:
    """Each part is held to the results before it, since a last bit may change the order of a row."""
    tensors = {buffer: tensor.clone() for buffer, tensor in tensors.items()}
    found = dict(zip(step.results, results, strict=True))
    for part in step.parts:
        views = views_in(part.outputs())
        compare(part, tensors, [found[view] for view in views], expected(part, tensors))
        for view in views:
            distinct(tensors, view).copy_(found[view])
