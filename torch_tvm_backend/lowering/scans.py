"""Cumulative sums."""

from __future__ import annotations

from typing import Any

from ..ir.steps import Loop
from ..ir.view import FLOAT_TYPES, View, allocate
from ..ops.scan import Scan, prefix_sum
from .builder import Builder
from .registry import lowers, require


@lowers("cumsum")
def cumsum(b: Builder, x: View, dim: int, dtype: Any = None) -> View:
    require(b.dtype in FLOAT_TYPES or "int" in b.dtype, "a sum of booleans or of float8")
    term = b.read(x) if b.dtype in FLOAT_TYPES else b.read_rounded(x)
    if not x.rank or x.shape[dim] == 1:
        return b.compute(term, x)
    out = allocate(b.dtype, b.shape, b.order_like([x], b.shape))
    b.emit(Scan(Loop(out, prefix_sum(term), (dim % x.rank,))))
    return out
