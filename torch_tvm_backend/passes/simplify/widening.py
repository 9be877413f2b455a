"""PyTorch decomposes the resizing of a 16-bit image into a copy to float32, and lookups in that copy.

t = float32(x); y = t[indices]  ->  y = x[indices]
"""

from __future__ import annotations

from dataclasses import replace

from ...ir import expr as E
from ...ir.graph import Graph
from ...ir.hazards import Uses
from ...ir.steps import Loop, Step
from ...ir.view import HALF_TYPES, View
from .dead_code import remove_dead_steps


def gather_before_widening(graph: Graph) -> None:
    uses = Uses(graph)
    for number, step in enumerate(graph.steps):
        if not isinstance(step, Loop) or step.reduced or step.value.op != "load" or step.value.args:
            continue
        narrow, wide = step.value.attr, step.out
        if narrow.dtype not in HALF_TYPES or wide.dtype != "float32" or wide.rank < 4 or not wide.covers_buffer:
            continue
        readers = {n: uses.steps[n] for n in uses.readers[wide.buffer]}
        is_lone = uses.sole_writer(wide.buffer) == number and wide.buffer not in uses.outputs
        if not is_lone or not narrow.has_strides(wide.strides):
            continue

        def redirect(view: View, narrow: View = narrow, wide: View = wide) -> View:
            return (
                replace(view, buffer=narrow.buffer, offset=view.offset + narrow.offset)
                if view.buffer is wide.buffer
                else view
            )

        if all(_only_gathers(reader, wide) and uses.may_move(number, n, as_copy=True) for n, reader in readers.items()):
            for n, reader in readers.items():
                uses.put(n, reader.map_views(redirect))
    uses.commit()
    remove_dead_steps(graph)


def _only_gathers(step: Step, view: View) -> bool:
    if not isinstance(step, Loop) or step.place:
        return False
    return all(node.args for node in E.loads(step.value) if node.attr.buffer is view.buffer)
