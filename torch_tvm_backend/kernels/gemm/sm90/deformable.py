"""Deformable convolution on Hopper: the conv template, with warps that sample x where TMA would load it."""

from __future__ import annotations

from ....ir.steps import Step
from ....ir.target import Target
from ....ir.view import ALIGNMENT, HALF_TYPES
from ....ops.contraction import Conv
from ...codegen.code import GpuCode, Tir, div, equal, mod, select
from ...cuda.schedulers import Work
from ...cuda.warp_specialized import Roles
from ...family import Config, Family, distinct, even_tile, launches
from ..bilinear import BilinearSampler, can_sample
from ..implicit import Gemm, as_gemms
from .hopper import ConvKernel, ConvLoader, wgmma_gemms
from .tiling import ConvTiling

_VECTORS = 8  # in one 128-byte row of a stage
_SAMPLERS = 64 * _VECTORS  # a thread for each vector


class _SamplingLoader(ConvLoader):
    threads = _SAMPLERS

    def x_map(self) -> None:
        return None

    def _tap(self, step: Tir, vector: Tir) -> tuple[Tir, Tir, Tir, Tir, Tir]:
        """Taps change fastest, so that the pixels of one run of channels stay in L1 between them."""
        code, tiling = self.code, self.tiling
        chunk, tap_y, tap_x = code.unravel(step, (tiling.chunks, *self.gemm.taps))
        channel = code.let(chunk * self.depth + vector * (self.depth // _VECTORS))
        exists = self.gemm.x.shape[4] % self.depth == 0 or code.let(channel < self.gemm.x.shape[4])
        return tap_y, tap_x, chunk, code.let(select(exists, channel, 0)), exists

    def load(self, work: Work) -> None:
        code, gemm, tiling, pipeline = self.code, self.gemm, self.tiling, self.kernel.pipeline
        row, vector = code.unravel(code.thread - tiling.consumers, (64, _VECTORS))
        swizzled, sampler = code.let(row * _VECTORS + (vector ^ mod(row, _VECTORS))), BilinearSampler(code, gemm, 1)
        (group, *position), valid = self.kernel.pixel(work, row)
        pixel = [code.let(select(valid, at, 0)) for at in position]

        def read_offsets(step: Tir) -> None:
            tap_y, tap_x, _, channel, _ = self._tap(step, vector)
            sampler.read_offsets(0, pixel, tap_y * gemm.taps[1] + tap_x, group, channel)

        read_offsets(0)
        with code.loop(tiling.steps) as step:
            tap_y, tap_x, chunk, channel, exists = self._tap(step, vector)
            y, x = map(code.let, gemm.input_pixel(pixel[1:], (tap_y, tap_x)))
            blend = sampler.sample(0, [group, pixel[0], y, x, channel], exists)
            read_offsets(mod(step + 1, tiling.steps))
            stage = pipeline.producer_acquire(work.first_step + step)
            with code.when(equal(code.thread, tiling.consumers)):
                pipeline.producer_expect(stage, tiling.columns * tiling.row_bytes)
                corner = (group, work.corner[4], tap_y, tap_x, chunk * self.depth)
                self.weights[0].load(stage.address + tiling.x_bytes, stage.full, corner)
            code.shared.store("uint32x4", div(stage.offset, ALIGNMENT) + swizzled, blend())
            code.call("fence_proxy_async")
            pipeline.producer_commit(stage)


def sampling_tiling(gemm: Gemm, target: Target, columns: int) -> ConvTiling:
    return ConvTiling(gemm, target, groups=1, slices=1, teams=1, columns=columns, split=1, halo=False, resident=1)


def generate(gemm: Gemm, config: Config, target: Target) -> GpuCode:
    roles = Roles(1, producers=_SAMPLERS, registers=(64, 224))
    kernel = ConvKernel(sampling_tiling(gemm, target, **config), roles=roles, arrivals=1 + _SAMPLERS // 32)
    # ptxas wants each instruction to fit the registers that a thread has before setmaxnreg.
    return kernel.write(_SamplingLoader(kernel), instructions=kernel.instructions(widest=128))


def configs(step: Step, target: Target) -> list[Config]:
    gemms = wgmma_gemms(step, target) if isinstance(step, Conv) and step.offsets and can_sample(step) else []
    if not gemms or gemms[0].x.dtype not in HALF_TYPES or gemms[0].channel_bytes <= 64:
        return []
    offered = distinct([{"columns": even_tile(gemms[0].columns, limit)} for limit in (256, 128)])
    return [config for config in offered if sampling_tiling(gemms[0], target, **config).is_valid()]


FAMILY = Family("hopper_deform", configs, launches("hopper_deform", generate, as_gemms), quick=2)
