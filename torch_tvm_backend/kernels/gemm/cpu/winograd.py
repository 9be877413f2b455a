"""Float32 3x3 convs by Winograd's minimal filtering, F(2x2, 3x3) and F(4x4, 3x3) (Lavin and Gray, 2016).

Tiles of x are transformed, the micro-kernel multiplies them by the transformed filters, and a third kernel transforms
the sums back. The interpolation points are 0, infinity and each root with both signs.
"""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from tvm import tirx

from ....ir import expr as E
from ....ir.expr import Expr
from ....ir.steps import Launch, Loop, Step
from ....ir.target import Target
from ....ir.view import Opaque, Shape, View, allocate_strided, ceil_div
from ....ops.contraction import Conv
from ...codegen.code import Code, Tir, lane, minimum, vector_type
from ...codegen.cpu_emitter import CpuEmitter
from ...codegen.cpu_math import expand_math
from ...codegen.emitter import Tile, splat
from ...codegen.fma import add_product
from ...family import VENDOR, Config, Family
from ...loops import Loops, cpu_loop
from ..implicit import Gemm, from_conv, scratch_for
from . import microkernel
from .packing import packed

# By the tile's side. For 4, the textbook's 1 and 2 would round several times as much.
_ROOTS = {2: (1.0,), 4: (0.625, 1.5)}
# With fewer channels, the transforms cost what a side of 2 saves, and a side of 4 has over twice a direct conv's error.
_FEWEST_CHANNELS = {4: 128, 2: 32}
_RUN_TERMS = 64  # the transform back magnifies the sums' rounding errors
_PLANE_GAP = 16  # elements, which keep a tile's points out of one cache set
Values = Sequence[Expr]


def _plus(base: Expr, factor: float, value: Expr) -> Expr:
    return base + value if factor == 1 else base - value if factor == -1 else add_product(value * factor, base)


def _of_input(roots: Sequence[float], values: Values) -> Values:
    def times_factors(without: float) -> Values:
        """Each is z^2 - root^2."""
        row = values
        for root in (each for each in roots if each != without):
            row = [_plus(high, -(root**2), low) for low, high in zip(row, row[2:], strict=False)]
        return row

    pairs = (_plus(row[2], sign * root, row[1]) for root in roots for row in [times_factors(root)] for sign in (1, -1))
    return [times_factors(0)[0], *pairs, times_factors(0)[1]]


def _of_filter(roots: Sequence[float], taps: Values) -> Values:
    points = [0, *(sign * root for root in roots for sign in (1, -1))]
    values = (_plus(_plus(taps[0], at**2, taps[2]), at, taps[1]) if at else taps[0] for at in points)
    divisors = (math.prod(at - other for other in points if other != at) for at in points)
    return [*map(operator.truediv, values, divisors), taps[2]]


def _of_sums(roots: Sequence[float], sums: Values) -> Values:
    results = []
    for power in range(2 * len(roots)):
        pairs = [_plus(sums[2 * n + 1], (-1) ** power, sums[2 * n + 2]) for n in range(len(roots))]
        total = pairs[0] if roots[0] ** power == 1 else pairs[0] * roots[0] ** power
        for root, pair in zip(roots[1:], pairs[1:], strict=True):
            total = _plus(total, root**power, pair)
        results.append(total)
    return [results[0] + sums[0], *results[1:-1], results[-1] + sums[-1]]


def _both_ways(transform: Callable[..., Values], side: int, square: Sequence[Values]) -> list[Expr]:
    """Row by row."""
    columns = [transform(_ROOTS[side], column) for column in zip(*square, strict=True)]
    return [value for row in zip(*columns, strict=True) for value in transform(_ROOTS[side], row)]


@dataclass(frozen=True, eq=False)
class TransformBack(Step):
    sums: View  # (point, image, tile y, tile x, column)
    largest: View  # of each filter's weights, which is NaN if any is
    conv: Gemm

    def outputs(self) -> list[View | Opaque]:
        return self.conv.outputs()


def _direct_sum(code: Code, conv: Gemm, position: list[Tir], lanes: int) -> Tir:
    """For one pixel and a vector of columns."""
    emitter, shape = CpuEmitter(code), (*conv.epilogue.shape, *conv.weight.shape[2:])
    window = {2 + d: E.position(2 + d, 8, 1, -conv.padding[d]) + E.position(5 + d, 8) for d in range(2)}
    x = E.gather(conv.x.unsqueeze(4).unsqueeze(4).unsqueeze(4), shape, window)
    weight = E.load(conv.weight.unsqueeze(1).unsqueeze(1).unsqueeze(1).expand(shape))
    total = code.filled(1, tirx.Broadcast(tirx.const(0, "float32"), lanes), vector_type("float32", lanes))
    with code.loop(3) as tap_y, code.loop(3) as tap_x, code.loop(shape[7]) as channel:
        tile = Tile([*position, tap_y, tap_x, channel], (1,) * 8, {E.ACCUMULATOR: [code.let(total[0])]}, 4, lanes)
        code.store(total, 0, emitter.values(add_product(x * weight, E.ACCUMULATOR), tile)[0])
    return total[0]


