"""Float32 products with float32's accuracy, on Hopper's tensor cores (3xTF32).

wgmma truncates each operand to TF32. A loop stores the tail that this drops, and three products are summed: tail by
head, head by tail, and head by head.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from ....ir import expr as E
from ....ir.size import hint
from ....ir.steps import Launch, Loop, Step
from ....ir.target import Feature, Target
from ....ir.view import Opaque, View
from ....ops.contraction import Contraction, Conv
from ...codegen.code import GpuCode, Tir
from ...cuda.tma import MAX_STRIDE, TensorMap
from ...cuda.wgmma import Descriptors, WgmmaMainLoop, fence_operand, wgmma_wait
from ...family import VENDOR, Config, Family
from ..implicit import Gemm, as_gemms, scratch_for
from .hopper import ConvKernel, ConvLoader
from .tiling import ConvTiling, tilings

_MAX_ACCUMULATORS = 64  # a thread holds its totals beside them
_LEAST_SIDE = 64  # rows or columns; with fewer, storing the other operand's tails takes longer than the product
_LEAST_FLOPS = 2**20  # for each multiprocessor


@dataclass(frozen=True, eq=False)
class WithTails(Step):
    gemm: Gemm
    x_tails: View
    weight_tails: View

    def outputs(self) -> list[View | Opaque]:
        return self.gemm.outputs()


class _Tiling(ConvTiling):
    """The second half of a stage has the tails."""

    products, most_without_setmaxnreg = 3, 0

    def __post_init__(self) -> None:
        super().__post_init__()
        self.stage_bytes, self.loaded_bytes = 2 * self.stage_bytes, 2 * self.loaded_bytes

    def is_valid(self) -> bool:
        fits = self.accumulators <= _MAX_ACCUMULATORS and self.resident == 1
        return fits and not self.halo and super().is_valid()


@dataclass(frozen=True)
class _PairOfMaps:
    heads: TensorMap
    tails: TensorMap
    distance: int

    def prefetch(self) -> None:
        self.heads.prefetch()
        self.tails.prefetch()

    def load(self, destination: Tir, barrier: Tir, corner: Sequence[Tir]) -> None:
        self.heads.load(destination, barrier, corner)
        self.tails.load(destination + self.distance, barrier, corner)


class _PairLoader(ConvLoader):
    def __init__(self, kernel: ConvKernel, step: WithTails) -> None:
        self._tails = {step.gemm.x: step.x_tails, step.gemm.weight: step.weight_tails}
        super().__init__(kernel)

    def map(self, view: View, *layout: Sequence[Tir]) -> Any:
        heads, tails = (TensorMap(self.code, each, *layout, rounds_to_tf32=False) for each in (view, self._tails[view]))
        return _PairOfMaps(heads, tails, self.tiling.stage_bytes // 2)


class _PromotingMainLoop(WgmmaMainLoop):
    """Tensor cores truncate their sums. Over a long one that bias would undo the gain, so each step starts from 0."""

    def multiply(self, accumulators: Tir, x: Descriptors, weight: Descriptors) -> None:
        code, count = self.pipeline.code, int(accumulators.shape[0])
        fence_operand(code, sums := code.filled(count))
        super().multiply(sums, x, weight)
        wgmma_wait(code, sums)
        with code.loop(count, "unrolled") as n:
            code.store(accumulators, n, accumulators[n] + sums[n])


def generate(step: WithTails, config: Config, target: Target) -> GpuCode:
    kernel = ConvKernel(_Tiling(step.gemm, target, **config), step)
    heads, half = kernel.instructions(), kernel.tiling.stage_bytes // 2
    # The small terms go first, where truncating the sum costs them least.
    instructions = [each.moved(*bytes_) for bytes_ in ((half, 0), (0, half), (0, 0)) for each in heads]
    return kernel.write(_PairLoader(kernel, step), main_loop=_PromotingMainLoop, instructions=instructions)


def configs(step: Step, target: Target) -> list[Config]:
    if not target.has(Feature.WGMMA) or not isinstance(step, Contraction) or step.x.dtype != "float32" or step.tf32:
        return []
    _, gemms = as_gemms(step) if not (isinstance(step, Conv) and step.offsets) else ([], [])
    if len(gemms) != 1 or max(gemms[0].stride) > MAX_STRIDE or hint(step.flops) < _LEAST_FLOPS * target.cores:
        return []
    (gemm,) = gemms
    return (
        tilings(gemm, target, _Tiling) if min(hint(math.prod(gemm.pixels)), hint(gemm.columns)) >= _LEAST_SIDE else []
    )


def expand(step: Contraction, config: Config, target: Target) -> list[Step]:
    steps, (gemm,) = as_gemms(step)
    tails = []
    for view in (gemm.x, gemm.weight):
        tails.append(scratch_for(view, view.shape, [*(d for d in view.order() if d != 4), 4]))
        steps.append(Loop(tails[-1], E.apply("tf32_tail", E.load(view))))
    return [*steps, Launch("hopper_exact", generate, WithTails(gemm, *tails), config)]


FAMILY = Family("hopper_exact", configs, expand, quick=3, priority=lambda step, target: VENDOR + 0.1, any_size=True)
