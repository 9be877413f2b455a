"""A large conv whose epilogue also takes the sums for the norm behind it, or for a batch norm's gradient, on Hopper.

Each warp sums two terms for each channel, over all of its tiles of an image or of the batch. For a norm they are the
results and their squares. In float32 that loses less than the 16-bit results' own rounding does.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from ....ir import expr as E
from ....ir.expr import Expr
from ....ir.steps import Launch, Loop, Step
from ....ir.target import Target
from ....ir.view import HALF_TYPES, Opaque, View, allocate
from ....ops.contraction import Conv
from ....ops.group import Group
from ....ops.group.statistics import STORED, BatchStatistics, NormStatistics
from ....ops.loop.stages import from_sums
from ...codegen.code import GpuCode, Tir, div, equal, extern, mod, select
from ...codegen.emitter import Tile, constant
from ...cuda.epilogue import Part, WarpEpilogue
from ...cuda.fast_math import with_fast_activations
from ...cuda.mma_sync import zeroed_accumulators
from ...family import Config, Family
from ...loops.gpu_sweep import second_stage
from ..implicit import Gemm, as_gemms
from . import conv3d, hopper
from .hopper import HopperKernel, WarpRows, Work
from .tiling import Tiling

_LEAST_BYTES = 2**16  # of the result, for each multiprocessor; a smaller one is read again from L2 in no time
_LEAST_BYTES_IN_TRAINING = 2**14  # there the fusion saves a launch too


@dataclass(frozen=True, eq=False)
class Summed(Step):
    gemm: Gemm
    sums: View  # (image, warp, term, channel)

    def outputs(self) -> list[View | Opaque]:
        return [*self.gemm.outputs(), self.sums]


class _Tiling(Tiling):
    """A persistent block keeps to its channels, so the blocks are a multiple of the tiles across."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.persistent and self.blocks > self.grid[4]:
            self.blocks -= self.blocks % self.grid[4]


def _warps(tiling: Tiling) -> int:
    """That work on any one channel."""
    return tiling.blocks // tiling.grid[4] * tiling.consumers // 32


