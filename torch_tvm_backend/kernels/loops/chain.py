"""A chain of small products and solves on the GPU, in float32 without tensor cores.

A block takes some columns of one matrix of the batch through all the links. Operands and results lie in shared memory,
and a thread works on tiles of 4 by 4. The next link's operands are on their way to registers while this one multiplies.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Hashable, Iterator
from dataclasses import dataclass

from tvm import tirx

from ...ir import expr as E
from ...ir.size import hint
from ...ir.steps import Launch, Step
from ...ir.target import Target
from ...ir.view import ceil_div
from ...ops.chain import Chain, Chained, Link, Matrices, held
from ...ops.group import pattern_of
from ..codegen.code import GpuCode, Tir, div, lane, mod, pack
from ..codegen.emitter import Tile
from ..codegen.gpu_emitter import GpuEmitter
from ..family import Config, Family
from .triangular_solve import substitute


@dataclass(frozen=True)
class _Slot:
    """A matrix in shared memory. Rows 4 apart are neighbours there, so that tiles along either axis share no bank."""

    start: int  # in words
    rows: int
    columns: int

    @property
    def end(self) -> int:
        return self.start + self.rows * (self.columns + 4)

    def vector(self, tile_row: Tir, tile_column: Tir, row: Tir) -> Tir:
        """The number of the 16 bytes that hold this row of a tile."""
        return self.start // 4 + (row * (self.rows // 4) + tile_row) * (self.columns // 4 + 1) + tile_column

    def word(self, row: Tir, column: Tir) -> Tir:
        return self.vector(div(row, 4), 0, mod(row, 4)) * 4 + column


def _left(link: Link) -> Hashable:
    """A solve's matrix is stored transposed, since it is read by columns."""
    return link.left.shape, link.left.value, "transposed" if link.triangle else "left"


def _right(link: Link) -> Hashable:
    return link.right.value if link.right.links else (link.right.shape, link.right.value, "right")


def _slots(chain: Chain, columns: int) -> dict[Hashable, _Slot]:
    """First fit. One barrier precedes each link, so an operand is written while the link before may still run."""
    shapes, lives = dict[Hashable, tuple[int, int]](), dict[Hashable, tuple[int, int]]()
    for number, link in enumerate(chain.links):
        rows, depth = link.left.shape[-2:]
        shapes |= {_left(link): (rows, depth), _right(link): (depth, columns), held(number): (rows, columns)}
        for name in (_left(link), _right(link), *link.result.links):
            lives[name] = lives.get(name, (name.attr if isinstance(name, E.Expr) else number - 1,))[0], number
    slots: dict[Hashable, _Slot] = {}
    for name in sorted(lives, key=lambda name: -math.prod(shapes[name])):
        first, last = lives[name]
        taken = [slot for other, slot in slots.items() if lives[other][0] <= last and first <= lives[other][1]]
        tried = (_Slot(start, *shapes[name]) for start in sorted([0, *(slot.end for slot in taken)]))
        slots[name] = next(new for new in tried if all(new.end <= old.start or old.end <= new.start for old in taken))
    return slots


def _shared_bytes(chain: Chain, columns: int) -> int:
    return 4 * max(slot.end for slot in _slots(chain, columns).values())


