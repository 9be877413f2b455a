"""Finds the pairs of a conv, or in training a matmul, and a reader of its result that one kernel might run faster.

t = conv(x, w); y = max_pool(t)  ->  the same, and on the side: y = group(both)
"""

from __future__ import annotations

from ...ir.graph import Graph
from ...ir.hazards import Uses
from ...ir.steps import Loop, Step
from ...ir.view import Role
from ...ops.contraction import Contraction, Conv
from ...ops.group import Group, Tentative, pattern_of
from ...ops.group.pooled import is_depthwise
from ...ops.group.readers import WindowReader, extra_outputs
from ...ops.group.siblings import Siblings
from ...ops.group.statistics import batch_statistics, norm_statistics


def _pattern(product: Contraction, reader: Step) -> Tentative | None:
    out, siblings = product.epilogue.out, pattern_of(reader, Siblings)
    loop = reader if isinstance(reader, Loop) and not reader.place else None
    if not isinstance(product, Conv):
        return extra_outputs(product.epilogue, reader) if loop or siblings else None
    if siblings:
        return batch_statistics(out, siblings)
    if loop and loop.reduced:
        return norm_statistics(out, loop)
    return WindowReader() if loop or is_depthwise(reader) else None


def tentative_fusions(graph: Graph) -> list[Group]:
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
            in_place = any(v.role is Role.STATE or v in (*first.reads(), *step.reads()) for v in step.writes())
            if not in_place and uses.may_move(reader, number) and (pattern := _pattern(first, step)):
                is_private = uses.is_private_to(out.buffer, reader) and uses.sole_writer(out.buffer) == number
                pairs.append(Group.of(pattern, (first, step), (*(() if is_private else (out,)), *step.outputs())))
    return pairs
