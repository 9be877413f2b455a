"""Batch norm in training mode, and its gradients."""

from __future__ import annotations

import math
from collections.abc import Sequence

from ..ir import expr as E
from ..ir.expr import Expr
from ..ir.view import View
from .builder import Builder, Results, dtype_name
from .norms import affine, normalized, per_channel
from .partial_sums import SplitReduction, is_column_reduction, is_long, reduce_together, totals
from .reductions import mean, variance
from .registry import lowers, require


def _batch_axes(x: View) -> list[int]:
    return [0, *range(2, x.rank)]


def _median_of_three(x: View, axes: Sequence[int]) -> Expr:
    """The median of three of each channel's elements, which one outlier cannot spoil."""
    samples = []
    for quarter in (1, 2, 3):
        view = x
        for axis in axes:
            view = view.narrow(axis, x.shape[axis] * quarter // 4, 1)
        samples.append(E.load(view.expand(x.shape)))
    first, second, third = samples
    return E.clamp(third, E.apply("min", first, second), E.apply("max", first, second))


def _shifted_moments(pivot: Expr, x: View, axes: Sequence[int]) -> tuple[Expr, Expr]:
    """The mean and the variance in one pass. A pivot near the mean avoids the cancellation in E[x^2] - E[x]^2."""
    shifted = E.load(x) - pivot
    shifted_mean = mean(shifted, x, axes)
    return pivot + shifted_mean, mean(shifted * shifted, x, axes) - shifted_mean * shifted_mean


def _moments(b: Builder, x: View) -> tuple[Expr, Expr, View, Sequence[int], int]:
    """Each channel's mean and variance, the view and the axes that they reduce, and that view's channel axis."""
    axes = _batch_axes(x)
    if not is_long(x, axes):
        return mean(E.load(x), x, axes), variance(x, axes), x, axes, 1
    if is_column_reduction(b, x, axes):
        centre, var = _shifted_moments(_median_of_three(x, axes), x, axes)
        return centre, E.apply("max", var, 0), x, axes, 1
    split = SplitReduction(x, axes)
    moments = _shifted_moments(E.load(split.middle()), split.x, split.inner)
    means, variances = reduce_together(b, moments, split.x, split.inner)
    centre = mean(E.load(means), means, split.outer)
    deviation = E.load(means) - centre
    channel = next(d for d in range(means.rank) if d not in (*split.outer, *split.inner))
    return centre, mean(E.load(variances) + deviation * deviation, means, split.outer), means, split.outer, channel


def _as_results(b: Builder, vectors: Sequence[View | None]) -> list[View | None]:
    """Per-channel vectors as the op's results after the first, in eager's dtypes."""
    return [
        b.dense(b.reshape(vector, (vector.numel,)), dtype=dtype_name(meta.dtype))
        if vector and meta is not None
        else None
        for vector, meta in zip(vectors, b.meta[1:], strict=True)
    ]


def _normalize(
    b: Builder, x: View, weight: View | None, bias: View | None, running: Sequence[View], momentum: float, eps: float
) -> Results:
    count = x.numel // x.shape[1]
    require(count > 1, "a single value in each channel")
    centre, var, source, axes, channel = _moments(b, x)
    values = [centre, E.apply("rsqrt", var + eps)]
    for old, new in zip(running, (centre, var * E.ratio(count, count - 1)), strict=False):
        before = b.read(per_channel(old, source.rank - channel + 1), "float32", source.shape)
        values.append(before * (1 - momentum) + new * momentum)
    if is_long(x, axes) and is_column_reduction(b, x, axes):
        results = [b.reduce(value, x, axes, "float32") for value in values]
    else:
        results = reduce_together(b, values, source, axes)
    vectors = [b.reshape(view, (x.shape[1],)) for view in results]
    centre, scale = (b.read(per_channel(vector, x.rank), "float32") for vector in vectors[:2])
    weight, bias = (view and per_channel(view, x.rank) for view in (weight, bias))
    out = b.compute(affine(b, (b.read(x) - centre) * affine(b, scale, weight, None, x.shape), None, bias, x.shape), x)
    return out, *_as_results(b, vectors)


@lowers("_native_batch_norm_legit_functional")
def with_running_statistics(
    b: Builder, x: View, weight: View | None, bias: View | None, mean: View, var: View, training: bool, *rest: float
) -> Results:
    require(training, "not in training mode")
    return _normalize(b, x, weight, bias, (mean, var), *rest)


@lowers("_native_batch_norm_legit.no_stats")
def without_running_statistics(
    b: Builder, x: View, weight: View | None, bias: View | None, training: bool, *rest: float
) -> Results:
    require(training, "not in training mode")
    out, *statistics = _normalize(b, x, weight, bias, (), *rest)
    images = b.unflattened.get(x)
    if b.settings.whole_norms and not b.settings.column_sums and x.rank > 2 and (x.shape[0], x.strides[1]) == (1, 1):
        weight, bias = (view and per_channel(view, x.rank) for view in (weight, bias))
        out = normalized(b, x, range(2, x.rank), weight, bias, rest[1])
    elif images and b.settings.whole_norms and x.shape == (1, math.prod(images.shape[:2]), *images.shape[2:]):
        # Instance norm merges the batch with the channels, which for channels-last images would take two transposes.
        weight, bias = (view and per_channel(view, x.rank).split(0, *images.shape[:2]) for view in (weight, bias))
        assert out is not None
        b.regrouped[out, images.shape] = normalized(b, images, range(2, x.rank), weight, bias, rest[1])
    return out, *statistics


@lowers("native_batch_norm_backward")
def batch_norm_backward(
    b: Builder,
    grad: View,
    x: View,
    weight: View | None,
    running_mean: View,
    running_var: View,
    saved_mean: View,
    saved_scale: View,
    training: bool,
    eps: float,
    wanted: list[bool],
) -> Results:
    def read(vector: View) -> Expr:
        return b.read(per_channel(vector, x.rank), "float32", x.shape)

    scale = read(saved_scale) if training else E.apply("rsqrt", read(running_var) + eps)
    x_hat = (E.load(x) - read(saved_mean if training else running_mean)) * scale
    sums = totals(b, [E.load(grad) * x_hat, E.load(grad)], x, _batch_axes(x))
    value = E.load(grad)
    if training:
        mean_grad_x_hat, mean_grad = (
            b.read(total, "float32", x.shape) * E.ratio(x.shape[1], x.numel) for total in sums
        )
        value = value - mean_grad - x_hat * mean_grad_x_hat
    value = value * (scale if weight is None else scale * read(weight))
    return b.compute(value, x, dtype=x.dtype, shape=x.shape), *_as_results(b, sums)
