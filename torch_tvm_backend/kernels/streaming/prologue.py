"""Computes the rows of x into shared memory. Every block does so for itself, which costs less than a launch."""

from __future__ import annotations

from collections.abc import Iterator

from ...ir import expr as E
from ...ir.expr import Expr
from ...ir.view import ALIGNMENT, allocate, ceil_div
from ..codegen.code import GpuCode, Tir, convert, div, equal, every, minimum, mod, select
from ..codegen.emitter import Tile, identity
from ..codegen.gpu_emitter import GpuEmitter
from ..family import power_of_two_above
from .tiling import StreamingTiling

_UNROLL = 8  # up to this many vectors of a thread stay in registers from one pass over a row to the next


class Prologue:
    """The multiplying warps, as one team of threads for each row."""

    def __init__(self, code: GpuCode, tiling: StreamingTiling) -> None:
        op, self._threads = tiling.op, tiling.warps * 32
        self._code, self._tiling, self._emitter = code, tiling, GpuEmitter(code)
        self._row_type = allocate(op.dtype, (op.depth,))
        self._width = ALIGNMENT // self._row_type.itemsize
        self._vectors = op.depth // self._width
        teams = power_of_two_above(tiling.most_rows)
        self._size = self._threads // teams
        self._rounds = ceil_div(self._vectors, self._size)
        self._member, team = code.let(mod(code.thread, self._size)), code.let(div(code.thread, self._size))
        self._active = teams == op.rows or code.let(team < op.rows)
        self._row = code.let(minimum(team, op.rows - 1)) if op.rows != 1 else 0
        self._results: dict[Expr, list[Tir]] = {}

    def _round(self, number: Tir, inside: bool) -> tuple[Tir, Tir]:
        vector = self._code.let(number * self._size + self._member)
        valid = inside or self._code.let(vector < self._vectors)
        return self._code.let(select(valid, vector, 0) * self._width), valid

    def _batch(self, rounds: list[tuple[Tir, Tir]], root: Expr) -> Iterator[tuple[Tile, Tir]]:
        tiles = [(Tile([self._row, at], (1, self._width), self._results), valid) for at, valid in rounds]
        for tile, _ in tiles:
            self._emitter.start_loads(root, tile)
        yield from tiles

    def _sweep(self, root: Expr) -> Iterator[tuple[Tile, Tir]]:
        """This thread's vectors of its row, each with whether it exists. `root`'s loads are issued in batches."""
        code, looped = self._code, (self._rounds - 1) // _UNROLL
        if looped:
            with code.loop(looped) as outer:
                yield from self._batch([self._round(outer * _UNROLL + n, True) for n in range(_UNROLL)], root)
        rest = [
            code.once(("round", n), lambda n=n: self._round(n, (n + 1) * self._size <= self._vectors))  # type: ignore[misc]
            for n in range(looped * _UNROLL, self._rounds)
        ]
        yield from self._batch(rest, self._tiling.op.x if self._rounds <= _UNROLL // 2 else root)

    def _reduce(self, node: Expr) -> None:
        code, emitter = self._code, self._emitter
        partial = code.filled(1, identity(node), node.dtype)
        for tile, valid in self._sweep(node.args[0]):
            terms = emitter.values(node.args[0], tile)
            while len(terms) > 1:
                terms = [emitter.combine(node, a, b) for a, b in zip(terms[::2], terms[1::2], strict=True)]
            code.store(partial, 0, emitter.combine(node, partial[0], code.let(select(valid, terms[0], identity(node)))))
        total = emitter.warp_reduce(node, code.let(partial[0]), self._size)
        if (row_warps := self._size // 32) > 1:
            start = code.reserve_shared(self._tiling.warps * 4) // 4
            with code.when(equal(code.lane, 0)):
                code.shared.store(node.dtype, start + code.warp, total)
            code.call("sync_threads", self._threads)
            first = code.let(start + div(code.thread, self._size) * row_warps)
            total, *others = (code.let(code.shared.load(node.dtype, first + n)) for n in range(row_warps))
            for other in others:
                total = emitter.combine(node, total, other)
        self._results[node] = [total] * self._width

    def run(self, start: int) -> None:
        """Leaves row r at byte `start + r * tiling.x_pitch`, padded with zeros to whole chunks."""
        code, tiling, x = self._code, self._tiling, self._tiling.op.x
        for node in E.reductions(x):
            self._reduce(node)
        row = code.let(div(start + self._row * tiling.x_pitch, ALIGNMENT))
        for tile, valid in self._sweep(x):
            packed = code.let(self._emitter.pack(self._emitter.values(x, tile), self._row_type))
            with code.when(every(self._active, valid)):
                code.shared.store("uint32x4", row + div(tile.position[1], self._width), packed)
        padding = tiling.chunks * tiling.chunk_depth // self._width - self._vectors
        for first in range(0, padding, self._size):
            with code.when(every(self._active, self._member < padding - first)):
                zeros = self._emitter.pack([convert(0, "float32")] * self._width, self._row_type)
                code.shared.store("uint32x4", row + self._vectors + first + self._member, zeros)
        code.call("sync_threads", self._threads)
