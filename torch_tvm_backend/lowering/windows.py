"""Pooling and resizing over the last two or three axes."""

from __future__ import annotations

import functools
import itertools
import math
import operator
from collections.abc import Sequence
from typing import Any

from ..ir import expr as E
from ..ir.expr import Expr
from ..ir.size import largest, surely_le
from ..ir.view import FLOAT_TYPES, Shape, View, dense_strides
from .builder import Builder
from .dequantized import dequantize, integers_of
from .reductions import mean
from .registry import lowers, require

_MAX_WINDOW = 81
Sizes = int | Sequence[int]


def pool_geometry(
    axes: int, size: Sizes, stride: Sizes = (), padding: Sizes = 0, dilation: Sizes = 1, ceil_mode: bool = False
) -> list[Shape]:
    """A pool's size, stride, padding and dilation for each axis. The result's shape already reflects `ceil_mode`."""
    given = (
        (value,) if isinstance(value, int) else tuple(value) for value in (size, stride or size, padding, dilation)
    )
    return [values * (axes // len(values)) for values in given]


def _window(b: Builder, x: View, geometry: Sequence[Shape], fill: float) -> list[Expr]:
    size, stride, padding, dilation = geometry
    require(math.prod(size) <= _MAX_WINDOW and b.dtype in FLOAT_TYPES, "a large window, or integers")
    axes = list(enumerate(range(x.rank - len(size), x.rank)))
    places = (
        {d: E.position(d, x.rank, stride[n], tap[n] * dilation[n] - padding[n]) for n, d in axes}
        for tap in itertools.product(*map(range, size))
    )
    return [E.gather(x, b.shape, place, fill) for place in places]


def max_pool(axes: int, b: Builder, x: View, *args: Any, **kwargs: Any) -> View:
    *_, dilation = geometry = pool_geometry(axes, *args, **kwargs)

    def maxima(source: View, lowest: float) -> View:
        values = _window(b, source, geometry, lowest)
        return b.compute(functools.reduce(functools.partial(E.apply, "max"), values), source, dtype=source.dtype)

    quantized = integers_of(b, x)
    if not quantized or not b.is_literal(quantized.scale) or max(dilation) > 1:
        return maxima(x, -math.inf)
    # A literal scale is positive, so the largest integer stands for the largest value.
    integers = maxima(quantized.integers, E.integer_range(quantized.integers.dtype)[0])
    return dequantize(b, integers, quantized.scale.permute(), quantized.zero_point, b.dtype)


def max_pool_with_indices(axes: int, b: Builder, x: View, *args: Any, **kwargs: Any) -> tuple[View, View | None]:
    """As in eager, the first of equal maxima wins, or else the last NaN."""
    size, stride, padding, dilation = geometry = pool_geometry(axes, *args, **kwargs)
    maxima, strides = max_pool(axes, b, x, *geometry), dense_strides(x.shape[-axes:])
    if math.prod(x.shape[-axes:]) >= 2**30:
        return maxima, None

    def flat(position: Sequence[Expr]) -> Expr:
        return functools.reduce(lambda total, n: total * x.shape[n - axes] + position[n], range(1, axes), position[0])

    starts = [E.position(x.rank - axes + n, x.rank, stride[n], -padding[n]) for n in range(axes)]
    firsts = [
        E.where(start < 0, E.apply("rem", start + gap * pad, gap), start)
        for start, gap, pad in zip(starts, dilation, padding, strict=True)
    ]
    corner = flat(starts)
    best, found = E.const(-math.inf, "float32"), flat(firsts) - corner
    taps = itertools.product(*map(range, size))
    for tap, value in zip(taps, _window(b, x, geometry, -math.inf), strict=True):
        better = (value > best) | E.apply("ne", value, value)
        best = E.where(better, value, best)
        found = E.where(better, sum(map(math.prod, zip(tap, dilation, strides, strict=True))), found)
    return maxima, b.compute(corner + found, x, dtype="int64")


def average_settings(
    axes: int,
    size: Sizes,
    stride: Sizes = (),
    padding: Sizes = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
) -> tuple[list[Shape], Shape, int | None]:
    """The geometry, the padding that counts toward a window's size, and the divisor if it is given."""
    geometry = pool_geometry(axes, size, stride, padding)
    return geometry, geometry[2] if count_include_pad else (0,) * axes, divisor_override


def counted_length(start: Expr, taps: int, size: int, margin: int) -> Expr:
    """Of the window from `start` on, along an axis of this size."""
    return E.apply("min", start + taps, size + margin) - E.apply("max", start, -margin)


def average_pool(axes: int, b: Builder, x: View, *args: Any, **kwargs: Any) -> View:
    geometry, margins, divisor_override = average_settings(axes, *args, **kwargs)
    size, stride, padding, _ = geometry
    if size == x.shape[-axes:] and not any(padding) and set(b.shape[-axes:]) == {1} and divisor_override is None:
        return adaptive_average_pool(axes, b, x, 1)
    values = _window(b, x, geometry, 0)
    total = sum(values[1:], values[0])
    if divisor_override is not None:
        return b.compute(total / divisor_override, x)
    counts: list[Expr | int] = []
    for axis, length, step, pad, margin in zip(range(x.rank)[-axes:], size, stride, padding, margins, strict=True):
        whole = margin == pad and surely_le((b.shape[axis] - 1) * step + length, x.shape[axis] + 2 * pad)
        clipped = counted_length(E.position(axis, x.rank, step, -pad), length, x.shape[axis], margin)
        counts.append(length if whole else E.cast(clipped, "float32"))
    return b.compute(total * (1.0 / functools.reduce(operator.mul, counts)), x)


def adaptive_average_pool(axes: int, b: Builder, x: View, size: Sizes) -> View:
    blocks, first = x, x.rank - axes
    for axis in reversed(range(first, x.rank)):
        require(x.shape[axis] % b.shape[axis] == 0, "windows of unequal size")
        blocks = blocks.split(axis, b.shape[axis], x.shape[axis] // b.shape[axis])
    within = range(first + 1, blocks.rank, 2)
    return b.reshape(b.reduce(mean(E.load(blocks), blocks, within), blocks, within, b.dtype), b.shape)


for _axes in (2, 3):
    lowers(f"max_pool{_axes}d")(functools.partial(max_pool, _axes))
    lowers(f"max_pool{_axes}d_with_indices")(functools.partial(max_pool_with_indices, _axes))
    lowers(f"avg_pool{_axes}d")(functools.partial(average_pool, _axes))
    lowers(f"_adaptive_avg_pool{_axes}d")(functools.partial(adaptive_average_pool, _axes))


def _source(b: Builder, x: View, axis: int, scale: float | None, shift: float) -> Expr:
    """The output's position, plus `shift`, in the input's units."""
    ratio = 1 / scale if scale else E.ratio(x.shape[axis], b.shape[axis])
    if scale:  # eager ignores it where the size stays the same
        require(b.shape[axis] < x.shape[axis] or b.shape[axis] > x.shape[axis], "a scale near 1")
    at = E.cast(E.position(axis, x.rank), "float32")
    return (at + shift if shift else at) * ratio


@lowers("upsample_nearest2d", "upsample_nearest3d")
def nearest(b: Builder, x: View, size: Sizes, *scales: float | None) -> View:
    indices = {
        axis: E.apply("min", E.cast(_source(b, x, axis, scale, 0), "int32"), x.shape[axis] - 1)
        for axis, scale in itertools.zip_longest(range(2, x.rank), scales)
        if b.shape[axis] != x.shape[axis]
    }
    return b.compute(E.gather(x, b.shape, indices), x)


def interpolate(b: Builder, x: View, neighbours: Sequence[Sequence[tuple[Expr, Expr]]]) -> View:
    """The weighted sum over a cell's corners, from the (index, weight) pairs along each spatial axis."""
    terms = []
    for corner in itertools.product(*neighbours):
        indices, weights = zip(*corner, strict=True)
        terms.append(E.gather(x, b.shape, dict(enumerate(indices, 2))) * functools.reduce(operator.mul, weights))
    return b.compute(sum(terms[1:], terms[0]), x)


@lowers("upsample_bilinear2d", "upsample_trilinear3d")
def linear(b: Builder, x: View, size: Sizes, align_corners: bool, *scales: float | None) -> View:
    require(x.dtype in FLOAT_TYPES, "integers")
    neighbours = []
    for axis, scale in itertools.zip_longest(range(2, x.rank), scales):
        last = x.shape[axis] - 1
        if align_corners or b.shape[axis] == x.shape[axis]:
            at = E.cast(E.position(axis, x.rank), "float32") * E.ratio(last, largest(b.shape[axis] - 1, 1))
        else:
            at = E.apply("max", _source(b, x, axis, scale, 0.5) - 0.5, 0)
        low = E.apply("min", E.cast(at, "int32"), last)
        fraction = E.apply("min", at - E.cast(low, "float32"), 1)
        neighbours.append([(low, 1 - fraction), (E.apply("min", low + 1, last), fraction)])
    return interpolate(b, x, neighbours)
