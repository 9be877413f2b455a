"""Sort and top-k along rows."""

from __future__ import annotations

from dataclasses import dataclass

from ...ir.steps import Step
from ...ir.view import Opaque, View, dimensions


@dataclass(frozen=True, eq=False)
class Sort(Step):
    """The leading entries of each row of x in stable sorted order. NaN is the largest value."""

    x: View
    values: View
    indices: View
    descending: bool
    stable: bool

    def outputs(self) -> list[View | Opaque]:
        return [self.values, self.indices]

    def summary(self) -> str:
        return f"sort {self.x.dtype} {dimensions(self.x.shape)} first={self.values.shape[1]}"
