"""Matmuls and convs."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, field

from ...ir import expr as E
from ...ir.dtypes import DTYPES, QUANTIZED_TYPES
from ...ir.expr import Expr
from ...ir.steps import Loop, Step
from ...ir.view import Opaque, Shape, View


@dataclass(frozen=True, eq=False)
class Contraction(Step):
    """Sums of products. The epilogue turns each sum, its `accumulator`, into what is stored."""

    x: View
    weight: View
    epilogue: Loop
    tf32: bool  # whether float32 operands may be rounded to TF32
    fast_sums: bool = field(default=False, kw_only=True)  # whether float8 products may be summed in fewer than 24 bits

    def outputs(self) -> list[View | Opaque]:
        return self.epilogue.outputs()

    @property
    def output_loops(self) -> Sequence[Loop]:
        return (self.epilogue,)

    @property
    def depth(self) -> int:
        """The number of products in one sum."""
        raise NotImplementedError

    @property
    def accumulator(self) -> Expr:
        return E.INTEGER_ACCUMULATOR if DTYPES[self.x.dtype].accumulator == "int32" else E.ACCUMULATOR

    @property
    def is_quantized(self) -> bool:
        """Whether both operands have 8 bits."""
        return self.x.dtype in QUANTIZED_TYPES

    @property
    def column_axis(self) -> int:
        """The output's axis that runs over the weight's filters or columns."""
        return 2 if isinstance(self, Matmul) else 1

    @property
    def columns(self) -> int:
        return self.epilogue.shape[self.column_axis]

    @property
    def flops(self) -> int:
        return 2 * self.epilogue.out.numel * self.depth


@dataclass(frozen=True, eq=False)
class Matmul(Contraction):
    """x (batch, m, k) times weight (batch, k, n)."""

    @property
    def depth(self) -> int:
        return self.x.shape[2]


@dataclass(frozen=True, eq=False)
class Conv(Contraction):
    """A 2-d or 3-d convolution, with PyTorch's axis order. It is deformable if it has offsets."""

    stride: Shape
    padding: Shape
    dilation: Shape
    groups: int
    transposed: bool = False
    offsets: View | None = None
    mask: View | None = None

    @property
    def is_3d(self) -> bool:
        return self.x.rank == 5

    @property
    def depth(self) -> int:
        taps = math.prod(self.weight.shape[2:])
        return max(1, self.x.shape[1] // self.groups * taps // (math.prod(self.stride) if self.transposed else 1))
