"""Several steps that one kernel may run together."""

from __future__ import annotations

from dataclasses import dataclass

from ...ir import expr as E
from ...ir.steps import Step, value_of
from ...ir.view import Opaque, View
from ..contraction import Matmul


@dataclass(frozen=True, eq=False)
class Fused(Step):
    """Its parts, in order. Whatever they write beside `results` is read by no other step, and need not be stored.

    As in all fusion, a 16-bit value that passes from one part to another need not be rounded on the way.
    """

    parts: tuple[Step, ...]
    results: tuple[View, ...]

    def outputs(self) -> list[View | Opaque]:
        return list(self.results)

    @property
    def members(self) -> tuple[Step, ...]:
        return self.parts

    def inputs(self) -> list[View | Opaque]:
        made = {value for part in self.parts for value in part.writes()}
        return [view for part in self.parts for view in part.inputs() if value_of(view) not in made]


@dataclass(frozen=True, eq=False)
class Tentative(Fused):
    """Its parts stay in the graph and have races of their own. It takes their place only if it is faster."""


def is_gated_pair(step: Fused) -> bool:
    """Whether it is two like products of one x, where the second's epilogue takes the first's result point by point."""
    if len(step.parts) != 2 or not isinstance(gate := step.parts[0], Matmul):
        return False
    if not isinstance(main := step.parts[1], Matmul) or list(step.results) != main.outputs() or gate.epilogue.place:
        return False
    reads = [view for view in main.inputs() if value_of(view) is gate.epilogue.out.buffer]
    alike = (gate.x, gate.weight.shape, gate.weight.dtype) == (main.x, main.weight.shape, main.weight.dtype)
    return alike and reads == [E.load(gate.epilogue.out).attr]


def parts_of(step: Step) -> tuple[Step, ...]:
    return step.parts if isinstance(step, Fused) else (step,)
