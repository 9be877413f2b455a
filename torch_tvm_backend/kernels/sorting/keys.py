"""Unsigned keys whose order is PyTorch's order of the values: NaN is the largest, and the two zeros are equal."""

from __future__ import annotations

from dataclasses import dataclass

from tvm import tirx

from ...ir.dtypes import DTYPES
from ...ir.steps import Node
from ...ir.view import FLOAT_TYPES, View
from ..codegen.code import GpuCode, Tir, convert, extern, select


@dataclass(frozen=True, eq=False)
class Order(Node):
    dtype: str
    descending: bool
    bound: int = 0  # if the values are known to lie in [0, bound)

    @property
    def bits(self) -> int:
        return max(self.bound - 1, 1).bit_length() if self.bound else DTYPES[self.dtype].bits

    @property
    def key_type(self) -> str:
        return "uint64" if self.bits > 32 else "uint32"

    @property
    def last(self) -> Tir:
        """No key is larger."""
        return convert(2**self.bits - 1, self.key_type)

    @property
    def _sign(self) -> Tir:
        return convert(0 if self.bound or self.dtype == "uint8" else 2 ** (self.bits - 1), self.key_type)

    def _directed(self, key: Tir) -> Tir:
        return key ^ self.last if self.descending else key

    def key(self, code: GpuCode, stored: Tir) -> Tir:
        """From a value's bits."""
        raw, sign = code.let(convert(stored, self.key_type)), self._sign
        if self.dtype not in FLOAT_TYPES:
            return code.let(self._directed(raw ^ sign))
        infinity = convert(2 ** (self.bits - 1) - 2 ** DTYPES[self.dtype].mantissa_bits, self.key_type)
        key = select(raw > sign, raw ^ self.last, raw | sign)
        return code.let(self._directed(select((raw | sign) > (infinity | sign), self.last, key)))

    def stored(self, code: GpuCode, key: Tir, original: Tir) -> Tir:
        """A key's value as bits. `original` is evaluated only for a zero or NaN, whose key has lost its sign."""
        key, sign, unsigned = code.let(self._directed(key)), self._sign, f"uint{DTYPES[self.dtype].bits}"
        if self.dtype not in FLOAT_TYPES:
            return convert(key ^ sign, unsigned)
        is_lossy = tirx.Or(tirx.EQ(key, sign), tirx.EQ(key, self.last))
        return tirx.if_then_else(is_lossy, original, convert(key ^ select(key < sign, self.last, sign), unsigned))


def bits_at(code: GpuCode, view: View, *at: Tir) -> Tir:
    return code.memory[view.buffer].load(f"uint{view.itemsize * 8}", code.position(view, at))


def store_bits(code: GpuCode, view: View, value: Tir, *at: Tir) -> None:
    unsigned = f"uint{view.itemsize * 8}"
    code.memory[view.buffer].store(unsigned, code.position(view, at), convert(value, unsigned))


def bits_along(code: GpuCode, view: View, row: Tir, columns: list[Tir]) -> list[Tir]:
    """Beyond the row's end, those of its last element. No load is conditional, so all are in flight at once."""
    return [code.let(bits_at(code, view, row, tirx.min(column, view.shape[1] - 1))) for column in columns]


def keys_along(
    code: GpuCode, order: Order, x: View, row: Tir, columns: list[Tir], *, encoded: bool = False
) -> list[Tir]:
    """Beyond the row's end, the last key. If `encoded`, x holds keys already."""
    keys = (each if encoded else order.key(code, each) for each in bits_along(code, x, row, columns))
    return [code.let(select(at < x.shape[1], key, order.last)) for at, key in zip(columns, keys, strict=True)]


def warp_striped(code: GpuCode, start: Tir, items: int) -> list[Tir]:
    """A thread's columns of a tile. Each warp takes a run of them, 32 at a time."""
    first = code.let(start + code.warp * (32 * items) + code.lane)
    return [code.let(first + 32 * item) for item in range(items)]


def lanes_before(code: GpuCode, lanes: Tir) -> Tir:
    """How many lanes of a mask have a lower number than this one."""
    return code.let(extern("int32", "__popc", lanes & extern("uint32", "lower_lanes")))


def paired(key: Tir, position: Tir) -> Tir:
    """A 32-bit key and its position as one number, so that no two tie."""
    return convert(key, "uint64") << convert(32, "uint64") | convert(convert(position, "uint32"), "uint64")
