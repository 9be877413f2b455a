"""Writes a tensor whose halves are exchanged or mixed, as in a rotary embedding, with one loop that can be fused.

t[:h] = -x[h:]; t[h:] = x[:h]  ->  t[half, i] = where(half == 0, -x[h + i], x[i])
"""

from __future__ import annotations

from dataclasses import replace

from ...ir import domain
from ...ir import expr as E
from ...ir.graph import Graph
from ...ir.hazards import Uses
from ...ir.size import highest
from ...ir.steps import Loop, Step
from ...ir.target import Target
from ...ir.view import View
from ...ops.contraction import Matmul
from ...ops.projections import MAX_ROWS
from ..fusion.loops import inline_producers


def _joined(first: Step, second: Step) -> Loop | None:
    """One loop with a leading axis that picks the half. Each half reads one or both halves of another tensor."""
    if not (isinstance(first, Loop) and isinstance(second, Loop) and first.is_elementwise and second.is_elementwise):
        return None
    reads = {*E.loads(first.value), *E.loads(second.value)}
    buffers = {node.attr.buffer for node in reads}
    exchanged = len(reads) == 2 and len(buffers) == 1
    mixed = len(reads) == len(buffers) + 1 == len(E.loads(first.value)) == len(E.loads(second.value))
    if not (exchanged or mixed):
        return None
    distance = second.out.offset - first.out.offset
    out = View(first.out.buffer, (2, *first.shape), (distance, *first.out.strides), first.out.offset)
    if replace(second.out, offset=first.out.offset) != first.out or distance <= 0 or not out.covers_buffer:
        return None
    return Loop(out, domain.stacked([first.value, second.value], first.shape), origins=first.origins + second.origins)


def _follows_few_rows(uses: Uses, loop: Loop) -> bool:
    """The streaming kernel of a product of few rows takes each half as a store of its own."""
    producers = (uses.steps[number] for value in loop.reads() for number in uses.writers[value])
    return any(isinstance(step, Matmul) and highest(step.x.shape[1]) <= MAX_ROWS for step in producers)


def join_halves(graph: Graph, target: Target) -> None:
    uses = Uses(graph)
    for buffer, writers in list(uses.writers.items()):
        if len(writers) != 2 or uses.is_versioned(buffer):
            continue
        first, second = sorted(writers)
        joined = _joined(uses.steps[first], uses.steps[second]) if uses.may_move(first, second) else None
        if joined and not _follows_few_rows(uses, joined):
            uses.fuse([first], second, joined)
    if len(uses.steps) < len(graph.steps):
        uses.commit()
        inline_producers(graph, target)
