"""precision="fp8": a linear layer of a model that was not quantized, with a scale for each row and each column."""

from __future__ import annotations

from ..ir import expr as E
from ..ir.expr import Expr
from ..ir.float8 import FLOAT8, scale_of
from ..ir.size import hint
from ..ir.steps import Loop
from ..ir.view import ALIGNMENT, View, allocate
from .builder import Builder

_SMALLEST_SIDE = 128  # a smaller product takes about as long as quantizing its input
_LONGEST_SUM = 2**15


def gains_from_float8(x: View, weight: View) -> bool:
    if x.rank != 2 or weight.rank != 2 or not weight.buffer.static or x.buffer.static:
        return False
    aligned = all(size % ALIGNMENT == 0 for size in weight.shape)
    return aligned and min(*map(hint, x.shape), *weight.shape) >= _SMALLEST_SIDE and x.shape[1] <= _LONGEST_SUM


def _quantized_rows(b: Builder, x: View) -> tuple[View, View]:
    scale = b.reduce(scale_of(E.load(x)), x, [1], "float32")
    out = allocate(FLOAT8, x.shape)
    b.emit(Loop(out, E.cast(E.load(x) / E.load(scale.expand(x.shape)), FLOAT8)))
    return out, scale


def float8_sums(b: Builder, x: View, weight: View) -> tuple[View, View, Expr]:
    """The quantized operands, and the epilogue that scales the accumulator back."""
    (rows, row_scale), (columns, column_scale) = _quantized_rows(b, x), _quantized_rows(b, weight.permute(1, 0))
    shape = (1, x.shape[0], weight.shape[1])
    sums = E.ACCUMULATOR * E.load(row_scale.expand(shape)) * E.load(column_scale.permute(1, 0).expand(shape))
    return rows.unsqueeze(0), columns.permute(1, 0).unsqueeze(0), sums
