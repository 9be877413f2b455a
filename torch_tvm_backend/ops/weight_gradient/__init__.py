"""The gradient of a convolution's weight."""

from __future__ import annotations

import math
from dataclasses import dataclass

from ...ir.steps import Step
from ...ir.view import Shape, View, dimensions


@dataclass(frozen=True, eq=False)
class WeightGradient(Step):
    """Of a 2-d or 3-d conv of x, whose result has the gradient `grad`. Both are channels-last."""

    x: View
    grad: View
    out: View
    stride: Shape
    padding: Shape
    dilation: Shape
    groups: int

    @property
    def depth(self) -> int:
        """The number of products in one sum."""
        return self.grad.numel // self.grad.shape[1]

    @property
    def flops(self) -> int:
        return 2 * self.depth * math.prod(self.out.shape)

    def summary(self) -> str:
        return f"conv weight gradient {self.x.dtype} {dimensions(self.x.shape)} * {dimensions(self.out.shape)}"
