"""3-d convolution on Hopper's tensor cores.

It is the 2-d template, with the batch in place of the groups and the depth in place of the images. The taps along the
depth join those along x, so that one load of the input still serves a whole column of taps.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

from ....ir import domain
from ....ir.steps import Step
from ....ir.target import Feature, Target
from ....ops.contraction import Conv
from ...codegen.code import GpuCode, Tir
from ...cuda.schedulers import Work
from ...cuda.tma import MAX_BOX, MAX_STRIDE, TensorMap
from ...family import TEMPLATE, Config, Family, launches
from ..implicit import Gemm, aligned, check_conv_sizes, copied_as, owns_blocks, suits_wgmma, taps_as_columns
from .hopper import ConvKernel, ConvLoader
from .tiling import ConvTiling, tilings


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
        voxel = (z * stride - padding + tap_z * dilation, *self.gemm.input_pixel((y, x), (tap_y, tap_x)))
        return (image, *voxel, chunk * self.depth), (0, column, tap_y, tap_z * taps_x + tap_x, chunk * self.depth)


def as_gemms(conv: Conv, steps: list[Step]) -> list[VolumeGemm]:
    check_conv_sizes(conv)
    taps, epilogue = conv.weight.shape[2:], domain.permute(conv.epilogue, 0, 2, 3, 4, 1)
    x = aligned(conv.x.permute(0, 2, 3, 4, 1), steps)
    if conv.transposed:
        by_tap = conv.weight.permute(2, 3, 4, 1, 0).unsqueeze(0)
        return [VolumeGemm(x, *taps_as_columns(x, by_tap, epilogue, steps), conv.tf32)] if owns_blocks(conv) else []
    shape = (1, conv.columns, taps[1], taps[0] * taps[2], x.shape[4])
    weight = copied_as(conv.weight.permute(0, 3, 2, 4, 1), shape, steps)
    plane = VolumeGemm(x, weight, epilogue, conv.tf32, conv.stride[1:], conv.padding[1:], conv.dilation[1:])
    return [replace(plane, along_z=(taps[0], conv.stride[0], conv.padding[0], conv.dilation[0]))]


def generate(gemm: VolumeGemm, config: Config, target: Target) -> GpuCode:
    kernel = ConvKernel(ConvTiling(gemm, target, **config))
    return kernel.write(VolumeLoader(kernel))


def configs(step: Step, target: Target) -> list[Config]:
    if not target.has(Feature.WGMMA) or not isinstance(step, Conv) or not step.is_3d or not suits_wgmma(step):
        return []
    gemms = as_gemms(step, []) if step.groups == 1 and max(step.stride) <= MAX_STRIDE else []
    untrimmed = ((gemm, config) for gemm in gemms for config in tilings(gemm, target) if not config.get("trim"))
    return [c for gemm, c in untrimmed if ConvTiling(gemm, target, **c).box[0] * gemm.along_z[1] <= MAX_BOX]


expand = launches("hopper_volume", generate, as_gemms)
FAMILY = Family("hopper_volume", configs, expand, quick=4, priority=lambda step, target: TEMPLATE)
