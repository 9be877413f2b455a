"""Tables that spare a pass the reading of a mask, which lies the wrong way round for it. Layers share them."""

from __future__ import annotations

from dataclasses import replace

from ....ir import expr as E
from ....ir.expr import Expr
from ....ir.steps import Loop
from ....ir.view import Shape, View, allocate, ceil_div
from ....ops.attention.blocks import read_list
from .tiling import MaskTables, Tiling

# A tile's flags: some score in it is seen; an edge or the band cuts it; the ranges of keys or `visible` hide a part of
# it; the mask's own values must be added.
_LIVE, CUT, PARTIAL, WEIGHED = 1, 2, 4, 8


def _key_range(ranges: View, shape: Shape, query: Expr) -> tuple[Expr, Expr, Expr]:
    """The fields of a `KeyRange`. A query after the last stands for that."""
    if ranges.strides[2]:
        packed = read_list(ranges, shape, E.apply("min", query, ranges.shape[2] - 1))
    else:
        packed = read_list(ranges.select(2, 0), shape)
    low = E.cast(packed, "int32")
    return E.apply("shift_right", low, 1), E.cast(E.apply("shift_right", packed, 32), "int32"), (low & 1) > 0


def _kinds(ranges: View, tiling: Tiling, table: Shape) -> Loop:
    axes = (3, tiling.columns), (2, tiling.rows)
    (query_axis, queries), (key_axis, keys) = axes if tiling.over_keys else axes[::-1]
    shape, left = (*table, queries), E.position(key_axis, 5, keys)
    start, end, needs_mask = _key_range(ranges, shape, E.position(query_axis, 5, queries) + E.position(4, 5))
    right = E.apply("min", left + keys, tiling.op.forward.scores[3])
    live = (start < right) & (end > left)
    flags = {_LIVE: live, PARTIAL: (start > left) | (end < right), WEIGHED: needs_mask & live}
    first, *rest = (E.reduce("amax", E.cast(holds, "int32")) * flag for flag, holds in flags.items())
    return Loop(allocate("int32", table).unsqueeze(4).expand(shape), sum(rest, first), (4,))


def _spans(kinds: View) -> Loop:
    live, column = (E.load(kinds) & _LIVE) > 0, E.position(3, 4)
    first, end = E.reduce("amin", E.where(live, column, kinds.shape[3])), E.reduce("amax", E.where(live, column + 1, 0))
    out = allocate("int64", kinds.shape[:3]).unsqueeze(3).expand(kinds.shape)
    return Loop(out, E.cast(end, "int64") * 2**32 + E.cast(first, "int64"), (3,))


def _words(ranges: View, tiling: Tiling, table: Shape) -> Loop:
    """Over (batch, head, row, tile, thread of the row, block of 8 columns, place in the thread's pair)."""
    rows, tiles = tiling.shape[2], table[3]
    if not ranges.strides[2]:  # one entry serves all queries
        rows, tiles = (rows, 1) if tiling.over_keys else (1, tiles)
    shape = (*table[:2], rows, tiles, 4, tiling.columns // 8, 2)
    row, column = E.position(2, 7), E.index((0, 0, 0, tiling.columns, 2, 8, 1))
    query, key = (column, row) if tiling.over_keys else (row, column)
    start, end, _ = _key_range(ranges, shape, query)
    bit = E.apply("shift_right", E.const(2**31, "int64"), E.index((0, 0, 0, 0, 0, -2, -1), 31, "int64"))
    word = E.cast(E.reduce("sum", E.where((key >= start) & (key < end), bit, 0)), "int32")
    return Loop(allocate("int32", shape[:5]).unsqueeze(5).unsqueeze(6).expand(shape), word, (5, 6))


def mask_tables(ranges: View, tiling: Tiling) -> tuple[list[Loop], MaskTables]:
    """From the `KeyRange` of each query."""
    heads, tiles = tiling.shape[:2], list(map(ceil_div, tiling.shape[2:], (tiling.rows, tiling.columns)))
    table = (*ranges.without_repeats().shape[:2], *tiles)
    kinds, words = _kinds(ranges, tiling, table), _words(ranges, tiling, table)
    spans = _spans(kinds.out.select(4, 0))
    shapes = {kinds: tiles, spans: tiles[:1], words: (tiling.shape[2], tiles[1], 4)}
    views = []
    for loop, shape in shapes.items():
        rank = 2 + len(shape)
        result = replace(loop.out, shape=loop.shape[:rank], strides=loop.out.strides[:rank])
        views.append(result.expand((*heads, *shape)))
    return list(shapes), MaskTables(*views)
