"""PyTorch's ops for weight-only quantization."""

from __future__ import annotations

from ..ir import expr as E
from ..ir import int4
from ..ir.steps import Loop
from ..ir.view import FLOAT_TYPES, View, allocate
from ..ops.contraction import Matmul
from .builder import Builder
from .registry import lowers, require


@lowers("_weight_int4pack_mm")
def int4_product(b: Builder, x: View, words: View, group_size: int, scales: View) -> View:
    """Unpacking and a product. With few rows, a later pass makes one kernel of the two."""
    require(words.dtype == "int32" and words.shape[2:] == (32, 4), "a packing other than 8 inner tiles of int32")
    depth, columns = int4.matrix_shape(words)
    usual = group_size in int4.GROUP_SIZES and scales.shape == (depth / group_size, columns, 2)
    require(usual and x.shape[1:] == (depth,) and x.dtype == scales.dtype == "bfloat16", "unusual operands")
    loop, weight = int4.unpacked(b.dense(words), b.dense(scales))
    out = allocate(b.dtype, b.shape)
    b.emit(loop)
    b.emit(Matmul(x.unsqueeze(0), weight.unsqueeze(0), Loop(out.unsqueeze(0), E.ACCUMULATOR), tf32=False))
    return out


@lowers("_weight_int8pack_mm")
def int8_product(b: Builder, x: View, weight: View, scales: View) -> View:
    require(weight.dtype == "int8" and x.dtype == b.dtype in FLOAT_TYPES, "unusual operands")
    wide = b.compute(b.read(weight, shape=weight.shape), weight, shape=weight.shape)
    out = allocate(b.dtype, b.shape).unsqueeze(0)
    epilogue = Loop(out, E.ACCUMULATOR * b.read(scales, "float32", out.shape))
    b.emit(Matmul(x.unsqueeze(0), wide.permute(1, 0).unsqueeze(0), epilogue, tf32=False))
    return out.select(0, 0)
