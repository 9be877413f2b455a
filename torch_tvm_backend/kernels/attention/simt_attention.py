"""Flex attention without tensor cores, for float32 and for the heads and blocks that no other GPU kernel takes.

A few neighbouring threads share a query, and each holds a slice of its features and of its result. All of a warp's
queries read the same keys, straight from the cache. The softmax is online, so no score is stored.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

from ...ir import expr as E
from ...ir.expr import Expr
from ...ir.size import highest, hint
from ...ir.steps import Launch, Step
from ...ir.target import Target
from ...ir.view import View, ceil_div
from ...ops.attention import Attention
from ..codegen.code import GpuCode, Tir, convert, div, equal, every, minimum, mod, select
from ..codegen.emitter import Tile, constant
from ..codegen.gpu_emitter import GpuEmitter
from ..family import LAST, Config, Family, distinct, power_of_two_above
from .query_tiles import QueryTiles, shared_heads

_WARPS = 4
_KEYS = 4  # in one step, so that their loads overlap
_FEATURES = 32  # of a query, and of its result, in one thread's registers
_WIDEST = 32 * 2 * _FEATURES


class _Kernel:
    def __init__(self, op: Attention, threads: int) -> None:
        self.op, self.threads, self.tiles = op, threads, QueryTiles(op, 32 // threads)
        code = self.code = GpuCode(op, ceil_div(self.tiles.total, _WARPS), 32 * _WARPS)
        self.emitter, self.member = GpuEmitter(code), code.let(mod(code.thread, threads))

    def _slices(self, view: View, row: Sequence[Tir]) -> list[tuple[Tile, Tir]]:
        """This thread's vectors of features, each with whether it exists. One that does not repeats the last."""
        width, slices = view.shape[3], []
        vector = math.gcd(width, 4)
        for left in range(0, width, self.threads * vector):
            column, is_whole = left + self.member * vector, left + self.threads * vector <= width
            start = self.code.let(column if is_whole else minimum(column, width - vector))
            slices.append((Tile([*row, start], (1, 1, 1, vector)), is_whole or convert(column, "int32") < width))
        return slices

    def _features(self, view: View, row: Sequence[Tir]) -> list[Tir]:
        zero, slices = constant(0, "float32"), self._slices(view, row)
        return [
            self.code.let(select(exists, each, zero))
            for tile, exists in slices
            for each in self.emitter.values(E.load(view), tile)
        ]

    def _at(self, value: Expr, given: Tir, key: Tir = 0) -> Tir:
        return self.emitter.values(value, Tile([*self.row, key], (1,) * 4, {E.ACCUMULATOR: [self.code.let(given)]}))[0]

    def _product(self, query: list[Tir], row: Sequence[Tir]) -> Tir:
        total = constant(0, "float32")
        for a, b in zip(query, self._features(self.op.key, row), strict=True):
            total = self.code.let(self.emitter.fma(a, b, total))
        for bit in range(self.threads.bit_length() - 1):
            total = self.code.let(total + self.code.shuffle_xor(total, 1 << bit))
        return total

    def _add_keys(self, query: list[Tir], first: Tir, end: Tir, is_partial: Tir) -> None:
        op, code, x, scores = self.op, self.code, E.ACCUMULATOR, self.code.registers("float32", _KEYS)
        rows = [[self.row[0], self.tiles.key_head, code.let(minimum(first + n, end - 1))] for n in range(_KEYS)]
        products = [self._product(query, row) for row in rows]
        for visible in code.either(op.visible is None or is_partial, op.visible, None):
            for n, row in enumerate(rows):
                score = self._at(op.masked_scores(x, visible), products[n], row[2])
                code.store(scores, n, select(convert(first + n, "int32") < end, score, constant(-math.inf, "float32")))
        old = greatest = code.let(self.greatest[0])
        for n in range(_KEYS):
            greatest = code.let(self.emitter.operation("max", "float32", greatest, code.let(scores[n])))
        shift = self._at(E.where(E.apply("eq", x, -math.inf), 0, x), greatest)
        factor, *weights = (
            self._at(E.apply("exp", x), each - shift) for each in (old, *(scores[n] for n in range(_KEYS)))
        )
        code.store(self.greatest, 0, greatest)
        code.store(self.total, 0, self.total[0] * factor + sum(weights[1:], weights[0]))
        for n, values in enumerate(zip(*(self._features(op.value, row) for row in rows), strict=True)):
            terms = [weight * value for weight, value in zip(weights, values, strict=True)]
            code.store(self.sums, n, self.sums[n] * factor + sum(terms[1:], terms[0]))

    def _finish(self, is_real: Tir) -> None:
        op, code, x = self.op, self.code, E.ACCUMULATOR
        factor = self._at(E.where(E.apply("eq", x, 0), 0, 1.0 / x), self.total[0])
        for number, (tile, exists) in enumerate(self._slices(op.out, self.row)):
            with code.when(every(is_real, exists)):
                places = range(number * tile.shape[3], (number + 1) * tile.shape[3])
                self.emitter.store(op.out, tile, [code.let(self.sums[n] * factor) for n in places])
        if op.log_sums:
            with code.when(every(is_real, equal(self.member, 0))):
                log_sum = code.let(
                    self.greatest[0] + (0.0 if op.only_max else self._at(E.apply("log", x), self.total[0]))
                )
                self.emitter.store(op.log_sums, Tile(self.row, (1,) * 3), [log_sum])

    def write(self) -> GpuCode:
        op, code, tiles = self.op, self.code, self.tiles
        code.grid_dependency_sync()
        number, place = code.let(code.block * _WARPS + code.warp), code.let(div(code.lane, self.threads))
        with code.when(number < tiles.total), tiles.enter(code, number):
            self.row = tiles.nearest_row(place)
            query = self._features(op.query, self.row)
            self.greatest, self.total = code.filled(1, -math.inf), code.filled(1)
            self.sums = code.filled(sum(tile.shape[3] for tile, _ in self._slices(op.out, self.row)))
            with (
                tiles.key_runs(highest(op.scores[3])) as (start, length, is_partial),
                code.loop(div(length + (_KEYS - 1), _KEYS)) as step,
            ):
                self._add_keys(query, code.let(start + step * _KEYS), code.let(start + length), is_partial)
            self._finish(place < tiles.count)
        return code


def generate(op: Attention, config: Config, target: Target) -> GpuCode:
    return _Kernel(op, config["threads"]).write()


def configs(step: Step, target: Target) -> list[Config]:
    if not target.is_gpu or not isinstance(step, Attention) or step.is_plain or step.pages or step.dropout:
        return []
    sizes = step.query.shape[3], step.value.shape[3], shared_heads(step)
    if not all(isinstance(size, int) for size in sizes) or (width := max(sizes[:2])) > _WIDEST:
        return []
    features = (_FEATURES, _FEATURES // 2) if hint(step.query.shape[2]) > 4 else (4,)
    return distinct([{"threads": min(power_of_two_above(ceil_div(width, each)), 32)} for each in features])


def expand(step: Attention, config: Config, target: Target) -> list[Step]:
    return [Launch("simt_attention", generate, step, config)]


FAMILY = Family("simt_attention", configs, expand, 2, lambda step, target: LAST - 0.25, outclassed_by="attention")