def generate(op: TransformBack, config: Config, target: Target) -> Code:
    """The transforms turn an infinity into NaN, and spread it over its tile. Such a tile is summed again directly."""
    code, side, lanes, epilogue = Code(op), config["side"], config["lanes"], op.conv.epilogue
    emitter, shape = CpuEmitter(code), op.sums.shape[1:]
    points = [E.load(op.sums.select(0, point)) for point in range(op.sums.shape[0])]
    values = _both_ways(_of_sums, side, [points[n : n + side + 2] for n in range(0, len(points), side + 2)])
    largest = E.load(op.largest.expand(shape))  # a filter with a NaN gives NaN either way
    doubt = E.where(E.apply("eq", largest, largest), functools.reduce(operator.add, values) * 0.0, 0.0)
    counts = (*shape[:3], shape[3] // lanes)
    with code.loop(math.prod(counts), "parallel") as task:
        image, *corner, vector = code.unravel(task, counts)
        column, results = code.let(vector * lanes), code.registers(vector_type("float32", lanes), side * side)
        tile = Tile([image, *corner, column], (1,) * 4, {}, 3, lanes)
        for number, value in enumerate(values):
            code.store(results, number, emitter.values(value, tile)[0])
        doubts = code.let(emitter.values(doubt, tile)[0])
        zero = code.let(functools.reduce(tirx.Add, (lane(doubts, n) for n in range(lanes))))
        height, width = (code.let(minimum(epilogue.shape[2 + d] - corner[d] * side, side)) for d in range(2))
        for is_exact in code.either(tirx.EQ(zero, splat(0, zero)), True, False):
            with code.loop(height) as y, code.loop(width) as x:
                position = [0, image, code.let(corner[0] * side + y), code.let(corner[1] * side + x), column]
                total = results[y * side + x] if is_exact else _direct_sum(code, op.conv, position, lanes)
                pixel = Tile(position, (1,) * 5, {E.ACCUMULATOR: [code.let(total)]}, 4, lanes)
                emitter.store(epilogue.out, pixel, emitter.values(expand_math(epilogue.value), pixel))
    return code


def _product(conv: Gemm, side: int) -> Gemm:
    """Of new buffers, with a group for each point of a tile, and a row for each tile."""
    points, rows = (side + 2) ** 2, math.prod(_tiles(conv, side))

    def planes(width: int) -> View:
        return allocate_strided("float32", (points, 1, 1, rows, width), (rows * width + _PLANE_GAP, 0, 0, width, 1))

    weight = scratch_for(conv.weight, (points, conv.columns, 1, 1, conv.x.shape[4]))
    return Gemm(planes(conv.x.shape[4]), weight, Loop(planes(conv.columns), E.ACCUMULATOR), tf32=False)


def _tiles(conv: Gemm, side: int) -> Shape:
    return conv.pixels[0], ceil_div(conv.pixels[1], side), ceil_div(conv.pixels[2], side)


def _launch(planes: View, values: Values, lanes: int) -> Launch:
    """One pass that stores each value in its plane."""
    loops = Loops(tuple(Loop(planes.select(0, point), value) for point, value in enumerate(values)))
    return Launch("cpu_winograd_in", cpu_loop.generate, loops, {"axis": planes.rank - 2, "lanes": lanes, "rows": 1})


def expand(step: Conv, config: Config, target: Target) -> list[Step]:
    conv, side, lanes = from_conv(step), config["side"], target.vector_bytes // 4
    product, tiles, x, weight = _product(conv, side), _tiles(conv, side), conv.x.select(0, 0), conv.weight.select(0, 0)
    inputs, sums = (view.select(1, 0).select(1, 0).split(1, *tiles) for view in (product.x, product.epilogue.out))

    def pixel(*place: int) -> Expr:
        window = {1 + d: E.position(1 + d, 4, side, place[d] - conv.padding[d]) for d in range(2)}
        return E.gather(x, inputs.shape[1:], window)

    taps = [[E.load(weight.select(1, row).select(1, column)) for column in range(3)] for row in range(3)]
    pixels = [[pixel(row, column) for column in range(side + 2)] for row in range(side + 2)]
    largest = scratch_for(weight, (conv.columns, 1, 1, 1))
    steps: list[Step] = [
        Loop(largest.expand(weight.shape), E.reduce("amax", E.load(weight)), (1, 2, 3)),
        _launch(product.weight.select(2, 0).select(2, 0), _both_ways(_of_filter, side, taps), lanes),
        _launch(inputs, _both_ways(_of_input, side, pixels), lanes),
    ]
    op, tile = packed(product, lanes, steps), {"rows": config["rows"], "vectors": config["vectors"], "run": _RUN_TERMS}
    back = TransformBack(sums, largest.permute(0), conv)
    return [
        *steps,
        Launch("cpu_gemm", microkernel.generate, op, tile),
        Launch("cpu_winograd_out", generate, back, {"side": side, "lanes": lanes}),
    ]


def configs(step: Step, target: Target) -> list[Config]:
    if target.is_gpu or not isinstance(step, Conv) or step.transposed or step.offsets or step.epilogue.place:
        return []
    is_plain = step.weight.shape[2:] == (3, 3) and step.stride == step.dilation == (1, 1) and step.groups == 1
    if not (is_plain and step.x.dtype == step.weight.dtype == "float32" and step.weight.buffer.static):
        return []
    if not microkernel.is_large(step) or step.columns % (target.vector_bytes // 4):
        return []
    conv = from_conv(step)
    sides = [side for side, fewest in _FEWEST_CHANNELS.items() if step.x.shape[1] >= fewest]
    tiles = [
        [{"side": side} | each for each in microkernel.register_tiles(_product(conv, side), target)] for side in sides
    ]
    return [config for configs in zip(*tiles, strict=False) for config in configs]


FAMILY = Family("cpu_winograd", configs, expand, 2, lambda step, target: VENDOR + 0.75)
