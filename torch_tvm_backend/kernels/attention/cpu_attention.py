"""Attention on the CPU, in one kernel whose scores never leave the cache.

A task takes a block of queries, one to a lane. So the softmax needs no sum across lanes, any number of keys fills the
vectors, and keys and values are read as they lie.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable

from tvm import tirx

from ...ir import expr as E
from ...ir.expr import Expr
from ...ir.size import highest, hint
from ...ir.steps import Launch, Step
from ...ir.target import Target
from ...ir.view import View, ceil_div, put, round_up
from ...ops.attention import Attention
from ..codegen.code import Code, Tir, convert, div, maximum, minimum, vector_type
from ..codegen.cpu_emitter import CpuEmitter
from ..codegen.cpu_math import exp_below_one
from ..codegen.emitter import Tile, constant, widen
from ..family import VENDOR, Config, Family
from ..loops.cpu_loop import PARALLEL_WORK, peak
from .unfused import masked_scores

_SUMS = 12  # vectors, which leave registers for the operands
_MAX_LENGTH = 2048  # of the keys and of a head; a block's scores and queries are on the stack


class _Kernel:
    def __init__(self, op: Attention, vectors: int, lanes: int) -> None:
        self.op, self.code, self.vectors, self.lanes = op, Code(op), vectors, lanes
        self.emitter, self.block, self.vector = CpuEmitter(self.code), vectors * lanes, vector_type("float32", lanes)

    def build(self) -> Code:
        op, code = self.op, self.code
        (batch, heads, queries, width), keys, (low, high) = op.query.shape, op.key.shape[2], op.diagonals
        counts = (batch, heads, ceil_div(queries, self.block))
        parallel = peak(op.query.numel * keys) >= PARALLEL_WORK
        with code.loop(math.prod(counts), "parallel" if parallel else "serial") as task:
            entry, head, block = code.unravel(task, counts)
            self.head, self.shared_head = [entry, head], [entry, code.let(div(head, heads // op.key.shape[1]))]
            self.first = code.let(convert(block * self.block, "int32"))
            self.count = code.let(minimum(queries - self.first, self.block))
            self.start = code.let(maximum(self.first + low, 0)) if op.band else 0
            self.end = code.let(minimum(self.first + self.count + high, keys)) if op.is_banded else keys
            self.scores = code.registers("float32", highest(keys) * self.block, "scores")
            self._weigh_values(self._exponentiate(self._score(self._transposed_queries(width))))
        return code

    def _at(self, value: Expr, position: list[Tir], lane_axis: int = 3, lanes: int = 1, given: Tir = None) -> Tir:
        known = {} if given is None else {E.ACCUMULATOR: [self.code.let(given)]}
        return self.emitter.values(value, Tile(position, (1,) * 4, known, lane_axis, lanes))[0]

    def _read(self, view: View, row: Tir, column: Tir, lanes: int = 1) -> Tir:
        """Of the keys or the values, as a whole vector."""
        return widen(self._at(E.load(view), [*self.shared_head, row, column], 3, lanes), self.lanes)

    def _place(self, row: Tir, vector: int) -> Tir:
        return tirx.Ramp(convert(row * self.block + vector * self.lanes, "int32"), 1, self.lanes)

    def _splat(self, number: float) -> Tir:
        return widen(constant(number, "float32"), self.lanes)

    def _products(self, count: int, terms: Tir, operands: Callable[[Tir], tuple[list[Tir], list[Tir]]]) -> Tir:
        """Sums of outer products, row by row."""
        code, sums = self.code, self.code.filled(count, self._splat(0), self.vector)
        with code.loop(terms) as term:
            rows, columns = ([code.let(each) for each in side] for side in operands(term))
            for number, (a, b) in enumerate(itertools.product(rows, columns)):
                code.store(sums, number, self.emitter.fma(a, b, sums[number]))
        return sums

    def _transposed_queries(self, width: int) -> Tir:
        """Lanes beyond the last query repeat it."""
        code, queries = self.code, self.code.registers("float32", width * self.block, "queries")
        with code.loop(self.block) as lane:
            row = code.let(self.first + minimum(lane, self.count - 1))
            with code.loop(width) as column:
                code.store(
                    queries, column * self.block + lane, self._at(E.load(self.op.query), [*self.head, row, column])
                )
        return queries

    def _score(self, queries: Tir) -> Tir:
        """Gives each query's greatest score. That may miss a NaN, which spoils the total all the same."""
        op, code, vectors, mask = self.op, self.code, range(self.vectors), self.op.mask
        bias = E.load(mask) if mask else None
        if mask and mask.strides[2]:
            bias = E.gather(mask, put(mask.shape, 2, round_up(mask.shape[2], self.block)), {2: E.position(2, 4)})
        value, rows = masked_scores(op, E.ACCUMULATOR, bias), _SUMS // self.vectors
        greatest = code.filled(self.vectors, self._splat(-math.inf), self.vector)
        with code.loop(div(maximum(self.end - self.start, 0) + rows - 1, rows)) as tile:
            keys = [code.let(minimum(self.start + tile * rows + row, self.end - 1)) for row in range(rows)]
            sums = self._products(
                _SUMS,
                op.query.shape[3],
                lambda at: (
                    [self._read(op.key, key, at) for key in keys],
                    [queries[self._place(at, n)] for n in vectors],
                ),
            )
            firsts = [code.let(self.first + n * self.lanes) for n in vectors]
            for number, (key, n) in enumerate(itertools.product(keys, vectors)):
                score = self._at(value, [*self.head, firsts[n], key], 2, self.lanes, sums[number])
                code.store(self.scores, self._place(key, n), score)
                code.store(greatest, n, tirx.Select(tirx.LT(greatest[n], score), score, greatest[n]))
        return greatest

    def _exponentiate(self, greatest: Tir) -> Tir:
        """Gives what normalizes each query's weights, or 0 if it sees no key."""
        code, origin, x = self.code, [0] * 4, E.ACCUMULATOR
        finite, inverse = E.where(E.apply("eq", x, -math.inf), 0, x), E.where(E.apply("eq", x, 0), 0, 1.0 / x)
        shifts = [self._at(finite, origin, given=greatest[n]) for n in range(self.vectors)]
        totals = code.filled(self.vectors, self._splat(0), self.vector)
        with code.loop(self.end - self.start) as step:
            for n, shift in enumerate(shifts):
                place = self._place(self.start + step, n)
                weight = self._at(exp_below_one(x), origin, given=tirx.Sub(self.scores[place], shift))
                code.store(self.scores, place, weight)
                code.store(totals, n, tirx.Add(totals[n], weight))
        factors = code.registers("float32", self.block, "factors")
        for n in range(self.vectors):
            code.store(factors, self._place(0, n), self._at(inverse, origin, given=totals[n]))
        return factors

    def _weigh_values(self, factors: Tir) -> None:
        """A tile is a few queries by two vectors of features. The last vectors are moved back to lie inside."""
        op, code, lanes, rows = self.op, self.code, self.lanes, 2 * self.vectors
        width = op.value.shape[3]
        with code.loop(div(self.count + rows - 1, rows)) as tile, code.loop(ceil_div(width, 2 * lanes)) as part:
            columns = [code.let(minimum((2 * part + n) * lanes, width - lanes)) for n in range(2)]

            def operands(step: Tir) -> tuple[list[Tir], list[Tir]]:
                key = code.let(self.start + step)
                weights = [widen(self.scores[key * self.block + tile * rows + row], lanes) for row in range(rows)]
                return weights, [self._read(op.value, key, column, lanes) for column in columns]

            sums = self._products(2 * rows, self.end - self.start, operands)
            for row in range(rows):
                lane = code.let(tile * rows + row)
                with code.when(convert(lane, "int32") < self.count):
                    for number, column in enumerate(columns, 2 * row):
                        result = code.let(tirx.Mul(sums[number], widen(factors[lane], lanes)))
                        place = Tile([*self.head, code.let(self.first + lane), column], (1,) * 4, {}, 3, lanes)
                        self.emitter.store(op.out, place, [result])


def generate(op: Attention, config: Config, target: Target) -> Code:
    return _Kernel(op, config["vectors"], target.vector_bytes // 4).build()


def configs(step: Step, target: Target) -> list[Config]:
    if target.is_gpu or not isinstance(step, Attention) or step.query.dtype != "float32":
        return []
    lanes, (queries, width), (keys, value_width) = target.vector_bytes // 4, step.query.shape[2:], step.value.shape[2:]
    fits = isinstance(width, int) and max(highest(keys), width) <= _MAX_LENGTH and value_width >= lanes
    is_grouped = isinstance(step.query.shape[1] // step.key.shape[1], int)
    return [{"vectors": 2}, {"vectors": 3}] if fits and is_grouped and hint(queries) >= lanes else []


def expand(step: Attention, config: Config, target: Target) -> list[Step]:
    return [Launch("cpu_attention", generate, step, config)]


FAMILY = Family("cpu_attention", configs, expand, quick=2, priority=lambda step, target: VENDOR + 0.5)
