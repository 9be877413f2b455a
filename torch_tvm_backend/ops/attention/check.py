"""Attention's reference, and made-up operands that resemble a model's."""

from __future__ import annotations

import torch

from ..comparison import compare, compare_elements
from ..reference import Noise, Tensors, distinct, expected, prepare_inputs, read
from . import Attention

_MAX_SCORES = 2**24  # for one entry of the batch, in memory at once
_MIN_ROWS = 8
_SCORE_SPREAD = 3.0  # a standard deviation; with a flatter softmax the results would be smaller than the tolerance


def _checked_rows(step: Attention, device: torch.device) -> torch.Tensor:
    """The queries whose results are checked: all of them, or over long sequences an even spread from first to last."""
    queries = step.query.shape[2]
    count = min(queries, max(_MIN_ROWS, _MAX_SCORES // (step.query.shape[1] * step.key.shape[2])))
    return torch.arange(count, device=device) * (queries - 1) // max(count - 1, 1)


@expected.register
def _(step: Attention, tensors: Tensors, noise: Noise = None) -> list[torch.Tensor]:
    """The results in the checked rows, from one entry of the batch at a time."""
    views = (step.query, step.key, step.value, *([step.mask] if step.mask else []))
    device, (low, high), results = tensors[step.query.buffer].device, step.diagonals, []
    rows = _checked_rows(step, device)
    distances = torch.arange(step.key.shape[2], device=device) - rows[:, None]
    hidden = (distances < low) | (distances > high)
    for query, key, value, *mask in zip(*(read(tensors, view) for view in views), strict=True):
        groups = query[:, rows].float().reshape(len(key), -1, query.shape[2])  # of the heads that share their keys
        scores = (groups @ key.float().mT * step.scale).view(len(query), len(rows), -1)
        scores = sum((each[:, rows] for each in mask), scores).masked_fill_(hidden, -torch.inf)
        if step.masked_fill and mask:
            scores.masked_fill_(mask[0][:, rows] == -torch.inf, -torch.inf)
        weights = torch._safe_softmax(scores, -1).view(len(key), -1, key.shape[1])
        results.append((weights @ value.float()).view(len(query), len(rows), -1).to(query.dtype))
    return [torch.stack(results)]


def _plant_nan_key(step: Attention, tensors: Tensors) -> None:
    """Only the last queries see it, so it finds a kernel that adds its causal mask."""
    last = min(step.query.shape[2], step.key.shape[2]) - 1
    key = read(tensors, step.key)[0, 0, last]
    key.fill_(torch.nan)
    if not last or any(read(tensors, view).isnan().any() for view in (step.query, step.value)):
        key.fill_(1)


@prepare_inputs.register
def _(step: Attention, tensors: Tensors, generator: torch.Generator) -> None:
    """Kernels skip what a mask hides, so a race needs a likely mask: causal, a half-full cache, or padding."""
    query = distinct(tensors, step.query)
    if step.scale and step.query not in (step.key, step.value):
        query.normal_(0, min(_SCORE_SPREAD / abs(step.scale) / step.query.shape[3] ** 0.5, 100), generator=generator)
    if step.masked_fill and step.causal and step.mask is None:
        _plant_nan_key(step, tensors)
    if step.mask is None or step.has_bias:
        return
    mask = distinct(tensors, step.mask)
    (batch, _, rows, _), queries, keys = mask.shape, step.query.shape[2], step.key.shape[2]
    if step.boolean:
        mask.zero_()
    if rows > 1 or queries == 1:
        ends = torch.arange(1, rows + 1, device=mask.device)[:, None] + max(keys - queries, 0) // 2
    else:
        ends = (torch.arange(batch, device=mask.device).view(-1, 1, 1, 1) * 0.618 + 0.5).frac().add(1) * keys / 2
    mask.masked_fill_(torch.arange(mask.shape[3], device=mask.device) >= ends, -torch.inf)


@compare.register
def _(step: Attention, tensors: Tensors, results: list[torch.Tensor], wanted: list[torch.Tensor]) -> None:
    rows = results[0][:, :, _checked_rows(step, results[0].device)]
    compare_elements(step, tensors, [rows], wanted, with_noise=False)
