"""The warps that add up a tile's partial sums and run its branch's loops, while the next tiles are multiplied."""

from __future__ import annotations

import math

from ...ir.view import ceil_div
from ...ops.projections import SUMS, UNIT, Branch
from ..codegen.code import GpuCode, Tir, div, every, lane, mod, vector_type
from ..codegen.emitter import Tile
from ..codegen.gpu_emitter import GpuEmitter
from ..family import power_of_two_above
from .layouts import TILE
from .loader import at_most, each_branch
from .ring import Ring
from .tiling import SUMS_PITCH, Plan


def _totals(code: GpuCode, plan: Plan, first: Tir, width: int) -> list[Tir]:
    """`width` neighbouring sums, over the warps that split the depth."""
    lanes, totals = min(width, 4), []
    for start in range(0, width, lanes):
        places = (first + warp * plan.op.rows * SUMS_PITCH + start for warp in range(plan.warps))
        parts = [code.let(code.shared.load(vector_type("float32", lanes), div(at, lanes))) for at in places]
        totals += [code.let(sum((lane(part, n) for part in parts[1:]), lane(parts[0], n))) for n in range(lanes)]
    return totals


def _finish_tile(code: GpuCode, plan: Plan, branch: Branch, number: Tir, sums: Ring, turn: Tir) -> None:
    emitter, rows, across = GpuEmitter(code), plan.op.rows, TILE // len(branch.sources)
    width = math.gcd(branch.shape[-1], UNIT, power_of_two_above(ceil_div(rows * across, 32)))
    vectors = across // width
    with code.loop(ceil_div(rows * vectors, 32)) as sweep:
        point = code.let(sweep * 32 + mod(code.thread, 32))
        row, within = code.let(at_most(div(point, vectors), rows - 1)), code.let(mod(point, vectors) * width)
        column = code.let(number * across + within)
        valid = every(rows * vectors % 32 == 0 or point < rows * vectors, column < branch.columns)
        columns = code.unravel(at_most(column, branch.columns - width), branch.shape)
        tiles = []
        for store in branch.stores:
            position = [*code.unravel(row, store.shape[: -len(branch.shape)]), *columns]
            tiles.append(Tile(position, (*[1] * (len(position) - 1), width)))
            emitter.start_loads(store.value, tiles[-1])  # their latency passes while the tile is still multiplied
        first = code.let(div(sums.await_filled(turn), 4) + row * SUMS_PITCH + within)
        given = {SUMS[n]: _totals(code, plan, first + n * UNIT, width) for n in range(len(branch.sources))}
        with code.when(valid):
            for store, tile in zip(branch.stores, tiles, strict=True):
                tile.given.update(given)
                emitter.store(store.out, tile, emitter.values(store.value, tile))


def finish(code: GpuCode, plan: Plan, sums: Ring, finisher: Tir, first_tile: Tir, tiles: Tir) -> None:
    """Of the block's `tiles` tiles, each finisher takes those that pass through its own slot."""
    with code.loop(div(tiles - finisher + plan.finishers - 1, plan.finishers)) as count:
        turn = code.let(count * plan.finishers + finisher)
        for branch, number in each_branch(code, plan, code.let(first_tile + turn)):
            _finish_tile(code, plan, branch, number, sums, turn)
        sums.warp_has_read(turn)
