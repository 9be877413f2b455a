"""Products of two 8-bit operands."""

from __future__ import annotations

from typing import Any

import torch

from ..ir import expr as E
from ..ir.dtypes import FP8_TYPES
from ..ir.steps import Loop
from ..ir.view import FLOAT_TYPES, View, allocate
from ..ops.contraction import Matmul
from .builder import Builder
from .registry import lowers, require


@lowers("_scaled_mm")
def scaled_product(
    b: Builder,
    x: View,
    weight: View,
    scale_a: View,
    scale_b: View,
    bias: View | None = None,
    scale_result: View | None = None,
    out_dtype: Any = None,
    use_fast_accum: bool = False,
) -> View:
    require(x.dtype in FP8_TYPES and weight.dtype in FP8_TYPES, "operands that are not float8")
    require(b.dtype in FLOAT_TYPES and scale_result is None, "a scaled or float8 result")
    rows, columns = b.shape
    rowwise = scale_a.shape == (rows, 1) and scale_b.shape == (1, columns)
    plain = scale_a.dtype == scale_b.dtype == "float32" and (rowwise or scale_a.numel == scale_b.numel == 1)
    require(plain, "scales for blocks")
    out = allocate(b.dtype, (1, rows, columns))
    value = E.ACCUMULATOR
    for scale in (scale_a, scale_b):
        value = value * b.read(scale if rowwise else b.reshape(scale, ()), "float32", out.shape)
    if bias is not None:
        value = value + b.read(b.reshape(bias, (columns,)), "float32", out.shape)
    b.emit(Matmul(x.unsqueeze(0), weight.unsqueeze(0), Loop(out, value), False, fast_sums=use_fast_accum))
    return out.select(0, 0)


@lowers("_int_mm")
def integer_product(b: Builder, x: View, weight: View) -> View:
    require(x.dtype in ("int8", "uint8") and weight.dtype == "int8", "operands that are not 8-bit integers")
    out = allocate("int32", (1, *b.shape))
    b.emit(Matmul(x.unsqueeze(0), weight.unsqueeze(0), Loop(out, E.INTEGER_ACCUMULATOR), False))
    return out.select(0, 0)


@lowers("higher_order::out_dtype")
def with_result_type(b: Builder, op: Any, dtype: torch.dtype, *operands: View) -> View:
    require(op is torch.ops.aten.mm.default and dtype == torch.int32, "an op other than an integer mm")
    return integer_product(b, *operands)
