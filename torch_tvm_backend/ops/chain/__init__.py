"""Small batched products and triangular solves that one block runs in turn, with their results on chip.

Each column of a result depends only on the same column of the right operand and of earlier results. So a block can take
some columns of one matrix through the whole chain, as through the chunks of a linear recurrence.
"""

from __future__ import annotations

from dataclasses import dataclass

from ...ir import expr as E
from ...ir.expr import Expr
from ...ir.steps import Node, Step
from ...ir.view import Opaque, Shape, View, dimensions
from ..group import Group, Pattern


def held(number: int) -> Expr:
    """The result of this link of the chain, at the same point."""
    return Expr("held", "float32", (), number)


@dataclass(frozen=True, eq=False)
class Matrices(Node):
    """A value over (*batch, row, column). Each may cut the batch into other axes."""

    shape: Shape
    value: Expr

    @property
    def links(self) -> dict[Expr, int]:
        return {node: node.attr for node in E.walk(self.value) if node.op == "held"}


@dataclass(frozen=True, eq=False)
class Link(Node):
    left: Matrices
    right: Matrices
    result: Matrices  # of the accumulator
    out: View | None  # unless only later links read it
    triangle: tuple[bool, bool] | None = None  # of a solve: whether it is the upper one, and has a unit diagonal


@dataclass(frozen=True, eq=False)
class Chain(Step):
    links: tuple[Link, ...]

    def outputs(self) -> list[View | Opaque]:
        return [link.out for link in self.links if link.out]

    def summary(self) -> str:
        first = self.links[0]
        return f"chain of {len(self.links)} from {dimensions(first.left.shape)} * {dimensions(first.right.shape)}"


@dataclass(frozen=True, eq=False)
class Chained(Pattern):
    chain: Chain

    label = "Chained"

    def summary_of(self, group: Group) -> str:
        return self.chain.summary()
