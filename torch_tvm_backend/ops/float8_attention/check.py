"""The reference is exact attention of the quantized operands, so only the probabilities' rounding is left to allow."""

from __future__ import annotations

from dataclasses import replace

import torch

from ...ir.view import allocate
from ..attention.check import checked_rows
from ..comparison import compare, require_same
from ..reference import Noise, Tensors, distinct, expected, prepare_inputs, read
from . import Float8Attention, in_key_order

_RELATIVE_ERROR = 2**-4 + 2**-6  # of one term: float8's rounding, then the tensor cores' sums and the result's rounding
_ABSOLUTE_ERROR = 2**-18  # of a probability that is subnormal in float8, as a share of its row's largest
_SCORE_SPREAD = 3.0


def _dequantized(step: Float8Attention, tensors: Tensors) -> list[torch.Tensor]:
    op = step.attention
    value = read(tensors, in_key_order(op.value)).float().flatten(2, 5)[:, :, : op.key.shape[2]]
    return [
        read(tensors, op.query).float() * read(tensors, step.query_scales)[..., None],
        read(tensors, op.key).float() * read(tensors, step.key_scales)[..., None, None],
        value * read(tensors, step.value_scales)[..., None, None],
    ]


def _attend(step: Float8Attention, *operands: torch.Tensor) -> torch.Tensor:
    query, key, value = views = [allocate("float32", each.shape) for each in operands]
    tensors = {view.buffer: each.flatten() for view, each in zip(views, operands, strict=True)}
    return expected(replace(step.attention, query=query, key=key, value=value), tensors)[0]


@expected.register
def _(step: Float8Attention, tensors: Tensors, noise: Noise = None) -> list[torch.Tensor]:
    return [_attend(step, *_dequantized(step, tensors))]


@prepare_inputs.register
def _(step: Float8Attention, tensors: Tensors, generator: torch.Generator) -> None:
    """A peaked softmax has results well above the allowed error."""
    op = step.attention
    for scales in (step.query_scales, step.key_scales, step.value_scales):
        distinct(tensors, scales).uniform_(0.5, 1.5, generator=generator)
    distinct(tensors, step.query_scales).mul_(_SCORE_SPREAD / op.scale / op.query.shape[3] ** 0.5)


@compare.register
def _(step: Float8Attention, tensors: Tensors, results: list[torch.Tensor], wanted: list[torch.Tensor]) -> None:
    query, key, value = _dequantized(step, tensors)
    sizes = value.abs()
    flushed = sizes.sum(2, keepdim=True).repeat_interleave(query.shape[1] // key.shape[1], 1)
    bound = _RELATIVE_ERROR * _attend(step, query, key, sizes) + _ABSOLUTE_ERROR * flushed
    got, want = results[0][:, :, checked_rows(step.attention)].float(), wanted[0]
    require_same(((got - want).abs() <= bound) | (got.isnan() & want.isnan()))
