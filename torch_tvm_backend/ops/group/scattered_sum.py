"""A scattered sum of rows, with the loop that makes its destination and the loop that reads the result."""

from __future__ import annotations

from dataclasses import dataclass

from ...ir import domain
from ...ir import expr as E
from ...ir.steps import Loop, Step
from ...ir.view import View
from . import Pattern


@dataclass(frozen=True, eq=False)
class ScatteredSum(Pattern):
    """`initial` and `result` range over the destination. In `result`, the accumulator is `initial` plus the rows."""

    scatter: Loop  # whose index follows its first axis alone
    initial: E.Expr
    result: Loop

    label = "ScatteredSum"


def scattered_sum(step: Step | None) -> ScatteredSum | None:
    """A scatter by itself, which adds in place."""
    if not isinstance(step, Loop) or step.value.op != "add_at" or step.out.dtype != "float32":
        return None
    loop = domain.simplify(step)
    assert loop.place is not None
    (index, *others), window = loop.place.args[1:], loop.place.attr
    if others or loop.reduced or loop.out.strides[0] or index.op != "checked" or E.varying_axes(index) != {0}:
        return None
    shape, strides = ((each[-1], *each[1:-1]) for each in (window.shape, window.strides))
    destination = View(window.buffer, shape, strides, window.offset)
    return ScatteredSum(loop, E.load(destination), Loop(destination, E.ACCUMULATOR))
