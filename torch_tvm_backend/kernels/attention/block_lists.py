"""Walks a `BlockMask`'s lists in tiles that divide its blocks, as the kernels find them in memory."""

from __future__ import annotations

from collections.abc import Sequence

from tvm import tirx

from ...ir import expr as E
from ...ir.steps import Loop
from ...ir.view import Shape, View, allocate, ceil_div
from ...ops.attention.blocks import BlockList, Blocks, read_list
from ..codegen.code import Code, Tir, convert, div, maximum, minimum, mod, within


def tiles_fit(blocks: Blocks | None, rows: int, columns: int) -> bool:
    return blocks is None or not (blocks.size[0] % rows or blocks.size[1] % columns)


class LiveTiles:
    """The tiles of one block of rows: those of the partial blocks, and then those of the full ones.

    Counts and indices are clamped, so that lists which were made by hand cannot lead a kernel astray.
    """

    def __init__(self, code: Code, blocks: Blocks, head: Sequence[Tir], first_row: Tir, length: int, tile: int) -> None:
        self._code, self._blocks, self._tile, self._length = code, blocks, tile, length
        self._row = [*head, code.let(div(first_row, blocks.size[0]))]
        self._partial, *full = (self._count(each) for each in blocks.lists)
        self.count = code.let(sum(full, self._partial) * (blocks.size[1] // tile))  # it may be 0

    def _read(self, view: View, *place: Tir) -> Tir:
        """At least 0, and 0 beyond the list."""
        value = self._code.memory[view.buffer].load(view.dtype, self._code.position(view, [*self._row, *place]))
        inside = within(self._row[2], view.shape[2])
        value = maximum(convert(value, "int32"), 0)
        return value if inside is True else tirx.if_then_else(inside, value, 0)

    def _count(self, blocks: BlockList) -> Tir:
        return self._code.let(minimum(self._read(blocks.counts), convert(blocks.indices.shape[3], "int32")))

    def is_partial(self, step: Tir) -> Tir:
        return True if self._blocks.full is None else self._partial > div(step, self._blocks.size[1] // self._tile)

    def first_column(self, step: Tir) -> Tir:
        code, blocks, width = self._code, self._blocks, self._blocks.size[1]
        place, block = code.let(div(step, width // self._tile)), code.registers("int32", 1)
        for listed, at in code.either(
            self.is_partial(step), (blocks.partial, place), (blocks.full, place - self._partial)
        ):
            assert listed is not None
            code.store(block, 0, self._read(listed.indices, at))
        last = convert(ceil_div(self._length, width) - 1, "int32")
        return code.let(minimum(block[0], last) * width + mod(step, width // self._tile) * self._tile)


def longest_first(blocks: Blocks, scores: Shape) -> tuple[list[Loop], View]:
    """The numbers of each head's blocks of rows, by falling count of live blocks."""
    rows = ceil_div(scores[2], blocks.size[0])
    square, own, other = (*blocks.heads, rows, rows), E.position(2, 4), E.position(3, 4)

    def total(row: E.Expr) -> E.Expr:
        first, *rest = (E.cast(read_list(each.counts, square, row), "int32") for each in blocks.lists)
        return sum(rest, first)

    ranks, order = (allocate("int32", square[:3]) for _ in range(2))
    ahead = (total(other) > total(own)) | (E.apply("eq", total(other), total(own)) & (other > own))
    has_rank = E.apply("eq", E.load(ranks.unsqueeze(2).expand(square)), own)
    values = E.cast(ahead, "int32"), E.where(has_rank, other, 0)
    outs = (each.unsqueeze(3).expand(square) for each in (ranks, order))
    loops = [Loop(out, E.reduce("sum", value), (3,)) for out, value in zip(outs, values, strict=True)]
    return loops, order.expand((*scores[:2], rows))
