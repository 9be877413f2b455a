"""A conv or a matmul in the form that the CPU's micro-kernel reads: a padded input, and weights packed in panels."""

from __future__ import annotations

from dataclasses import dataclass, replace

from ....ir import expr as E
from ....ir.size import surely_le
from ....ir.steps import Loop, Pair, Step, copy
from ....ir.view import FLOAT_TYPES, Opaque, Shape, View, allocate, ceil_div, put, round_up
from ....ops.contraction import Contraction, Conv, Matmul
from ..implicit import Gemm, as_gemms, flattened, from_conv, from_matmul, scratch_for
from .dots import Dot

_SHIFTS = {("int8", "uint8"): 128, ("uint8", "int8"): -128}  # from the type of x to that of the instruction


@dataclass(frozen=True, eq=False)
class PackedGemm(Step):
    """Every tap of every pixel lies inside x."""

    x: View  # (group, image, y, x, channel)
    weight: View  # (group, panel, tap y, tap x, run of channels, lane, channel); a panel is a vector of columns
    epilogue: Loop  # (group, image, y, x, column)
    stride: Shape
    dilation: Shape
    origin: Pair  # of the first pixel's first tap

    def outputs(self) -> list[View | Opaque]:
        return self.epilogue.outputs()


def products(step: Contraction, steps: list[Step]) -> list[Gemm]:
    """The copies that they need are added to `steps`. There are none for a step that has no such form."""
    if isinstance(step, Matmul):
        return [from_matmul(step)]
    assert isinstance(step, Conv)
    if step.offsets or step.is_3d:
        return []
    return as_gemms(step, steps, by_phase=True) if step.transposed else [flattened(from_conv(step))]


def _padded(gemm: Gemm, dot: Dot, steps: list[Step]) -> tuple[View, Pair]:
    """One copy costs less than testing each tap against the borders."""
    x, shape, indices, origin = gemm.x, gemm.x.shape, {}, []
    geometry = zip((2, 3), gemm.taps, gemm.stride, gemm.padding, gemm.dilation, strict=True)
    for axis, taps, stride, pad, gap in geometry:
        reach = (taps - 1) * gap
        low, high = min(reach, 0) - pad, (gemm.epilogue.shape[axis] - 1) * stride + max(reach, 0) - pad
        if low < 0 or not surely_le(high + 1, x.shape[axis]):
            shape, indices[axis] = put(shape, axis, high - low + 1), E.position(axis, 5, 1, low)
        origin.append(-pad - (low if axis in indices else 0))
    if shape[4] % dot.depth:
        shape, indices[4] = put(shape, 4, round_up(shape[4], dot.depth)), E.position(4, 5)
    if indices or x.dtype != dot.x or (dot.depth > 1 and x.strides[4] != 1):
        padded = allocate(dot.x, shape, x.order() if x.dtype in FLOAT_TYPES else None)
        value = E.gather(x, shape, indices) if indices else E.load(x)
        value = E.cast(value, "int32") + shift if (shift := _SHIFTS.get((x.dtype, dot.x))) else value
        steps.append(Loop(padded, E.cast(value, dot.x)))
        x = padded
    return x, (origin[0], origin[1])


def _unshifted(gemm: Gemm, dot: Dot, steps: list[Step]) -> Loop:
    """The epilogue, which first takes out of each sum what the shift of x has added."""
    shift, weight, epilogue = _SHIFTS.get((gemm.x.dtype, dot.x)), gemm.weight, gemm.epilogue
    if not shift:
        return epilogue
    totals = scratch_for(weight, (*weight.shape[:2], 1, 1, 1), dtype="int32")
    value = E.reduce("sum", E.cast(E.load(weight), "int32")) * shift
    steps.append(Loop(totals.expand(weight.shape), value, (2, 3, 4)))
    total = E.INTEGER_ACCUMULATOR - E.load(totals.permute(0, 2, 3, 4, 1).expand(epilogue.shape))
    return replace(epilogue, value=E.substitute(epilogue.value, {E.INTEGER_ACCUMULATOR: total}))


def _panels(weight: View, lanes: int, dot: Dot, steps: list[Step]) -> View:
    """The layout does not depend on the tile, so that a model's shapes can share it."""
    groups, columns, *taps, channels = weight.shape
    weight, depth = weight.narrow(0, 0, groups if weight.strides[0] else 1), dot.depth
    shape = (weight.shape[0], ceil_div(columns, lanes), *taps, ceil_div(channels, depth), lanes, depth)
    packed = scratch_for(weight, shape, dtype=dot.weight)
    if columns % lanes == channels % depth == 0:
        source = weight.split(4, shape[4], depth).split(1, shape[1], lanes).permute(0, 1, 3, 4, 5, 2, 6)
        if weight.strides[1] == depth == 1 and weight.dtype == dot.weight and not weight.buffer.static:
            packed = source
        else:
            steps.append(copy(source, packed))
    else:
        indices = {1: E.index((0, lanes, 0, 0, 0, 1, 0))}
        indices |= {4: E.index((0, 0, 0, 0, depth, 0, 1))} if depth > 1 else {}
        steps.append(Loop(packed, E.gather(weight.unsqueeze(5).unsqueeze(6), shape, indices)))
    return packed.expand((groups, *shape[1:]))


def packed(gemm: Gemm, lanes: int, steps: list[Step], dot: Dot | None = None) -> PackedGemm:
    """`dot` is for integers."""
    dot = dot or Dot("float32", gemm.weight.dtype, 1)
    x, origin = _padded(gemm, dot, steps)
    weight = _panels(gemm.weight, lanes, dot, steps)
    return PackedGemm(x, weight, _unshifted(gemm, dot, steps), gemm.stride, gemm.dilation, origin)
