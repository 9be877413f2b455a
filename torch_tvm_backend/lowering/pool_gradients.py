"""The gradients of pooling. Each input element collects from the windows that hold it, so nothing is scattered."""

from __future__ import annotations

import itertools
import math
from typing import Any

from ..ir import expr as E
from ..ir.expr import Expr
from ..ir.size import surely_le
from ..ir.view import Shape, View, ceil_div
from .builder import Builder
from .registry import lowers, require
from .windows import average_settings, counted_length, pool_geometry

_MAX_OVERLAP = 25  # windows that hold one element


def _windows_over(rank: int, reach: Shape, stride: Shape, padding: Shape) -> list[dict[int, Expr]]:
    """The positions of all windows that may hold the point. Some may lie outside the pooled image."""
    counts = list(map(ceil_div, reach, stride))
    require(math.prod(counts) <= _MAX_OVERLAP, "windows that overlap too much")
    axes = (rank - 2, rank - 1)
    lasts = [E.apply("div", E.position(d, rank, 1, padding[n]), stride[n]) for n, d in enumerate(axes)]
    return [
        {axis: last - back if back else last for axis, last, back in zip(axes, lasts, backs, strict=True)}
        for backs in itertools.product(*(reversed(range(count)) for count in counts))
    ]


@lowers("max_pool2d_with_indices_backward")
def max_pool_backward(b: Builder, grad: View, x: View, *settings: Any) -> View:
    (size, stride, padding, dilation), indices = pool_geometry(2, *settings[:-1]), settings[-1]
    height, width = x.shape[-2:]
    require(height * width < 2**30, "an image too large for 32-bit positions")
    reach = tuple(gap * (taps - 1) + 1 for gap, taps in zip(dilation, size, strict=True))
    here, indices = E.index([0] * (x.rank - 2) + [width, 1]), b.widened.get(indices, indices)
    terms = []
    for at in _windows_over(x.rank, reach, stride, padding):
        argmax = E.cast(E.gather(indices, b.shape, at, -1), "int32")
        terms.append(E.where(E.apply("eq", argmax, here), E.gather(grad, b.shape, at), 0))
    return b.compute(sum(terms[1:], terms[0]), x)


def _spread_evenly(b: Builder, grad: View, x: View, size: Shape, divisor: int) -> View:
    (at,) = _windows_over(x.rank, size, size, (0, 0))
    return b.compute(E.gather(grad, b.shape, at) / divisor, x)


@lowers("avg_pool2d_backward")
def average_pool_backward(b: Builder, grad: View, x: View, *settings: Any) -> View:
    (size, stride, padding, _), margins, divisor_override = average_settings(2, *settings)
    whole = all(surely_le(grad.shape[d] * size[d], x.shape[d]) for d in (-2, -1))
    if stride == size and not any(padding) and whole:
        return _spread_evenly(b, grad, x, size, divisor_override or math.prod(size))
    terms = []
    for at in _windows_over(x.rank, size, stride, padding):
        holds, counts = [], []
        for axis, taps, step, pad, margin in zip(at, size, stride, padding, margins, strict=True):
            start = at[axis] * step - pad
            holds.append(E.position(axis, x.rank) < start + taps)
            count = counted_length(start, taps, x.shape[axis], margin)
            counts.append(E.apply("max", count, 1))  # a window outside the image has no gradient to share
        share = E.gather(grad, b.shape, at) / (divisor_override or E.cast(counts[0] * counts[1], "float32"))
        terms.append(E.where(holds[0] & holds[1], share, 0))
    return b.compute(sum(terms[1:], terms[0]), x)


@lowers("_adaptive_avg_pool2d_backward")
def adaptive_average_pool_backward(b: Builder, grad: View, x: View) -> View:
    (rows, columns), (height, width) = grad.shape[-2:], x.shape[-2:]
    require(height % rows == 0 and width % columns == 0, "windows of unequal size")
    size = height // rows, width // columns
    return _spread_evenly(b, grad, x, size, math.prod(size))
