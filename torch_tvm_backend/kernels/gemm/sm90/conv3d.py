"""3-d convolution on Hopper's tensor cores.

It is the 2-d template, with the batch in place of the groups and the depth in place of the images. The taps along the
depth join those along x, so that one load of the input still serves a whole column of taps.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

from ....ir import domain
from ....ir.steps import Launch, Step
from ....ir.target import Feature, Target
from ....ir.view import View, put
from ....ops.contraction import Conv
from ...codegen.code import GpuCode, Tir
from ...cuda.schedulers import Work
from ...cuda.tma import MAX_BOX, MAX_STRIDE, TensorMap
from ...family import TEMPLATE, Config, Family
from ..implicit import Gemm, aligned, check_conv_sizes, copied, suits_wgmma
from .hopper import ConvKernel, ConvLoader
from .tiling import ConvTiling, tilings


@dataclass(frozen=True, eq=False)
class VolumeGemm(Gemm):
    """x is (image, z, y, x, channel), and the weight (1, column, tap y, tap z and tap x, channel)."""

    taps_z: int = 1
    stride_z: int = 1
    padding_z: int = 0
    dilation_z: int = 1


class VolumeLoader(ConvLoader):
    gemm: VolumeGemm

    def x_map(self) -> TensorMap:
        gemm, (deep, down, across) = self.gemm, self.tiling.box
        box = (1, deep, down + self.tiling.span - 1, across, self.depth)
        return self.map(gemm.x, box, (False, True, True, True, True), (1, gemm.stride_z, *gemm.stride, 1))

    def corners(self, work: Work, step: Tir) -> tuple[Sequence[Tir], Sequence[Tir]]:
        gemm, (image, z, y, x, column), taps_x = self.gemm, work.corner, self.gemm.taps[1] // self.gemm.taps_z
        counts = (gemm.taps_z, gemm.taps[0] // self.tiling.span, taps_x, self.tiling.chunks)
        tap_z, tap_y, tap_x, chunk = self.code.unravel(step, counts)
        voxel = (
            z * gemm.stride_z - gemm.padding_z + tap_z * gemm.dilation_z,
            *gemm.input_pixel((y, x), (tap_y, tap_x)),
        )
        return (image, *voxel, chunk * self.depth), (0, column, tap_y, tap_z * taps_x + tap_x, chunk * self.depth)


def _packed(weight: View, channels: int, shape: tuple[int, ...], steps: list[Step]) -> View:
    """A dense copy whose last axis is padded to `channels`, in another shape."""
    packed = copied(weight, steps, shape=put(weight.shape, 4, channels)).reshape((*shape, channels))
    assert packed is not None
    return packed


def as_gemm(conv: Conv, steps: list[Step]) -> VolumeGemm | None:
    check_conv_sizes(conv)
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
    kernel = ConvKernel(ConvTiling(gemm, target, **config))
    return kernel.write(VolumeLoader(kernel))


def configs(step: Step, target: Target) -> list[Config]:
    if not target.has(Feature.WGMMA) or not isinstance(step, Conv) or not step.is_3d or not suits_wgmma(step):
        return []
    gemm = as_gemm(step, []) if step.groups == 1 and max(step.stride) <= MAX_STRIDE else None
    if gemm is None:
        return []
    untrimmed = (config for config in tilings(gemm, target) if not config.get("trim"))
    return [config for config in untrimmed if ConvTiling(gemm, target, **config).box[0] * gemm.stride_z <= MAX_BOX]


def expand(conv: Conv, config: Config, target: Target) -> list[Step]:
    steps: list[Step] = []
    gemm = as_gemm(conv, steps)
    assert gemm is not None
    return [*steps, Launch("hopper_volume", generate, gemm, config)]


FAMILY = Family("hopper_volume", configs, expand, quick=4, priority=lambda step, target: TEMPLATE, any_size=True)
