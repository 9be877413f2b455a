"""PyTorch decomposes the resizing of a 16-bit image into a copy to float32, and lookups in that copy.

t = float32(x); y = t[indices]  ->  y = x[indices]
"""

from __future__ import annotations

from ...ir import expr as E
from ...ir.graph import Graph
from ...ir.hazards import Uses
from ...ir.steps import Loop, Step
from ...ir.view import HALF_TYPES, Buffer


def _only_gathers(step: Step, buffer: Buffer) -> bool:
    return isinstance(step, Loop) and not step.place and all(node.args for node in E.loads(step.value, buffer))


def gather_before_widening(graph: Graph) -> None:
    uses = Uses(graph)
    for number, step in enumerate(graph.steps):
        if not isinstance(step, Loop) or step.reduced or not (narrow := step.value.plain_view):
            continue
        wide = step.out
        if narrow.dtype not in HALF_TYPES or wide.dtype != "float32" or wide.rank < 4 or not wide.covers_buffer:
            continue
        is_lone = uses.sole_writer(wide.buffer) == number and wide.buffer not in uses.outputs
        if not is_lone or not narrow.has_strides(wide.strides):
            continue
        readers = uses.readers[wide.buffer]
        if all(_only_gathers(uses.steps[n], wide.buffer) and uses.may_move(number, n, as_copy=True) for n in readers):
            uses.remove(number)
            uses.rename(wide.buffer, narrow.buffer, narrow.offset)
    uses.commit()
