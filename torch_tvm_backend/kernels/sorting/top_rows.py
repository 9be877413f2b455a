"""Top-k of short rows on the GPU. A warp takes a row, and draws its first key k times."""

from __future__ import annotations

import functools

from tvm import tirx

from ...ir import expr as E
from ...ir.steps import Launch, Loop, Step
from ...ir.target import Target
from ...ir.view import ceil_div
from ...ops.sort import Sort
from ...ops.sort.top_rows import TopRows, has_short_rows
from ..codegen.code import GpuCode, Tir, convert, equal, extern, select
from ..codegen.emitter import Tile, identity
from ..codegen.gpu_emitter import GpuEmitter
from ..family import Config, Family
from ..loops import stores_rows
from .keys import Order, bits_at, keys_along, store_bits

_WARPS = 4


def _columns(code: GpuCode, length: int) -> list[Tir]:
    return [code.let(code.lane + start) for start in range(0, length, 32)]


def _run_loop(code: GpuCode, loop: Loop, row: Tir) -> None:
    emitter, length, totals = GpuEmitter(code), loop.shape[1], dict[E.Expr, list[Tir]]()
    tiles = [(Tile([row, code.let(tirx.min(at, length - 1))], (1, 1), totals), at) for at in _columns(code, length)]
    for node in E.reductions(loop.value):
        terms = (select(at < length, emitter.values(node.args[0], tile)[0], identity(node)) for tile, at in tiles)
        totals[node] = [
            emitter.warp_reduce(node, code.let(functools.reduce(functools.partial(emitter.combine, node), terms)), 32)
        ]
    for tile, at in tiles:
        values = emitter.values(loop.value, tile)
        with code.when(at < (length if stores_rows(loop) or not loop.reduced else 1)):
            emitter.store(loop.out, tile, values)


def _draw(code: GpuCode, sort: Sort, row: Tir) -> None:
    """A key that was drawn becomes the last one, at a position beyond all others."""
    order, kept, columns = Order(sort.x.dtype, sort.descending), sort.values.shape[1], _columns(code, sort.x.shape[1])
    keys, positions, own = (code.registers("uint32", n) for n in (len(columns), len(columns), 2))
    items, nowhere = range(len(columns)), convert(2**32 - 1, "uint32")
    for item, key in enumerate(keys_along(code, order, sort.x, row, columns)):
        code.store(keys, item, key)
        code.store(positions, item, convert(columns[item], "uint32"))

    def least(values: list[Tir]) -> Tir:
        return code.let(extern("uint32", "warp_min", functools.reduce(tirx.min, values)))

    with code.loop(kept) as rank:
        key = least([keys[item] for item in items])
        position = least([select(tirx.EQ(keys[item], key), positions[item], nowhere) for item in items])
        with code.when(equal(code.lane, rank)):
            code.store(own, 0, key)
            code.store(own, 1, position)
        for item in items:
            with code.when(tirx.EQ(positions[item], position)):
                code.store(keys, item, order.last)
                code.store(positions, item, nowhere)
    with code.when(code.lane < kept):
        store_bits(code, sort.values, order.stored(code, own[0], bits_at(code, sort.x, row, own[1])), row, code.lane)
        store_bits(code, sort.indices, own[1], row, code.lane)


def generate(step: Sort | TopRows, config: Config, target: Target) -> GpuCode:
    rows = next(part for part in step.members if isinstance(part, Sort)).x.shape[0]
    code = GpuCode(step, ceil_div(rows, _WARPS), _WARPS * 32)
    row = code.let(convert(code.block, code.index_type) * _WARPS + code.warp)
    code.grid_dependency_sync()
    with code.when(row < rows):
        for part in step.members:
            if isinstance(part, Sort):
                _draw(code, part, row)
            elif isinstance(part, Loop):
                _run_loop(code, part, row)
            code.call("sync_warp")
    return code


def configs(step: Step, target: Target) -> list[Config]:
    return [{}] if target.is_gpu and (isinstance(step, TopRows) or has_short_rows(step)) else []


def expand(step: Sort | TopRows, config: Config, target: Target) -> list[Step]:
    return [Launch("top_rows", generate, step, config)]


FAMILY = Family("top_rows", configs, expand, quick=1)
