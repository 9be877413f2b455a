"""Which tiles of scores a pass visits, and which block takes which tile of rows."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

from ....ir.size import surely_le
from ....ir.view import ceil_div
from ...codegen.code import GpuCode, Tir, convert, div, every, extern, lane, maximum, minimum, mod, pack, select
from ...cuda.pipeline import Pipeline, Stage
from ...cuda.schedulers import TileScheduler, Work
from ..block_lists import LiveTiles
from .masks import CUT, PARTIAL, WEIGHED
from .tiling import HEADER_BYTES, Pass, Tiling


class _Run:
    """The tiles that a band and a mask leave to a tile of rows."""

    def __init__(self, code: GpuCode, step: Pass, tiling: Tiling, head: Sequence[Tir], first_row: Tir) -> None:
        self._code, self._step, self._columns = code, step, tiling.columns
        self._row = [*head, div(first_row, tiling.rows)]
        self._most = convert(ceil_div(tiling.shape[3], tiling.columns), "int32")
        first, end = convert(0, "int32"), self._most
        if step.tables:
            spans = step.tables.spans
            words = code.let(code.memory[spans.buffer].load("int32x2", code.position(spans, self._row)))
            first, end = lane(words, 0), lane(words, 1)
        if step.op.forward.is_banded:
            low, high = tiling.diagonals
            first = maximum(first, div(maximum(first_row + low, 0), tiling.columns))
            end = minimum(end, div(maximum(first_row + (tiling.rows + high + tiling.columns - 1), 0), tiling.columns))
        self._first = code.let(first)
        self.count = code.let(maximum(end - self._first, 0))

    def _tile(self, step: Tir) -> Tir:
        return minimum(self._first + step, self._most - 1)

    def first_column(self, step: Tir) -> Tir:
        return self._code.let(self._tile(step) * self._columns)

    def flags(self, step: Tir) -> Tir:
        op, tables = self._step.op.forward, self._step.tables
        if tables is None:
            return PARTIAL * bool(op.visible) + WEIGHED * bool(op.mask)
        place = self._code.position(tables.kinds, [*self._row, self._tile(step)])
        return self._code.memory[tables.kinds.buffer].load("int32", place) & (PARTIAL | WEIGHED) | PARTIAL * bool(
            op.visible
        )


def elected() -> Tir:
    """True in one thread of a warp, always the same. ptxas then knows that a copy's operands are uniform."""
    return extern("bool", "elect_one")


def write_header(code: GpuCode, stage: Stage, values: Sequence[Tir]) -> None:
    """The producer's next arrival at the stage's barrier publishes it."""
    code.shared.store("int32x4", div(stage.offset, HEADER_BYTES), pack([convert(each, "int32") for each in values]))


def read_header(code: GpuCode, stage: Stage) -> list[Tir]:
    words = code.let(code.shared.load("int32x4", div(stage.offset, HEADER_BYTES)))
    return [code.let(lane(words, n)) for n in range(4)]


@dataclass(frozen=True)
class RowTile(Work):
    """Its corner is (batch, first head of queries, row). Each live tile of columns takes a step for each head."""

    live: LiveTiles | _Run | None = None  # only the producer knows them


