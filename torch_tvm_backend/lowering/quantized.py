"""PyTorch's matmuls of quantized operands: two of 8 bits, or floats and a weight of 8 or 4 bits."""

from __future__ import annotations

from typing import Any

import torch

from ..ir import expr as E
from ..ir import int4
from ..ir.dtypes import FP8_TYPES
from ..ir.steps import Loop
from ..ir.view import FLOAT_TYPES, View, allocate
from ..ops.contraction import Matmul
from .builder import Builder
from .registry import lowers, require


def matrix_product(b: Builder, x: View, weight: View, epilogue: E.Expr, *, fast_sums: bool = False) -> View:
    """Of two matrices, as a batch of one. So the epilogue is over (1, row, column)."""
    out = allocate(b.dtype, (1, *b.shape))
    b.emit(Matmul(x.unsqueeze(0), weight.unsqueeze(0), Loop(out, epilogue), tf32=False, fast_sums=fast_sums))
    return out.select(0, 0)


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
    value, shape = E.ACCUMULATOR, (1, rows, columns)
    for scale in (scale_a, scale_b):
        value = value * b.read(scale if rowwise else b.reshape(scale, ()), "float32", shape)
    if bias is not None:
        value = value + b.read(b.reshape(bias, (columns,)), "float32", shape)
    return matrix_product(b, x, weight, value, fast_sums=use_fast_accum)


@lowers("_int_mm")
def integer_product(b: Builder, x: View, weight: View) -> View:
    require(x.dtype in ("int8", "uint8") and weight.dtype == "int8", "operands that are not 8-bit integers")
    return matrix_product(b, x, weight, E.INTEGER_ACCUMULATOR)


@lowers("higher_order::out_dtype")
def with_result_type(b: Builder, op: Any, dtype: torch.dtype, *operands: View) -> View:
    require(op is torch.ops.aten.mm.default and dtype == torch.int32, "an op other than an integer mm")
    return integer_product(b, *operands)


@lowers("_weight_int4pack_mm")
def int4_product(b: Builder, x: View, words: View, group_size: int, scales: View) -> View:
    """Unpacking and a product. With few rows, a later pass makes one kernel of the two."""
    require(words.dtype == "int32" and words.shape[2:] == (32, 4), "a packing other than 8 inner tiles of int32")
    depth, columns = int4.matrix_shape(words)
    usual = group_size in int4.GROUP_SIZES and scales.shape == (depth / group_size, columns, 2)
    require(usual and x.shape[1:] == (depth,) and x.dtype == scales.dtype == "bfloat16", "unusual operands")
    loop, weight = int4.unpacked(b.dense(words), b.dense(scales))
    b.emit(loop)
    return matrix_product(b, x, weight, E.ACCUMULATOR)


@lowers("_weight_int8pack_mm")
def int8_product(b: Builder, x: View, weight: View, scales: View) -> View:
    require(weight.dtype == "int8" and x.dtype == b.dtype in FLOAT_TYPES, "unusual operands")
    wide = b.compute(b.read(weight, shape=weight.shape), weight, shape=weight.shape)
    return matrix_product(b, x, wide.permute(1, 0), E.ACCUMULATOR * b.read(scales, "float32", (1, *b.shape)))
