"""Deformable convolution on Hopper: the conv template, with warps that sample x where TMA would load it."""

from __future__ import annotations

from ....ir.steps import Launch, Step
from ....ir.target import Feature, Target
from ....ir.view import ALIGNMENT, HALF_TYPES, ceil_div, round_up
from ....ops.contraction import Conv
from ...codegen.code import GpuCode, Tir, div, equal, mod, select
from ...family import Config, Family, distinct
from ..bilinear import BilinearSampler, can_sample
from ..implicit import Gemm, as_gemms
from .hopper import HopperKernel
from .tiling import Tiling

_VECTORS = 8  # in one 128-byte row of a stage
_SAMPLERS = 64 * _VECTORS  # a thread for each vector


class _DeformableKernel(HopperKernel):
    arrivals = 1 + _SAMPLERS // 32
    widest_instruction = 128  # ptxas wants each to fit the registers that a thread has before the trade

    def warp_specialization(self) -> tuple[int, tuple[int, int] | None]:
        return _SAMPLERS, (64, 224)

    def _tap(self, step: Tir, vector: Tir) -> tuple[Tir, Tir, Tir, Tir, Tir]:
        """Taps change fastest, so that the pixels of one run of channels stay in L1 between them."""
        code, tiling = self.code, self.tiling
        chunk, tap_y, tap_x = code.unravel(step, (tiling.chunks, *self.gemm.taps))
        channel = code.let(chunk * self.depth + vector * (self.depth // _VECTORS))
        exists = self.gemm.x.shape[4] % self.depth == 0 or code.let(channel < self.gemm.x.shape[4])
        return tap_y, tap_x, chunk, code.let(select(exists, channel, 0)), exists

    def produce(self) -> None:
        code, gemm, tiling = self.code, self.gemm, self.tiling
        row, vector = code.unravel(code.thread - tiling.consumers, (64, _VECTORS))
        swizzled = code.let(row * _VECTORS + (vector ^ mod(row, _VECTORS)))
        sampler = BilinearSampler(code, gemm, 1)
        with self.tiles() as work:
            (group, *position), valid = self.locate(work, row)
            image, y, x = pixel = [code.let(select(valid, at, 0)) for at in position]

            def read_offsets(step: Tir) -> None:
                tap_y, tap_x, _, channel, _ = self._tap(step, vector)
                sampler.read_offsets(0, pixel, tap_y * gemm.taps[1] + tap_x, group, channel)

            read_offsets(0)
            with code.loop(tiling.steps) as step:
                tap_y, tap_x, chunk, channel, exists = self._tap(step, vector)
                top = code.let(y * gemm.stride[0] - gemm.padding[0] + tap_y * gemm.dilation[0])
                left = code.let(x * gemm.stride[1] - gemm.padding[1] + tap_x * gemm.dilation[1])
                blend = sampler.sample(0, [group, image, top, left, channel], exists)
                read_offsets(mod(step + 1, tiling.steps))
                slot = self.free_slot(work, step)
                full = code.let(self.ring.full + slot * 8)
                with code.when(equal(code.thread, tiling.consumers)):
                    code.call("arrive_expecting", full, tiling.columns * tiling.row_bytes)
                    destination = self.ring.base + slot * tiling.stage_bytes + tiling.x_bytes
                    self.weight.load(destination, full, (group, work.corner[4], tap_y, tap_x, chunk * self.depth))
                code.shared.store("uint32x4", slot * div(tiling.stage_bytes, ALIGNMENT) + swizzled, blend())
                code.call("publish_shared_writes")
                code.call("sync_warp")
                with code.when(equal(mod(code.thread, 32), 0)):
                    code.call("arrive", full)


def _tiling(gemm: Gemm, config: Config, target: Target) -> Tiling:
    return Tiling(gemm, target, groups=1, slices=1, teams=1, columns=config["columns"], split=1, halo=False, resident=1)


def generate(gemm: Gemm, config: Config, target: Target) -> GpuCode:
    return _DeformableKernel(gemm, _tiling(gemm, config, target)).write()


def configs(step: Step, target: Target) -> list[Config]:
    if (
        not target.has(Feature.WGMMA)
        or not isinstance(step, Conv)
        or not step.offsets
        or step.x.dtype not in HALF_TYPES
    ):
        return []
    _, gemms = as_gemms(step)
    if not gemms or step.x.dtype not in HALF_TYPES or gemms[0].channel_bytes <= 64 or not can_sample(step):
        return []
    total = gemms[0].columns
    offered = distinct([{"columns": round_up(ceil_div(total, ceil_div(total, limit)), 16)} for limit in (256, 128)])
    return [config for config in offered if _tiling(gemms[0], config, target).is_valid()]


def expand(step: Conv, config: Config, target: Target) -> list[Step]:
    copies, (gemm,) = as_gemms(step)
    return [*copies, Launch("hopper_deform", generate, gemm, config)]


FAMILY = Family("hopper_deform", configs, expand, quick=2)
