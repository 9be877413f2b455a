"""Sort and top-k along rows."""

from __future__ import annotations

from dataclasses import dataclass
from typing import ClassVar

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


@dataclass(frozen=True, eq=False)
class CountingSort(Step):
    """A stable ascending sort of rows of integers in [0, bound), with what it finds along the way."""

    MAX_BOUND: ClassVar[int] = 512  # for a single pass, which `ranks` and `ends` need

    x: View
    values: View
    indices: View
    bound: int
    ranks: View | None = None  # each element's place in its sorted row: the inverse of `indices`
    ends: View | None = None  # (row, bound): how many of the row's elements are at most each number

    def outputs(self) -> list[View | Opaque]:
        return [view for view in (self.values, self.indices, self.ranks, self.ends) if view]

    def summary(self) -> str:
        return f"counting_sort {self.x.dtype} {dimensions(self.x.shape)} below={self.bound}"
