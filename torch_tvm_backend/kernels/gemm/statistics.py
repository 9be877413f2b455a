"""The epilogue that also takes the sums for the norm behind a conv, or for a batch norm's gradient.

Each warp sums two terms for each channel, over all of its tiles of an image or of the batch. For a norm they are the
results and their squares. In float32 that loses less than the 16-bit results' own rounding does.
"""

from __future__ import annotations

import math
from typing import Any

from ...ir.size import surely_le
from ...ops.group.statistics import STORED
from ..codegen.code import GpuCode, Tir, div, equal, extern, mod, select
from ..codegen.emitter import Tile, constant
from ..cuda.epilogue import Epilogue, Fragment, StagedEpilogue
from ..cuda.register_epilogue import RegisterEpilogue
from ..cuda.schedulers import Work
from .tiles import Tiling


def _images(tiling: Tiling) -> int:
    """That have sums of their own."""
    assert tiling.gemm.statistics is not None
    return tiling.gemm.statistics.shape[0]


def can_sum(tiling: Tiling) -> bool:
    """A tile must hold only one image. A warp with several tiles must keep to its channels, and meet every image."""
    out, images = tiling.gemm.epilogue.out, _images(tiling)
    if not tiling.suits_reader() or out.rank > 5 or tiling.blocks % tiling.grid[4]:
        return False
    axis = next(d for d in range(4) if surely_le(images, math.prod(out.shape[: d + 1]))) if tiling.box else 3
    side = (1, *tiling.box)[axis] if tiling.box else tiling.rows
    are_separate = images == 1 or math.prod(out.shape[: axis + 1]) // images % side == 0
    meets_all = images == tiling.teams == 1 or surely_le(tiling.blocks * tiling.teams, tiling.tiles // images)
    return are_separate and (meets_all or not tiling.persistent)


def parts_per_image(tiling: Tiling) -> int:
    """The warps that store sums for each of its channels."""
    blocks = tiling.blocks if tiling.persistent else tiling.tiles // _images(tiling)
    return blocks // tiling.grid[4] * tiling.warps[0] * tiling.teams


def zeroed_totals(code: GpuCode, tiling: Tiling) -> Tir:
    """The registers that carry a warp's sums from tile to tile, until they are stored."""
    return code.filled(tiling.out_columns // tiling.warps[1] // 16)


class _Statistics(Epilogue):
    """A thread has two sums for each of 8 channels. The lanes with the same channels reduce-scatter them."""

    def __init__(self, tiling: Tiling, totals: Tir, work: Work, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._tiling, self._totals, self._work = tiling, totals, work
        self._partials: list[Tir] = []
        self._written = 0  # fragments, which come one chunk of columns after another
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
        self._written += 1
        chunks, rest = divmod(self._written, self._tile.slices * self._across // 2)
        if not rest:
            self._add_to_totals(chunks - 1)

    def _add_to_totals(self, chunk: int) -> None:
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
        for n, total in enumerate(sums, chunk * self._kept):
            code.store(self._totals, n, self._totals[n] + total)

    def finish(self, accumulators: Tir) -> None:
        super().finish(accumulators)
        code, tiling, out = self._code, self._tiling, self._tiling.gemm.statistics
        assert out is not None
        per_image, tile = tiling.tiles // out.shape[0], code.block + self._work.number * tiling.blocks
        image = code.let(div(tile, per_image))
        with code.when(tile + tiling.blocks * tiling.teams >= (image + 1) * per_image):  # the warp's last in the image
            block = code.block if tiling.persistent or out.shape[0] == 1 else code.block - image * per_image
            down, across = tiling.warps
            part = code.let(div(block, tiling.grid[4]) * (down * tiling.teams) + div(code.warp, across))
            within_eight = mod(div(self._lane, self._across) * self._kept, 8)
            for number, start in enumerate(range(0, self._tile.columns, self._chunk)):
                channel = code.let(self._tile.first_column + start + mod(self._lane, self._across) * 8 + within_eight)
                places = range(number * self._kept, (number + 1) * self._kept)
                with code.when(channel < tiling.gemm.columns):
                    tile = Tile([image, part, code.let(div(self._lane, 16)), channel], (1, 1, 1, self._kept))
                    self._emitter.store(out, tile, [code.let(self._totals[n]) for n in places])
                for n in places:
                    code.store(self._totals, n, 0.0)


class StagedStatistics(_Statistics, StagedEpilogue):
    """For accumulators in the plain MMA layout."""


class RegisterStatistics(_Statistics, RegisterEpilogue):
    """For weights that were loaded in runs of 8."""
