"""Pooling and resizing over the last two axes."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Sequence

from ..ir import expr as E
from ..ir.expr import Expr
from ..ir.steps import Pair
from ..ir.view import FLOAT_TYPES, View
from .builder import Builder
from .dequantized import dequantize, integers_of
from .reductions import mean
from .registry import lowers, require

_MAX_WINDOW = 81
Sizes = int | Sequence[int]


def pair(value: Sizes) -> Pair:
    return (value, value) if isinstance(value, int) else (value[0], value[-1])


def _window(b: Builder, x: View, size: Pair, stride: Pair, padding: Pair, dilation: Pair, fill: float) -> list[Expr]:
    require(math.prod(size) <= _MAX_WINDOW and b.dtype in FLOAT_TYPES, "a large window, or integers")
    axes = (x.rank - 2, x.rank - 1)
    return [
        E.gather(
            x,
            b.shape,
            {d: E.position(d, x.rank, stride[n], tap[n] * dilation[n] - padding[n]) for n, d in enumerate(axes)},
            fill,
        )
        for tap in itertools.product(*map(range, size))
    ]


@lowers("max_pool2d")
def max_pool(
    b: Builder,
    x: View,
    size: Sizes,
    stride: Sizes = (),
    padding: Sizes = 0,
    dilation: Sizes = 1,
    ceil_mode: bool = False,
) -> View:
    def peaks(source: View, lowest: float) -> View:
        values = _window(b, source, pair(size), pair(stride or size), pair(padding), pair(dilation), lowest)
        return b.compute(functools.reduce(functools.partial(E.apply, "max"), values), source, dtype=source.dtype)

    known = integers_of(b, x)
    if not known or not b.is_literal(known.scale) or pair(dilation) != (1, 1):
        return peaks(x, -math.inf)
    # A literal scale is positive, so the largest integer stands for the largest value.
    integers = peaks(known.integers, E.integer_range(known.integers.dtype)[0])
    return dequantize(b, integers, known.scale.permute(), known.zero_point, b.dtype)


@lowers("max_pool2d_with_indices")
def max_pool_with_indices(
    b: Builder,
    x: View,
    size: Sizes,
    stride: Sizes = (),
    padding: Sizes = 0,
    dilation: Sizes = 1,
    ceil_mode: bool = False,
) -> tuple[View, View | None]:
    """As in eager, the first of equal maxima wins, or else the last NaN."""
    size, stride, padding, dilation = pair(size), pair(stride or size), pair(padding), pair(dilation)
    peaks, (height, width) = max_pool(b, x, size, stride, padding, dilation), x.shape[-2:]
    if height * width >= 2**30:
        return peaks, None
    top, left = (E.position(x.rank - 2 + n, x.rank, stride[n], -padding[n]) for n in range(2))
    row, column = (
        E.where(start < 0, E.apply("rem", start + gap * pad, gap), start)
        for start, gap, pad in zip((top, left), dilation, padding, strict=True)
    )
    corner = top * width + left
    best, found = E.const(-math.inf, "float32"), row * width + column - corner
    taps = itertools.product(*map(range, size))
    for (down, across), value in zip(taps, _window(b, x, size, stride, padding, dilation, -math.inf), strict=True):
        better = (value > best) | E.apply("ne", value, value)
        best = E.where(better, value, best)
        found = E.where(better, down * dilation[0] * width + across * dilation[1], found)
    return peaks, b.compute(corner + found, x, dtype="int64")


@lowers("avg_pool2d")
def average_pool(
    b: Builder,
    x: View,
    size: Sizes,
    stride: Sizes = (),
    padding: Sizes = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
) -> View:
    size, stride, padding = pair(size), pair(stride or size), pair(padding)
    if size == x.shape[-2:] and padding == (0, 0) and b.shape[-2:] == (1, 1) and divisor_override is None:
        return adaptive_average_pool(b, x, (1, 1))
    values = _window(b, x, size, stride, padding, (1, 1), 0)
    total = sum(values[1:], values[0])
    if divisor_override is not None:
        return b.compute(total / divisor_override, x)
    counts: list[Expr | int] = []
    for axis, length, step, pad in zip((x.rank - 2, x.rank - 1), size, stride, padding, strict=True):
        margin, start = pad if count_include_pad else 0, E.position(axis, x.rank, step, -pad)
        whole = margin == pad and (b.shape[axis] - 1) * step + length <= x.shape[axis] + 2 * pad
        clipped = E.apply("min", start + length, x.shape[axis] + margin) - E.apply("max", start, -margin)
        counts.append(length if whole else E.cast(clipped, "float32"))
    return b.compute(total * (1.0 / (counts[0] * counts[1])), x)


@lowers("_adaptive_avg_pool2d")
def adaptive_average_pool(b: Builder, x: View, size: Sizes) -> View:
    (rows, columns), (height, width), last = pair(size), x.shape[-2:], x.rank - 1
    require(height % rows == 0 and width % columns == 0, "windows of unequal size")
    blocks, axes = x.split(last, columns, width // columns).split(last - 1, rows, height // rows), (last, last + 2)
    return b.reshape(b.reduce(mean(E.load(blocks), blocks, axes), blocks, axes, b.dtype), b.shape)


def _source(b: Builder, x: View, axis: int, scale: float | None, shift: float) -> Expr:
    """The output's position, plus `shift`, in the input's units."""
    ratio = 1 / scale if scale else x.shape[axis] / b.shape[axis]
    at = E.cast(E.position(axis, x.rank), "float32")
    return (at + shift if shift else at) * ratio


@lowers("upsample_nearest2d")
def nearest(b: Builder, x: View, size: Sizes, scales_h: float | None = None, scales_w: float | None = None) -> View:
    indices = {
        axis: E.apply("min", E.cast(_source(b, x, axis, scale, 0), "int32"), x.shape[axis] - 1)
        for axis, scale in ((2, scales_h), (3, scales_w))
        if b.shape[axis] != x.shape[axis]
    }
    return b.compute(E.gather(x, b.shape, indices), x)


@lowers("upsample_bilinear2d")
def bilinear(
    b: Builder, x: View, size: Sizes, align_corners: bool, scales_h: float | None = None, scales_w: float | None = None
) -> View:
    require(x.dtype in FLOAT_TYPES, "integers")
    neighbours = []
    for axis, scale in ((2, scales_h), (3, scales_w)):
        last = x.shape[axis] - 1
        if align_corners or b.shape[axis] == x.shape[axis]:
            at = E.cast(E.position(axis, 4), "float32") * (last / max(b.shape[axis] - 1, 1))
        else:
            at = E.apply("max", _source(b, x, axis, scale, 0.5) - 0.5, 0)
        low = E.apply("min", E.cast(at, "int32"), last)
        fraction = E.apply("min", at - E.cast(low, "float32"), 1)
        neighbours.append([(low, 1 - fraction), (E.apply("min", low + 1, last), fraction)])
    terms = [
        E.gather(x, b.shape, {2: row, 3: column}) * (p * q) for (row, p), (column, q) in itertools.product(*neighbours)
    ]
    return b.compute(sum(terms[1:], terms[0]), x)
