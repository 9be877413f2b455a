"""3-d convolution on Hopper's tensor cores.

It is the 2-d template, with the batch in place of the groups and the depth in place of the images. The taps along the
depth join those along x, so that one load of the input still serves a whole column of taps.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

from ....ir import domain
from ....ir.steps import Loop, Step
from ....ir.target import Feature, Target
from ....ir.view import Shape, View
from ....ops.contraction import Conv
from ...codegen.code import GpuCode, Tir
from ...cuda.schedulers import Work
from ...cuda.tma import MAX_BOX, MAX_STRIDE, TensorMap
from ...family import TEMPLATE, Config, Family, launches
from ..implicit import (
    Gemm,
    aligned,
    check_conv_sizes,
    copied_as,
    has_phases,
    owns_blocks,
    phases_of,
    suits_wgmma,
    taps_as_columns,
)
from .hopper import ConvKernel, ConvLoader
from .tiling import ConvTiling, tilings

_MOST_PHASES = 8  # each is a kernel to build, for each candidate


@dataclass(frozen=True, eq=False)
class VolumeGemm(Gemm):
    """x is (image, z, y, x, channel), and the weight (1, column, tap y, tap z and tap x, channel)."""

    along_z: tuple[int, int, int, int] = (1, 1, 0, 1)  # taps, stride, padding, dilation


class VolumeLoader(ConvLoader):
    gemm: VolumeGemm

    def x_map(self) -> TensorMap:
        gemm, (deep, down, across) = self.gemm, self.tiling.box
        box = (1, deep, down + self.tiling.span - 1, across, self.depth)
        return self.map(gemm.x, box, (False, True, True, True, True), (1, gemm.along_z[1], *gemm.stride, 1))

    def corners(self, work: Work, step: Tir) -> tuple[Sequence[Tir], Sequence[Tir]]:
        (image, z, y, x, column), (taps_z, stride, padding, dilation) = work.corner, self.gemm.along_z
        taps_y, taps_x = self.gemm.taps[0] // self.tiling.span, self.gemm.taps[1] // taps_z
        tap_z, tap_y, tap_x, chunk = self.code.unravel(step, (taps_z, taps_y, taps_x, self.tiling.chunks))
        voxel = (z * stride - padding + tap_z * dilation, *self.box_corner((y, x), tap_y, tap_x))
        return (image, *voxel, chunk * self.depth), (0, column, tap_y, tap_z * taps_x + tap_x, chunk * self.depth)


def as_gemms(conv: Conv, steps: list[Step]) -> list[VolumeGemm]:
    check_conv_sizes(conv)
    x, epilogue = aligned(conv.x.permute(0, 2, 3, 4, 1), steps), domain.permute(conv.epilogue, 0, 2, 3, 4, 1)

    def product(weight: View, epilogue: Loop, stride: Shape, padding: Shape, dilation: Shape) -> VolumeGemm:
        """`weight` is (column, taps..., channel)."""
        columns, deep, down, across, _ = weight.shape
        weight = copied_as(weight.permute(0, 2, 1, 3, 4), (1, columns, down, deep * across, x.shape[4]), steps)
        along_z = deep, stride[0], padding[0], dilation[0]
        return VolumeGemm(x, weight, epilogue, conv.tf32, stride[1:], padding[1:], dilation[1:], along_z=along_z)

    if not conv.transposed:
        return [product(conv.weight.permute(0, 2, 3, 4, 1), epilogue, conv.stride, conv.padding, conv.dilation)]
    if owns_blocks(conv):
        by_tap = conv.weight.permute(2, 3, 4, 1, 0).unsqueeze(0)
        return [VolumeGemm(x, *taps_as_columns(x, by_tap, epilogue, steps), conv.tf32)]
    if not has_phases(conv) or math.prod(conv.stride) > _MOST_PHASES:
        return []
    phases = phases_of(conv, conv.weight.permute(1, 2, 3, 4, 0), epilogue)
    return [product(weight, part, (1, 1, 1), padding, (-1, -1, -1)) for weight, part, padding in phases]


def generate(gemm: VolumeGemm, config: Config, target: Target) -> GpuCode:
    kernel = ConvKernel(ConvTiling(gemm, target, **config))
    return kernel.write(VolumeLoader(kernel))


def configs(step: Step, target: Target) -> list[Config]:
    if not target.has(Feature.WGMMA) or not isinstance(step, Conv) or not step.is_3d or not suits_wgmma(step):
        return []
    gemms = as_gemms(step, []) if step.groups == 1 and max(step.stride) <= MAX_STRIDE else []

    def suits(gemm: VolumeGemm, config: Config) -> bool:
        tiling = ConvTiling(gemm, target, **config)
        return tiling.is_valid() and tiling.box[0] * gemm.along_z[1] <= MAX_BOX

    offers = tilings(max(gemms, key=lambda gemm: gemm.weight.numel), target) if gemms else []
    return [config for config in offers if not config.get("trim") and all(suits(gemm, config) for gemm in gemms)]


expand = launches("hopper_volume", generate, as_gemms)
FAMILY = Family("hopper_volume", configs, expand, quick=4, priority=lambda step, target: TEMPLATE)
