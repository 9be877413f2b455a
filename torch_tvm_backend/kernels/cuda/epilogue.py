"""Takes one warp's tensor-core accumulators through any element-wise chain and into memory."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

from ...ir import expr as E
from ...ir.steps import Loop
from ...ir.view import ALIGNMENT
from ..codegen.code import GpuCode, Tir, div, equal, every, lane, mod, pack, select
from ..codegen.emitter import Tile
from ..codegen.gpu_emitter import GpuEmitter
from .fast_math import with_fast_activations

ROWS = 16  # in one slice of a warp's accumulators
_PADDING = 8  # floats after each staged row, against bank conflicts

RowLocator = Callable[[int, Tir], tuple[list[Tir], Tir]]  # (slice, row in it) to (group, image, y, x) and validity


@dataclass(frozen=True)
class Staging:
    """How accumulators pass through shared memory, so that each thread ends up with 16 bytes of one output row."""

    width: int  # columns that one thread takes
    chunk: int  # columns staged at a time

    @property
    def pitch(self) -> int:
        return self.chunk + _PADDING

    @property
    def piece_bytes(self) -> int:
        return ROWS * self.pitch * 4


def staging_for(epilogue: Loop, columns: int) -> Staging | None:
    """None where the output's columns are not contiguous, and threads store their own accumulators."""
    width = 8 if epilogue.out.itemsize <= 2 else ALIGNMENT // 4
    if epilogue.out.strides[-1] != 1 or epilogue.shape[-1] % width:
        return None
    return Staging(width, math.gcd(columns, 8 * width))


@dataclass
class Part:
    """A few neighbouring columns of one row."""

    tile: Tile
    valid: Tir
    source: Tir  # the first one's accumulator, or its float in the staged piece
    row: tuple[int, Tir]  # the slice, and the row in it
    column: Tir  # among the warp's


