"""Prefix sums."""

from __future__ import annotations

from dataclasses import dataclass

from ...ir import expr as E
from ...ir.expr import Expr
from ...ir.steps import Loop, Step
from ...ir.view import Opaque, View


@dataclass(frozen=True, eq=False)
class Scan(Step):
    """A loop with one reduced axis, whose value holds one `prefix_sum` along it and no reduction.

    It is a step of its own because the order of its points matters, and passes may reorder a plain loop's.
    """

    loop: Loop

    def outputs(self) -> list[View | Opaque]:
        return [self.loop.out]

    def inner_loops(self) -> tuple[Loop]:
        return (self.loop,)

    def summary(self) -> str:
        return "scan" + self.loop.summary().removeprefix("reduce")


def prefix_sum(term: Expr) -> Expr:
    """The sum of the terms up to and including the point's."""
    return Expr("prefix_sum", term.dtype, (term,))


def prefix_sum_in(loop: Loop) -> Expr:
    return next(node for node in E.walk(loop.value) if node.op == "prefix_sum")
