"""Conversions between float32 and the float8 types, as vector instructions on their bits."""

from __future__ import annotations

from functools import partial

from tvm import tirx

from ...ir.dtypes import DTYPES
from .code import Code, Tir, vector_type
from .emitter import lanes_of, splat

_NAN = 0x7F
_OVERFLOW = {"float8_e4m3fn": 0x7E, "float8_e5m2": 0x7C}  # the largest number, and infinity


def _layout(dtype: str) -> tuple[int, int]:
    """The mantissa's bits and the exponent's bias."""
    mantissa = DTYPES[dtype].mantissa_bits
    return mantissa, 2 ** (6 - mantissa) - 1


def to_float8(code: Code, value: Tir, dtype: str) -> Tir:
    """Rounds to the nearest, and ties to even."""
    lanes, (mantissa, bias) = lanes_of(value), _layout(dtype)
    integers, floats, dropped = vector_type("int32", lanes), vector_type("float32", lanes), 23 - mantissa
    bits = code.hold(tirx.reinterpret(integers, value))
    number = partial(splat, like=bits)
    size = code.hold(tirx.Min(bits & number(0x7FFFFFFF), number(0x7F800000)))
    half = number(2 ** (dropped - 1) - 1) + (size >> number(dropped) & number(1))
    normal = tirx.Min((size + half - number((127 - bias) << 23)) >> number(dropped), number(_OVERFLOW[dtype]))
    # Beside this power of two, a float32's last bit is worth the smallest subnormal, so the addition does the rounding.
    anchor = 128 - bias + dropped
    shifted = tirx.Add(tirx.reinterpret(floats, size), splat(2.0 ** (anchor - 127), value))
    subnormal = tirx.reinterpret(integers, shifted) - number(anchor << 23)
    rounded = tirx.Select(tirx.LT(size, number((128 - bias) << 23)), subnormal, normal)
    result = tirx.Select(tirx.EQ(value, value), rounded, number(_NAN)) | (bits >> number(24) & number(0x80))
    return tirx.Cast(vector_type("uint8", lanes), result)


def from_float8(code: Code, stored: Tir, dtype: str) -> Tir:
    """By way of float16, whose subnormals line up with those of both types."""
    lanes, (mantissa, bias) = lanes_of(stored), _layout(dtype)
    bits = code.hold(tirx.Cast(vector_type("uint16", lanes), stored))
    number = partial(splat, like=bits)
    size = bits & number(0x7F)
    moved = tirx.Select(tirx.EQ(size, number(_NAN)), number(0x7E00), size << number(10 - mantissa))
    half = tirx.reinterpret(vector_type("float16", lanes), moved | (bits & number(0x80)) << number(8))
    unscaled = tirx.Cast(vector_type("float32", lanes), half)
    return tirx.Mul(unscaled, splat(2.0 ** (15 - bias), unscaled))