class WarpEpilogue:
    """The accumulators are `slices` blocks of 16 rows by `columns`, each in the mma instructions' layout."""

    def __init__(
        self,
        code: GpuCode,
        loop: Loop,
        slices: int,
        columns: int,
        first_column: Tir,
        locate_row: RowLocator,
        block_columns: int = 0,
    ) -> None:
        self._code, self._emitter, self._loop = code, GpuEmitter(code), with_fast_activations(loop)
        self._columns, self._first_column, self._locate_row = columns, first_column, locate_row
        self._block_columns = block_columns or columns  # more than `columns` where warps sit side by side
        self._lane = code.let(mod(code.thread, 32), "lane")
        self._staging = staging_for(loop, columns)
        self._residuals = [n for n in E.loads(loop.value) if not n.args and n.attr.distinct == loop.out.numel]
        self._reach = 0
        self._sum = E.INTEGER_ACCUMULATOR if E.INTEGER_ACCUMULATOR in E.walk(loop.value) else E.ACCUMULATOR
        self._chunk = self._staging.chunk if self._staging else math.gcd(columns, 32)
        self._pieces = [(block, start) for start in range(0, columns, self._chunk) for block in range(slices)]

    def _part(
        self, row: tuple[int, int], local_row: Tir, column: int, local_column: Tir, width: int, source: Tir
    ) -> Part:
        code, shape = self._code, self._loop.shape

        def locate_row() -> tuple[list[Tir], Tir]:
            position, valid = self._locate_row(row[0], local_row)
            valid = code.let(valid)
            return [p if isinstance(p, int) else code.let(select(valid, p, 0)) for p in position], valid

        def locate_column() -> tuple[list[Tir], Tir]:
            total = math.prod(shape[4:])
            flat = code.let(self._first_column + column + local_column, "column")
            valid = total % self._block_columns == 0 or code.let(flat < total)
            return code.unravel(select(valid, flat, 0), shape[4:]), valid

        rows, row_valid = code.once((self, "row", row), locate_row)
        columns, column_valid = code.once((self, "column", column), locate_column)
        tile = Tile(rows + columns, (1,) * (len(shape) - 1) + (width,))
        return Part(tile, every(row_valid, column_valid), source, (row[0], local_row), column + local_column)

    def _parts(self, piece: tuple[int, int]) -> list[Part]:
        block, start = piece
        if self._staging:
            width, across = self._staging.width, self._chunk // self._staging.width
            row, column = div(self._lane, across), mod(self._lane, across) * width
            return [
                self._part((block, top), row + top, start, column, width, (row + top) * self._staging.pitch + column)
                for top in range(0, ROWS, 32 // across)
            ]
        width = math.gcd(2, self._loop.shape[-1])
        row, pair = div(self._lane, 4), mod(self._lane, 4) * 2
        return [
            self._part((block, top), row + top, left + n, pair, width, self._register(block, left, top) + n)
            for left in range(start, start + self._chunk, 8)
            for top in (0, 8)
            for n in range(0, 2, width)
        ]

    def _register(self, block: int, left: int, top: int) -> int:
        return (block * self._columns + left + top // 2) // 2

    def _start_loads(self, number: int) -> None:
        """The loads of one piece. Residuals come from far away, so they run further ahead as registers free up."""
        for ahead, piece in enumerate(self._pieces[number : number + 1 + self._reach * min(number, 3)]):
            for part in self._parts(piece):
                for value in self._residuals if ahead else [self._loop.value]:
                    self._emitter.start_loads(value, part.tile)

    def begin(self, *, spare_registers: bool) -> None:
        """Call before the main loop, which then hides the latency of biases and residuals."""
        self._start_loads(0)
        self._reach = int(spare_registers and len(self._residuals) == 1 and self._staging is not None)
        for piece in self._pieces[1:] if self._staging else ():
            for residual in self._residuals:
                for part in self._parts(piece):
                    self._code.call("prefetch", self._emitter.address(residual.attr, part.tile))

    def _stage(self, accumulators: Tir, piece: tuple[int, int], start: Tir) -> None:
        assert self._staging is not None
        pitch = self._staging.pitch
        first = self._code.let(div(start, 8) + div(self._lane, 4) * (pitch // 2) + mod(self._lane, 4))
        for left in range(0, self._chunk, 8):
            for top in (0, 8):
                register = self._register(piece[0], piece[1] + left, top)
                pair = pack([accumulators[register], accumulators[register + 1]])
                self._code.shared.store(f"{accumulators.dtype}x2", first + (top * pitch + left) // 2, pair)

    def _write(self, parts: list[Part], sums: Sequence[list[Tir]]) -> None:
        for part, values in zip(parts, sums, strict=True):
            part.tile.given[self._sum] = values
            self._store(part, self._emitter.values(self._loop.value, part.tile))

    def _store(self, part: Part, results: list[Tir]) -> None:
        with self._code.when(part.valid):
            self._emitter.store(self._loop.out, part.tile, results)

    def _finish_columns(self, start: int) -> None:
        """For subclasses: all rows of the chunk of columns from `start` on are stored."""

    def _read(self, part: Part, read_four: Callable[[Tir], list[Tir]]) -> list[Tir]:
        return [value for n in range(0, part.tile.shape[-1], 4) for value in read_four((part.source + n) * 4)]

    def finish(self, accumulators: Tir, scratch: Tir) -> None:
        """`scratch` is the byte offset of one piece's worth of shared memory for this warp."""
        code = self._code

        def read_four(offset: Tir) -> list[Tir]:
            vector = code.let(code.shared.load(f"{self._sum.dtype}x4", div(scratch + offset, 16)))
            return [code.let(lane(vector, n)) for n in range(4)]

        for number, piece in enumerate(self._pieces):
            parts = self._parts(piece)
            if self._staging:
                self._stage(accumulators, piece, scratch)
                code.call("sync_warp")
                sums = [self._read(part, read_four) for part in parts]
                code.call("sync_warp")
            else:
                sums = [[code.let(accumulators[p.source + n]) for n in range(p.tile.shape[-1])] for p in parts]
            self._start_loads(number + 1)
            self._write(parts, sums)
            if piece[0] == self._pieces[-1][0]:
                self._finish_columns(piece[1])

    def finish_split(self, accumulators: Tir, scratch: Tir, shared_base: Tir) -> None:
        """The blocks of a cluster each hold a partial sum. `scratch` has room for all of this warp's pieces."""
        code, staging = self._code, self._staging
        assert staging is not None
        starts = [scratch + number * staging.piece_bytes for number in range(len(self._pieces))]
        for piece, start in zip(self._pieces, starts, strict=True):
            self._stage(accumulators, piece, start)
        code.call("sync_cluster")

        def sum_four(start: Tir, offset: Tir) -> list[Tir]:
            address, dtype = start + offset, self._sum.dtype
            vectors = [code.call_for_four(dtype, "load_from_peer", address, rank) for rank in range(code.cluster)]
            return [code.let(sum(terms[1:], terms[0])) for terms in zip(*vectors, strict=True)]

        with code.when(equal(mod(div(code.thread, 32), code.cluster), mod(code.block, code.cluster))):
            for number, (piece, start) in enumerate(zip(self._pieces, starts, strict=True)):
                parts = self._parts(piece)
                self._start_loads(number + 1)
                self._write(parts, [self._read(part, partial(sum_four, shared_base + start)) for part in parts])
        code.call("sync_cluster")  # a block's shared memory must outlive its peers' reads
