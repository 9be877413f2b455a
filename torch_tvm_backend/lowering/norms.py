"""Batch, layer, RMS and group normalization."""

from __future__ import annotations

from collections.abc import Sequence

import torch

from ..ir import expr as E
from ..ir.expr import Expr
from ..ir.view import View
from ..ops.loop.stages import fits_one_loop
from .builder import Builder, Results, dtype_name, with_trailing_axes
from .reductions import mean, variance
from .registry import lowers, require
from .sizes import shape_of


def per_channel(view: View, rank: int) -> View:
    return with_trailing_axes(view, rank - 2)


def affine(b: Builder, value: Expr, weight: View | None, bias: View | None, shape: Sequence[int]) -> Expr:
    value = value if weight is None else value * b.read(weight, "float32", shape)
    return value if bias is None else value + b.read(bias, "float32", shape)


@lowers("_native_batch_norm_legit_no_training", "_batch_norm_no_update")
def batch_norm(
    b: Builder, x: View, weight: View | None, bias: View | None, mean: View, var: View, momentum: float, eps: float
) -> Results:
    shape = mean.shape
    rstd = E.apply("rsqrt", b.read(var, "float32", shape) + eps)
    factor = affine(b, rstd, weight, None, shape)
    scale = b.compute(factor, dtype="float32", shape=shape)
    offset = affine(b, -(b.read(mean, "float32", shape) * E.load(scale)), None, bias, shape)
    shift = b.compute(offset, dtype="float32", shape=shape)
    out = b.compute(affine(b, b.read(x), per_channel(scale, x.rank), per_channel(shift, x.rank), b.shape), x)
    saved = [  # on a GPU the op hands these to the backward pass, and on the CPU empty tensors
        b.compute(value, dtype=dtype_name(meta.dtype), shape=shape) if shape_of(meta) == shape else None
        for value, meta in zip((b.read(mean, "float32", shape), rstd), b.meta[1:], strict=False)
    ]
    return out, *saved, *[None] * (len(b.meta) - 3)


@lowers("native_batch_norm", "cudnn_batch_norm")
def batch_norm_in_either_mode(
    b: Builder, x: View, weight: View | None, bias: View | None, mean: View, var: View, training: bool, *rest: float
) -> Results:
    require(not training, "it updates its running statistics in place")
    return batch_norm(b, x, weight, bias, mean, var, *rest)


def _statistics(b: Builder, values: Sequence[Expr], x: View, axes: Sequence[int]) -> list[View]:
    """The results after the first, which only a backward pass reads."""
    pairs = zip(values, b.meta[1:], strict=True)
    return [b.reshape(b.reduce(value, x, axes, dtype_name(meta.dtype)), shape_of(meta)) for value, meta in pairs]


@lowers("native_layer_norm")
def layer_norm(b: Builder, x: View, shape: list[int], weight: View | None, bias: View | None, eps: float) -> Results:
    axes = range(x.rank - len(shape), x.rank)
    centre, scale = mean(E.load(x), x, axes), E.apply("rsqrt", variance(x, axes) + eps)
    out = b.reduce(affine(b, (E.load(x) - centre) * scale, weight, bias, b.shape), x, axes, b.dtype, whole=True)
    return out, *_statistics(b, (centre, scale), x, axes)


@lowers("_fused_rms_norm")
def rms_norm(b: Builder, x: View, shape: list[int], weight: View | None, eps: float | None) -> Results:
    axes = range(x.rank - len(shape), x.rank)
    eps = torch.finfo(torch.float32).eps if eps is None else eps
    scale = E.apply("rsqrt", mean(E.load(x) * E.load(x), x, axes) + eps)
    out = b.reduce(affine(b, E.load(x) * scale, weight, None, b.shape), x, axes, b.dtype, whole=True)
    return out, *_statistics(b, (scale,), x, axes)


def normalized(b: Builder, x: View, axes: Sequence[int], weight: View | None, bias: View | None, eps: float) -> View:
    """A norm as one loop. The weight is folded into rstd, so that a split reduction has one factor per channel."""
    scale = affine(b, E.apply("rsqrt", variance(x, axes) + eps), weight, None, x.shape)
    value = affine(b, (E.load(x) - mean(E.load(x), x, axes)) * scale, None, bias, x.shape)
    return b.reduce(value, x, axes, b.dtype, whole=True)


@lowers("native_group_norm")
def group_norm(
    b: Builder, x: View, weight: View | None, bias: View | None, _: int, channels: int, __: int, groups: int, eps: float
) -> Results:
    grouped = x.split(1, groups, channels // groups)
    axes = range(2, grouped.rank)
    values = mean(E.load(grouped), grouped, axes), E.apply("rsqrt", variance(grouped, axes) + eps)
    if not fits_one_loop(grouped.shape, axes) or (b.settings.whole_norms and x.strides[1] == 1 and x.rank > 2):
        weight, bias = (view and per_channel(view, x.rank).split(0, *grouped.shape[1:3]) for view in (weight, bias))
        out = b.reshape(normalized(b, grouped, axes, weight, bias, eps), b.shape)
        return out, *_statistics(b, values, grouped, axes)
    by_channel = (*grouped.shape[:3], *[1] * (x.rank - 2))
    centre, scale = (b.reduce(value, grouped, axes, "float32").expand(by_channel) for value in values)
    centre, scale = (b.reshape(view, (*x.shape[:2], *by_channel[3:])) for view in (centre, scale))
    weight, bias = (view and per_channel(view, x.rank) for view in (weight, bias))
    normal = (b.read(x) - b.read(centre, "float32")) * b.read(scale, "float32")
    return b.compute(affine(b, normal, weight, bias, b.shape), x), *_statistics(b, values, grouped, axes)
