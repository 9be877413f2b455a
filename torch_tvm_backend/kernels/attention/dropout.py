"""Attention's dropout, on a warp's 16 rows of a tile of scores in the mma instructions' layout."""

from __future__ import annotations

from collections.abc import Sequence

from tvm import tirx

from ...ir import expr as E
from ...ops.attention.dropout import Dropout, bit_of, group_of
from ..codegen.code import GpuCode, Tir, convert, equal, extern, mod, select
from ..codegen.emitter import Tile
from ..codegen.gpu_emitter import GpuEmitter
from ..cuda.wgmma import fence_operand
from .softmax import ZERO


class KeptScores:
    """A bit for each of a thread's scores. Make it while the tile's products are in flight.

    `place` is the batch, the head, the thread's upper row and the tile's first column. The threads of an even row and
    of the next share their calls of Philox: one makes those of the even blocks of 16 columns, the other those of the
    odd ones. After their exchange, a bit's place for the row's parity stands for the block's.
    """

    def __init__(self, code: GpuCode, dropout: Dropout, place: Sequence[Tir], columns: int, *, over_keys: bool) -> None:
        self._code, self._over_keys, (*head, row, left) = code, over_keys, place
        row = code.let(convert(row, "int32"))
        first = code.let(convert(left, "int32") + (row & 1) * 16 + mod(code.thread, 4) * 2)
        tile = Tile([*head, code.let(group_of(row)), code.let(group_of(first))], (1,) * 4)

        def draw(column: int) -> Tir:
            groups = E.position(2, 4), E.position(3, 4, offset=group_of(column))
            (bits,) = GpuEmitter(code).values(dropout.kept(*(groups[::-1] if over_keys else groups)), tile)
            return convert(bits, "uint32")

        is_even, distance = code.let(equal(row & 1, 0)), tirx.const(self._bit(1, 0), "uint32")
        even = sum(1 << n for n in range(32) if not n & self._bit(1, 0))
        own_bits = code.let(select(is_even, *(tirx.const(bits, "uint32") for bits in (even, even ^ 0xFFFFFFFF))))
        self._words = code.registers("uint32", len(range(0, columns, 64)))
        for word, column in enumerate(range(0, columns, 64)):
            own = draw(column)
            own = code.let(extern("uint32", "low_halves", own, draw(column + 32)) if column + 32 < columns else own)
            other = code.shuffle_xor(own, 4)
            other = code.let(select(is_even, other << distance, other >> distance))
            code.store(self._words, word, own & own_bits | other & tirx.bitwise_not(own_bits))
        fence_operand(code, self._words)

    def refresh(self) -> None:
        """Before a second use of the bits. ptxas sees through any cheaper copy, and would hold on to the predicates."""
        for n in range(int(self._words.shape[0])):
            self._code.store(self._words, n, self._code.shuffle_xor(self._words[n], 0))

    def _bit(self, row: int, column: int) -> int:
        return bit_of(column, row) if self._over_keys else bit_of(row, column)

    def __call__(self, register: int, value: Tir) -> Tir:
        """The value, or 0 if the score in this register is dropped."""
        block, column = register // 8, register // 4 % 2 * 8 + register % 2
        bit = block // 2 % 2 * 16 + self._bit(register // 2 % 2 * 8 + block % 2, column)
        is_kept = tirx.NE(self._words[block // 4] & tirx.const(1 << bit, "uint32"), convert(0, "uint32"))
        return self._code.let(select(is_kept, value, ZERO))
