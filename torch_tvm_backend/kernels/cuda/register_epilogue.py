"""Epilogues that never leave the registers.

In the MMA layout a thread holds two neighbouring columns of every eight. If the loader permutes the weight's rows with
`in_runs`, each thread's columns form a run of 16 output bytes instead, and there is nothing left to transpose.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from ...ir import expr as E
from ...ir.expr import Expr
from ...ir.steps import Loop
from ...ir.view import ALIGNMENT, View
from ...ops.group.rotary import Section, result_at
from ..codegen.code import GpuCode, Tir, div, equal, every, lane, mod, select, within
from ..codegen.emitter import Tile
from ..codegen.gpu_emitter import GpuEmitter, access_type
from .epilogue import Epilogue, Fragment, WarpTile, plain_loads
from .fast_math import with_fast_activations
from .mma_sync import cp_async


def in_runs(weight: View, run: int) -> View:
    """The rows of a (column, depth) weight in the loader's order: (block of 4 runs, pair in a run, run, 2, depth)."""
    return weight.split(0, weight.shape[0] // (4 * run), 4, run // 2, 2).permute(0, 2, 1, 3, 4)


@dataclass(frozen=True)
class ColumnVectors:
    """A tile's scales and biases, which its team of `threads` copies to shared memory during the main loop."""

    code: GpuCode
    starts: dict[Expr, Tir]  # for each load, a byte offset
    team: Tir
    threads: int

    def start_copies(self, first_column: Tir, columns: int) -> None:
        code = self.code
        code.call("sync_team", self.team, self.threads)  # the previous tile's are no longer needed
        thread = code.let(mod(code.thread, self.threads))
        for node, start in self.starts.items():
            view, each = node.attr, ALIGNMENT // node.attr.itemsize
            with code.when(thread < columns // each):
                column = code.let(first_column + thread * each)
                wanted = code.let(column < view.shape[-1])
                cp_async(code, div(start, 16) + thread, view, select(wanted, column, 0) + view.offset, wanted)
        code.call("cp_async_commit")

    def finish_copies(self) -> None:
        self.code.call("cp_async_wait<0>")
        self.code.call("sync_team", self.team, self.threads)

    def read(self, column: Tir, run: int) -> dict[Expr, list[Tir]]:
        """Each vector's values at a run of columns, counted from the tile's first."""
        code, emitter, found = self.code, GpuEmitter(self.code), {}
        for node, start in self.starts.items():
            view, width = node.attr, min(run, ALIGNMENT // node.attr.itemsize)
            first = div(start + column * view.itemsize, width * view.itemsize)
            raws = [code.let(code.shared.load(access_type(view, width), first + n)) for n in range(run // width)]
            found[node] = [code.let(emitter.unpack(raw, view, width, n)) for raw in raws for n in range(width)]
        return found


class RegisterEpilogue(Epilogue):
    """A `run` of 2 is the MMA layout itself, and needs no permuted weights."""

    def __init__(
        self, code: GpuCode, loops: Sequence[Loop], tile: WarpTile, run: int = 2, vectors: ColumnVectors | None = None
    ) -> None:
        super().__init__(code, loops, tile)
        self._run, self._vectors = run, vectors
        self._rows = [(block, top) for block in range(tile.slices) for top in (0, 8)]
        self._places = [(*row, left) for left in range(0, tile.columns, 4 * run) for row in self._rows]
        self._loaded = 0  # places whose residuals are on their way
        self._first_column = code.let(tile.first_column + mod(self._lane, 4) * run)

    def _column(self, left: int, offset: Tir) -> Tir:
        """Summed in another order, each fragment's column would be hoisted out of the loop over tiles, and spill."""
        return self._first_column + left

    def _load_residuals(self, count: int) -> None:
        for place in self._places[self._loaded : self._loaded + count]:
            for node in self._residuals:
                self._emitter.start_loads(node, self._fragment(*place, self._run).tile)
        self._loaded += count

    def _with_operands(self, accumulators: Tir, block: int, top: int, left: int) -> Fragment:
        fragment = self._fragment(block, top, left, self._run)
        if self._vectors:
            read = partial(self._vectors.read, fragment.column, self._run)
            fragment.tile.given |= self._code.once((self, "vectors", left), read)
        self._give_sums(accumulators, [fragment])
        return fragment

    def _store(self, loop: Loop, fragment: Fragment, results: list[Tir]) -> None:
        """Predicated where it can be, since a branch would keep the compiler from interleaving the fragments."""
        code, out = self._code, loop.out
        if fragment.valid is True or out.itemsize > 4 or out.itemsize * self._run != 16 or not out.rows_are_aligned():
            return super()._store(loop, fragment, results)
        words, address = code.let(self._emitter.pack(results, out)), self._emitter.address(out, fragment.tile)
        code.call("store_if", fragment.valid, address, *(lane(words, n) for n in range(4)))

    def begin(self) -> None:
        if self._vectors:
            self._vectors.start_copies(self._tile.first_column, self._tile.columns)
        for node in plain_loads(self._loops):
            for row in self._rows if not node.attr.strides[-1] else ():
                self._emitter.start_loads(node, self._fragment(*row, 0, self._run).tile)
        self._load_residuals(len(self._places) if self._tile.spare_registers else 0)
        for place in self._places[self._loaded :]:
            for node in self._residuals:
                self._code.call("prefetch", self._emitter.address(node.attr, self._fragment(*place, self._run).tile))

    def finish(self, accumulators: Tir) -> None:
        """Residuals that had no room come in a few batches, as registers free up: a wait is for every pending load."""
        if self._vectors:
            self._vectors.finish_copies()
        for number, place in enumerate(self._places):
            if self._residuals and number == self._loaded:
                freed = 4 * self._tile.weights * number // sum(node.attr.itemsize for node in self._residuals)
                self._load_residuals(max(2, freed))
            self._write(self._with_operands(accumulators, *place))


class ShuffledEpilogue(RegisterEpilogue):
    """For MN-major weights, whose columns TMA cannot permute. A row's four lanes trade their pairs for runs of 8.

    If two weights are the alternate columns of one, `parities` says which columns each has.
    """

    def __init__(self, parities: Sequence[int], *arguments: Any) -> None:
        super().__init__(*arguments)
        self._parities = parities

    def _transposed(self, values: list[Tir]) -> list[Tir]:
        """Of four lanes' four values, by a butterfly."""
        code = self._code
        for distance in (1, 2):
            is_low = code.let(equal(self._lane & distance, 0))
            for low in (0, 3 - distance):
                a, b = values[low], values[low + distance]
                other = code.shuffle_xor(select(is_low, b, a), distance)
                values[low] = code.let(select(is_low, a, other))
                values[low + distance] = code.let(select(is_low, other, b))
        return values

    def _sums(self, accumulators: Tir, weight: int, fragments: list[Fragment]) -> list[list[Tir]]:
        (fragment,) = fragments

        def register(run: int, n: int) -> int:
            """Of this lane's nth sum in the run that the lane of that number stores."""
            row, left = (fragment.slice, fragment.top), fragment.left + 8 * run
            if self._parities:
                return self._register(0, *row, 2 * left + 8 * n + self._parities[weight])
            return self._register(weight, *row, left + n)

        first, second = (self._transposed([accumulators[register(run, n)] for run in range(4)]) for n in range(2))
        pairs = zip(first, second, strict=True)
        return [first + second if self._parities else [each for pair in pairs for each in pair]]


class RotaryEpilogue(RegisterEpilogue):
    """A matmul's results go on through `sections`, which mix the halves of each head. A warp has whole heads.

    It works row by row, since a row's heads share their sines and cosines.
    """

    def __init__(self, sections: Sequence[Section], *arguments: Any) -> None:
        super().__init__(*arguments)
        self._sections, self._head_width = sections, sections[0].head_width

    def _in_section(self, section: Section, row: tuple[int, int], head: Tir, left: int) -> Tile:
        """`left` counts columns from the head's first."""
        code, shape, flat = self._code, section.loop.shape, self._fragment(*row, 0, self._run).tile.position[-2]
        rows = code.once((self, "row axes", row, shape[:-3]), lambda: code.unravel(flat, shape[:-3]))
        half, inner = divmod(left, shape[-1])
        column = code.once((self, "in half", inner), lambda: code.let(mod(self._lane, 4) * self._run + inner))
        return Tile([*rows, head, half, column], (1,) * (len(shape) - 1) + (self._run,))

    def _tables(self, row: tuple[int, int]) -> Iterator[tuple[Expr, Tile]]:
        """The loads that are the same for every head."""
        for section in self._sections:
            for node in E.loads(section.loop.value):
                if not node.args and not node.attr.strides[-3]:
                    for left in range(0, self._head_width, 4 * self._run):
                        yield node, self._in_section(section, row, 0, left)

    def _prefetch_tables(self, row: tuple[int, int]) -> None:
        for node, tile in self._tables(row):
            fetch = partial(self._code.call, "prefetch_to_l1", self._emitter.address(node.attr, tile))
            self._code.once((self, "prefetch", row, node.attr.buffer, tile.position[-2], id(tile.position[-1])), fetch)

    def begin(self) -> None:
        super().begin()
        self._prefetch_tables(self._rows[0])

    def finish(self, accumulators: Tir) -> None:
        if self._vectors:
            self._vectors.finish_copies()
        for number, row in enumerate(self._rows):
            for following in self._rows[number + 1 : number + 2]:
                self._prefetch_tables(following)
            position, valid = self._tile.locate_row(row[0], div(self._lane, 4) + row[1])
            with self._code.when(every(valid, position[-1] < self._out.shape[-2])):  # a branch bounds the live values
                for node, tile in self._tables(row):
                    self._emitter.start_loads(node, tile)
                for start in range(0, self._tile.columns, self._head_width):
                    self._finish_head(accumulators, row, start)

    def _finish_head(self, accumulators: Tir, row: tuple[int, int], start: int) -> None:
        code, emitter, width, results = self._code, self._emitter, self._head_width, {}
        for left in range(0, width, 4 * self._run):
            fragment = self._with_operands(accumulators, *row, start + left)
            results[left] = emitter.values(self._loops[0].value, fragment.tile)
        for section in self._sections:
            column = code.let(self._tile.first_column + (start - section.start))
            with code.when(within(column, section.stop - section.start)):
                head, loop = code.let(div(column, width)), with_fast_activations(section.loop)
                for left, own in results.items():
                    tile = self._in_section(section, row, head, left)
                    tile.given = {result_at(n): results[left % (width // 2) + n * width // 2] for n in range(2)}
                    tile.given[result_at(None)] = own
                    emitter.evaluate(loop, tile)
