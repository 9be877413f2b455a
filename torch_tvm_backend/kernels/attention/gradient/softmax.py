"""The softmax and its gradient, on a warp's 16 rows of a tile of products in the mma instructions' layout."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from tvm import tirx

from ....ir import expr as E
from ....ir.expr import Expr
from ....ir.size import gcd
from ....ir.view import View
from ....ops.attention import Attention
from ...codegen.code import (
    GpuCode,
    Tir,
    convert,
    div,
    equal,
    every,
    extern,
    lane,
    maximum,
    minimum,
    mod,
    select,
    within,
)
from ...codegen.emitter import constant
from ...codegen.gpu_emitter import GpuEmitter
from ...cuda.pipeline import Stage
from ..dropout import KeptScores
from ..scores import along_row, is_bounded, scaled_score, split_factor, with_fast_math
from ..softmax import ZERO, any_lane, row_registers, with_mask
from .masks import PARTIAL, WEIGHED
from .schedule import RowTile, read_header
from .tiling import HEADER_BYTES, Pass, Tiling

_LOG2_E = math.log2(math.e)


def log_sum_unit(op: Attention) -> float:
    """The factor by which the statistics hold the log-sums. Where a score may be as low as the lowest finite number,
    they are subtracted before anything is scaled."""
    return 1.0 if op.mask or (op.score and not is_bounded(split_factor(scaled_score(op))[0])) else _LOG2_E


@dataclass(frozen=True)
class Pair:
    """Two neighbouring scores."""

    register: int  # of the first
    probs: Sequence[Tir]
    weights: Sequence[Tir]  # the probabilities times the slope
    products: Sequence[Tir] = ()
    seen: Sequence[Tir] = (True, True)


class Rows:
    """A thread's two rows of a tile of rows."""

    def __init__(self, code: GpuCode, step: Pass, tiling: Tiling, work: RowTile, first_row: Tir) -> None:
        self.code, self.step, self.tiling, self.batch = code, step, tiling, work.corner[0]
        self.rows = [code.let(first_row + div(code.lane, 4) + top, "row") for top in (0, 8)]
        if not tiling.over_keys:
            memory = code.memory[step.statistics.buffer]
            places = [code.position(step.statistics, [*work.corner[:2], row & -2]) + (row & 1) for row in self.rows]
            self.statistics = [[code.let(memory.load("float32", at + n)) for at in places] for n in (0, 2)]


