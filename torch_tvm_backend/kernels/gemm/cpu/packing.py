"""A conv or a matmul in the form that the CPU's micro-kernel reads: a padded input, and weights packed in panels."""

from __future__ import annotations

from dataclasses import dataclass

from ....ir import expr as E
from ....ir.size import surely_le
from ....ir.steps import Loop, Pair, Step, copy
from ....ir.view import Opaque, Shape, View, allocate, ceil_div, put
from ....ops.contraction import Contraction, Conv, Matmul
from ..implicit import Gemm, as_gemms, flattened, from_conv, from_matmul, scratch_for


@dataclass(frozen=True, eq=False)
class PackedGemm(Step):
    """Every tap of every pixel lies inside x."""

    x: View  # (group, image, y, x, channel), in float32
    weight: View  # (group, panel, tap y, tap x, channel, lane); a panel is one vector of columns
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


def _padded(gemm: Gemm, steps: list[Step]) -> tuple[View, Pair]:
    """One copy costs less than testing each tap against the borders."""
    x, shape, indices, origin = gemm.x, gemm.x.shape, {}, []
    geometry = zip((2, 3), gemm.taps, gemm.stride, gemm.padding, gemm.dilation, strict=True)
    for axis, taps, stride, pad, gap in geometry:
        reach = (taps - 1) * gap
        low, high = min(reach, 0) - pad, (gemm.epilogue.shape[axis] - 1) * stride + max(reach, 0) - pad
        if low < 0 or not surely_le(high + 1, x.shape[axis]):
            shape, indices[axis] = put(shape, axis, high - low + 1), E.position(axis, 5, 1, low)
        origin.append(-pad - (low if axis in indices else 0))
    if indices or x.dtype != "float32":
        padded = allocate("float32", shape, x.order())
        steps.append(Loop(padded, E.gather(x, shape, indices) if indices else E.load(x)))
        x = padded
    return x, (origin[0], origin[1])


def _panels(weight: View, lanes: int, steps: list[Step]) -> View:
    """The layout does not depend on the tile, so that a model's shapes can share it."""
    groups, columns = weight.shape[:2]
    weight = weight.narrow(0, 0, groups if weight.strides[0] else 1)
    packed = scratch_for(weight, (weight.shape[0], ceil_div(columns, lanes), *weight.shape[2:], lanes))
    if columns % lanes == 0:
        source = weight.split(1, columns // lanes, lanes).permute(0, 1, 3, 4, 5, 2)
        if weight.strides[1] == 1 and not weight.buffer.static:
            packed = source
        else:
            steps.append(copy(source, packed))
    else:
        column = E.index((0, lanes, 0, 0, 0, 1))
        steps.append(
            Loop(packed, E.gather(weight.unsqueeze(5).expand((*weight.shape, lanes)), packed.shape, {1: column}))
        )
    return packed.expand((groups, *packed.shape[1:]))


def packed(gemm: Gemm, lanes: int, steps: list[Step]) -> PackedGemm:
    x, origin = _padded(gemm, steps)
    return PackedGemm(x, _panels(gemm.weight, lanes, steps), gemm.epilogue, gemm.stride, gemm.dilation, origin)
