"""The warps that add up a tile's partial sums and run its branch's loops, while the next tiles are multiplied."""

from __future__ import annotations

import math

from ...ir.view import ceil_div
from ...ops.projections import SUMS, UNIT, Branch
from ..codegen.code import GpuCode, Tir, div, every, lane, minimum, mod, vector_type
from ..codegen.emitter import Tile
from ..codegen.gpu_emitter import GpuEmitter
from ..cuda.pipeline import Pipeline
from ..family import power_of_two_above
from .layouts import TILE
from .loader import each_branch
from .tiling import SUMS_PITCH, StreamingTiling


def _totals(code: GpuCode, tiling: StreamingTiling, first: Tir, width: int) -> list[Tir]:
    """`width` neighbouring sums, over the warps that split the depth."""
    lanes, totals = min(width, 4), []
    for start in range(0, width, lanes):
        places = (first + warp * tiling.most_rows * SUMS_PITCH + start for warp in range(tiling.warps))
        parts = [code.let(code.shared.load(vector_type("float32", lanes), div(at, lanes))) for at in places]
        totals += [code.let(sum((lane(part, n) for part in parts[1:]), lane(parts[0], n))) for n in range(lanes)]
    return totals


def _finish_tile(
    code: GpuCode, tiling: StreamingTiling, branch: Branch, number: Tir, sums: Pipeline, index: Tir
) -> None:
    emitter, rows, across = GpuEmitter(code), tiling.op.rows, TILE // len(branch.sources)
    width = math.gcd(branch.shape[-1], UNIT, power_of_two_above(ceil_div(tiling.most_rows * across, 32)))
    vectors = across // width
    with code.loop(ceil_div(rows * vectors, 32)) as sweep:
        point = code.let(sweep * 32 + code.lane)
        row, within = code.let(minimum(div(point, vectors), rows - 1)), code.let(mod(point, vectors) * width)
        column = code.let(number * across + within)
        valid = every(rows * vectors % 32 == 0 or point < rows * vectors, column < branch.columns)
        columns = code.unravel(minimum(column, branch.columns - width), branch.shape)
        tiles = []
        for store in branch.stores:
            position = [*code.unravel(row, store.shape[: -len(branch.shape)]), *columns]
            tiles.append(Tile(position, (*[1] * (len(position) - 1), width)))
            emitter.start_loads(store.value, tiles[-1])  # their latency passes while the tile is still multiplied
        first = code.let(div(code.let(sums.consumer_wait(index).offset), 4) + row * SUMS_PITCH + within)
        given = {SUMS[n]: _totals(code, tiling, first + n * UNIT, width) for n in range(len(branch.sources))}
        with code.when(valid):
            for store, tile in zip(branch.stores, tiles, strict=True):
                tile.given.update(given)
                emitter.evaluate(store, tile)


def finish(code: GpuCode, tiling: StreamingTiling, sums: Pipeline, warp: Tir, first_tile: Tir, tiles: Tir) -> None:
    """Of the block's `tiles` tiles, each epilogue warp takes those that pass through its own stage."""
    with code.loop(div(tiles - warp + tiling.epilogue_warps - 1, tiling.epilogue_warps)) as count:
        index = code.let(count * tiling.epilogue_warps + warp)
        for branch, number in each_branch(code, tiling, code.let(first_tile + index)):
            _finish_tile(code, tiling, branch, number, sums, index)
        sums.consumer_release(index, sync_warp=True)
