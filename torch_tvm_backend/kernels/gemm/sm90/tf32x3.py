"""Float32 products with float32's accuracy, on Hopper's tensor cores (3xTF32).

wgmma truncates each operand to TF32. A loop stores the tail that this drops, and three products are summed: tail by
head, head by tail, and head by head.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace

from ....ir import expr as E
from ....ir.size import hint
from ....ir.steps import Loop, Step
from ....ir.target import Feature, Target
from ....ops.contraction import Contraction
from ...codegen.code import GpuCode, Tir
from ...cuda.tma import MAX_STRIDE
from ...cuda.wgmma import Descriptors, WgmmaMainLoop, fence_operand, wgmma_wait
from ...family import VENDOR, Config, Family, launches
from ..implicit import Gemm, as_gemms, scratch_for
from .hopper import ConvKernel, ConvLoader
from .tiling import ConvTiling, tilings

_MAX_ACCUMULATORS = 64  # a thread holds its totals beside them
_LEAST_SIDE = 64  # rows or columns; with fewer, storing the other operand's tails takes longer than the product
_LEAST_FLOPS = 2**20  # for each multiprocessor


class PairTiling(ConvTiling):
    """The second half of a stage has the tails."""

    products, most_without_setmaxnreg = 3, 0

    def __post_init__(self) -> None:
        super().__post_init__()
        self.stage_bytes, self.loaded_bytes = 2 * self.stage_bytes, 2 * self.loaded_bytes

    def is_valid(self) -> bool:
        fits = self.accumulators <= _MAX_ACCUMULATORS and self.resident == 1
        return fits and not self.halo and super().is_valid()


class _PairLoader(ConvLoader):
    def __init__(self, kernel: ConvKernel) -> None:
        super().__init__(kernel)
        self._tails = ConvLoader(kernel, replace(self.gemm, x=self.gemm.tails[0], weight=self.gemm.tails[1]))
        self.maps = [*self.maps, *self._tails.maps]

    def load_boxes(self, address: Tir, barrier: Tir, x_corner: Sequence[Tir], weight_corner: Sequence[Tir]) -> None:
        super().load_boxes(address, barrier, x_corner, weight_corner)
        self._tails.load_boxes(address + self.tiling.stage_bytes // 2, barrier, x_corner, weight_corner)


class _PromotingMainLoop(WgmmaMainLoop):
    """Tensor cores truncate their sums. Over a long one that bias would undo the gain, so each step starts from 0."""

    def multiply(self, accumulators: Tir, x: Descriptors, weight: Descriptors) -> None:
        code, count = self.pipeline.code, int(accumulators.shape[0])
        fence_operand(code, sums := code.filled(count))
        super().multiply(sums, x, weight)
        wgmma_wait(code, sums)
        with code.loop(count, "unrolled") as n:
            code.store(accumulators, n, accumulators[n] + sums[n])


def generate(gemm: Gemm, config: Config, target: Target) -> GpuCode:
    kernel = ConvKernel(PairTiling(gemm, target, **config))
    heads, half = kernel.instructions(), kernel.tiling.stage_bytes // 2
    # The small terms go first, where truncating the sum costs them least.
    instructions = [each.moved(*bytes_) for bytes_ in ((half, 0), (0, half), (0, 0)) for each in heads]
    return kernel.write(_PairLoader(kernel), main_loop=_PromotingMainLoop, instructions=instructions)


def configs(step: Step, target: Target) -> list[Config]:
    if not target.has(Feature.WGMMA) or not isinstance(step, Contraction) or step.x.dtype != "float32" or step.tf32:
        return []
    gemms = as_gemms(step, [])
    if len(gemms) != 1 or (gemm := gemms[0]).offsets or max(gemm.stride) > MAX_STRIDE:
        return []
    is_large = hint(step.flops) >= _LEAST_FLOPS * target.cores
    is_wide = min(hint(math.prod(gemm.pixels)), hint(gemm.columns)) >= _LEAST_SIDE
    return tilings(gemm, target, PairTiling) if is_large and is_wide else []


def _with_tails(step: Contraction, steps: list[Step]) -> list[Gemm]:
    (gemm,), tails = as_gemms(step, steps), []
    for view in (gemm.x, gemm.weight):
        tails.append(scratch_for(view, view.shape, [*(d for d in view.order() if d != 4), 4]))
        steps.append(Loop(tails[-1], E.apply("tf32_tail", E.load(view))))
    return [replace(gemm, tails=tuple(tails))]


expand = launches("hopper_exact", generate, _with_tails)
FAMILY = Family("hopper_exact", configs, expand, quick=3, priority=lambda step, target: VENDOR + 0.1)
