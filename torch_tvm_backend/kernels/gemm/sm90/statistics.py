"""A large conv whose epilogue also takes the sums for the norm behind it, or for a batch norm's gradient, on Hopper.

Each warp sums two terms for each channel, over all of its tiles of an image or of the batch. For a norm they are the
results and their squares. In float32 that loses less than the 16-bit results' own rounding does.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from ....ir import expr as E
from ....ir.expr import Expr
from ....ir.size import hint, smallest, surely_le
from ....ir.steps import Launch, Step
from ....ir.target import Target
from ....ir.view import HALF_TYPES, allocate
from ....ops.contraction import Conv
from ....ops.group import Group, Pattern, pattern_of
from ....ops.group.statistics import STORED, BatchStatistics, NormStatistics
from ....ops.loop.stages import from_sums
from ...codegen.code import GpuCode, Tir, div, equal, extern, mod, select
from ...codegen.emitter import Tile, constant
from ...cuda.epilogue import Fragment, StagedEpilogue
from ...cuda.fast_math import with_fast_activations
from ...cuda.schedulers import Work
from ...cuda.warp_specialized import Consumer
from ...family import Config, Family
from ...loops.gpu_sweep import second_stage
from ..implicit import Gemm, as_gemms
from . import conv3d, hopper
from .hopper import ConvKernel, ConvLoader
from .tiling import ConvTiling

_LEAST_BYTES = 2**16  # of the result, for each multiprocessor; a smaller one is read again from L2 in no time
_LEAST_BYTES_IN_TRAINING = 2**14  # there the fusion saves a launch too


class _Tiling(ConvTiling):
    """A persistent block keeps to its channels, so the blocks are a multiple of the tiles across."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.persistent and self.slots > (across := self.grid[4]):
            self.blocks = across * smallest(self.tiles // across, self.slots // across)
        self.warps_per_channel = self.blocks // self.grid[4] * self.consumers // 32


class _StatisticsEpilogue(StagedEpilogue):
    """A thread has two sums for each of 8 channels. The lanes with the same channels reduce-scatter them."""

    def __init__(self, kernel: ConvKernel, totals: Tir, work: Work, consumer: Consumer) -> None:
        """`totals` are the registers that carry the warp's sums from tile to tile, until they are stored."""
        super().__init__(kernel.code, kernel.gemm.epilogues, kernel.warp_tile(work, consumer))
        self._tiling, self._totals, self._work = kernel.tiling, totals, work
        self._partials: list[Tir] = []
        self._across = self._chunk // 8  # lanes to a row
        self._kept = self._across // 2  # sums of a chunk that each lane ends up with

    def _write(self, fragment: Fragment) -> None:
        let, emitter, (loop,), tile = self._code.let, self._emitter, self._loops, fragment.tile
        value, *terms = loop.value.args
        self._store(loop, fragment, results := emitter.values(value, tile))
        stored = let(emitter.pack(results, loop.out))
        tile.given[STORED] = [let(emitter.unpack(stored, loop.out, 8, n)) for n in range(8)]
        addends = [addend for term in terms for addend in emitter.values(term, tile)]
        pairs = zip(self._partials or [constant(0, "float32")] * 16, addends, strict=True)
        self._partials = [let(select(fragment.valid, total + addend, total)) for total, addend in pairs]

    def _finish_piece(self, accumulators: Tir, number: int) -> None:
        super()._finish_piece(accumulators, number)
        if (number + 1) % self._tile.slices:
            return
        code, sums, distance, self._partials = self._code, self._partials, 16, []
        while len(sums) > self._kept:
            is_low, half = code.let(equal(self._lane & distance, 0)), len(sums) // 2
            sums = [
                code.let(
                    select(is_low, low, high) + extern("float32", "shuffle_xor", select(is_low, high, low), distance)
                )
                for low, high in zip(sums[:half], sums[half:], strict=True)
            ]
            distance //= 2
        for n, total in enumerate(sums, number // self._tile.slices * self._kept):
            code.store(self._totals, n, self._totals[n] + total)

    def finish(self, accumulators: Tir) -> None:
        super().finish(accumulators)
        code, tiling, out = self._code, self._tiling, self._tiling.gemm.statistics
        assert out is not None
        per_image, tile = tiling.tiles // out.shape[0], code.block + self._work.number * tiling.blocks
        image = code.let(div(tile, per_image))
        with code.when(tile + tiling.blocks * tiling.teams >= (image + 1) * per_image):  # the warp's last in the image
            warp = code.let(div(code.block, tiling.grid[4]) * (tiling.consumers // 32) + code.warp)
            within_eight = mod(div(self._lane, self._across) * self._kept, 8)
            for number, start in enumerate(range(0, tiling.columns, self._chunk)):
                channel = code.let(self._tile.first_column + start + mod(self._lane, self._across) * 8 + within_eight)
                places = range(number * self._kept, (number + 1) * self._kept)
                with code.when(channel < tiling.gemm.columns):
                    tile = Tile([image, warp, code.let(div(self._lane, 16)), channel], (1, 1, 1, self._kept))
                    self._emitter.store(out, tile, [code.let(self._totals[n]) for n in places])
                for n in places:
                    code.store(self._totals, n, 0.0)


def generate(gemm: Gemm, config: Config, target: Target) -> GpuCode:
    kernel = ConvKernel(_Tiling(gemm, target, **config))
    loader = conv3d.VolumeLoader if isinstance(gemm, conv3d.VolumeGemm) else ConvLoader
    totals = kernel.code.filled(kernel.tiling.columns // 16)
    return kernel.write(loader(kernel), epilogue=partial(_StatisticsEpilogue, kernel, totals))


def _suits(tiling: ConvTiling, images: int) -> bool:
    """Each warp must keep to its channels, and meet every image in tiles that hold no other."""
    gemm = tiling.gemm
    if tiling.split > 1 or tiling.trim or not tiling.is_staged or gemm.epilogue.out.rank > 5:
        return False
    axis = next(d for d in range(4) if surely_le(images, math.prod(gemm.epilogue.shape[: d + 1])))
    along_an_image = math.prod(gemm.epilogue.shape[: axis + 1]) // images
    are_separate = images == 1 or along_an_image % (1, *tiling.box)[axis] == 0
    meets_all = images == tiling.teams == 1 or surely_le(tiling.blocks * tiling.teams, tiling.tiles // images)
    return are_separate and tiling.blocks % tiling.grid[4] == 0 and meets_all


def _summing_gemms(conv: Conv, pattern: Pattern, steps: list[Step]) -> tuple[Sequence[Gemm], int]:
    """With how many images have sums of their own. An epilogue's value is a tuple of the result and the two terms, so
    that all go through its changes of axes."""
    if isinstance(pattern, BatchStatistics):
        terms, images = [*pattern.terms, E.const(0, "float32")][:2], 1
    else:
        terms, images = [STORED, STORED * STORED], conv.epilogue.shape[0]
    conv = replace(conv, epilogue=replace(conv.epilogue, value=Expr("tuple", "float32", (conv.epilogue.value, *terms))))
    return (conv3d.as_gemms if conv.is_3d else as_gemms)(conv, steps), images


def configs(pair: Group, target: Target) -> list[Config]:
    batch = pattern_of(pair, BatchStatistics)
    if not (len(batch.terms) <= 2 if batch else pattern_of(pair, NormStatistics)):
        return []
    if not isinstance(conv := pair.parts[0], Conv) or conv.groups > 1 or conv.epilogue.out.dtype not in HALF_TYPES:
        return []
    least = _LEAST_BYTES_IN_TRAINING if batch else _LEAST_BYTES
    if hint(conv.epilogue.out.numel) * conv.epilogue.out.itemsize < least * target.cores:
        return []
    gemms, images = _summing_gemms(conv, pair.pattern, [])
    offered = (conv3d if conv.is_3d else hopper).configs(conv, target)
    return [each for each in offered if all(_suits(_Tiling(gemm, target, **each), images) for gemm in gemms)]


def expand(pair: Group, config: Config, target: Target) -> list[Step]:
    conv, pattern, steps = pair.parts[0], pair.pattern, list[Step]()
    assert isinstance(conv, Conv)
    gemms, images = _summing_gemms(conv, pattern, steps)
    warps = [_Tiling(gemm, target, **config).warps_per_channel for gemm in gemms]
    sums = allocate("float32", (images, sum(warps), 2, conv.columns))
    for number, gemm in enumerate(gemms):
        own = sums.narrow(1, sum(warps[:number]), warps[number])
        steps.append(Launch("hopper_statistics", generate, replace(gemm, statistics=own), config))
    if isinstance(pattern, BatchStatistics):
        totals = {node: sums.select(2, n).select(0, 0) for n, node in enumerate(pattern.sums)}
        return [*steps, second_stage(pattern.loops, totals)]
    assert isinstance(pattern, NormStatistics)
    return [*steps, *map(with_fast_activations, from_sums(pattern.norm, conv.epilogue.out, sums) or ())]


FAMILY = Family("hopper_statistics", configs, expand, quick=3, tentative=True)
