"""Triangular systems."""

from __future__ import annotations

import math

from ..ir.view import View, allocate
from ..ops.triangular_solve import TriangularSolve
from .builder import Builder
from .registry import lowers, require

MAX_ROWS = 128  # one thread works through them in turn


@lowers("linalg_solve_triangular")
def solve_triangular(
    b: Builder, matrix: View, right: View, *, upper: bool, left: bool = True, unitriangular: bool = False
) -> View:
    rows, batch = matrix.shape[-1], b.shape[:-2]
    require(matrix.dtype == right.dtype == "float32", "another type than float32")
    require(isinstance(rows, int) and rows <= MAX_ROWS, f"a system of over {MAX_ROWS} rows, or of a varying size")
    out = allocate("float32", b.shape)
    operands = (x.expand((*batch, *x.shape[-2:])) for x in (matrix, right, out))
    stacks = (b.reshape(x, (math.prod(batch), *x.shape[-2:])) for x in operands)
    a, given, found = (x if left else x.permute(0, 2, 1) for x in stacks)
    b.emit(TriangularSolve(a, given, found, upper == left, unitriangular))
    return out
