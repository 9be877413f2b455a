"""The online softmax's pieces that the attention templates share."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence

from tvm import tirx

from ...ir import expr as E
from ...ir.expr import Expr
from ...ir.size import gcd, surely_le
from ...ops.attention import Attention
from ..codegen.code import GpuCode, Tir, convert, div, equal, every, extern, is_static, mod, select, within
from ..codegen.emitter import constant
from .masking import KeyTiles, VisibleKeys
from .scores import along_row, is_bounded, scaled_score, split_factor

HIDDEN = constant(-math.inf, "float32")  # the score of a key that a query does not see
ZERO = constant(0, "float32")
LOG2_E = math.log2(math.e)
_MAX_CAP = 50.0  # e^50 leaves 16 decimal orders of float32's range to the values, on either side


def is_tileable(op: Attention, max_width: int) -> bool:
    """Whether each operand's rows are a fixed number of aligned vectors of eight 16-bit numbers."""
    operands = (op.query, op.key, op.value)
    if op.only_max or op.query.itemsize != 2 or not all(isinstance(view.shape[3], int) for view in operands):
        return False
    return all(view.rows_are_aligned() and view.shape[3] % 8 == 0 and view.shape[3] <= max_width for view in operands)


def max_of(code: GpuCode, values: Sequence[Tir]) -> Tir:
    while len(values) > 1:  # as a tree, which shortens the chain of dependent instructions
        pairs = zip(values[::2], values[1::2], strict=False)
        values = [*(code.let(extern("float32", "max_or_nan", *pair)) for pair in pairs), *values[len(values) & ~1 :]]
    return values[0]


def reduce_row(code: GpuCode, value: Tir, *, row_max: bool) -> Tir:
    """The maximum or the sum over the four threads that share a row of an mma's result."""
    for distance in (1, 2):
        other = code.let(extern("float32", "shuffle_xor", value, distance))
        value = code.let(extern("float32", "max_or_nan", value, other) if row_max else value + other)
    return value


def shift_for(code: GpuCode, row_max: Tir) -> Tir:
    """What to subtract from scores. While all are hidden it is 0, since the maximum itself would give NaN."""
    return code.let(tirx.Select(tirx.EQ(row_max, HIDDEN), ZERO, row_max))


def with_mask(op: Attention, score: Tir, mask: Tir) -> Tir:
    return tirx.Select(tirx.EQ(mask, HIDDEN), HIDDEN, score + mask) if op.masked_fill else score + mask


def exponentials(code: GpuCode, scores: Sequence[Tir], row_max: Tir) -> list[Tir]:
    origin = shift_for(code, row_max)
    return [code.let(extern("float32", "exp_ftz", score - origin)) for score in scores]


def reciprocal(code: GpuCode, total: Tir) -> Tir:
    """A row that sees no key gives 0, as in PyTorch."""
    return code.let(tirx.Select(tirx.EQ(total, ZERO), ZERO, extern("float32", "__fdividef", 1.0, total)))


