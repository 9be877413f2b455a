"""An epilogue that never leaves the registers.

In the tensor cores' layout a thread holds two neighbouring columns of every eight. The loader hands them the weight's
columns in an order that makes each thread's columns a run of 16 output bytes, so there is nothing left to transpose.
"""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial
from itertools import accumulate

from ...ir import expr as E
from ...ir.expr import Expr
from ...ir.view import ALIGNMENT, View
from ...ops.group.rotary import Section, result_at
from ..codegen.code import GpuCode, Tir, div, every, lane, mod, select, within
from ..codegen.emitter import Tile, storage_type
from ..codegen.gpu_emitter import GpuEmitter, access_type
from ..gemm.sm90.large_tiling import LargeTiling, sums_of
from .fast_math import with_fast_activations


def in_runs(weight: View, run: int) -> View:
    """The rows of a (column, depth) weight in the loader's order: (block of 4 runs, pair in a run, run, 2, depth)."""
    return weight.split(0, weight.shape[0] // (4 * run), 4, run // 2, 2).permute(0, 2, 1, 3, 4)


class ColumnVectors:
    """A tile's scales and biases, copied to shared memory during its main loop. Each team has a place of its own."""

    def __init__(self, code: GpuCode, tiling: LargeTiling) -> None:
        self._code, self._tiling, self._team_bytes = code, tiling, tiling.vector_bytes
        self._base = code.reserve_shared(self._team_bytes * tiling.teams)
        sizes = [node.attr.itemsize * tiling.out_columns for node in tiling.product.vectors]
        self._starts = dict(zip(tiling.product.vectors, accumulate(sizes, initial=0), strict=False))

    def _sync(self, team: Tir) -> None:
        self._code.call("sync_team", team, 128 * self._tiling.groups)

    def start_copies(self, team: Tir, first_column: Tir) -> None:
        code, tiling = self._code, self._tiling
        if not self._starts:
            return
        self._sync(team)  # the previous tile's are no longer needed
        thread = code.let(mod(code.thread, 128 * tiling.groups))
        for node, start in self._starts.items():
            view, each = node.attr, ALIGNMENT // node.attr.itemsize
            with code.when(thread < tiling.out_columns // each):
                column = code.let(first_column + thread * each)
                wanted = code.let(column < view.shape[1])
                source = code.memory[view.buffer].address(
                    storage_type(view.dtype), select(wanted, column, 0) + view.offset
                )
                place = div(self._base + start + team * self._team_bytes, ALIGNMENT) + thread
                code.call("copy_or_zero", code.shared.address("uint32x4", place), source, wanted)
        code.call("close_copy_group")

    def finish_copies(self, team: Tir) -> None:
        if self._starts:
            self._code.call("finish_copies<0>")
            self._sync(team)

    def read(self, emitter: GpuEmitter, team: Tir, left: Tir) -> dict[Expr, list[Tir]]:
        """Each vector's values at a run of columns, counted from the tile's first."""
        code, run, found = self._code, self._tiling.product.run, {}
        for node, start in self._starts.items():
            view, width = node.attr, min(run, ALIGNMENT // node.attr.itemsize)
            first = div(self._base + start + team * self._team_bytes + left * view.itemsize, width * view.itemsize)
            raws = [code.let(code.shared.load(access_type(view, width), first + n)) for n in range(run // width)]
            found[node] = [code.let(emitter.unpack(raw, view, width, n)) for raw in raws for n in range(width)]
        return found


class RegisterEpilogue:
    """For one warp. Its accumulators are `slices` blocks of 16 rows, 64 rows apart, from `first_row`."""

    def __init__(
        self, code: GpuCode, tiling: LargeTiling, vectors: ColumnVectors, team: Tir, first_row: Tir, first_column: Tir
    ) -> None:
        self._vectors, self._team = vectors, team
        self._code, self._emitter, self._tiling = code, GpuEmitter(code), tiling
        self._loop, *self._sequels = map(with_fast_activations, tiling.product.epilogues)
        self._run, self._lane, self._first_column = tiling.product.run, mod(code.thread, 32), first_column
        self._row = code.let(first_row + div(self._lane, 4))
        self._column = code.let(first_column + mod(self._lane, 4) * self._run)
        self._tops = [block * 64 + top for block in range(tiling.slices) for top in (0, 8)]
        self._pieces = [(top, left) for left in range(0, tiling.out_columns, 4 * self._run) for top in self._tops]
        self._loaded = 0  # pieces whose residuals are on their way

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

    def _load_residuals(self, count: int) -> None:
        for piece in self._pieces[self._loaded : self._loaded + count]:
            for node in self._tiling.product.residuals:
                self._emitter.start_loads(node, self._tile(piece)[0])
        self._loaded += count

    def begin(self) -> None:
        """Call before the main loop, which then hides the latency of scales, biases and residuals."""
        code, emitter, product = self._code, self._emitter, self._tiling.product
        self._vectors.start_copies(self._team, self._first_column)
        for node in product.plain_loads:
            for piece in self._pieces[: len(self._tops)] if not node.attr.strides[1] else ():
                emitter.start_loads(node, self._tile(piece)[0])
        self._load_residuals(len(self._pieces) if self._tiling.holds_residuals else 0)
        for piece in self._pieces[self._loaded :]:
            for node in product.residuals:
                code.call("prefetch", emitter.address(node.attr, self._tile(piece)[0]))

    def finish(self, accumulators: Tir) -> None:
        """Residuals that had no room come in a few batches, as registers free up: a wait is for every pending load."""
        self._vectors.finish_copies(self._team)
        for number, (top, left) in enumerate(self._pieces):
            if number == self._loaded:
                freed = self._tiling.accumulators * number // self._tiling.residual_registers
                self._load_residuals(max(2, freed))
            tile, valid = self._tile((top, left))
            self._store(self._loop.out, tile, self._results(accumulators, top, left, tile), valid)
            for loop in self._sequels:
                self._store(loop.out, tile, self._emitter.values(loop.value, tile), valid)

    def _store(self, out: View, tile: Tile, values: list[Tir], valid: Tir) -> None:
        """Predicated where it can be, since a branch would keep the compiler from interleaving the pieces."""
        code, emitter = self._code, self._emitter
        if valid is True or out.itemsize > 4 or not out.rows_are_aligned():
            with code.when(valid):
                emitter.store(out, tile, values)
            return
        words = code.let(emitter.pack(values, out))
        code.call("store_if", valid, emitter.address(out, tile), *(lane(words, n) for n in range(4)))

    def _results(self, accumulators: Tir, top: int, left: int, tile: Tile) -> list[Tir]:
        tiling, column = self._tiling, mod(self._lane, 4) * self._run + left
        tile.given |= self._code.once(
            (self, "vectors", left), lambda: self._vectors.read(self._emitter, self._team, column)
        )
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
        self._vectors.finish_copies(self._team)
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
