"""Matmuls and convs."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, field

from ...ir import expr as E
from ...ir.dtypes import DTYPES, QUANTIZED_TYPES
from ...ir.expr import Expr
from ...ir.size import largest
from ...ir.steps import KEYED_IF_SET, Loop, Step
from ...ir.view import Opaque, Shape, View, dimensions


@dataclass(frozen=True, eq=False)
class Contraction(Step):
    """Sums of products. The epilogue turns each sum, its `accumulator`, into what is stored."""

    x: View
    weight: View
    epilogue: Loop
    tf32: bool  # whether float32 operands may be rounded to TF32
    # Whether float8 products may be summed in fewer than 24 bits.
    fast_sums: bool = field(default=False, kw_only=True, metadata=KEYED_IF_SET)

    def outputs(self) -> list[View | Opaque]:
        return self.epilogue.outputs()

    def inner_loops(self) -> Sequence[Loop]:
        return (self.epilogue,)

    def _summary(self, kind: str, settings: str = "") -> str:
        shapes = f"{dimensions(self.x.shape)} * {dimensions(self.weight.shape)}"
        text = f"{kind} {'tf32' if self.tf32 else self.x.dtype} {shapes}{settings}"
        return f"{text} [{E.operations(self.epilogue.value)}]".removesuffix(" []")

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

    # In eager it is no matmul, so no library may run it: that could round the operands to TF32, or the sums to 16 bits.
    exact: bool = field(default=False, kw_only=True, metadata=KEYED_IF_SET)

    @property
    def depth(self) -> int:
        return self.x.shape[2]

    def summary(self) -> str:
        return self._summary("matmul")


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
        return largest(1, self.x.shape[1] // self.groups * taps // (math.prod(self.stride) if self.transposed else 1))

    @property
    def output_padding(self) -> list[int]:
        """What a transposed conv's result has beyond its last window."""
        sizes = self.epilogue.shape[2:], self.x.shape[2:], self.weight.shape[2:]
        axes = zip(*sizes, self.stride, self.padding, self.dilation, strict=True)
        reached = (
            (out, (size - 1) * step - 2 * pad + gap * (taps - 1) + 1) for out, size, taps, step, pad, gap in axes
        )
        return [out - reach if self.transposed else 0 for out, reach in reached]

    @property
    def geometry(self) -> tuple[Shape, Shape, Shape, bool, list[int], int]:
        """As `torch.convolution` takes it, after the bias."""
        return self.stride, self.padding, self.dilation, self.transposed, self.output_padding, self.groups

    def summary(self) -> str:
        kind = "deform_conv" if self.offsets else "conv_transpose" if self.transposed else "conv"
        usual = {"stride": (self.stride, 1), "pad": (self.padding, 0), "dilation": (self.dilation, 1)}
        settings = [
            f" {name}={dimensions(value)}" for name, (value, default) in usual.items() if set(value) != {default}
        ]
        return self._summary(kind, "".join(settings) + (f" groups={self.groups}" if self.groups > 1 else ""))
