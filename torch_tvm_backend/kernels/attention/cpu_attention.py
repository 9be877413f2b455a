"""Attention on the CPU, in one kernel whose scores never leave the cache.

A task takes a tile of queries, one to a lane. So the softmax needs no sum across lanes, any number of keys fills the
vectors, and keys and values are read as they lie. A single query's lanes are the heads that share their keys.
Long sequences and lists of blocks are walked run by run, with an online softmax.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterator

from tvm import tirx

from ...ir import expr as E
from ...ir.expr import Expr
from ...ir.size import highest, hint, lowest, surely_le
from ...ir.steps import Launch, Step
from ...ir.target import Target
from ...ir.view import View, ceil_div, put, round_up
from ...ops.attention import Attention
from ..codegen.code import Code, Tir, convert, div, maximum, minimum, mod, select, vector_type
from ..codegen.cpu_emitter import CpuEmitter
from ..codegen.cpu_math import exp_below_one, expand_math
from ..codegen.emitter import Tile, constant, widen
from ..family import VENDOR, Config, Family
from ..loops.cpu_loop import PARALLEL_WORK, lanes_within, peak
from .query_tiles import HEADS, QUERIES, QueryTiles, shared_heads

_SUMS = 12  # vectors, which leave registers for the operands
_MAX_LENGTH = 2048  # of a head, and of the keys that make a single run; scores, queries and results are on the stack
_RUN = 256  # keys, where there are several runs


def _lane_axis(op: Attention) -> int:
    has_shared_lists = op.blocks is None or op.blocks.heads[1] == 1
    return HEADS if highest(op.query.shape[2]) == 1 and shared_heads(op) > 1 and has_shared_lists else QUERIES


class _Kernel:
    def __init__(self, op: Attention, vectors: int, lanes: int) -> None:
        self.op, self.code, self.vectors, self.lanes = op, Code(op), vectors, lanes
        self.emitter, self.block, self.vector = CpuEmitter(self.code), vectors * lanes, vector_type("float32", lanes)
        self.tiles = QueryTiles(op, self.block, _lane_axis(op))
        self.is_online = bool(op.blocks) or highest(op.scores[3]) > _MAX_LENGTH
        self.run = _RUN if self.is_online else highest(op.scores[3])
        # A tile of the result is a few rows by a few vectors of features.
        self.value_lanes = lanes_within(lowest(op.value.shape[3]), lanes)
        self.value_vectors = ceil_div(op.value.shape[3], self.value_lanes)
        self.rows = 2 * vectors if vectors > 1 else lanes_within(highest(self.tiles.group), 4)
        self.columns = min(max(8 // self.rows, 2), highest(self.value_vectors))
        self.parts = ceil_div(self.value_vectors, self.columns)

    def build(self) -> Code:
        op, code, tiles = self.op, self.code, self.tiles
        parallel = peak(op.query.numel * op.scores[3]) >= PARALLEL_WORK
        with code.loop(tiles.total, "parallel" if parallel else "serial") as task, tiles.enter(code, task):
            if op.mask and (op.pages or self.vectors == 1 or not op.mask.strides[tiles.axis]):
                tiles.end = code.let(minimum(tiles.end, self._end_of_mask(op.mask)))
            self.scores = code.registers("float32", self.run * self.block, "scores")
            self.factors = code.registers("float32", self.block, "factors")
            self.greatest = code.filled(self.vectors, self._splat(-math.inf), self.vector)
            self.totals = code.filled(self.vectors, self._splat(0), self.vector)
            (self._in_runs if self.is_online else self._at_once)(self._transposed_queries())
            if op.log_sums:
                self._store_log_sums(op.log_sums)
        return code

    def _at_once(self, queries: Tir) -> None:
        with self.tiles.key_runs(self.run) as (start, length, _):
            self._score(queries, start, length, self.op.visible)
            self._exponentiate(length)
            self._invert_totals()
            for first, part in self._result_tiles():
                sums = self._weigh_values(first, part, start, length)
                self._store(first, part, sums.__getitem__)

    def _in_runs(self, queries: Tir) -> None:
        code, size = self.code, self.rows * self.columns
        count = self.block // self.rows * highest(self.parts) * size
        results = code.registers(vector_type("float32", self.value_lanes), count, "results")
        with code.loop(count) as n:
            code.store(results, n, self._splat(0, self.value_lanes))

        def slot(first: Tir, part: Tir, n: int) -> Tir:
            return (first * highest(self.parts) + part * self.rows) * self.columns + n

        with self.tiles.key_runs(self.run) as (start, length, is_partial):
            before = [code.let(self.greatest[n]) for n in range(self.vectors)]
            for visible in code.either(self.op.visible is None or is_partial, self.op.visible, None):
                self._score(queries, start, length, visible)
            for n, shift in enumerate(self._shifts()):
                factor = self._of(exp_below_one(E.ACCUMULATOR), tirx.Sub(before[n], shift))
                code.store(self.factors, self._place(0, n), factor)
                code.store(self.totals, n, tirx.Mul(self.totals[n], factor))
            self._exponentiate(length)
            for first, part in self._result_tiles():
                sums = self._weigh_values(first, part, start, length)
                for n in range(size):
                    factor, at = widen(self.factors[first + n // self.columns], self.value_lanes), slot(first, part, n)
                    code.store(results, at, self.emitter.fma(results[at], factor, sums[n]))
        self._invert_totals()
        for first, part in self._result_tiles():
            self._store(first, part, lambda n, first=first, part=part: results[slot(first, part, n)])  # type: ignore[misc]

    def _at(self, value: Expr, position: list[Tir], lane_axis: int = 3, lanes: int = 1, given: Tir = None) -> Tir:
        known = {} if given is None else {E.ACCUMULATOR: [self.code.let(given)]}
        return self.emitter.values(value, Tile(position, (1,) * len(position), known, lane_axis, lanes))[0]

    def _of(self, function: Expr, argument: Tir) -> Tir:
        return self._at(function, [0] * 4, given=argument)

    def _key_row(self, key: Tir) -> list[Tir]:
        """Where a key and its value lie. The table's entries are checked by a step of their own."""
        op, entry, head = self.op, self.tiles.corner[0], self.tiles.key_head
        if op.pages is None:
            return [entry, head, key]
        number = E.cast(E.clamp(op.pages.number, 0, op.key.shape[0] - 1), "int32")
        page = self._at(number, [entry, self.code.let(div(key, op.key.shape[2]))])
        return [page, head, self.code.let(mod(key, op.key.shape[2]))]

    def _place(self, row: Tir, vector: int) -> Tir:
        return tirx.Ramp(convert(row * self.block + vector * self.lanes, "int32"), 1, self.lanes)

    def _splat(self, number: float, lanes: int = 0) -> Tir:
        return widen(constant(number, "float32"), lanes or self.lanes)

    def _products(
        self, count: int, lanes: int, terms: Tir, operands: Callable[[Tir], tuple[list[Tir], list[Tir]]]
    ) -> Tir:
        """Sums of outer products, row by row."""
        code, sums = self.code, self.code.filled(count, self._splat(0, lanes), vector_type("float32", lanes))
        with code.loop(terms) as term:
            rows, columns = ([code.let(widen(each, lanes)) for each in side] for side in operands(term))
            for number, (a, b) in enumerate(itertools.product(rows, columns)):
                code.store(sums, number, self.emitter.fma(a, b, sums[number]))
        return sums

    def _end_of_mask(self, mask: View) -> Tir:
        """The keys after the last visible one are not read: a text's padding, or the empty part of a cache."""
        code, end = self.code, self.code.filled(1, 0, "int32")
        with code.loop(self.tiles.count if mask.strides[self.tiles.axis] else 1) as lane:
            row = self.tiles.row(lane)
            with code.loop(mask.shape[3]) as key:
                is_seen = self._at(E.apply("ne", E.load(mask), -math.inf), [*row, key])
                code.store(end, 0, maximum(end[0], select(is_seen, key + 1, 0)))
        return code.let(end[0])

    def _transposed_queries(self) -> Tir:
        """Lanes beyond the last query repeat it."""
        code, width = self.code, self.op.query.shape[3]
        queries = code.registers("float32", width * self.block, "queries")
        with code.loop(self.block) as lane:
            row = self.tiles.nearest_row(lane)
            with code.loop(width) as column:
                code.store(queries, column * self.block + lane, self._at(E.load(self.op.query), [*row, column]))
        return queries

    def _guarded(self, node: Expr) -> Expr:
        """Lanes may lie beyond the last row, so a load that moves with them checks its bounds."""
        if node.op != "load":
            return node
        view, axis, tiles, indices = node.attr, self.tiles.axis, self.tiles, list(node.args[1:])
        is_even = not tiles.is_grouped or tiles.group % self.block == 0
        reach = round_up(tiles.length, self.block) if is_even else tiles.length + self.block
        shape, strides = put(view.shape, axis, reach), put(view.strides, axis, 0)
        if view.strides[axis]:
            if surely_le(reach, tiles.length):
                return node
            shape, strides = (*shape, tiles.length), (*strides, view.strides[axis])
            indices.append(E.position(axis, 4))
        return E.load(View(view.buffer, shape, strides, view.offset), indices, node.args[0].attr if node.args else 0)

    def _key_reader(self, keys: list[Tir]) -> Callable[[Tir], list[Tir]]:
        """Gives one feature of each key. 16-bit keys are widened first, by the vector."""
        code, load, width = self.code, E.load(self.op.key), self.op.key.shape[3]
        rows = [self._key_row(key) for key in keys]
        if self.op.key.dtype == "float32":
            return lambda column: [self._at(load, [*row, column]) for row in rows]
        wide, lanes = code.registers("float32", len(rows) * width, "keys"), lanes_within(width, self.lanes)
        with code.loop(ceil_div(width, lanes)) as part:
            left = code.let(minimum(part * lanes, width - lanes))
            for n, row in enumerate(rows):
                first = convert(n * width + left, "int32")
                place = tirx.Ramp(first, 1, lanes) if lanes > 1 else first
                code.store(wide, place, widen(self._at(load, [*row, left], 3, lanes), lanes))
        return lambda column: [wide[n * width + column] for n in range(len(rows))]

    def _score(self, queries: Tir, start: Tir, length: Tir, visible: Expr | None) -> None:
        """Raises `greatest`. That may miss a NaN, which spoils the total all the same."""
        op, code, vectors, rows = self.op, self.code, range(self.vectors), min(_SUMS // self.vectors, 8)
        value, greatest = E.rewrite(expand_math(op.masked_scores(E.ACCUMULATOR, visible)), self._guarded), self.greatest
        firsts = [self.tiles.row(n * self.lanes) for n in vectors]
        with code.loop(div(length + rows - 1, rows)) as tile:
            steps = [code.let(minimum(tile * rows + row, length - 1)) for row in range(rows)]
            keys = [code.let(start + step) for step in steps]
            read = self._key_reader(keys)
            sums = self._products(
                rows * self.vectors,
                self.lanes,
                op.query.shape[3],
                lambda at: (read(at), [queries[self._place(at, n)] for n in vectors]),
            )
            for number, (row, n) in enumerate(itertools.product(range(rows), vectors)):
                score = self._at(value, [*firsts[n], keys[row]], self.tiles.axis, self.lanes, sums[number])
                code.store(self.scores, self._place(steps[row], n), score := widen(score, self.lanes))
                code.store(greatest, n, tirx.Select(tirx.LT(greatest[n], score), score, greatest[n]))

    def _shifts(self) -> list[Tir]:
        finite = E.where(E.apply("eq", E.ACCUMULATOR, -math.inf), 0, E.ACCUMULATOR)
        return [self._of(finite, self.greatest[n]) for n in range(self.vectors)]

    def _exponentiate(self, length: Tir) -> None:
        code, shifts = self.code, self._shifts()
        with code.loop(length) as step:
            for n, shift in enumerate(shifts):
                place = self._place(step, n)
                weight = self._of(exp_below_one(E.ACCUMULATOR), tirx.Sub(self.scores[place], shift))
                code.store(self.scores, place, weight)
                code.store(self.totals, n, tirx.Add(self.totals[n], weight))

    def _invert_totals(self) -> None:
        """The factor of a query that sees no key is 0."""
        inverse = E.where(E.apply("eq", E.ACCUMULATOR, 0), 0, 1.0 / E.ACCUMULATOR)
        for n in range(self.vectors):
            self.code.store(self.factors, self._place(0, n), self._of(inverse, self.totals[n]))

    def _result_tiles(self) -> Iterator[tuple[Tir, Tir]]:
        """Inside a loop over them: a tile's first lane, and the number of its part of the features."""
        code = self.code
        with code.loop(div(self.tiles.count + self.rows - 1, self.rows)) as tile, code.loop(self.parts) as part:
            yield code.let(tile * self.rows), part

    def _features(self, part: Tir) -> list[Tir]:
        """The last vectors are moved back to lie inside."""
        lanes, last = self.value_lanes, self.op.value.shape[3] - self.value_lanes
        return [self.code.let(minimum((self.columns * part + n) * lanes, last)) for n in range(self.columns)]

    def _weigh_values(self, first: Tir, part: Tir, start: Tir, length: Tir) -> Tir:
        columns, load = self._features(part), E.load(self.op.value)

        def operands(step: Tir) -> tuple[list[Tir], list[Tir]]:
            row = self._key_row(self.code.let(start + step))
            weights = [self.scores[step * self.block + first + n] for n in range(self.rows)]
            return weights, [self._at(load, [*row, column], 3, self.value_lanes) for column in columns]

        return self._products(self.rows * self.columns, self.value_lanes, length, operands)

    def _store(self, first: Tir, part: Tir, sums: Callable[[int], Tir]) -> None:
        code, lanes, columns = self.code, self.value_lanes, self._features(part)
        for row in range(self.rows):
            lane = code.let(first + row)
            with code.when(convert(lane, "int32") < self.tiles.count):
                for number, column in enumerate(columns, self.columns * row):
                    result = code.let(tirx.Mul(sums(number), widen(self.factors[lane], lanes)))
                    self.emitter.store(
                        self.op.out, Tile([*self.tiles.row(lane), column], (1,) * 4, {}, 3, lanes), [result]
                    )

    def _store_log_sums(self, log_sums: View) -> None:
        code = self.code
        for n in range(self.vectors):
            log_sum = tirx.Add(self.greatest[n], self._of(E.apply("log", E.ACCUMULATOR), self.totals[n]))
            code.store(self.factors, self._place(0, n), log_sum)
        with code.loop(self.tiles.count) as lane:
            self.emitter.store(log_sums, Tile(self.tiles.row(lane), (1,) * 3), [code.let(self.factors[lane])])


def generate(op: Attention, config: Config, target: Target) -> Code:
    return _Kernel(op, config["vectors"], target.vector_bytes // 4).build()


def expand(step: Attention, config: Config, target: Target) -> list[Step]:
    return [Launch("cpu_attention", generate, step, config)]


def _family(name: str, *, raced: bool) -> Family:
    """Plain attention in 16 bits, or of a few queries, is left to the library wherever that may be called."""

    def configs(step: Step, target: Target) -> list[Config]:
        if target.is_gpu or not isinstance(step, Attention) or step.only_max or step.dropout:
            return []
        if not isinstance(step.query.shape[3], int) or not isinstance(shared_heads(step), int):
            return []
        if max(step.query.shape[3], highest(step.value.shape[3])) > _MAX_LENGTH:
            return []
        lanes, is_wide = target.vector_bytes // 4, step.query.dtype == "float32"
        is_few = hint(step.query.shape[2]) < lanes
        if step.pages and not (is_few or is_wide):  # the library's 16-bit products repay a copy of the pages
            return []
        if raced != (not step.is_plain or (is_wide and not is_few and lowest(step.value.shape[3]) >= lanes)):
            return []
        return [{"vectors": 1}] if is_few else [{"vectors": 2}, {"vectors": 3}]

    return Family(name, configs, expand, 2, lambda step, target: VENDOR + 0.5, "" if raced else "library")


FAMILIES = _family("cpu_attention", raced=True), _family("spare_cpu_attention", raced=False)
