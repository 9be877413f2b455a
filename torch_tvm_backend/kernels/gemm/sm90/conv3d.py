"""3-d convolution on Hopper's tensor cores.

It is the 2-d template, with the batch in place of the groups and the depth in place of the images. The taps along the
depth join those along x, so that one load of the input still serves a whole column of taps.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from functools import cached_property

from ....ir import domain
from ....ir.steps import Launch, Step
from ....ir.target import Feature, Target
from ....ir.view import View, allocate, put
from ....ops.contraction import Conv
from ...codegen.code import GpuCode, equal, mod
from ...cuda.pipeline import BoxLoader
from ...family import TEMPLATE, Config, Family
from ..implicit import Gemm, aligned, moved, suits_wgmma
from .hopper import MAX_STRIDE, HopperKernel
from .tiling import MAX_BOX, Tiling, tilings


@dataclass(frozen=True, eq=False)
class VolumeGemm(Gemm):
    """x is (image, z, y, x, channel), and the weight (1, column, tap y, tap z and tap x, channel)."""

    taps_z: int = 1
    stride_z: int = 1
    padding_z: int = 0
    dilation_z: int = 1


class VolumeKernel(HopperKernel):
    gemm: VolumeGemm

    @cached_property
    def x(self) -> BoxLoader:
        gemm, (deep, down, across) = self.gemm, self.tiling.box
        box = (1, deep, down + self.tiling.span - 1, across, self.depth)
        return BoxLoader(self.code, gemm.x, box, (1, gemm.stride_z, *gemm.stride, 1), (False, True, True, True, True))

    def produce(self) -> None:
        code, gemm, tiling = self.code, self.gemm, self.tiling
        taps_x = gemm.taps[1] // gemm.taps_z
        strides, gaps = (gemm.stride_z, *gemm.stride), (gemm.dilation_z, *gemm.dilation)
        with code.when(equal(code.thread, tiling.consumers)), self.tiles() as work, code.loop(work.steps) as step:
            image, *voxel, column = work.corner
            slot, number = self.free_slot(work, step), mod(code.block, tiling.split) * tiling.steps + step
            steps = (gemm.taps_z, gemm.taps[0] // tiling.span, taps_x, tiling.chunks)
            tap_z, tap_y, tap_x, chunk = code.unravel(number, steps)
            full, start = code.let(self.ring.full + slot * 8), code.let(self.ring.base + slot * tiling.stage_bytes)
            code.call("arrive_expecting", full, tiling.loaded_bytes)
            axes = zip(voxel, strides, (gemm.padding_z, *gemm.padding), (tap_z, tap_y, tap_x), gaps, strict=True)
            corner = [at * stride - pad + tap * gap for at, stride, pad, tap, gap in axes]
            self.x.load(start, full, (image, *corner, chunk * self.depth))
            for row in range(tiling.span):
                destination = start + tiling.x_bytes + row * tiling.columns * tiling.row_bytes
                self.weight.load(
                    destination, full, (0, column, tap_y + row, tap_z * taps_x + tap_x, chunk * self.depth)
                )


def _packed(weight: View, channels: int, shape: tuple[int, ...], steps: list[Step]) -> View:
    """A dense copy whose last axis is padded to `channels`, in another shape."""
    packed = moved(weight, steps, allocate(weight.dtype, put(weight.shape, 4, channels))).reshape((*shape, channels))
    assert packed is not None
    return packed


def as_gemm(conv: Conv, steps: list[Step]) -> VolumeGemm | None:
    taps, epilogue = conv.weight.shape[2:], domain.permute(conv.epilogue, 0, 2, 3, 4, 1)
    x = aligned(conv.x.permute(0, 2, 3, 4, 1), steps)
    if not conv.transposed:
        shape = (1, conv.columns, taps[1], taps[0] * taps[2])
        weight = _packed(conv.weight.permute(0, 3, 2, 4, 1), x.shape[4], shape, steps)
        plane = VolumeGemm(x, weight, epilogue, conv.tf32, conv.stride[1:], conv.padding[1:], conv.dilation[1:])
        return replace(
            plane, taps_z=taps[0], stride_z=conv.stride[0], padding_z=conv.padding[0], dilation_z=conv.dilation[0]
        )
    blocks = tuple(size * count for size, count in zip(x.shape[1:4], taps, strict=True))
    if taps != conv.stride or any(conv.padding) or max(conv.dilation) > 1 or epilogue.shape[1:4] != blocks:
        return None
    # Each input voxel owns a block of the output, so the taps are simply more columns.
    weight = _packed(conv.weight.permute(2, 3, 4, 1, 0), x.shape[4], (1, math.prod(taps) * conv.columns, 1, 1), steps)
    for axis in (3, 2, 1):
        epilogue = domain.split(epilogue, axis, x.shape[axis], taps[axis - 1])
    return VolumeGemm(x, weight, domain.permute(epilogue, 0, 1, 3, 5, 2, 4, 6, 7), conv.tf32)


def generate(gemm: VolumeGemm, config: Config, target: Target) -> GpuCode:
    return VolumeKernel(gemm, Tiling(gemm, target, **config)).write()


def configs(step: Step, target: Target) -> list[Config]:
    if not target.has(Feature.WGMMA) or not isinstance(step, Conv) or not step.is_3d or not suits_wgmma(step):
        return []
    gemm = as_gemm(step, []) if step.groups == 1 and max(step.stride) <= MAX_STRIDE else None
    if gemm is None:
        return []
    untrimmed = (config for config in tilings(gemm, target) if not config.get("trim"))
    return [config for config in untrimmed if Tiling(gemm, target, **config).box[0] * gemm.stride_z <= MAX_BOX]


def expand(conv: Conv, config: Config, target: Target) -> list[Step]:
    steps: list[Step] = []
    gemm = as_gemm(conv, steps)
    assert gemm is not None
    return [*steps, Launch("hopper_volume", generate, gemm, config)]


FAMILY = Family("hopper_volume", configs, expand, quick=4, priority=lambda step, target: TEMPLATE)
