"""Two like matmuls of one x, where the second's epilogue takes the first's result point by point, as in SwiGLU."""

from __future__ import annotations

from ...ir import expr as E
from ...ir.steps import Step, value_of
from ..contraction import Matmul
from . import Group, Pattern


class Gated(Pattern):
    """The parts are the gate and the main product."""


def gated_pair(gate: Step, main: Step) -> Group | None:
    if not isinstance(gate, Matmul) or not isinstance(main, Matmul) or gate.epilogue.place:
        return None
    reads = [view for view in main.inputs() if value_of(view) is gate.epilogue.out.buffer]
    alike = (gate.x, gate.weight.shape, gate.weight.dtype) == (main.x, main.weight.shape, main.weight.dtype)
    is_pointwise = reads == [E.load(gate.epilogue.out).attr]
    return Group.of(Gated(), (gate, main), main.outputs()) if alike and is_pointwise else None
