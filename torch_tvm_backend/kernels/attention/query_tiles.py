"""Tiles of queries and the runs of keys that each visits, for the kernels without tensor cores. Any size fits."""

from __future__ import annotations

import math
from collections.abc import Iterator
from contextlib import contextmanager

from ...ir.size import highest
from ...ir.view import Shape, ceil_div, put
from ...ops.attention import Attention
from ..codegen.code import Code, Tir, convert, div, maximum, minimum
from ..family import largest_divisor
from .block_lists import LiveTiles

HEADS, QUERIES = 1, 2  # the axes along which a tile may lie


def shared_heads(op: Attention) -> int:
    return op.query.shape[1] // op.key.shape[1]


class QueryTiles:
    """A tile's rows have the same keys and the same lists of blocks, so it stays inside one group of such rows."""

    def __init__(self, op: Attention, rows: int, axis: int = QUERIES) -> None:
        self.op, self.rows, self.axis, self.length = op, rows, axis, op.query.shape[axis]
        if axis == HEADS:
            self.group, groups = shared_heads(op), op.key.shape[1]
        elif op.blocks and op.blocks.size[0] < highest(self.length):
            self.group, groups = op.blocks.size[0], ceil_div(self.length, op.blocks.size[0])
        else:
            self.group, groups = self.length, 1
        self.is_grouped = highest(groups) > 1
        self._grid: Shape = put(op.query.shape[:3], axis, groups, ceil_div(self.group, rows))
        self.total = math.prod(self._grid)

    @contextmanager
    def enter(self, code: Code, number: Tir) -> Iterator[None]:
        """Sets `corner`, `key_head`, `count` (of rows) and the bounds of the keys, `start` and `end`."""
        op, self._code = self.op, code
        self.corner = [code.let(convert(each, "int32")) for each in code.unravel(number, self._grid)]
        inner = self.corner.pop(self.axis + 1) * self.rows
        first = self.corner[self.axis] = code.let(self.corner[self.axis] * self.group + inner)
        self.count = code.let(minimum(self.length - first, self.rows))
        if self.is_grouped:
            self.count = code.let(minimum(self.count, self.group - inner))
        self.key_head = code.let(div(self.corner[1], shared_heads(op)))
        (low, high), query, keys = op.diagonals, self.corner[2], op.scores[3]
        self.start = code.let(maximum(query + low, 0)) if op.band else 0
        queries = self.count if self.axis == QUERIES else 1
        self.end = code.let(minimum(query + queries + high, keys)) if op.is_banded else keys
        with code.when(not self.is_grouped or self.count > 0):
            yield

    def row(self, number: Tir) -> list[Tir]:
        """As (batch, head, query)."""
        return list(put(tuple(self.corner), self.axis, self._code.let(self.corner[self.axis] + number)))

    def nearest_row(self, number: Tir) -> list[Tir]:
        return self.row(minimum(number, self.count - 1))

    @contextmanager
    def key_runs(self, limit: int) -> Iterator[tuple[Tir, Tir, Tir]]:
        """For each run of up to `limit` keys: its start, its length, which may be 0, and whether `visible` applies."""
        op, code = self.op, self._code
        if op.blocks:
            size = largest_divisor(op.blocks.size[1], limit)
            listed = LiveTiles(code, op.blocks, self.corner[:2], self.corner[2], op.scores[3], size)
            with code.loop(listed.count) as step:
                first = listed.first_column(step)
                start = code.let(maximum(first, self.start))
                yield start, code.let(maximum(minimum(first + size, self.end) - start, 0)), listed.is_partial(step)
            return
        length = code.let(maximum(self.end - self.start, 0))
        with code.loop(1 if highest(op.scores[3]) <= limit else div(length + (limit - 1), limit)) as step:
            yield code.let(self.start + step * limit), code.let(minimum(length - step * limit, limit)), True
