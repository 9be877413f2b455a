"""The epilogue of every tensor-core product: it takes one warp's accumulators through element-wise loops into memory.

`Epilogue` evaluates and stores. What it fuses (any chain, several outputs, the sums of two weights) does not depend on
the main loop. Subclasses change only how a thread comes by its fragments, or where the results go:

| Class              | A thread's fragment                                      |
|--------------------|----------------------------------------------------------|
| Epilogue           | the two columns that the MMA layout gives it             |
| StagedEpilogue     | 16 bytes of a row, transposed through shared memory      |
| SplitKEpilogue     | the same, summed over the blocks of a cluster            |
| RegisterEpilogue   | 16 bytes of a row, since the loader permuted the weights |
| ShuffledEpilogue   | eight columns, gathered from the four lanes of a row     |
| RotaryEpilogue     | the same, with its partner in the other half of the head |
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property

from ...ir import expr as E
from ...ir.size import gcd
from ...ir.steps import Loop
from ...ir.view import ALIGNMENT
from ..codegen.code import GpuCode, Tir, div, equal, every, lane, mod, pack, select
from ..codegen.emitter import Tile
from ..codegen.gpu_emitter import GpuEmitter
from .fast_math import with_fast_activations

ROWS = 16  # in one slice of a warp's accumulators
_PADDING = 8  # floats after each staged row, against bank conflicts

Located = tuple[list[Tir], Tir]  # coordinates in the output, and whether it has that point
Piece = tuple[int, int]  # a slice, and the first of a chunk of its columns


def sums_of(weight: int, dtype: str) -> E.Expr:
    """What stands in an epilogue for the sums of the first or the second weight."""
    return E.Expr("accumulator", dtype, (), weight or None)


def plain_loads(loops: Sequence[Loop]) -> list[E.Expr]:
    return [node for node in E.walk(loop.value for loop in loops) if node.op == "load" and not node.args]


def residuals(loops: Sequence[Loop]) -> list[E.Expr]:
    """The loads that are as large as the output, and so come from far away."""
    return [node for node in plain_loads(loops) if node.attr.distinct == loops[0].out.numel]


@dataclass(frozen=True)
class WarpTile:
    """The part of the output in a warp's accumulators. Each slice holds `columns` sums of one weight after another."""

    slices: int  # of 16 rows
    columns: int
    first_column: Tir
    locate_row: Callable[[int, Tir], Located]  # from a slice and a row in it, the output's leading axes
    block_columns: int = 0  # of the whole tile, where that is wider; if they divide the output's, none is masked
    weights: int = 1
    scratch: Tir = 0  # the byte offset of the warp's `scratch_bytes` of shared memory
    scratch_users: int = 0  # threads that must first have finished with that memory, if it overlays the stages
    spare_registers: bool = False  # whether residuals may be loaded far ahead


@dataclass
class Fragment:
    """A few neighbouring columns of one row, in one thread."""

    tile: Tile
    valid: Tir
    slice: int
    top: int  # the part of its row that is the same in all lanes
    left: int  # and of its column
    row: Tir  # in the slice
    column: Tir  # among the warp's


