"""Steps that do nothing."""

from dataclasses import replace
from functools import partial

from ..ir import domain
from ..ir.graph import Graph, is_pure
from ..ir.steps import Call, Loop
from ..ir.view import Buffer, View
from .uses import Uses


def remove_dead_steps(graph: Graph) -> None:
    needed, kept = set(graph.output_values()), []
    for step in reversed(graph.steps):
        if not is_pure(step) or needed.intersection(step.writes()):
            needed.update(step.reads())
            kept.append(step)
    graph.steps = kept[::-1]


def _redirected(old: Buffer, new: Buffer, view: View) -> View:
    return replace(view, buffer=new) if view.buffer is old else view


def remove_identical_copies(graph: Graph) -> None:
    """Where a copy moves no element to another offset, kernels read the original."""
    uses = Uses(graph)
    for number in range(len(graph.steps)):
        step = uses.steps[number]
        if not isinstance(step, Loop) or not step.is_copy or step.out.buffer in uses.outputs:
            continue
        simple, readers = domain.simplify(step), list(uses.readers[step.out.buffer])
        source, out = simple.value.attr, simple.out
        identical = out.covers_buffer and source.offset == 0 and source.has_strides(out.strides)
        if identical and not any(isinstance(uses.steps[reader], Call) for reader in readers):
            uses.remove(number)
            for reader in readers:
                uses.put(reader, uses.steps[reader].map_views(partial(_redirected, out.buffer, source.buffer)))
    uses.commit()
