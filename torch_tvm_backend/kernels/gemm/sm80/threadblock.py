"""What the tiled mma.sync templates share: a block's tile, its warps' tiles, and their epilogue."""

from __future__ import annotations

import math
from collections.abc import Iterable

from ....ir.size import highest
from ....ir.view import Shape, ceil_div, round_up
from ...codegen.code import GpuCode, Tir, div, mod, select
from ...cuda.epilogue import Located, WarpTile, scratch_bytes
from ...family import Config
from ..fusions import gemm_epilogue
from ..implicit import Gemm


def fitting_tiles(gemm: Gemm, tiles: Iterable[Shape]) -> list[Shape]:
    """Those that are not much wider than the output, and whose warps have the columns that the epilogue needs."""
    columns = round_up(highest(gemm.columns) * len(gemm.weights), 32)
    return [tile for tile in tiles if tile[1] < 2 * columns and tile[3] % gemm.column_unit == 0]


class Threadblock:
    """A config's "tile" is (rows, columns, a warp's rows, a warp's columns), with the columns of all weights together.

    A stage holds one weight's `out_columns` rows after the other's. With split-K, the output's first axis is the part.
    """

    def __init__(self, gemm: Gemm, config: Config, stage_bytes: int, row_tiles: int | None, min_blocks: int) -> None:
        self.gemm, self.vectors, self.stages = gemm, config["vectors"], config["stages"]
        self.rows, self.columns, self.warp_rows, self.warp_columns = config["tile"]
        self.out_columns, self.warp_out_columns = (n // len(gemm.weights) for n in (self.columns, self.warp_columns))
        row_tiles = ceil_div(math.prod(gemm.pixels), self.rows) if row_tiles is None else row_tiles
        grid = (gemm.groups, row_tiles, ceil_div(gemm.columns, self.out_columns), config.get("split", 1))
        warps = (self.rows // self.warp_rows, self.columns // self.warp_columns)
        code = self.code = GpuCode(gemm, math.prod(grid), 32 * math.prod(warps), min_blocks=min_blocks)
        self._warp_scratch = scratch_bytes(gemm.epilogue, self.warp_out_columns)
        code.reserve_shared(max(stage_bytes, self._warp_scratch * math.prod(warps)))
        self.group, self.row_tile, column_tile, self.part = code.unravel(code.block, grid)
        self.first_column, (down, across) = code.let(column_tile * self.out_columns), code.unravel(code.warp, warps)
        self.warp_row, self.warp_column = code.let(down * self.warp_rows), code.let(across * self.warp_out_columns)
        # Where each 16 columns of the warp's accumulators lie among a stage's weights, from `warp_column` on.
        lefts = range(0, self.warp_out_columns, 16)
        self.weight_rows = [first + left for first in range(0, self.columns, self.out_columns) for left in lefts]

    def pixel(self, row: Tir) -> Located:
        """The (image, y, x) of one of the tile's rows, which are a run of output pixels."""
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

        def locate_row(block: int, row: Tir) -> Located:
            pixel, valid = self.pixel(self.warp_row + block * 16 + row)
            return [self.group + self.part, *pixel], valid

        first_column = code.let(self.first_column + self.warp_column)
        place = (self.warp_rows // 16, self.warp_out_columns, first_column, locate_row)
        tile = WarpTile(*place, self.out_columns, len(self.gemm.weights), code.let(code.warp * self._warp_scratch))
        gemm_epilogue(code, self.gemm, tile).finish(accumulators)
        return code
