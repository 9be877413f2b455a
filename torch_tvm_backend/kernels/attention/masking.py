"""Which keys each query sees.

Causal, sliding and padding masks leave each query one range of keys. A band gives that range by arithmetic. For a mask
in memory a small reduction finds it first, so that a kernel skips the tiles outside it, and reads the mask itself only
if it has holes or biases inside.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, replace

from ...ir import domain
from ...ir import expr as E
from ...ir.size import Size, highest, surely_le
from ...ir.steps import Loop, Step
from ...ir.view import Opaque, View, allocate, allocate_rows, ceil_div
from ...ops.attention import HIDING, Attention
from ..codegen.code import GpuCode, Tir, convert, div, extern, lane, maximum, minimum, mod, select
from .block_lists import LiveTiles

_FEW_KEYS = 128  # with no more keys than this, the reduction's launch costs more than it saves


@dataclass(frozen=True, eq=False)
class MaskedAttention(Step):
    """Attention with the `KeyRange` of each row of its mask, packed as end << 32 | start << 1 | needs_mask."""

    attention: Attention
    ranges: View | None  # (batch, head, query); without them every row needs its mask
    order: View | None = None  # (batch, head, turn): the blocks of queries, longest first

    def outputs(self) -> list[View | Opaque]:
        return self.attention.outputs()


def with_key_ranges(op: Attention, few_keys: int = _FEW_KEYS) -> tuple[list[Step], MaskedAttention]:
    if op.mask is None or op.has_bias or highest(op.key.shape[2]) <= few_keys:
        return [], MaskedAttention(op, None)
    mask = replace(op.mask, shape=(*op.mask.without_repeats().shape[:3], op.mask.shape[3]))
    value, key = E.load(mask), E.position(3, 4)
    hidden = E.apply("eq", value, -math.inf)
    if not op.boolean:
        hidden = hidden | (value <= HIDING) & (E.reduce("amax", value) > HIDING / 2)
    start, end = E.reduce("amin", E.where(hidden, mask.shape[3], key)), E.reduce("amax", E.where(hidden, 0, key + 1))
    needs_mask = E.reduce("sum", E.cast(E.apply("eq", value, 0.0), "int32")) < end - start
    packed = E.cast(end, "int64") * 2**32 + E.cast(start * 2 + E.cast(needs_mask, "int32"), "int64")
    ranges = allocate("int64", mask.shape[:3])
    reduction = Loop(ranges.unsqueeze(3).expand(mask.shape), packed, (3,))
    return [reduction], MaskedAttention(op, ranges.expand(op.mask.shape[:3]))


def visible_scores(op: Attention) -> tuple[list[Loop], E.Expr | None]:
    """For a kernel that does not walk the lists of blocks: an expression that covers them, after the loops it needs."""
    if op.blocks is None:
        return [], op.visible
    tables = op.blocks.tables(op.scores)
    return tables, op.blocks.seen(tables, op.visible, op.scores)


def with_explicit_mask(op: Attention, *, causal_flag: bool) -> tuple[list[Step], Attention]:
    """For a kernel that takes a mask, or perhaps the causal flag in its place, but no other way to hide keys."""
    tables, visible = visible_scores(op)
    if not visible and (not op.is_banded or (causal_flag and op.causal and not op.mask)):
        return [], op
    value = E.load(op.mask) if op.mask else E.const(0, "float32")
    if op.is_banded:
        distance, (low, high) = E.index((0, 0, -1, 1)), op.diagonals
        value = E.where((distance >= low) & (distance <= high), value, -math.inf)
    value = E.where(visible, value, -math.inf) if visible else value
    shape = tuple(n if d >= 2 or d in E.varying_axes(value) else 1 for d, n in enumerate(op.scores))
    mask = allocate_rows(op.query.dtype, shape)
    loop = Loop(mask, domain.remap_value(value, domain.Mapping(shape, tuple((d, 1) for d in range(4)), (0,) * 4)))
    replaces = op.masked_fill or op.causal or bool(visible)  # as the causal flag does in PyTorch's fused kernels
    plain = replace(op, causal=False, band=None, visible=None, blocks=None)
    return [*tables, loop], replace(plain, mask=mask.expand(op.scores), masked_fill=replaces)


@dataclass(frozen=True)
class KeyRange:
    """A query sees no key outside [start, end). Unless it `needs_mask` it sees all inside, with nothing added."""

    start: Tir
    end: Tir
    needs_mask: Tir


@dataclass(frozen=True)
class KeyTiles:
    """The tiles of keys that a tile of queries visits: a run from `first`, or else those that are `listed`."""

    code: GpuCode
    keys: int  # in a tile
    count: Tir  # at least 1
    first: Tir = 0
    listed: LiveTiles | None = None

    def first_key(self, step: Tir) -> Tir:
        return self.listed.first_column(step) if self.listed else self.code.let((self.first + step) * self.keys)

    def is_partial(self, step: Tir) -> Tir:
        """Whether the op's `visible` applies to the tile."""
        return self.listed.is_partial(step) if self.listed else True