def _blocks(chain: Chain, columns: int) -> int:
    *batch, _, width = chain.links[0].right.shape
    return math.prod(batch) * (width // columns)


class _Kernel:
    def __init__(self, chain: Chain, config: Config) -> None:
        self.columns, self.slots = config["columns"], _slots(chain, config["columns"])
        blocks, across = _blocks(chain, self.columns), chain.links[0].right.shape[-1] // self.columns
        self.code = code = GpuCode(chain, blocks, config["threads"], min_blocks=config["resident"])
        code.reserve_shared(_shared_bytes(chain, self.columns))
        self.batch, number = code.unravel(code.block, (blocks // across, across))
        self.first_column, self.emitter, self._staged = (
            code.let(number * self.columns),
            GpuEmitter(code),
            set[Hashable](),
        )

    def _tile(self, matrices: Matrices, row: Tir, column: Tir, side: int = 4) -> Tile:
        code, batch = self.code, matrices.shape[:-2]
        position = code.once(("batch", batch), lambda: code.unravel(self.batch, batch))
        return Tile([*position, code.let(row), code.let(column)], (*(1 for _ in batch), side, side))

    def _load(self, slot: _Slot, tile_row: Tir, tile_column: Tir) -> list[Tir]:
        rows = (self.code.shared.load("float32x4", slot.vector(tile_row, tile_column, row)) for row in range(4))
        return [self.code.let(lane(row, n)) for row in map(self.code.let, rows) for n in range(4)]

    def _store(self, slot: _Slot, tile_row: Tir, tile_column: Tir, values: list[Tir]) -> None:
        for row in range(4):
            self.code.shared.store("float32x4", slot.vector(tile_row, tile_column, row), pack(values[4 * row :][:4]))

    def fetch(self, link: Link) -> list[tuple[Matrices, Tile, Tir, _Slot, list[Tir], bool]]:
        """Starts the loads of the operands that are not on chip yet. Neighbouring threads read neighbouring memory."""
        code, pending = self.code, []
        for name, operand, first in ((_left(link), link.left, 0), (_right(link), link.right, self.first_column)):
            if operand.links or name in self._staged:
                continue
            self._staged.add(name)
            slot, views = self.slots[name], [load.attr for load in E.loads(operand.value)]
            counts, flips = [slot.rows // 4, slot.columns // 4], operand is link.left and bool(link.triangle)
            way = -1 if views and max(views, key=lambda view: hint(view.distinct)).strides[-2] == 1 else 1
            for start in range(0, total := math.prod(counts), code.threads):
                exists = start + code.threads <= total or code.let(code.thread < total - start)
                number = start + code.thread if exists is True else tirx.min(start + code.thread, total - 1)
                at = code.unravel(number, counts[::way])[::way]
                tile = self._tile(operand, at[0] * 4, first + at[1] * 4)
                self.emitter.start_loads(operand.value, tile)
                pending.append((operand, tile, exists, slot, at, flips))
        return pending

    def stage(self, operand: Matrices, tile: Tile, exists: Tir, slot: _Slot, at: list[Tir], flips: bool) -> None:
        values = self.emitter.values(operand.value, tile)
        if flips:
            at, values = at[::-1], [value for column in range(4) for value in values[column::4]]
        with self.code.when(exists):
            self._store(slot, at[0], at[1], values)

    def _sums(self, link: Link, tile_row: Tir, tile_column: Tir) -> list[Tir]:
        """Each pair of tiles is loaded while the pair before it is multiplied."""
        code, left, right = self.code, self.slots[_left(link)], self.slots[_right(link)]
        sums, pairs, steps = code.filled(16), [code.registers("float32", 32) for _ in range(2)], left.columns // 4

        def load(pair: Tir, step: Tir) -> None:
            for n, value in enumerate(self._load(left, tile_row, step) + self._load(right, step, tile_column)):
                code.store(pair, n, value)

        load(pairs[0], 0)
        with code.loop(steps // 2) as turn:
            for half, pair in enumerate(pairs):
                load(pairs[1 - half], code.let(tirx.min(2 * turn + 2, steps - 1) if half else 2 * turn + 1))
                for k, row, column in itertools.product(range(4), repeat=3):
                    at = 4 * row + column
                    code.store(sums, at, self.emitter.fma(pair[4 * row + k], pair[16 + 4 * k + column], sums[at]))
        return [code.let(sums[n]) for n in range(16)]

    def _finish(self, link: Link, tile: Tile, sums: list[Tir]) -> list[Tir]:
        tile.given[E.ACCUMULATOR] = sums
        values = self.emitter.values(link.result.value, tile)
        if link.out:
            self.emitter.store(link.out, tile, values)
        return values

    def _own_tiles(self, rows: int) -> Iterator[tuple[Tir, Tir]]:
        """Of four neighbouring lanes, two share each operand, which halves the cycles that a load of 16 bytes takes."""
        code, across = self.code, self.columns // 4
        with code.strided(rows // 4 * across, code.thread, code.threads) as number:
            pair, column, odd = code.unravel(number, (ceil_div(rows, 8), across, 2))
            yield code.let(pair * 2 + odd), column

    def multiply(self, link: Link, slot: _Slot | None) -> None:
        for row, column in self._own_tiles(link.left.shape[-2]):
            tile = self._tile(link.result, row * 4, self.first_column + column * 4)
            self.emitter.start_loads(link.result.value, tile)
            sums = self._sums(link, row, column)
            tile.given |= {name: self._load(self.slots[name], row, column) for name in link.result.links}
            values = self._finish(link, tile, sums)
            if slot:
                self._store(slot, row, column, values)

    def solve(self, link: Link, slot: _Slot | None) -> None:
        """A thread takes a column."""
        code, matrix, right, column = self.code, self.slots[_left(link)], self.slots[_right(link)], self.code.thread

        def element(source: _Slot, row: Tir, column: Tir) -> Tir:
            return code.let(code.shared.load("float32", source.word(row, column)))

        def entry(row: int, other: int) -> Tir:
            vector = matrix.vector(other // 4, row // 4, other % 4)
            return lane(code.once(vector, lambda: code.let(code.shared.load("float32x4", vector))), row % 4)

        def store(row: Tir, found: Tir) -> None:
            tile = self._tile(link.result, row, self.first_column + column, 1)
            tile.given |= {name: [element(self.slots[name], row, column)] for name in link.result.links}
            (value,) = self._finish(link, tile, [found])
            if slot:
                code.shared.store("float32", slot.word(row, column), value)

        assert link.triangle
        with code.when(column < self.columns):
            substitute(self.emitter, matrix.rows, *link.triangle, entry, lambda row: element(right, row, column), store)


def generate(chain: Chain, config: Config, target: Target) -> GpuCode:
    kernel = _Kernel(chain, config)
    kernel.code.grid_dependency_sync()
    pending = kernel.fetch(chain.links[0])
    for number, link in enumerate(chain.links):
        for each in pending:
            kernel.stage(*each)
        kernel.code.call("sync_block")
        pending = kernel.fetch(chain.links[number + 1]) if link is not chain.links[-1] else []
        (kernel.solve if link.triangle else kernel.multiply)(link, kernel.slots.get(held(number)))
    return kernel.code


def configs(step: Step, target: Target) -> list[Config]:
    """Wide tiles read the left operands fewer times, so the widest that still fill the device go first."""
    if not target.is_gpu or not (pattern := pattern_of(step, Chained)):
        return []
    chain, offered = pattern.chain, []
    widths = [n for n in (128, 64, 32, 16) if chain.links[0].right.shape[-1] % n == 0]
    for columns in sorted(widths, key=lambda n: max(0, 0.9 * target.cores - hint(_blocks(chain, n)))):
        if fitting := target.shared_memory // _shared_bytes(chain, columns):
            is_crowded = fitting > 1 and hint(_blocks(chain, columns)) > target.cores
            for threads in (128, 256) if columns < 64 or is_crowded else (256, 128):
                offered.append(
                    {"columns": columns, "threads": threads, "resident": 1 + (is_crowded and threads == 128)}
                )
    return offered


def expand(step: Step, config: Config, target: Target) -> list[Step]:
    pattern = pattern_of(step, Chained)
    assert pattern is not None
    return [Launch("chain", generate, pattern.chain, config)]


FAMILY = Family("chain", configs, expand, quick=3)
