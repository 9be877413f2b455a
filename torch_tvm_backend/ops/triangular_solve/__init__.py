"""Many small triangular systems, as in the chunks of linear attention."""

from __future__ import annotations

from dataclasses import dataclass

from ...ir.steps import Step
from ...ir.view import View


@dataclass(frozen=True, eq=False)
class TriangularSolve(Step):
    """matrix @ out = right, on (batch, row, column) in float32. Only one triangle of the matrix is read."""

    matrix: View
    right: View
    out: View
    upper: bool
    unit_diagonal: bool
