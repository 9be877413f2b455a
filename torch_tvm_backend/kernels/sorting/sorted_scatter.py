"""A sum of many rows into few on the GPU, as of a graph's edges into its nodes. It needs no atomics.

The rows are sorted by destination, and a thread adds up one vector of one destination's run. Runs may be very uneven,
so a launch before that sums each aligned chunk of rows that lies within one run.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from tvm import tirx

from ...ir import domain
from ...ir import expr as E
from ...ir.size import gcd, highest, hint
from ...ir.steps import Launch, Loop, Step
from ...ir.target import Target
from ...ir.view import Opaque, Shape, View, allocate, ceil_div, put
from ...ops.group import pattern_of
from ...ops.group.scattered_sum import ScatteredSum, scattered_sum
from ...ops.sort import CountingSort
from ..codegen.code import GpuCode, Tir, convert, div, equal, every, minimum, select, within
from ..codegen.emitter import Tile, constant
from ..codegen.gpu_emitter import GpuEmitter
from ..family import TEMPLATE, Config, Family
from ..loops.gpu_loop import vector_width
from . import radix

_THREADS, _CHUNK = 128, 64
_LEAST_RUN, _LEAST_ROW = 2, 16  # rows for each destination, and elements in a row
_LEAST_POINTS = 2**16  # for each multiprocessor; fewer do not repay the sort's launches


@dataclass(frozen=True, eq=False)
class RunStarts(Step):
    """out[d] is the number of sorted `destinations` below d."""

    destinations: View
    out: View


@dataclass(frozen=True, eq=False)
class _Sums(Step):
    term: E.Expr  # over the rows as they are given, and the axes of a row
    rows: View  # where each sorted row came from
    chunks: View  # the sums of those that lie within a run
    width: int


@dataclass(frozen=True, eq=False)
class ChunkSums(_Sums):
    destinations: View

    def outputs(self) -> list[View | Opaque]:
        return [self.chunks]


@dataclass(frozen=True, eq=False)
class RunSums(_Sums):
    starts: View
    initial: E.Expr
    result: Loop

    def outputs(self) -> list[View | Opaque]:
        return self.result.outputs()

    def inner_loops(self) -> Sequence[Loop]:
        return (self.result,)


def _thread_for_each(op: Step, count: int, resident: int = 0) -> tuple[GpuCode, Tir]:
    code = GpuCode(op, ceil_div(count, _THREADS), _THREADS, min_blocks=resident)
    code.grid_dependency_sync()
    return code, code.let(convert(code.block, code.index_type) * _THREADS + convert(code.thread, code.index_type))


def generate_starts(op: RunStarts, config: Config, target: Target) -> GpuCode:
    """A binary search, which takes as long whatever the gaps between destinations."""
    (code, number), length = _thread_for_each(op, op.out.numel), op.destinations.numel
    emitter, below = GpuEmitter(code), 0
    with code.when(number < op.out.numel):
        for bit in reversed(range(highest(length).bit_length())):
            more = code.let(convert(below, "int32") + 2**bit)
            last = emitter.read(op.destinations, minimum(more, length) - 1)
            below = code.let(select(every(within(more - 1, length), last < convert(number, "int32")), more, below))
        emitter.write(op.out, below, number)
    return code


class _Accumulator:
    """A thread's sums, for one vector of one row of `shape`. It has so many `rows` in flight."""

    def __init__(self, op: _Sums, shape: Shape, rows: int, resident: int = 0) -> None:
        self._op, self._at_once = op, rows
        self._counts = (*shape[:-1], shape[-1] // op.width)
        self.code, self._number = _thread_for_each(op, math.prod(self._counts), resident)
        self.emitter, self.is_inside = GpuEmitter(self.code), self._number < math.prod(self._counts)
        self.row, *outer, vector = self.code.unravel(self._number, self._counts)
        self._within = [*outer, self.code.let(vector * op.width)]
        self._sums = self.code.filled(op.width, -0.0)

    def tile(self, row: Tir) -> Tile:
        return Tile([row, *self._within], put((1,) * len(self._counts), len(self._within), self._op.width))

    @property
    def totals(self) -> list[Tir]:
        return [self.code.let(self._sums[n]) for n in range(self._op.width)]

    def add(self, term: E.Expr, count: Tir, row_of: Callable[[Tir], Tir]) -> None:
        code = self.code
        with code.loop(code.let(div(count + (self._at_once - 1), self._at_once))) as turn:
            numbers = [code.let(turn * self._at_once + n) for n in range(self._at_once)]
            tiles = [self.tile(row_of(code.let(minimum(number, count - 1)))) for number in numbers]
            # A row's loads depend on each other, so all rows take each step together, and the gathers last.
            for node in sorted(E.loads(term), key=lambda node: len(E.loads(node))):
                for tile in tiles:
                    self.emitter.start_load(node, tile)
            for number, tile in zip(numbers, tiles, strict=True):
                for n, value in enumerate(self.emitter.values(term, tile)):
                    addend = select(number < count, value, constant(-0.0, "float32"))
                    code.store(self._sums, n, tirx.Add(self._sums[n], addend))


def generate_chunks(op: ChunkSums, config: Config, target: Target) -> GpuCode:
    sums = _Accumulator(op, op.chunks.shape, **config)
    code, read = sums.code, sums.emitter.read
    first = code.let(convert(sums.row, "int32") * _CHUNK)
    with (
        code.when(tirx.And(sums.is_inside, first + _CHUNK <= op.rows.numel)),
        code.when(equal(read(op.destinations, first), read(op.destinations, first + (_CHUNK - 1)))),
    ):
        sums.add(op.term, _CHUNK, lambda n: read(op.rows, first + n))
        sums.emitter.store(op.chunks, sums.tile(sums.row), sums.totals)
    return code


def generate(op: RunSums, config: Config, target: Target) -> GpuCode:
    sums = _Accumulator(op, op.result.shape, **config)
    code, emitter = sums.code, sums.emitter
    with code.when(sums.is_inside):
        start, end = (emitter.read(op.starts, sums.row + n) for n in (0, 1))
        first = code.let(div(start + (_CHUNK - 1), _CHUNK))
        chunks = code.let(tirx.max(div(end, _CHUNK) - first, 0))

        def loose_row(n: Tir) -> Tir:
            return emitter.read(op.rows, start + n + select(start + n < first * _CHUNK, 0, chunks * _CHUNK))

        sums.add(op.term, code.let(end - start - chunks * _CHUNK), loose_row)
        sums.add(E.load(op.chunks), chunks, lambda n: code.let(first + n))
        tile = sums.tile(sums.row)
        pairs = zip(emitter.values(op.initial, tile), sums.totals, strict=True)
        tile.given[E.ACCUMULATOR] = [code.let(tirx.Add(*pair)) for pair in pairs]
        emitter.evaluate(op.result, tile)
    return code


def _pattern(step: Step) -> ScatteredSum | None:
    return pattern_of(step, ScatteredSum) or scattered_sum(step)


def _sort(pattern: ScatteredSum) -> CountingSort:
    """Of new buffers."""
    keys, destinations, rows = (allocate("int32", (1, pattern.scatter.shape[0])) for _ in range(3))
    return CountingSort(keys, destinations, rows, highest(pattern.result.shape[0]))


def configs(step: Step, target: Target) -> list[Config]:
    if not target.is_gpu or not (pattern := _pattern(step)):
        return []
    (length, *row), destinations = pattern.scatter.shape, pattern.result.shape[0]
    if hint(length) < _LEAST_RUN * hint(destinations) or hint(math.prod(row)) < _LEAST_ROW:
        return []
    if hint(pattern.scatter.out.numel) < _LEAST_POINTS * target.cores:
        return []
    if highest(destinations) < 2 or max(highest(destinations), highest(length)) >= 2**30:
        return []
    offered: list[Config] = [{"rows": 2, "resident": 12}, {"rows": 4}, {"rows": 1, "resident": 16}]
    return offered if radix.configs(_sort(pattern), target) else []


def expand(step: Step, config: Config, target: Target) -> list[Step]:
    pattern = _pattern(step)
    assert pattern and pattern.scatter.place
    scatter, result, sort = pattern.scatter, pattern.result, _sort(pattern)
    (length, *row), last = scatter.shape, scatter.out.rank - 1
    along_rows = domain.Mapping((length,), ((0, 1),), (0,) * scatter.out.rank)
    keys = Loop(sort.x.select(0, 0), E.cast(domain.remap_value(pattern.scatter.place.args[1], along_rows), "int32"))
    destinations, starts = sort.values.select(0, 0), allocate("int32", (result.shape[0] + 1,))
    chunks, width = allocate("float32", (ceil_div(length, _CHUNK), *row)), gcd(4, vector_width(scatter, last))
    common = scatter.value.args[0], sort.indices.select(0, 0), chunks, width
    return [
        keys,
        *radix.expand(sort, radix.configs(sort, target)[0], target),
        Launch("run_starts", generate_starts, RunStarts(destinations, starts), {}),
        Launch("chunk_sums", generate_chunks, ChunkSums(*common, destinations), {"rows": 4}),
        Launch("sorted_scatter", generate, RunSums(*common, starts, pattern.initial, result), config),
    ]


FAMILY = Family("sorted_scatter", configs, expand, quick=3, priority=lambda step, target: TEMPLATE)
