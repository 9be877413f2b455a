"""What the tiled mma.sync templates share: a block's tile, its warps' tiles, and their epilogue."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable

from ....ir.size import highest
from ....ir.target import Target
from ....ir.view import Shape, round_up
from ...codegen.code import GpuCode, Tir, div, mod, select
from ...cuda.epilogue import Located, WarpTile, scratch_bytes
from ...cuda.schedulers import Work
from ...family import Config
from ..fusions import tile_epilogues
from ..implicit import Gemm
from ..tiles import Place, Tiling


def fitting_tiles(gemm: Gemm, tiles: Iterable[Shape]) -> list[Shape]:
    """Those that are not much wider than the output, and whose warps have the columns that the epilogue needs."""
    columns = round_up(highest(gemm.columns) * len(gemm.weights), 32)
    return [tile for tile in tiles if tile[1] < 2 * columns and tile[3] % gemm.column_unit == 0]


class ThreadblockTiling(Tiling):
    """`tile` is (rows, columns, a warp's rows, a warp's columns), with the columns of all weights together."""

    teams, persistent = 1, False

    def __init__(self, gemm: Gemm, target: Target, tile: Shape, halo: Shape = (), split: int = 1, **_: int) -> None:
        self.gemm, self._target, self._halo = gemm, target, halo
        self.rows, self.out_columns = tile[0], tile[1] // len(gemm.weights)
        self.warps = (tile[0] // tile[2], tile[1] // tile[3])
        self.cut(tuple(halo))
        self.blocks = self.tiles * split
        self.warp_scratch = scratch_bytes(gemm.epilogue, self.out_columns // self.warps[1])
        self.scratch, self.is_staged = self.warp_scratch * math.prod(self.warps), self.warp_scratch > 0

    def is_valid(self) -> bool:
        """A halo needs a box whose sides are powers of two, which pooling's are not."""
        fits = self.scratch + self.kept_bytes <= self._target.shared_memory
        return fits and not (self._halo and self.gemm.pooling) and super().is_valid()


class Threadblock:
    """A stage holds one weight's `out_columns` rows after the other's. With split-K, the output's first axis is the
    part."""

    tiling_kind: Callable[..., ThreadblockTiling] = ThreadblockTiling

    def __init__(self, gemm: Gemm, config: Config, target: Target, stage_bytes: int, min_blocks: int) -> None:
        self.gemm, self.vectors, self.stages = gemm, config["vectors"], config["stages"]
        self.rows, self.columns, self.warp_rows, self.warp_columns = config["tile"]
        self.out_columns, self.warp_out_columns = (n // len(gemm.weights) for n in (self.columns, self.warp_columns))
        tiling = self.tiling = self.tiling_kind(gemm, target, **config)
        code = self.code = GpuCode(gemm, tiling.blocks, 32 * math.prod(tiling.warps), min_blocks=min_blocks)
        code.reserve_shared(tiling.scratch)
        self._epilogues = tile_epilogues(code, tiling)
        code.reserve_shared(max(stage_bytes - code.shared_bytes, 0))  # the stages overlay the epilogue's memory
        self._place_block(config.get("split", 1))
        down, across = code.unravel(code.warp, tiling.warps)
        self.warp_row, self.warp_column = code.let(down * self.warp_rows), code.let(across * self.warp_out_columns)
        # Where each 16 columns of the warp's accumulators lie among a stage's weights, from `warp_column` on.
        lefts = range(0, self.warp_out_columns, 16)
        self.weight_rows = [first + left for first in range(0, self.columns, self.out_columns) for left in lefts]

    def _place_block(self, split: int) -> None:
        code, tiling = self.code, self.tiling
        grid = (self.gemm.groups, math.prod(tiling.grid[1:4]), tiling.grid[4], split)
        self.group, self.row_tile, column_tile, self.part = code.unravel(code.block, grid)
        axes = zip(code.unravel(self.row_tile, tiling.grid[1:4]), tiling.pitch, tiling.origin, strict=False)
        self.corner = [code.let(at * pitch + first) for at, pitch, first in axes]  # of its box, if it has one
        self.first_column = code.let(column_tile * self.out_columns)

    def pixel(self, row: Tir) -> Located:
        """The (image, y, x) of one of the tile's rows, clamped to the output."""
        if self.tiling.box:
            pixel, valid = self.tiling.locate(self.code, self.corner, row)
            return [select(valid, at, 0) for at in pixel], valid
        flat, pixels = self.code.let(self.row_tile * self.rows + row), math.prod(self.gemm.pixels)
        valid = pixels % self.rows == 0 or self.code.let(flat < pixels)
        return self.code.unravel(select(valid, flat, 0), self.gemm.pixels), valid

    def ldmatrix_places(self, first_weight_row: int) -> tuple[tuple[Tir, Tir], tuple[Tir, Tir]]:
        """The row of a stage and the vector that this lane names, for the warp's first fragments of x and weight."""
        lane = self.code.lane
        weight_row = first_weight_row + self.warp_column + mod(lane, 8) + div(lane, 16) * 8
        return (self.warp_row + mod(lane, 16), div(lane, 16)), (weight_row, mod(div(lane, 8), 2))

    def zeroed_accumulators(self) -> Tir:
        return self.code.filled(self.warp_rows * self.warp_columns // 32, 0, self.gemm.mma.accumulator)

    def finish(self, accumulators: Tir) -> GpuCode:
        code = self.code
        code.call("cp_async_wait<0>")
        code.call("sync_block")  # the stages become the epilogue's scratch

        def tile_row(block: int, row: Tir) -> Tir:
            return self.warp_row + block * 16 + row

        def locate_row(block: int, row: Tir) -> Located:
            pixel, valid = self.pixel(tile_row(block, row))
            return [self.group + self.part, *pixel], valid

        first_column = code.let(self.first_column + self.warp_column)
        place = (self.warp_rows // 16, self.warp_out_columns, first_column, locate_row)
        tile = WarpTile(
            *place, self.out_columns, len(self.gemm.weights), code.let(code.warp * self.tiling.warp_scratch)
        )
        work = Work(0, [self.group, *self.corner, self.first_column], 1, 0)
        self._epilogues(tile, Place(work, tile_row)).finish(accumulators)
        return code