def row_registers(half: int, columns: int) -> list[int]:
    """The accumulators of a thread's upper or lower row, from left to right."""
    return [block * 4 + half * 2 + n for block in range(columns // 8) for n in range(2)]


def any_lane(condition: Tir) -> Tir:
    return extern("uint32", "ballot", condition) > convert(0, "uint32")


class Softmax:
    """The online softmax of a warp's 16 queries, on tiles of products in the mma instructions' layout.

    Most tiles lie within every row's range of keys, and cost one fused multiply-add and one exponential for each score.
    A warp with a row that needs its mask adds the mask's values in every tile, and keeps its maxima scaled.
    """

    def __init__(self, code: GpuCode, op: Attention, visible: VisibleKeys, tiles: KeyTiles, first_row: Tir) -> None:
        self._code, self._op, self._visible, self._tiles, self._keys = code, op, visible, tiles, tiles.keys
        self.rows = [code.let(first_row + div(code.lane, 4) + top, "row") for top in (0, 8)]
        self._ranges = [visible.range_of(row, tiles) for row in self.rows]
        upper, lower = (seen.needs_mask for seen in self._ranges)
        self._needs_mask = upper if isinstance(upper, bool) else code.let(any_lane(tirx.Or(upper, lower)))
        self._reads_mask = self._needs_mask  # an unbounded score takes the same path, but need not read the mask
        self._score, self._scale = None, op.scale
        if op.score or op.scale <= 0:  # only a positive factor keeps the maximum in its place
            self._score, self._scale = split_factor(scaled_score(op))
            self._needs_mask = self._needs_mask if not op.score or is_bounded(self._score) else True
        # Under a low soft cap no probability can leave bfloat16's range, so no maximum is needed.
        is_capped = op.score and self._needs_mask is False and self._scale <= _MAX_CAP
        self._is_unshifted = bool(is_capped) and op.value.dtype == "bfloat16"
        starts = (0 if self._is_unshifted else HIDDEN, 0, 1, 0)
        self._maxima, self._row_sums, self._rescales, self._shifts = (code.filled(2, start) for start in starts)
        # Without a mask, each row's probabilities are 2^((score - maximum) * factor + headroom).
        self.factors, self.headroom = [constant(self._scale * LOG2_E, "float32")] * 2, 0

    def _values(self, value: Expr, first_key: Tir, scores: Tir = None) -> list[list[Tir]]:
        """For each of the two rows."""
        code, op, visible = self._code, self._op, self._visible
        column = code.let(first_key + mod(code.thread, 4) * 2)
        unit = op.blocks.size[1] if op.blocks else self._keys
        inside, rows = gcd(unit, op.scores[3]) == unit, [[*visible.head, visible.query(row)] for row in self.rows]
        results: list[list[Tir]] = [[], []]
        for left in range(0, self._keys, 8):  # both rows at once, so that what is loaded for a key dies soon
            columns = [code.let(column + left)]
            for half, row in enumerate(rows):
                products = [] if scores is None else [scores[left // 2 + half * 2 + n] for n in range(2)]
                results[half] += along_row(code, value, op.scores, row, columns, products, inside=inside)
        return results

    def mask_values(self, first_key: Tir) -> list[list[Tir]]:
        """Calling it well before `update` hides the latency of its loads."""
        assert self._op.mask is not None
        mask = E.load(self._op.mask)
        return self._code.once((self, id(first_key)), lambda: (first_key, self._values(mask, first_key)))[1]

    def _replace(self, scores: Tir, value: Expr, first_key: Tir) -> None:
        for half, values in enumerate(self._values(value, first_key, scores)):
            for n, result in zip(row_registers(half, self._keys), values, strict=True):
                self._code.store(scores, n, result)

    def _hide(self, scores: Tir, first_key: Tir) -> None:
        code, length, keys = self._code, self._op.key.shape[2], self._keys
        ragged_only = all(isinstance(seen.start, int) and is_static(seen.end) for seen in self._ranges)
        if ragged_only and length % keys == 0:
            return
        cuts = [convert(seen.end, "int32") < first_key + keys for seen in self._ranges]
        cuts += [seen.start > first_key for seen in self._ranges if not isinstance(seen.start, int)]
        with code.when(cuts[0] if ragged_only else any_lane(functools.reduce(tirx.Or, cuts))):
            column = code.let(first_key + mod(code.thread, 4) * 2)
            for half, seen in enumerate(self._ranges):
                start, end = code.let(seen.start - column), code.let(seen.end - column)
                for n, register in enumerate(row_registers(half, keys)):
                    if not ragged_only or not surely_le(n // 2 * 8 + 8, length % keys):
                        place = n // 2 * 8 + n % 2
                        inside = every(end > place, isinstance(seen.start, int) or start <= place)
                        code.store(scores, register, tirx.Select(inside, scores[register], HIDDEN))

    def _update_max(self, scores: Tir, half: int) -> tuple[Tir, Tir]:
        """The row's maximum before this tile, and its shift now."""
        code, earlier = self._code, self._code.let(self._maxima[half])
        values = [scores[n] for n in row_registers(half, self._keys)]
        row_max = reduce_row(code, max_of(code, [earlier, *values]), row_max=True)
        code.store(self._maxima, half, row_max)
        return earlier, shift_for(code, row_max)

    def _add_mask(self, scores: Tir, first_key: Tir) -> None:
        """A mask may hold the lowest finite value, so the maximum is subtracted before anything is scaled further."""
        code, scale = self._code, constant(self._scale, "float32")
        for reads_mask in code.either(self._reads_mask is self._needs_mask or self._reads_mask, True, False):
            masks = self.mask_values(first_key) if reads_mask and self._op.mask else None
            for half in range(2):
                for place, n in enumerate(row_registers(half, self._keys)):
                    score = scores[n] * scale
                    code.store(scores, n, with_mask(self._op, score, masks[half][place]) if masks else score)
        for half in range(2):
            earlier, origin = self._update_max(scores, half)
            code.store(self._rescales, half, extern("float32", "exp_ftz", earlier - origin))
            for n in row_registers(half, self._keys):
                code.store(scores, n, scores[n] - origin)

    def update(self, scores: Tir, step: Tir, first_key: Tir) -> None:
        """Turn a tile's products into probabilities, in place. Before these are used, `rescale` the sums."""
        code, factors = self._code, self.factors
        if self._score:
            self._replace(scores, self._score, first_key)
        if self._op.visible:
            with code.when(self._tiles.is_partial(step)):
                self._replace(scores, E.where(self._op.visible, E.ACCUMULATOR, -math.inf), first_key)
        self._hide(scores, first_key)
        for needs_mask in code.either(self._needs_mask, True, False):
            if needs_mask:
                self._add_mask(scores, first_key)
                continue
            for half, factor in enumerate(() if self._is_unshifted else factors):
                earlier, origin = self._update_max(scores, half)
                scaled = code.let(extern("float32", "__fmul_rn", origin, factor))  # never fused, so tiles agree on it
                rescale = extern("float32", "exp2_ftz", extern("float32", "__fmul_rn", earlier, factor) - scaled)
                code.store(self._rescales, half, rescale)
                code.store(self._shifts, half, scaled - self.headroom if self.headroom else scaled)
        if self._needs_mask is not False:
            factors = [code.let(select(self._needs_mask, constant(LOG2_E, "float32"), factors[0]))] * 2
        for half, factor in enumerate(factors):
            for n in row_registers(half, self._keys):
                code.store(scores, n, extern("float32", "exp2_ftz", scores[n] * factor - self._shifts[half]))
            probs = (scores[n] for n in row_registers(half, self._keys))
            code.store(self._row_sums, half, sum(probs, self._row_sums[half] * self._rescales[half]))

    def rescales(self) -> list[Tir]:
        """What the last `update` asks each row's sums to be multiplied by."""
        return [self._code.let(self._rescales[half]) for half in range(2)]

    def rescale(self, sums: Tir, width: int) -> None:
        for half in range(2):
            for n in row_registers(half, width):
                self._code.store(sums, n, sums[n] * self._rescales[half])

    def _store_log_sum(self, half: int, total: Tir) -> None:
        code, out, row = self._code, self._op.log_sums, self.rows[half]
        assert out is not None
        scale, one = constant(self._scale, "float32"), constant(1, "float32")
        row_max = self._maxima[half] * (scale if self._needs_mask is False else select(self._needs_mask, one, scale))
        with code.when(every(equal(mod(code.thread, 4), 0), within(row, out.shape[2]))):
            position = code.position(out, [*self._visible.head, row])
            code.memory[out.buffer].store("float32", position, row_max + extern("float32", "logf", total))

    def normalize(self, sums: Tir, width: int) -> None:
        code = self._code
        for half in range(2):
            total = reduce_row(code, code.let(self._row_sums[half]), row_max=False)
            factor, dropout = reciprocal(code, total), self._op.dropout
            code.store(self._rescales, half, factor * constant(dropout.scale, "float32") if dropout else factor)
            if self._op.log_sums:
                self._store_log_sum(half, total)
        self.rescale(sums, width)