class SoftmaxGradient:
    """For one tile. Making it works out which scores are seen, so make it while the tile's products are in flight."""

    def __init__(self, rows: Rows, note: Stage) -> None:
        self._rows, self._note, self._code, self._tiling = rows, note, rows.code, rows.tiling
        code, self._op = rows.code, rows.step.op
        self.first_column, self.head, flags, end = read_header(code, note)
        self._column = code.let(self.first_column + mod(code.thread, 4) * 2)
        self._bits = code.registers("uint32", 2)  # for each row, whether each of the thread's scores is seen
        self._hides, self._is_weighed = code.filled(1, 0, "int32"), code.let(flags >= WEIGHED)
        # The branch below keeps ptxas from moving the wait for the products above the random numbers.
        dropout, place = self._op.forward.dropout, (rows.batch, self.head, rows.rows[0], self.first_column)
        self._kept = dropout and KeptScores(code, dropout, place, rows.tiling.columns, over_keys=rows.tiling.over_keys)
        with code.when(flags > 0):
            for half, row in enumerate(rows.rows):
                code.store(self._bits, half, self._bits_in_range(row, end))
            with code.when((flags & PARTIAL) > 0):
                if rows.step.tables:
                    self._keep_listed(rows.step.tables.words)
                if self._op.forward.visible:
                    self._keep_visible(self._op.forward.visible)
            whole = tirx.const(2 ** (self._tiling.columns // 4) - 1, "uint32")
            code.store(self._hides, 0, select(any_lane(tirx.NE(self._bits[0] & self._bits[1], whole)), 1, 0))

    def _bits_before(self, column: Tir) -> Tir:
        code, one = self._code, tirx.const(1, "uint64")
        distance = code.let(minimum(maximum(column - self._column, 0), self._tiling.columns))
        return convert((one << convert(div(distance, 8) * 2 + minimum(mod(distance, 8), 2), "uint64")) - one, "uint32")

    def _bits_in_range(self, row: Tir, end: Tir) -> Tir:
        end, (low, high) = select(row < self._tiling.shape[2], end, 0), self._tiling.diagonals
        if not self._op.forward.is_banded:
            return self._bits_before(end)
        return self._bits_before(minimum(end, row + (high + 1))) & tirx.bitwise_not(self._bits_before(row + low))

    def _row(self, half: int) -> list[Tir]:
        """Its batch, head and position. One after the last stands for that."""
        return [self._rows.batch, self.head, self._code.let(minimum(self._rows.rows[half], self._tiling.shape[2] - 1))]

    def _keep_listed(self, words: View) -> None:
        code, tile = self._code, div(self.first_column, self._tiling.columns)
        for half in range(2):
            place = code.position(words, [*self._row(half), tile, mod(code.thread, 4)])
            code.store(self._bits, half, self._bits[half] & code.memory[words.buffer].load("uint32", place))

    def _values(self, value: Expr, register: int, products: Sequence[Tir] = ()) -> list[Tir]:
        """At a pair of scores."""
        code, tiling, row = self._code, self._tiling, self._row(register // 2 % 2)
        unit = tiling.blocks.size[1] if tiling.blocks else tiling.columns
        columns, inside = [code.let(self._column + register // 4 * 8)], gcd(unit, tiling.shape[3]) == unit
        return along_row(code, tiling.oriented(value), tiling.shape, row, columns, products, inside=inside)

    def _keep_visible(self, visible: Expr) -> None:
        words: list[list[Tir]] = [[], []]
        for register in range(0, self._tiling.columns // 2, 2):
            for n, is_seen in enumerate(self._values(visible, register)):
                bit = tirx.const(1 << (register // 4 * 2 + n), "uint32")
                words[register // 2 % 2].append(select(is_seen, bit, 0))
        for half, bits in enumerate(words):
            self._code.store(self._bits, half, self._bits[half] & functools.reduce(tirx.bitwise_or, bits))

    def _statistic(self, which: int, register: int) -> list[Tir]:
        """The log-sums (0) or the deltas (1) at a pair of scores."""
        code = self._code
        if not self._tiling.over_keys:
            return [self._rows.statistics[which][register // 2 % 2]] * 2
        first = div(self._note.offset + HEADER_BYTES, 8) + mod(code.thread, 4) * 2 + which
        first = code.once(
            (self, which), lambda: code.let(extern("int32", "opaque", first))
        )  # so offsets stay immediate
        both = code.let(code.shared.load("float32x2", convert(first, "int64") + register // 4 * 8))
        return [lane(both, 0), lane(both, 1)]

    def _factor(self, value: Expr, register: int, products: Sequence[Tir]) -> list[Tir]:
        fast = with_fast_math(self._op.of_products(value, E.ACCUMULATOR), self._op.forward.query.dtype)
        return self._values(fast, register, products)

    def _exponents(self, register: int, products: Sequence[Tir], is_weighed: bool) -> list[Tir]:
        op, log_sums = self._op.forward, self._statistic(0, register)
        (score, scale), unit = split_factor(scaled_score(op)), log_sum_unit(op)
        scores = [each * constant(scale * unit, "float32") for each in self._values(score, register, products)]
        if is_weighed and op.mask:
            scores = list(map(functools.partial(with_mask, op), scores, self._values(E.load(op.mask), register)))
        exponents = [score - log_sum for score, log_sum in zip(scores, log_sums, strict=True)]
        if op.score and unit == 1:  # a huge score and its log-sum may have been rounded differently
            exponents = [extern("float32", "min_or_nan", each, ZERO) for each in exponents]
        return [each * constant(_LOG2_E, "float32") for each in exponents] if unit == 1 else exponents

    def _branches(self) -> Iterator[tuple[bool, bool]]:
        """Whether the mask's values are added, and whether some scores may be hidden."""
        has_tables = self._rows.step.tables is not None
        for is_weighed in self._code.either(
            self._is_weighed if has_tables else bool(self._op.forward.mask), True, False
        ):
            for is_masked in self._code.either((is_weighed and has_tables) or self._hides[0] > 0, True, False):
                yield is_weighed, is_masked

    def pairs(self, scores: Tir) -> Iterator[Pair]:
        """Each pair, once in each branch."""
        code, slope = self._code, self._op.slope
        for is_weighed, is_masked in self._branches():
            for register in range(0, self._tiling.columns // 2, 2):
                products = [code.let(scores[register + n]) for n in range(2)]
                bits = (
                    self._bits[register // 2 % 2] & tirx.const(1 << (register // 4 * 2 + n), "uint32") for n in range(2)
                )
                seen = [code.let(tirx.NE(bit, convert(0, "uint32"))) if is_masked else True for bit in bits]
                powers = (
                    extern("float32", "exp2_ftz", each) for each in self._exponents(register, products, is_weighed)
                )
                weights = probs = [
                    code.let(select(*each, ZERO)) for each in zip(seen, map(code.let, powers), strict=True)
                ]
                if slope:
                    terms = zip(seen, probs, self._factor(slope, register, products), strict=True)
                    weights = [code.let(select(is_seen, prob * factor, ZERO)) for is_seen, prob, factor in terms]
                yield Pair(register, probs, weights, products, seen)

    def end_phase(self) -> None:
        """Between the rounding of all P and that of all dS."""
        if self._kept:
            self._kept.refresh()

    def kept(self, register: int, values: Sequence[Tir]) -> Sequence[Tir]:
        """A pair after dropout, not yet scaled."""
        return [self._kept(n, value) for n, value in enumerate(values, register)] if self._kept else values

    def gradients(self, register: int, weights: Sequence[Tir], grad_probs: Tir) -> list[Tir]:
        grads = self.kept(register, [grad_probs[register + n] for n in range(2)])
        if dropout := self._op.forward.dropout:
            grads = [grad * constant(dropout.scale, "float32") for grad in grads]
        terms = zip(weights, grads, self._statistic(1, register), strict=True)
        return [self._code.let(weight * (grad - delta)) for weight, grad, delta in terms]

    def add_to_biases(self, pair: Pair, grad_probs: Tir, totals: Tir) -> None:
        """A bias with one place for the whole tile, such as a head's slope, is summed in `totals` first."""
        code = self._code
        for number, bias in enumerate(self._op.biases):
            grads, factors = (
                self.gradients(pair.register, pair.probs, grad_probs),
                self._factor(bias.factor, pair.register, pair.products),
            )
            terms = [code.let(select(seen, a * b, ZERO)) for seen, a, b in zip(pair.seen, grads, factors, strict=True)]
            if E.varying_axes(bias.place) <= {0, 1}:
                code.store(totals, number, sum(terms, totals[number]))
            else:
                for term, place in zip(terms, self._values(bias.place, pair.register), strict=True):
                    self._add(number, place, term, tirx.Not(tirx.EQ(term, ZERO)))

    def add_to_mask(self, grads: Tir) -> None:
        """A whole tile of dS at once: between the pairs, each atomic would hold up the next load of the mask."""
        code, tiling, (bias,) = self._code, self._tiling, self._op.biases
        out = View(bias.out.buffer, tiling.shape, E.point_strides(tiling.oriented(bias.place)), bias.out.offset)
        for half, row in enumerate(self._rows.rows):
            start = code.let(code.position(out, [self._rows.batch, self.head, row, self._column]))
            with code.when(row < out.shape[2]):
                for n in row_registers(half, tiling.columns):
                    column, is_whole = n // 4 * 8 + n % 2, gcd(tiling.columns, out.shape[3]) == tiling.columns
                    with code.when(is_whole or self._column < out.shape[3] - column):
                        address = code.memory[out.buffer].address("float32", start + column * out.strides[3])
                        code.call("atomic_add_float32", address, grads[n])

    def add_totals(self, totals: Tir) -> None:
        code, addition = self._code, E.reduce("sum", E.ACCUMULATOR)
        for number, bias in enumerate(self._op.biases):
            if E.varying_axes(bias.place) <= {0, 1}:
                total = GpuEmitter(code).warp_reduce(addition, code.let(totals[number]), 32)
                self._add(number, self._values(bias.place, 0)[0], total, equal(code.lane, 0))

    def _add(self, number: int, place: Tir, term: Tir, wanted: Tir) -> None:
        code, out = self._code, self._op.biases[number].out
        with code.when(every(wanted, within(place, out.shape[0]))):
            code.call(
                "atomic_add_float32", code.memory[out.buffer].address("float32", code.position(out, [place])), term
            )
