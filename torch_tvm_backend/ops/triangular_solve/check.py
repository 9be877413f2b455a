"""Well-conditioned triangular systems, and their solutions."""

from __future__ import annotations

import torch

from ..reference import Noise, Tensors, distinct, expected, prepare_inputs, read
from . import TriangularSolve


@prepare_inputs.register
def _(step: TriangularSolve, tensors: Tensors, generator: torch.Generator) -> None:
    matrix = distinct(tensors, step.matrix)
    matrix.div_(step.matrix.shape[1]).diagonal(0, 1, 2).abs_().add_(1.5)


@expected.register
def _(step: TriangularSolve, tensors: Tensors, noise: Noise = None) -> list[torch.Tensor]:
    matrix, right = read(tensors, step.matrix), read(tensors, step.right)
    return [torch.linalg.solve_triangular(matrix, right, upper=step.upper, unitriangular=step.unit_diagonal)]
