"""Finds the pairs of a conv, or in training a matmul, and a reader of its result that one kernel might run faster."""

from __future__ import annotations

from ...ir.graph import Graph
from ...ir.steps import Loop
from ...ir.uses import Uses
from ...ir.view import Role, Value
from ...ops.contraction import Contraction, Conv
from ...ops.group import Tentative
from ...ops.group.pooled import is_depthwise
from ...ops.group.siblings import Siblings


def _may_advance(uses: Uses, number: int, to: int, written: Value) -> bool:
    """Whether a step may write that right after step `to`. Others may write other slices of it meanwhile."""
    step, between = uses.steps[number], range(to + 1, number)
    if written.role is Role.STATE or written in uses.steps[to].reads() or written in step.reads():
        return False
    earlier = (uses.writers[value] for value in step.reads())
    in_the_way = {*uses.readers[written], *(writer for writers in earlier for writer in writers)}
    overwrites = len(uses.writers[written]) > 1 and step.outputs()[0].covers_buffer  # type: ignore[union-attr]
    return not overwrites and not any(other in between for other in in_the_way)


def tentative_fusions(graph: Graph) -> list[Tentative]:
    """The second part of each would run in the first one's place. A step may be in several pairs."""
    uses, pairs = Uses(graph), []
    kind = Contraction if graph.training else Conv
    for number, first in enumerate(graph.steps):
        if not isinstance(first, kind) or first.epilogue.place or first.x.buffer.static:
            continue
        out = first.epilogue.out
        readers = sorted(reader for reader in uses.readers[out.buffer] if reader > number)
        for reader in readers if out.buffer.role is not Role.STATE else ():
            step = uses.steps[reader]
            is_plain = (isinstance(step, Loop) and not step.place) or isinstance(step, Siblings) or is_depthwise(step)
            if is_plain and all(_may_advance(uses, reader, number, value) for value in step.writes()):
                is_private = uses.is_private_to(out.buffer, reader) and uses.sole_writer(out.buffer) == number
                results = (*(() if is_private else (out,)), *step.outputs())
                pairs.append(Tentative((first, step), results, origins=first.origins + step.origins))  # type: ignore[arg-type]
    return pairs
