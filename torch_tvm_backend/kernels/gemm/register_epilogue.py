"""An epilogue that never leaves the registers.

In the tensor cores' layout a thread holds two neighbouring columns of every eight. The loader hands them the weight's
columns in an order that makes each thread's columns a run of 16 output bytes, so there is nothing left to transpose.
"""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial

from ...ir import expr as E
from ...ir.expr import Expr
from ...ir.sections import Section, result_at
from ...ir.steps import Loop
from ...ir.view import View
from ..codegen.code import GpuCode, Tir, div, every, mod, select, within
from ..codegen.emitter import Tile
from ..codegen.gpu_emitter import GpuEmitter
from .activations import with_fast_activations
from .large_tiling import LargeTiling, sums_of

_WORKING_REGISTERS = 48  # that the main loop and the epilogue's arithmetic need beside the accumulators


def in_runs(weight: View, run: int) -> View:
    """The rows of a (column, depth) weight in the loader's order: (block of 4 runs, pair in a run, run, 2, depth)."""
    return weight.split(0, weight.shape[0] // (4 * run), 4, run // 2, 2).permute(0, 2, 1, 3, 4)


class RegisterEpilogue:
    """For one warp. Its accumulators are `slices` blocks of 16 rows, 64 rows apart, from `first_row`."""

    def __init__(self, code: GpuCode, tiling: LargeTiling, first_row: Tir, first_column: Tir) -> None:
        self._code, self._emitter, self._tiling = code, GpuEmitter(code), tiling
        self._loop: Loop = with_fast_activations(tiling.product.epilogue)
        self._run, lane = tiling.product.run, mod(code.thread, 32)
        self._lane, self._first_column = lane, first_column
        self._row, self._column = code.let(first_row + div(lane, 4)), code.let(first_column + mod(lane, 4) * self._run)
        self._tops = [block * 64 + top for block in range(tiling.slices) for top in (0, 8)]
        self._pieces = [(top, left) for left in range(0, tiling.out_columns, 4 * self._run) for top in self._tops]
        self._loads = [node for node in E.loads(self._loop.value) if not node.args]
        self._residuals = [node for node in self._loads if all(node.attr.strides)]

    def _inside(self, axis: int, start: Tir, distance: int) -> tuple[Tir, Tir]:
        """A coordinate that is safe to load from, and whether the output has the one that was asked for."""
        code, size = self._code, self._loop.shape[axis]

        def locate() -> tuple[Tir, Tir]:
            valid = size % self._tiling.cluster_tile[axis] == 0 or code.let(start + distance < size)
            return code.let(select(valid, start + distance, 0)), valid

        return code.once((self, axis, distance), locate)

    def _tile(self, piece: tuple[int, int]) -> tuple[Tile, Tir]:
        (row, has_row), (column, has_column) = map(self._inside, (0, 1), (self._row, self._column), piece)
        return Tile([row, column], (1, self._run)), every(has_row, has_column)

    def _load_residuals(self, finished: int, at_least: int) -> int:
        """Residuals come from far away, so their loads run as far ahead as the free registers allow."""
        tiling = self._tiling
        each = sum(node.attr.itemsize for node in self._residuals) * self._run // 4
        free = tiling.register_split[1] - _WORKING_REGISTERS - tiling.accumulators
        free += tiling.accumulators * finished // len(self._pieces)
        reach = finished + max(free // max(each, 1), at_least)
        for piece in self._pieces[finished:reach]:
            for node in self._residuals:
                self._emitter.start_loads(node, self._tile(piece)[0])
        return reach

    def begin(self) -> None:
        """Call before the main loop, which then hides the latency of scales, biases and residuals."""
        code, emitter = self._code, self._emitter
        for piece in self._pieces[self._load_residuals(0, 0) :]:
            for node in self._residuals:
                code.call("prefetch", emitter.address(node.attr, self._tile(piece)[0]))
        spread = self._first_column + self._lane * (self._tiling.out_columns // 32)
        column = code.let(select(spread < self._loop.shape[1], spread, 0))
        for node in self._loads:
            if node.attr.strides[0] == 0 and node.attr.strides[1]:
                code.call("prefetch_to_l1", emitter.address(node.attr, Tile([0, column], (1, 1))))
            elif node not in self._residuals:
                for piece in self._pieces[: len(self._tops)]:
                    emitter.start_loads(node, self._tile(piece)[0])

    def finish(self, accumulators: Tir) -> None:
        code, emitter, tiling = self._code, self._emitter, self._tiling
        roomy = tiling.register_split[1] - tiling.accumulators > _WORKING_REGISTERS
        for number, (top, left) in enumerate(self._pieces):
            self._load_residuals(number, 3)
            for piece in self._pieces[number : number + 1 + (len(self._tops) if roomy or number else 0)]:
                for node in self._loads:
                    if node not in self._residuals:
                        emitter.start_loads(node, self._tile(piece)[0])
            tile, valid = self._tile((top, left))
            results = self._results(accumulators, top, left, tile)
            with code.when(valid):
                emitter.store(self._loop.out, tile, results)

    def _results(self, accumulators: Tir, top: int, left: int, tile: Tile) -> list[Tir]:
        tiling = self._tiling
        for which in range(len(tiling.product.weights)):
            first = (top // 64 * tiling.columns + which * tiling.out_columns + left + top % 64 // 2) // 2
            sums = [self._code.let(accumulators[first + n // 2 * 4 + n % 2]) for n in range(self._run)]
            tile.given[sums_of(which, str(accumulators.dtype))] = sums
        return self._emitter.values(self._loop.value, tile)


class SectionEpilogue(RegisterEpilogue):
    """Row by row, since a row's heads share their sines and cosines. A thread holds both halves of its columns."""

    def _place(self, section: Section, row: Tir, head: Tir, left: int) -> Tile:
        """`left` counts columns from the head's first."""
        code, shape = self._code, section.loop.shape
        rows = code.once((self, "row axes", id(row), shape[:-3]), lambda: code.unravel(row, shape[:-3]))
        half, inner = divmod(left, shape[-1])
        column = code.once((self, "in half", inner), lambda: code.let(mod(self._lane, 4) * self._run + inner))
        return Tile([*rows, head, half, column], (1,) * (len(shape) - 1) + (self._run,))

    def _tables(self, top: int) -> Iterator[tuple[Expr, Tile]]:
        """The loads that are the same for every head."""
        row, _ = self._inside(0, self._row, top)
        for section in self._tiling.product.sections:
            for node in E.loads(section.loop.value):
                for left in range(0, section.head_width, 4 * self._run):
                    if not node.args and not node.attr.strides[-3]:
                        yield node, self._place(section, row, 0, left)

    def _prefetch_tables(self, top: int) -> None:
        for node, tile in self._tables(top):
            fetch = partial(self._code.call, "prefetch_to_l1", self._emitter.address(node.attr, tile))
            self._code.once((self, "prefetch", top, node.attr.buffer, tile.position[-2], id(tile.position[-1])), fetch)

    def begin(self) -> None:
        super().begin()
        self._prefetch_tables(self._tops[0])

    def finish(self, accumulators: Tir) -> None:
        code, width = self._code, self._tiling.product.sections[0].head_width
        for number, top in enumerate(self._tops):
            for following in self._tops[number + 1 : number + 2]:
                self._prefetch_tables(following)
            with code.when(self._row + top < self._loop.shape[0]):
                for node, tile in self._tables(top):
                    self._emitter.start_loads(node, tile)
                for start in range(0, self._tiling.columns, width):
                    self._finish_head(accumulators, top, start, width)

    def _finish_head(self, accumulators: Tir, top: int, start: int, width: int) -> None:
        code, lefts = self._code, range(0, width, 4 * self._run)
        results = {n: self._results(accumulators, top, start + n, self._tile((top, start + n))[0]) for n in lefts}
        row, _ = self._inside(0, self._row, top)
        for section in self._tiling.product.sections:
            column = code.let(self._first_column + (start - section.start))
            with code.when(within(column, section.stop - section.start)):
                head, loop = code.let(div(column, width)), with_fast_activations(section.loop)
                for left in lefts:
                    tile = self._place(section, row, head, left)
                    tile.given = {result_at(n): results[left % (width // 2) + n * width // 2] for n in range(2)}
                    tile.given[result_at(None)] = results[left]
                    self._emitter.store(loop.out, tile, self._emitter.values(loop.value, tile))
