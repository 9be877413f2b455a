"""A large conv whose epilogue also takes the statistics for the group or instance norm behind it, on Hopper.

Each warp sums its results and their squares for each channel, over all of its tiles of an image. In float32 that loses
less than the 16-bit results' own rounding does.
"""

from __future__ import annotations

import math
from dataclasses import dataclass

from ...ir import domain
from ...ir.fused import Tentative
from ...ir.stages import from_sums
from ...ir.steps import Conv, Launch, Loop, Step
from ...ir.target import Target
from ...ir.view import HALF_TYPES, Opaque, View, allocate
from ..codegen.code import GpuCode, Tir, div, equal, extern, mod, select
from ..codegen.emitter import Tile, constant
from ..family import Config, Family
from . import hopper, hopper_volume
from .activations import with_fast_activations
from .epilogue import Part, WarpEpilogue
from .hopper import HopperKernel, WarpRows, Work
from .hopper_tiling import Tiling
from .implicit import Gemm, as_gemms
from .warp_mma import zeroed_accumulators

_LEAST_BYTES = 2**16  # of the result, for each multiprocessor; a smaller one is read again from L2 in no time


@dataclass(frozen=True, eq=False)
class Summed(Step):
    gemm: Gemm
    sums: View  # (image, warp, results or squares, channel)

    def outputs(self) -> list[View | Opaque]:
        return [*self.gemm.outputs(), self.sums]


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

    def _store(self, part: Part, results: list[Tir]) -> None:
        super()._store(part, results)
        let, out, zero = self._code.let, self._loop.out, constant(0, "float32")
        stored = let(self._emitter.pack(results, out))
        values = [let(select(part.valid, self._emitter.unpack(stored, out, 8, n), zero)) for n in range(8)]
        before = self._sums or [zero] * 16
        self._sums = [let(total + value) for total, value in zip(before[:8], values, strict=True)]
        self._sums += [
            let(self._emitter.fma(value, value, total)) for total, value in zip(before[8:], values, strict=True)
        ]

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


class _SummingVolume(_Summing, hopper_volume.VolumeKernel):
    pass


def generate(step: Summed, config: Config, target: Target) -> GpuCode:
    kernel = _SummingVolume if isinstance(step.gemm, hopper_volume.VolumeGemm) else _Summing
    return kernel(step, Tiling(step.gemm, target, **config)).write()


def _as_gemms(conv: Conv, steps: list[Step]) -> list[Gemm]:
    if conv.is_3d:
        return [gemm] if (gemm := hopper_volume.as_gemm(conv, steps)) else []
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


def _norm(conv: Conv, reader: Step, sums: View) -> list[Loop] | None:
    return from_sums(domain.simplify(reader), conv.epilogue.out, sums) if isinstance(reader, Loop) else None


def configs(step: Step, target: Target) -> list[Config]:
    conv, reader = step.parts if isinstance(step, Tentative) else (None, None)
    if not isinstance(conv, Conv) or conv.groups > 1 or not isinstance(reader, Loop) or not reader.reduced:
        return []
    out = conv.epilogue.out
    if out.dtype not in HALF_TYPES or out.numel * out.itemsize < _LEAST_BYTES * target.cores:
        return []
    if _norm(conv, reader, allocate("float32", (out.shape[0], 2, 2, conv.columns))) is None:
        return []
    offered = (hopper_volume if conv.is_3d else hopper).configs(conv, target)
    gemms = _as_gemms(conv, []) if offered else []
    return [each for each in offered if all(_suits(Tiling(gemm, target, **each), out.shape[0]) for gemm in gemms)]


def expand(pair: Tentative, config: Config, target: Target) -> list[Step]:
    (conv, reader), steps = pair.parts, list[Step]()
    assert isinstance(conv, Conv)
    gemms = _as_gemms(conv, steps)
    warps = [_warps(Tiling(gemm, target, **config)) for gemm in gemms]
    sums = allocate("float32", (conv.x.shape[0], sum(warps), 2, conv.columns))
    for number, gemm in enumerate(gemms):
        step = Summed(gemm, sums.narrow(1, sum(warps[:number]), warps[number]))
        steps.append(Launch("hopper_statistics", generate, step, config))
    return [*steps, *map(with_fast_activations, _norm(conv, reader, sums) or ())]


FAMILY = Family("hopper_statistics", configs, expand, quick=3, tentative=True)
