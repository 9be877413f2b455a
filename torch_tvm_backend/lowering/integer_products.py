"""Convs and linear layers on dequantized operands, as products of the integers with the scales in the epilogue."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from ..ir import expr as E
from ..ir.expr import Expr
from ..ir.size import highest
from ..ir.steps import Loop, Pair
from ..ir.view import ALIGNMENT, View, allocate, ceil_div, channels_last, round_up
from ..ops.contraction import Conv
from .builder import Builder, Dequantized
from .dequantized import integers_of
from .quantized import matrix_product

_LONGEST_SUM = 2**15  # of products of up to 255 * 128, well within int32
_STEM_CHANNELS = 4


def _operands(b: Builder, x: View, weight: View, column_axis: int) -> tuple[Dequantized, Dequantized] | None:
    left, right = integers_of(b, x), integers_of(b, weight, column_axis)
    if not b.settings.int8_products or not left or not right or right.integers.dtype != "int8" or right.zero_point:
        return None
    return (left, right) if weight.numel // weight.shape[column_axis] <= _LONGEST_SUM else None


def _scaled(
    b: Builder, x: Dequantized, weight: Dequantized, axis: int, bias: View | None, shape: Sequence[int]
) -> Expr:
    """sums * scale + shift. The shift takes out what x's zero point adds to each column. `axis` is the weight's."""
    columns, others = weight.integers.shape[axis], [d for d in range(weight.integers.rank) if d != axis]

    def vector(value: Expr) -> Expr:
        return E.load(b.compute(value, dtype="float32", shape=(columns,)))

    def broadcast(load: Expr) -> Expr:
        return b.read(b.reshape(load.attr, (columns, 1, 1) if len(shape) == 4 else (columns,)), "float32", shape)

    x_scale = View(x.scale.buffer, (columns,), (0,), x.scale.offset)
    scale = vector(E.load(weight.scale.permute(axis)) * E.load(x_scale))
    shift = E.const(0, "float32") if bias is None else b.read(bias, "float32", (columns,))
    if x.zero_point:
        totals = b.reduce(E.reduce("sum", E.cast(E.load(weight.integers), "int32")), weight.integers, others, "int32")
        shift = shift - b.read(b.reshape(totals, (columns,)), "float32", (columns,)) * x.zero_point * scale
    value = E.cast(E.INTEGER_ACCUMULATOR, "float32") * broadcast(scale)
    return value if shift.op == "const" else value + broadcast(vector(shift))


def integer_matmul(b: Builder, x: View, weight: View, bias: View | None) -> View | None:
    """None if the operands are not both dequantized."""
    by_column = bias is None or bias.rank == 1
    if x.rank != 2 or weight.rank != 2 or not by_column or not (operands := _operands(b, x, weight, 1)):
        return None
    left, right = operands
    return matrix_product(b, left.integers, right.integers, _scaled(b, left, right, 1, bias, (1, *b.shape)))


def _padded(b: Builder, x: Dequantized, padding: Sequence[int]) -> View:
    """Kernels pad with the integer 0, which stands for 0 only under a zero point of 0."""
    images, channels, height, width = x.integers.shape
    out = allocate(x.integers.dtype, (images, channels, height + 2 * padding[0], width + 2 * padding[1]), (0, 2, 3, 1))
    inside = {axis: E.position(axis, 4, 1, -pad) for axis, pad in zip((2, 3), padding, strict=True)}
    b.emit(Loop(out, E.gather(b.dense(x.integers, channels_last(4)), out.shape, inside, x.zero_point)))
    return out


def _space_to_depth(b: Builder, x: View, cells: Sequence[int], stride: Pair, padding: Pair, fill: int) -> View:
    """(image, cell y, cell x, byte). A cell is one stride of pixels, with channels added to fill whole vectors."""
    pixels = math.prod(stride)
    channels = round_up(x.shape[1], ALIGNMENT // math.gcd(pixels, ALIGNMENT))
    out = allocate(x.dtype, (x.shape[0], *cells, *stride, channels))
    y_index = E.index((0, stride[0], 0, 1, 0, 0), -padding[0])
    x_index = E.index((0, 0, stride[1], 0, 1, 0), -padding[1])
    source = x.permute(0, 2, 3, 1).unsqueeze(3).unsqueeze(3)
    b.emit(Loop(out, E.gather(source, out.shape, {1: y_index, 2: x_index, 5: E.position(5, 6)}, fill)))
    return b.reshape(out, (x.shape[0], *cells, pixels * channels))


def _stem_operands(
    b: Builder, x: Dequantized, weight: View, shape: Sequence[int], stride: Pair, padding: Pair
) -> list[View]:
    """Space-to-depth, since an image has too few channels for a tensor core. A window's row of cells then counts as
    one pixel's channels (so pixels overlap in memory), which leaves an unpadded conv with a filter of width 1."""
    taps = [ceil_div(size, step) for size, step in zip(weight.shape[2:], stride, strict=True)]
    cells = [size + count - 1 for size, count in zip(shape[2:], taps, strict=True)]
    image = _space_to_depth(b, x.integers, cells, stride, padding, x.zero_point)
    filters = _space_to_depth(b, weight, taps, stride, (0, 0), 0)
    return [
        replace(view, shape=(*view.shape[:2], width, taps[1] * view.shape[3])).permute(0, 3, 1, 2)
        for view, width in ((image, shape[3]), (filters, 1))
    ]


def integer_conv(b: Builder, x: View, weight: View, bias: View | None, shape: Sequence[int], **how: Any) -> View | None:
    """None if the operands are not both dequantized, or if no kernel has this kind of conv for integers."""
    channels, groups = weight.shape[1], how["groups"]
    is_depthwise = groups > 1 and channels == 1 and math.prod(weight.shape[2:]) <= 81
    if how.get("transposed") or how.get("offsets") or (groups > 1 and channels % ALIGNMENT and not is_depthwise):
        return None
    is_stem = highest(x.shape[1]) <= _STEM_CHANNELS and not is_depthwise
    if (is_stem and how["dilation"] != (1, 1)) or not (operands := _operands(b, x, weight, 0)):
        return None
    left, right = operands
    if is_stem:
        x, weight = _stem_operands(b, left, right.integers, shape, how["stride"], how["padding"])
        how |= {"stride": (1, 1), "padding": (0, 0)}
    elif left.zero_point and any(how["padding"]):
        x, weight = _padded(b, left, how["padding"]), right.integers
        how["padding"] = (0, 0)
    else:
        x, weight = b.dense(left.integers, channels_last(4)), right.integers
    out = allocate(b.dtype, shape, channels_last(4))
    b.emit(Conv(x, weight, Loop(out, _scaled(b, left, right, 0, bias, shape)), False, **how))
    return out
