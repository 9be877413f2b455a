"""Two like matmuls of one x, where the second's epilogue takes the first's result point by point, as in SwiGLU."""

from __future__ import annotations

from dataclasses import replace

from ...ir import expr as E
from ...ir.steps import Loop, Step, origins_of, value_of
from ..contraction import Matmul
from ..grouped_matmul import GATE, GroupedMatmul
from . import Group, Pattern


class Gated(Pattern):
    """The parts are the gate and the main product."""


def _is_pair(gate: Matmul | GroupedMatmul, main: Matmul | GroupedMatmul) -> bool:
    reads = [view for view in main.inputs() if value_of(view) is gate.epilogue.out.buffer]
    alike = (gate.x, gate.weight.shape, gate.weight.dtype) == (main.x, main.weight.shape, main.weight.dtype)
    return alike and not gate.epilogue.place and reads == [E.load(gate.epilogue.out).attr]


def gated_pair(gate: Step, main: Step) -> Group | None:
    is_pair = isinstance(gate, Matmul) and isinstance(main, Matmul) and _is_pair(gate, main)
    return Group.of(Gated(), (gate, main), main.outputs()) if is_pair else None


def gated_experts(gate: Step, main: Step) -> GroupedMatmul | None:
    """One step and no group: its best unfused form is one wide product, where a group's would be its two parts."""
    if not isinstance(gate, GroupedMatmul) or not isinstance(main, GroupedMatmul) or not _is_pair(gate, main):
        return None
    if gate.gate or main.gate or (gate.ends, gate.rows) != (main.ends, main.rows):
        return None
    gating = E.substitute(gate.epilogue.value, {E.ACCUMULATOR: GATE})
    epilogue = Loop(main.epilogue.out, E.substitute(main.epilogue.value, {E.load(gate.epilogue.out): gating}))
    return replace(main, gate=gate.weight, epilogue=epilogue, origins=origins_of((gate, main)))
