"""Sums over runs of rows whose lengths are known only when the program runs."""

from __future__ import annotations

from dataclasses import dataclass

from ...ir.expr import Expr
from ...ir.steps import Loop, Step
from ...ir.view import View


@dataclass(frozen=True, eq=False)
class Bags(Step):
    """Row n of `out` sums the terms from item offsets[n] up to the next offset, or else to the last item."""

    term: Expr  # over (item, feature)
    items: int
    offsets: View
    out: View
    averages: bool  # an empty bag gives 0 all the same

    @property
    def terms(self) -> Loop:
        """For looking at the term. It is not to be run."""
        return Loop(View(self.out.buffer, (self.items, self.out.shape[1]), (0, 1)), self.term)

    def inner_loops(self) -> tuple[Loop]:
        return (self.terms,)