class Epilogue:
    def __init__(self, code: GpuCode, loops: Sequence[Loop], tile: WarpTile) -> None:
        """The loops have one shape."""
        self._code, self._emitter, self._tile = code, GpuEmitter(code), tile
        self._loops = [with_fast_activations(loop) for loop in loops]
        self._out, self._residuals, self._lane = loops[0].out, residuals(self._loops), code.let(code.lane, "lane")
        self._chunk, self._lookahead = math.gcd(tile.columns, 32), 0

    @cached_property
    def _pieces(self) -> list[Piece]:
        return [(n, left) for left in range(0, self._tile.columns, self._chunk) for n in range(self._tile.slices)]

    def _column(self, left: int, offset: Tir) -> Tir:
        return self._tile.first_column + left + offset

    def _locate_column(self, left: int, offset: Tir, shape: Sequence[int]) -> Located:
        """For the warp's column `left` + `offset`, where `shape` is that of the output's remaining axes."""
        code, tile, flat = self._code, self._tile, self._code.let(self._column(left, offset), "column")
        valid = math.prod(shape) % (tile.block_columns or tile.columns) == 0 or code.let(flat < math.prod(shape))
        return code.unravel(select(valid, flat, 0), shape), valid

    def _fragment(self, block: int, top: int, left: int, width: int, across: int = 4, pitch: int = 0) -> Fragment:
        """`across` lanes lie side by side, `pitch` columns apart. Coordinates outside the output are clamped."""
        code, shape = self._code, self._out.shape
        row, offset = div(self._lane, across) + top, mod(self._lane, across) * (pitch or width)

        def locate_row() -> Located:
            position, valid = self._tile.locate_row(block, row)
            valid = code.let(valid)
            return [at if isinstance(at, int) else code.let(select(valid, at, 0)) for at in position], valid

        rows, has_row = code.once((self, "row", block, top), locate_row)
        columns, has_column = code.once((self, left), lambda: self._locate_column(left, offset, shape[len(rows) :]))
        tile = Tile(rows + columns, (1,) * (len(shape) - 1) + (width,))
        return Fragment(tile, every(has_row, has_column), block, top, left, row, left + offset)

    def _fragments(self, piece: Piece) -> list[Fragment]:
        (block, start), width = piece, gcd(2, self._out.shape[-1])
        places = ((top, left) for left in range(start, start + self._chunk, 8) for top in (0, 8))
        return [
            self._fragment(block, top, left + n, width, pitch=2) for top, left in places for n in range(0, 2, width)
        ]

    def _register(self, weight: int, block: int, top: int, left: int) -> int:
        """In the MMA layout, a thread has 4 of every 8 columns' accumulators: 2 in row `top` 0, then 2 in row 8."""
        return ((block * self._tile.weights + weight) * self._tile.columns + left // 8 * 8 + top // 2) // 2 + left % 2

    def _sums(self, accumulators: Tir, weight: int, fragments: list[Fragment]) -> list[list[Tir]]:
        """For each of one piece's fragments."""
        starts = ((self._register(weight, f.slice, f.top, f.left), f.tile.shape[-1]) for f in fragments)
        return [[self._code.let(accumulators[at + n // 2 * 4 + n % 2]) for n in range(width)] for at, width in starts]

    def _give_sums(self, accumulators: Tir, fragments: list[Fragment]) -> None:
        for weight in range(self._tile.weights):
            for fragment, sums in zip(fragments, self._sums(accumulators, weight, fragments), strict=True):
                fragment.tile.given[sums_of(weight, str(accumulators.dtype))] = sums

    def _start_loads(self, number: int) -> None:
        """Those of one piece. Residuals run further ahead, as accumulators free up."""
        for ahead, piece in enumerate(self._pieces[number : number + 1 + self._lookahead * min(number, 3)]):
            for fragment in self._fragments(piece):
                for value in self._residuals if ahead else [loop.value for loop in self._loops]:
                    self._emitter.start_loads(value, fragment.tile)

    def _write(self, fragment: Fragment) -> None:
        for loop in self._loops:
            self._store(loop, fragment, self._emitter.values(loop.value, fragment.tile))

    def _store(self, loop: Loop, fragment: Fragment, results: list[Tir]) -> None:
        with self._code.when(fragment.valid):
            self._emitter.store(loop.out, fragment.tile, results)

    def _finish_piece(self, accumulators: Tir, number: int) -> None:
        fragments = self._fragments(self._pieces[number])
        self._give_sums(accumulators, fragments)
        self._start_loads(number + 1)
        for fragment in fragments:
            self._write(fragment)

    def begin(self) -> None:
        """Optional. Call it before the main loop, which then hides the latency of biases and residuals."""
        self._start_loads(0)

    def finish(self, accumulators: Tir) -> None:
        for number in range(len(self._pieces)):
            self._finish_piece(accumulators, number)


def _staged_width(loop: Loop) -> int:
    return 8 if loop.out.itemsize <= 2 else ALIGNMENT // 4


def scratch_bytes(loop: Loop, columns: int, pieces_of: int = 0) -> int:
    """What a warp needs to stage one piece, or all those of `pieces_of` columns. 0 if the output cannot be staged."""
    chunk = math.gcd(columns, 8 * _staged_width(loop))
    is_contiguous = loop.out.strides[-1] == 1 and loop.shape[-1] % _staged_width(loop) == 0
    return ROWS * (chunk + _PADDING) * 4 * max(pieces_of // chunk, 1) if is_contiguous else 0


class StagedEpilogue(Epilogue):
    def __init__(self, code: GpuCode, loops: Sequence[Loop], tile: WarpTile) -> None:
        super().__init__(code, loops, tile)
        self._width = _staged_width(loops[0])
        self._chunk = math.gcd(tile.columns, 8 * self._width)
        self._pitch, self._lookahead = self._chunk + _PADDING, int(tile.spare_registers and len(self._residuals) == 1)

    def _fragments(self, piece: Piece) -> list[Fragment]:
        across = self._chunk // self._width
        return [self._fragment(piece[0], top, piece[1], self._width, across) for top in range(0, ROWS, 32 // across)]

    def _stage(self, accumulators: Tir, weight: int, piece: Piece, start: Tir) -> None:
        first = self._code.let(div(start, 8) + div(self._lane, 4) * (self._pitch // 2) + mod(self._lane, 4))
        for left in range(0, self._chunk, 8):
            for top in (0, 8):
                register = self._register(weight, piece[0], top, piece[1] + left)
                pair = pack([accumulators[register], accumulators[register + 1]])
                self._code.shared.store(f"{accumulators.dtype}x2", first + (top * self._pitch + left) // 2, pair)

    def _offsets(self, fragment: Fragment) -> list[Tir]:
        """In bytes, of each four of its sums in the staged piece."""
        first = fragment.row * self._pitch + mod(self._lane, self._chunk // self._width) * self._width
        return [(first + n) * 4 for n in range(0, self._width, 4)]

    def _sums(self, accumulators: Tir, weight: int, fragments: list[Fragment]) -> list[list[Tir]]:
        code, scratch = self._code, self._tile.scratch

        def read_four(offset: Tir) -> list[Tir]:
            vector = code.let(code.shared.load(f"{accumulators.dtype}x4", div(scratch + offset, 16)))
            return [code.let(lane(vector, n)) for n in range(4)]

        self._stage(accumulators, weight, (fragments[0].slice, fragments[0].left), scratch)
        code.call("sync_warp")
        sums = [[value for at in self._offsets(each) for value in read_four(at)] for each in fragments]
        code.call("sync_warp")
        return sums

    def begin(self) -> None:
        super().begin()
        for piece in self._pieces[1:]:
            for residual in self._residuals:
                for fragment in self._fragments(piece):
                    self._code.call("prefetch", self._emitter.address(residual.attr, fragment.tile))

    def _await_scratch(self) -> None:
        if self._tile.scratch_users:
            self._code.call("sync_threads", self._tile.scratch_users)

    def finish(self, accumulators: Tir) -> None:
        self._await_scratch()
        super().finish(accumulators)


class SplitKEpilogue(StagedEpilogue):
    """Every block stages all of its partial sums. The blocks then deal out each warp's fragments, to add and finish."""

    def _start(self, weight: int, piece: Piece) -> Tir:
        return self._tile.scratch + (self._pieces.index(piece) * self._tile.weights + weight) * ROWS * self._pitch * 4

    def _sums(self, accumulators: Tir, weight: int, fragments: list[Fragment]) -> list[list[Tir]]:
        code, dtype = self._code, str(accumulators.dtype)
        start = code.shared_address() + self._start(weight, (fragments[0].slice, fragments[0].left))

        def sum_four(offset: Tir) -> list[Tir]:
            shares = [code.call_for_four(dtype, "load_remote", start + offset, rank) for rank in range(code.cluster)]
            return [code.let(sum(terms[1:], terms[0])) for terms in zip(*shares, strict=True)]

        return [[value for at in self._offsets(each) for value in sum_four(at)] for each in fragments]

    def finish(self, accumulators: Tir) -> None:
        code = self._code
        self._await_scratch()
        for piece in self._pieces:
            for weight in range(self._tile.weights):
                self._stage(accumulators, weight, piece, self._start(weight, piece))
        code.call("sync_cluster")
        fragments = [each for piece in self._pieces for each in self._fragments(piece)]
        hand = code.let(mod(code.cluster_rank + code.warp, code.cluster))
        for first in range(min(code.cluster, len(fragments))):
            with code.when(equal(hand, first)):
                for fragment in (dealt := fragments[first :: code.cluster]):
                    for loop in self._loops:
                        self._emitter.start_loads(loop.value, fragment.tile)
                    self._give_sums(accumulators, [fragment])
                for fragment in dealt:
                    self._write(fragment)
        code.call("sync_cluster")  # a block's shared memory must outlive its peers' reads


def epilogue_for(code: GpuCode, loops: Sequence[Loop], tile: WarpTile) -> Epilogue:
    return (StagedEpilogue if scratch_bytes(loops[0], tile.columns) else Epilogue)(code, loops, tile)
