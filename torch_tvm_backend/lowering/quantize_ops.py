"""The quantize and dequantize ops that PT2E puts around a model's layers.

Scales become constant tensors, and not literals, so that layers of one shape share a kernel and a tuning record.
"""

from __future__ import annotations

from typing import Any

from ..ir import expr as E
from ..ir.expr import Expr
from ..ir.view import FLOAT_TYPES, View
from .builder import Builder
from .dequantized import dequantize
from .registry import lowers, require

_INTEGERS = ("int8", "uint8", "int16", "int32")


def _quantize(b: Builder, x: View, inverse_scale: Expr, zero_point: E.Operand, low: int, high: int) -> View:
    require(b.dtype in _INTEGERS and x.dtype in FLOAT_TYPES, "a result that is not an integer")
    rounded = E.apply("nearbyint", b.read_rounded(x, "float32") * inverse_scale)
    return b.compute(E.clamp(rounded + zero_point, low, high), x)


def _along(b: Builder, vector: View, axis: int) -> View:
    rank = len(b.shape)
    return b.reshape(vector, [size if d == axis % rank else 1 for d, size in enumerate(b.shape)])


@lowers("quantized_decomposed::quantize_per_tensor")
def quantize_per_tensor(b: Builder, x: View, scale: float, zero_point: int, low: int, high: int, _: Any) -> View:
    require(scale, "a scale of zero")
    return _quantize(b, x, b.read(b.scalar(1 / scale), "float32"), zero_point, low, high)


@lowers("quantized_decomposed::quantize_per_channel")
def quantize_per_channel(
    b: Builder, x: View, scales: View, zero_points: View, axis: int, low: int, high: int, _: Any
) -> View:
    scale, zero_point = (b.read(_along(b, vector, axis), "float32") for vector in (scales, zero_points))
    return _quantize(b, x, 1.0 / scale, zero_point, low, high)


@lowers("quantized_decomposed::dequantize_per_tensor")
def dequantize_per_tensor(b: Builder, x: View, scale: float, zero_point: int, *_: Any, **__: Any) -> View:
    require(x.dtype in _INTEGERS and scale > 0, "an operand that is not an integer, or a scale that is not positive")
    require(b.dtype == "float32", "a 16-bit result, which eager rounds at each step")
    if x.dtype == "int8" and zero_point == -128:  # as after a ReLU. Unsigned, its zeros are those of a conv's padding
        x, zero_point = b.compute(b.read(x, "int32") + 128, x, dtype="uint8"), 0
    return dequantize(b, x, b.scalar(scale), zero_point, b.dtype)


@lowers("quantized_decomposed::dequantize_per_channel")
def dequantize_per_channel(
    b: Builder, x: View, scales: View, zero_points: View | None, axis: int, *_: Any, **__: Any
) -> View:
    require(x.dtype in _INTEGERS and scales.dtype == "float32", "an operand that is not an integer, or 16-bit scales")
    if zero_points is not None and zero_points.buffer not in b.zeros:
        centred = b.read(x, zero_points.dtype) - b.read(_along(b, zero_points, axis), zero_points.dtype)
        return b.compute(E.cast(centred, "float32") * b.read(_along(b, scales, axis), "float32"), x)
    if zero_points is not None:  # the frontend guards on zeros, but on a GPU it cannot see a write through `.data`
        one = E.cast(E.checked(E.load(zero_points), 1) + 1, "float32")
        scales = b.compute(E.load(scales) * one, dtype="float32", shape=scales.shape)
    return dequantize(b, x, _along(b, scales, axis), 0, b.dtype)