class _SummingEpilogue(WarpEpilogue):
    """A thread has sums for 8 channels. The threads that share those deal them out among each other and add them up."""

    def __init__(self, kernel: _Summing, work: Work, rows: WarpRows) -> None:
        tiling = kernel.tiling
        super().__init__(kernel.code, kernel.gemm.epilogue, tiling.slices, tiling.columns, work.corner[4], rows.locate)
        self._kernel, self._work = kernel, work
        self._sums: list[Tir] = []
        self._abreast = self._chunk // 8  # threads to a row, and as many sums to a thread as there are threads to two
        self._kept = self._abreast // 2

    def _write(self, parts: list[Part], sums: Sequence[list[Tir]]) -> None:
        let, emitter, out, (value, *terms) = self._code.let, self._emitter, self._loop.out, self._loop.value.args
        for part, accumulators in zip(parts, sums, strict=True):
            part.tile.given[self._sum] = accumulators
            results = emitter.values(value, part.tile)
            self._store(part, results)
            stored = let(emitter.pack(results, out))
            part.tile.given[STORED] = [let(emitter.unpack(stored, out, 8, n)) for n in range(8)]
            addends = [addend for term in terms for addend in emitter.values(term, part.tile)]
            pairs = zip(self._sums or [constant(0, "float32")] * 16, addends, strict=True)
            self._sums = [let(select(part.valid, total + addend, total)) for total, addend in pairs]

    def _finish_columns(self, start: int) -> None:
        code, sums, distance = self._code, self._sums, 16
        while len(sums) > self._kept:
            is_low, half = code.let(equal(self._lane & distance, 0)), len(sums) // 2
            sums = [
                code.let(select(is_low, low, high) + extern("float32", "exchange", select(is_low, high, low), distance))
                for low, high in zip(sums[:half], sums[half:], strict=True)
            ]
            distance //= 2
        totals, first = self._kernel.totals, start // self._chunk * self._kept
        for n, total in enumerate(sums, first):
            code.store(totals, n, totals[n] + total)
        self._sums = []

    def finish(self, accumulators: Tir, scratch: Tir) -> None:
        super().finish(accumulators, scratch)
        code, kernel, tiling = self._code, self._kernel, self._kernel.tiling
        per_image, tile = tiling.tiles // kernel.sums.shape[0], code.block + self._work.number * tiling.blocks
        image = code.let(div(tile, per_image))
        with code.when(tile + tiling.blocks * tiling.teams >= (image + 1) * per_image):
            warp = code.let(div(code.block, tiling.grid[4]) * (tiling.consumers // 32) + div(code.thread, 32))
            within_eight = mod(div(self._lane, self._abreast) * self._kept, 8)
            for number, start in enumerate(range(0, tiling.columns, self._chunk)):
                channel = code.let(self._first_column + start + mod(self._lane, self._abreast) * 8 + within_eight)
                places = range(number * self._kept, (number + 1) * self._kept)
                with code.when(channel < kernel.gemm.columns):
                    tile = Tile([image, warp, code.let(div(self._lane, 16)), channel], (1, 1, 1, self._kept))
                    self._emitter.store(kernel.sums, tile, [code.let(kernel.totals[n]) for n in places])
                for n in places:
                    code.store(kernel.totals, n, 0.0)


class _Summing(HopperKernel):
    def __init__(self, step: Summed, tiling: Tiling) -> None:
        super().__init__(step.gemm, tiling, step)
        self.sums, self.totals = step.sums, zeroed_accumulators(self.code, tiling.columns // 16)

    def epilogue(self, work: Work, rows: WarpRows, team: Tir) -> WarpEpilogue:
        return _SummingEpilogue(self, work, rows)


class _SummingVolume(_Summing, conv3d.VolumeKernel):
    pass


def generate(step: Summed, config: Config, target: Target) -> GpuCode:
    kernel = _SummingVolume if isinstance(step.gemm, conv3d.VolumeGemm) else _Summing
    return kernel(step, _Tiling(step.gemm, target, **config)).write()


def _as_gemms(conv: Conv, steps: list[Step]) -> list[Gemm]:
    if conv.is_3d:
        return [gemm] if (gemm := conv3d.as_gemm(conv, steps)) else []
    copies, gemms = as_gemms(conv)
    steps += copies
    return gemms


def _suits(tiling: Tiling, images: int) -> bool:
    """Each warp must keep to its channels, and meet every image in tiles that hold no other."""
    gemm = tiling.gemm
    if tiling.split > 1 or tiling.trim or tiling.staging is None or gemm.epilogue.out.rank > 5:
        return False
    axis = next(d for d in range(4) if math.prod(gemm.epilogue.shape[: d + 1]) >= images)
    along_an_image = math.prod(gemm.epilogue.shape[: axis + 1]) // images
    are_apart = images == 1 or along_an_image % (1, *tiling.box)[axis] == 0
    return are_apart and tiling.blocks % tiling.grid[4] == 0 and tiling.tiles >= images * tiling.blocks * tiling.teams


@dataclass(frozen=True)
class _Demand:
    """What the conv's reader needs of it."""

    terms: Sequence[Expr]  # two
    images: int  # that are summed apart
    finish: Callable[[View], list[Step]]  # the rest of its work, given the sums


def _of_norm(out: View, loop: Loop) -> _Demand:
    return _Demand(
        (STORED, STORED * STORED),
        out.shape[0],
        lambda sums: [*map(with_fast_activations, from_sums(loop, out, sums) or ())],
    )


def _of_batch(found: BatchStatistics) -> _Demand | None:
    if len(found.terms) > 2:
        return None

    def finish(sums: View) -> list[Step]:
        return [second_stage(found.loops, {node: sums.select(2, n).select(0, 0) for n, node in enumerate(found.sums)})]

    return _Demand([*found.terms, E.const(0, "float32")][:2], 1, finish)


def _summing_conv(pair: Group) -> tuple[Conv, _Demand] | None:
    """Its epilogue's value is a tuple of the result and the terms, so that all go through its changes of axes."""
    conv, pattern = pair.parts[0], pair.pattern
    if not isinstance(conv, Conv) or conv.groups > 1 or conv.epilogue.out.dtype not in HALF_TYPES:
        return None
    epilogue, demand = conv.epilogue, None
    if isinstance(pattern, BatchStatistics):
        demand = _of_batch(pattern)
    elif isinstance(pattern, NormStatistics):
        demand = _of_norm(epilogue.out, pattern.norm)
    if demand is None:
        return None
    together = Expr("tuple", "float32", (epilogue.value, *demand.terms))
    return replace(conv, epilogue=replace(epilogue, value=together)), demand


def configs(step: Step, target: Target) -> list[Config]:
    if not isinstance(step, Group) or not (found := _summing_conv(step)):
        return []
    conv, demand = found
    least = _LEAST_BYTES_IN_TRAINING if isinstance(step.pattern, BatchStatistics) else _LEAST_BYTES
    if conv.epilogue.out.numel * conv.epilogue.out.itemsize < least * target.cores:
        return []
    offered = (conv3d if conv.is_3d else hopper).configs(conv, target)
    gemms = _as_gemms(conv, []) if offered else []
    return [each for each in offered if all(_suits(_Tiling(gemm, target, **each), demand.images) for gemm in gemms)]


def expand(pair: Group, config: Config, target: Target) -> list[Step]:
    found, steps = _summing_conv(pair), list[Step]()
    assert found is not None
    conv, demand = found
    gemms = _as_gemms(conv, steps)
    warps = [_warps(_Tiling(gemm, target, **config)) for gemm in gemms]
    sums = allocate("float32", (demand.images, sum(warps), 2, conv.columns))
    for number, gemm in enumerate(gemms):
        step = Summed(gemm, sums.narrow(1, sum(warps[:number]), warps[number]))
        steps.append(Launch("hopper_statistics", generate, step, config))
    return [*steps, *demand.finish(sums)]


FAMILY = Family("hopper_statistics", configs, expand, quick=3, tentative=True)
