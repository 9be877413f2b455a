"""Finds the pairs of a conv, a norm, or in training a matmul, and a reader of its result that might run faster as one.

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
from ...ops.group.readers import NormReader, WindowReader, extra_outputs
from ...ops.group.siblings import Siblings
from ...ops.group.statistics import batch_statistics, norm_statistics
from .loops import rereads


def _product_reader(product: Contraction, reader: Step) -> Tentative | None:
    out, siblings = product.epilogue.out, pattern_of(reader, Siblings)
    loop = reader if isinstance(reader, Loop) and not reader.place else None
    if not isinstance(product, Conv):
        return extra_outputs(product.epilogue, reader) if loop or siblings else None
    if siblings:
        return batch_statistics(out, siblings)
    if loop and loop.reduced:
        return norm_statistics(out, loop)
    return WindowReader() if loop or is_depthwise(reader) else None


def _norm_reader(norm: Loop, reader: Step) -> Tentative | None:
    stores_rows = norm.out.distinct == norm.out.numel
    is_plain = isinstance(reader, Loop) and not reader.place and not rereads(reader, norm)
    return NormReader() if stores_rows and is_plain else None


def _last_loop(step: Step, training: bool) -> Loop | None:
    """The loop that stores the result, if the step may be the first of a pair."""
    if isinstance(step, Contraction if training else Conv):
        return None if step.x.buffer.static else step.epilogue
    return step if isinstance(step, Loop) and step.reduced and not step.out.buffer.static else None


def tentative_fusions(graph: Graph) -> list[Group]:
    """The second part of each would run in the first one's place. A step may be in several pairs."""
    uses, pairs = Uses(graph), []
    for number, first in enumerate(graph.steps):
        last = _last_loop(first, graph.training)
        if last is None or last.place or (out := last.out).buffer.role is Role.STATE:
            continue
        for reader in sorted(reader for reader in uses.readers[out.buffer] if reader > number):
            step = uses.steps[reader]
            in_place = any(v.role is Role.STATE or v in (*first.reads(), *step.reads()) for v in step.writes())
            if in_place or not uses.may_move(reader, number):
                continue
            is_private = uses.is_private_to(out.buffer, reader) and uses.sole_writer(out.buffer) == number
            if isinstance(first, Contraction):
                pattern = _product_reader(first, step)
            else:
                pattern = _norm_reader(last, step) if is_private else None
            if pattern:
                pairs.append(Group.of(pattern, (first, step), (*(() if is_private else (out,)), *step.outputs())))
    return pairs