class DynamicScheduler(TileScheduler[RowTile]):
    """Tiles differ widely in length, so a producer that runs out of work takes the next from a counter, longest first.

    It tells its consumers through a pipeline, where a tile without steps marks the end.
    """

    total_steps = 0  # only pipelines that multicast need it

    def __init__(self, code: GpuCode, step: Pass, tiling: Tiling, pipeline: Pipeline) -> None:
        super().__init__(code, None)
        self._step, self._tiling, self._pipeline, self._tile = (
            step,
            tiling,
            pipeline,
            code.filled(1, code.block, "int32"),
        )

    def _first_row(self, head: Sequence[Tir], turn: Tir) -> Tir:
        code, tiling, order = self.code, self._tiling, self._step.order
        if (
            order is None or tiling.blocks is None
        ):  # under a causal mask, the first keys and the last queries are longest
            return (turn if tiling.over_keys else tiling.row_tiles - 1 - turn) * tiling.rows
        size = tiling.blocks.size[0]
        block = code.memory[order.buffer].load("int32", code.position(order, [*head, div(turn, size // tiling.rows)]))
        return block * size + mod(turn, size // tiling.rows) * tiling.rows

    def work(self, number: Tir, first_step: Tir) -> RowTile:
        code, tiling = self.code, self._tiling
        section, turn, member = code.unravel(self._tile[0], tiling.grid)
        batch, head = code.unravel(
            section * tiling.grid[2] + member, (tiling.shape[0], tiling.shape[1] // tiling.sharing)
        )
        head = batch, code.let(head * tiling.sharing)
        first_row = code.let(convert(self._first_row(head, turn), "int32"))
        live: LiveTiles | _Run
        if tiling.blocks:
            live = LiveTiles(code, tiling.blocks, head, first_row, tiling.shape[3], tiling.columns)
        else:
            live = _Run(code, self._step, tiling, head, first_row)
        return RowTile(number, (*head, first_row), code.let(maximum(live.count * tiling.sharing, 1)), first_step, live)

    def _publish(self, number: Tir, values: Sequence[Tir]) -> None:
        write_header(self.code, stage := self._pipeline.producer_acquire(number), values)
        self._pipeline.producer_expect(stage, 0)

    def _advance(self, counts: Tir, work: RowTile) -> None:
        self.code.store(counts, 0, work.number + 1)
        self.code.store(counts, 1, work.first_step + work.steps)

    @contextmanager
    def tiles(self) -> Iterator[RowTile]:
        code, tiling, counter = self.code, self._tiling, self._step.counter
        counts = code.filled(2, 0, "int32")
        with code.when(elected()):
            with code.as_long_as(self._tile[0] < tiling.tiles):
                work = self.work(code.let(counts[0]), code.let(counts[1]))
                self._publish(work.number, (*work.corner, work.steps))
                yield work
                self._advance(counts, work)
                taken = extern(
                    "int32", "atomic_increment", code.memory[counter.buffer].address("int32", counter.offset)
                )
                code.store(self._tile, 0, tiling.tiles if surely_le(tiling.tiles, code.blocks) else taken + code.blocks)
            self._publish(counts[0], (0,) * 4)

    @contextmanager
    def tiles_of(self, team: Tir, teams: int) -> Iterator[RowTile]:
        code = self.code
        counts, header = code.filled(2, 0, "int32"), code.registers("int32", 4)

        def receive() -> None:
            for n, value in enumerate(read_header(code, self._pipeline.consumer_wait(counts[0]))):
                code.store(header, n, extern("int32", "warp_uniform", value))

        receive()
        with code.as_long_as(header[3] > 0):
            number, first_step, *corner, steps = map(code.let, (counts[0], counts[1], *(header[n] for n in range(4))))
            yield (work := RowTile(number, corner, steps, first_step))
            self._pipeline.consumer_release(number, sync_warp=True)
            self._advance(counts, work)
            receive()


def step_header(code: GpuCode, tiling: Tiling, work: RowTile, step: Tir) -> list[Tir]:
    """Its first column, its head of queries, its tile's flags, and the end of the columns that may be seen."""
    assert work.live is not None
    tile, live, op = code.let(div(step, tiling.sharing)), work.live, tiling.op.forward
    (low, high), top, left = (
        tiling.diagonals,
        convert(work.corner[2], "int32"),
        convert(live.first_column(tile), "int32"),
    )
    end = code.let(select(convert(live.count, "int32") > 0, tiling.shape[3], 0))
    is_whole = every(top + tiling.rows <= tiling.shape[2], left + tiling.columns <= end)
    if op.is_banded:
        is_whole = every(is_whole, left - top >= low + tiling.rows - 1, left - top <= high - tiling.columns + 1)
    if isinstance(live, LiveTiles):
        flags = WEIGHED * bool(op.mask) + (select(live.is_partial(tile), PARTIAL, 0) if op.visible else 0)
    else:
        flags = live.flags(tile)
    return [left, code.let(work.corner[1] + mod(step, tiling.sharing)), flags + select(is_whole, 0, CUT), end]
