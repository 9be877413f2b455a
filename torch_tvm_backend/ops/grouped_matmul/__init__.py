"""The product of a mixture of experts: runs of rows, each with a weight of its own."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field

from ...ir import expr as E
from ...ir.steps import KEYED_IF_SET, Loop, Step
from ...ir.view import Opaque, View, dimensions

GATE = E.Expr("accumulator", "float32", (), 1)  # the second weight's sum, inside an epilogue


@dataclass(frozen=True, eq=False)
class GroupedMatmul(Step):
    """Group g has the rows from ends[g - 1] up to ends[g], and the last group all that remain. A group may be empty."""

    x: View  # (row, depth); with `rows`, a third axis that they index, as in a gather
    weight: View  # (group, depth, column)
    ends: View  # (group,), ascending
    epilogue: Loop  # (row, column)
    # Eager's op does not wait for the GPU, so the user may capture it, and the ends must not be read on the host.
    capturable: bool = field(default=False, kw_only=True, metadata=KEYED_IF_SET)
    gate: View | None = field(default=None, kw_only=True, metadata=KEYED_IF_SET)  # a second weight of the same shape
    rows: View | None = field(default=None, kw_only=True, metadata=KEYED_IF_SET)  # int32; one out of range gives zeros

    def outputs(self) -> list[View | Opaque]:
        return self.epilogue.outputs()

    def inner_loops(self) -> Sequence[Loop]:
        return (self.epilogue,)

    @property
    def groups(self) -> int:
        return self.weight.shape[0]

    @property
    def weights(self) -> dict[E.Expr, View]:
        """By what stands for their sums in the epilogue."""
        return {E.ACCUMULATOR: self.weight} | ({GATE: self.gate} if self.gate else {})

    @property
    def flops(self) -> int:
        return 2 * self.epilogue.out.numel * self.x.shape[1] * len(self.weights)

    def summary(self) -> str:
        x, weight = dimensions(self.x.shape[:2]), dimensions(self.weight.shape)
        text = (
            f"grouped_matmul {self.x.dtype} {'gathered ' * bool(self.rows)}{x} * {'gated ' * bool(self.gate)}{weight}"
        )
        return f"{text} [{E.operations(self.epilogue.value)}]".removesuffix(" []")


@dataclass(frozen=True, eq=False)
class GroupedGradient(Step):
    """The gradient of a grouped product's weights: x.T @ y over each group's rows. Rows beyond the last end are left
    out, and an empty group gives zeros."""

    x: View  # (row, the result's row)
    y: View  # (row, the result's column)
    ends: View  # (group,), ascending
    epilogue: Loop  # (group, the result's row, its column)

    def outputs(self) -> list[View | Opaque]:
        return self.epilogue.outputs()

    def inner_loops(self) -> Sequence[Loop]:
        return (self.epilogue,)

    @property
    def flops(self) -> int:
        return 2 * self.x.numel * self.y.shape[1]

    def summary(self) -> str:
        text = f"grouped_gradient {self.x.dtype} {dimensions(self.x.shape)} * {dimensions(self.y.shape)}"
        return f"{text} groups={self.ends.shape[0]} [{E.operations(self.epilogue.value)}]".removesuffix(" []")
