"""The product of a mixture of experts: runs of rows, each with a weight of its own."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field

from ...ir import expr as E
from ...ir.steps import KEYED_IF_SET, Loop, Step
from ...ir.view import Opaque, View, dimensions


@dataclass(frozen=True, eq=False)
class GroupedMatmul(Step):
    """Group g has the rows from ends[g - 1] up to ends[g], and the last group all that remain. A group may be empty."""

    x: View  # (row, depth)
    weight: View  # (group, depth, column)
    ends: View  # (group,), ascending
    epilogue: Loop  # (row, column)
    # Eager's op does not wait for the GPU, so the user may capture it, and the ends must not be read on the host.
    capturable: bool = field(default=False, kw_only=True, metadata=KEYED_IF_SET)

    def outputs(self) -> list[View | Opaque]:
        return self.epilogue.outputs()

    def inner_loops(self) -> Sequence[Loop]:
        return (self.epilogue,)

    @property
    def groups(self) -> int:
        return self.weight.shape[0]

    @property
    def flops(self) -> int:
        return 2 * self.epilogue.out.numel * self.x.shape[1]

    def summary(self) -> str:
        text = f"grouped_matmul {self.x.dtype} {dimensions(self.x.shape)} * {dimensions(self.weight.shape)}"
        return f"{text} [{E.operations(self.epilogue.value)}]".removesuffix(" []")
