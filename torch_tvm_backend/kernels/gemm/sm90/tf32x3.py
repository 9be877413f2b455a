"""Float32 products with float32's accuracy, on Hopper's tensor cores (3xTF32).

wgmma truncates each operand to TF32. A loop stores the tail that this drops, and three products are summed: tail by
head, head by tail, and head by head.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from ....ir import expr as E
from ....ir.steps import Launch, Loop, Step
from ....ir.target import Feature, Target
from ....ir.view import Opaque, Role, View, allocate
from ....ops.contraction import Contraction, Conv
from ...codegen.code import GpuCode, Tir
from ...cuda.mma_sync import zeroed_accumulators
from ...cuda.pipeline import BoxLoader, Instruction, MainLoop
from ...family import VENDOR, Config, Family
from ..implicit import Gemm, as_gemms
from .hopper import MAX_STRIDE, HopperKernel
from .tiling import Tiling, tilings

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


class _Tiling(Tiling):
    """The second half of a stage has the tails."""

    products = 3

    def __post_init__(self) -> None:
        super().__post_init__()
        self.stage_bytes, self.loaded_bytes = 2 * self.stage_bytes, 2 * self.loaded_bytes

    def is_valid(self) -> bool:
        fits = self.accumulators <= _MAX_ACCUMULATORS and self.resident == 1
        return fits and not self.halo and super().is_valid()


@dataclass(frozen=True)
class _PairLoader:
    heads: BoxLoader
    tails: BoxLoader
    distance: int

    def prefetch_map(self) -> None:
        self.heads.prefetch_map()
        self.tails.prefetch_map()

    def load(self, destination: Tir, barrier: Tir, corner: Sequence[Tir]) -> None:
        self.heads.load(destination, barrier, corner)
        self.tails.load(destination + self.distance, barrier, corner)


@dataclass(frozen=True)
class _PromotingLoop(MainLoop):
    """Tensor cores truncate their sums. Over a long one that bias would undo the gain, so each step starts from 0."""

    def multiply(self, into: Tir, x: Tir, weight: Tir) -> None:
        code, count = self.code, int(into.shape[0])
        sums = zeroed_accumulators(code, count)
        self.pin(sums)
        super().multiply(sums, x, weight)
        code.call("finish_wgmma<0>")
        self.pin(sums)
        with code.loop(count, "unrolled") as n:
            code.store(into, n, into[n] + sums[n])


class _Kernel(HopperKernel):
    main_loop = _PromotingLoop

    def __init__(self, step: WithTails, tiling: Tiling) -> None:
        self._tails = {step.gemm.x: step.x_tails, step.gemm.weight: step.weight_tails}
        super().__init__(step.gemm, tiling, step)

    def warp_specialization(self) -> tuple[int, tuple[int, int] | None]:
        return (128, (40, 232)) if self.tiling.consumers > 128 else (32, None)

    def loader(self, view: View, box: Sequence[int], steps: Sequence[int], moving: Sequence[bool]) -> Any:
        heads, tails = (
            BoxLoader(self.code, each, box, steps, moving, rounds=False) for each in (view, self._tails[view])
        )
        return _PairLoader(heads, tails, self.tiling.stage_bytes // 2)

    def instructions(self) -> list[Instruction]:
        """The small terms go first, where truncating the sum costs them least."""
        heads, half = super().instructions(), self.tiling.stage_bytes // 2
        of_x = (replace(each, x_offset=each.x_offset + half) for each in heads)
        return [*of_x, *(replace(each, weight_offset=each.weight_offset + half) for each in heads), *heads]


def generate(step: WithTails, config: Config, target: Target) -> GpuCode:
    return _Kernel(step, _Tiling(step.gemm, target, **config)).write()


def configs(step: Step, target: Target) -> list[Config]:
    if not target.has(Feature.WGMMA) or not isinstance(step, Contraction) or step.x.dtype != "float32" or step.tf32:
        return []
    _, gemms = as_gemms(step) if not (isinstance(step, Conv) and step.offsets) else ([], [])
    if len(gemms) != 1 or max(gemms[0].stride) > MAX_STRIDE or step.flops < _LEAST_FLOPS * target.cores:
        return []
    (gemm,) = gemms
    return tilings(gemm, target, _Tiling) if min(math.prod(gemm.pixels), gemm.columns) >= _LEAST_SIDE else []


def expand(step: Contraction, config: Config, target: Target) -> list[Step]:
    steps, (gemm,) = as_gemms(step)
    tails = []
    for view in (gemm.x, gemm.weight):
        tails.append(allocate("float32", view.shape, [*(d for d in view.order() if d != 4), 4]))
        tails[-1].buffer.role = Role.WEIGHT if view.buffer.static else Role.TEMPORARY
        steps.append(Loop(tails[-1], E.apply("tf32_tail", E.load(view))))
    return [*steps, Launch("hopper_exact", generate, WithTails(gemm, *tails), config)]


FAMILY = Family("hopper_exact", configs, expand, quick=3, priority=lambda step, target: VENDOR + 0.1)