class VisibleKeys:
    """For one head. Rows before the first query or after the last stand for their nearest neighbour."""

    def __init__(self, code: GpuCode, step: MaskedAttention, batch: Tir, head: Tir) -> None:
        self._code, self._op, self._ranges, self.head = code, step.attention, step.ranges, [batch, head]
        self._queries, self._keys = step.attention.query.shape[2], step.attention.key.shape[2]

    def query(self, row: Tir) -> Tir:
        return self._code.let(maximum(minimum(row, self._queries - 1), 0))

    def _within_band(self, first_row: Tir, last_row: Tir, start: Tir, end: Tir) -> tuple[Tir, Tir]:
        low, high = self._op.diagonals
        if not surely_le(low, 1 - self._queries):
            start = maximum(start, self.query(first_row) + low)
        if not surely_le(self._keys - 1, high):
            end = minimum(end, self.query(last_row) + (high + 1))
        return self._code.let(start), self._code.let(end)

    def _stored_range(self, row: Tir) -> KeyRange:
        code, ranges = self._code, self._ranges
        if ranges is None:
            return KeyRange(0, self._keys, self._op.mask is not None)
        position = convert(code.position(ranges, [*self.head, self.query(row)]), code.index_type)
        words = code.let(code.memory[ranges.buffer].load("int32x2", position))
        return KeyRange(div(lane(words, 0), 2), lane(words, 1), mod(lane(words, 0), 2) > 0)

    def range_of(self, row: Tir, tiles: KeyTiles) -> KeyRange:
        seen = self._stored_range(row)
        if tiles.listed:  # an empty list still takes one step
            seen = replace(seen, end=select(tiles.listed.count > 0, seen.end, 0))
        return KeyRange(*self._within_band(row, row, seen.start, seen.end), seen.needs_mask)

    def tiles(self, first_row: Tir, rows: int, keys: int) -> KeyTiles:
        """Those that any of these rows sees. A whole warp calls this."""
        code, varies = self._code, self._ranges is not None and self._ranges.strides[2] != 0
        if self._op.blocks:
            listed = LiveTiles(code, self._op.blocks, self.head, self.query(first_row), self._keys, keys)
            return KeyTiles(code, keys, code.let(maximum(listed.count, 1)), listed=listed)
        places = [minimum(code.lane + top, rows - 1) for top in range(0, rows, 32)] if varies else [0]
        first, *others = (self._stored_range(first_row + place) for place in places)
        start, end = first.start, first.end
        for other in others:
            start, end = minimum(start, other.start), maximum(end, other.end)
        for distance in (1, 2, 4, 8, 16) if varies else ():
            start, end = code.let(start), code.let(end)
            start = minimum(start, code.let(extern("int32", "shuffle_xor", start, distance)))
            end = maximum(end, code.let(extern("int32", "shuffle_xor", end, distance)))
        start, end = self._within_band(first_row, first_row + (rows - 1), start, end)
        tile = code.let(minimum(div(start, keys), ceil_div(self._keys, keys) - 1))
        return KeyTiles(code, keys, self.count(tile, end, keys), tile)

    def count(self, first_tile: Tir, end: Tir, keys: int) -> Tir:
        count = self._code.let(maximum(div(maximum(end, 0) + (keys - 1), keys) - first_tile, 1))
        return convert(count, "int32") if isinstance(count, Size) else count
