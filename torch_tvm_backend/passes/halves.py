"""A tensor with its two halves exchanged, as in a rotary embedding, written by one loop so that it can be inlined."""

from __future__ import annotations

from dataclasses import replace

from ..ir import domain
from ..ir import expr as E
from ..ir.graph import Graph
from ..ir.projections import MAX_ROWS
from ..ir.steps import Loop, Matmul, Step
from ..ir.view import View
from .uses import Uses


def _joined(first: Step, second: Step) -> Loop | None:
    """One loop with a leading axis that picks the half. Both halves must be cheap functions of the same buffer."""
    if not isinstance(first, Loop) or not isinstance(second, Loop) or first.reduced or second.reduced:
        return None
    reads = [*E.loads(first.value), *E.loads(second.value)]
    if len(reads) != 2 or reads[0].attr.buffer is not reads[1].attr.buffer or first.place or second.place:
        return None
    distance, rank = second.out.offset - first.out.offset, first.out.rank
    out = View(first.out.buffer, (2, *first.shape), (distance, *first.out.strides), first.out.offset)
    if replace(second.out, offset=first.out.offset) != first.out or distance <= 0 or not out.covers_buffer:
        return None
    lift = domain.Mapping(out.shape, (None, *((d, 1) for d in range(rank))), (0,) * rank)
    values = (domain.remap_value(half.value, lift) for half in (first, second))
    value = E.where(E.apply("eq", E.position(0, rank + 1), 0), *values)
    return Loop(out, value, origins=first.origins + second.origins)


def _follows_few_rows(uses: Uses, loop: Loop) -> bool:
    """Then the halves become part of their product's kernel, as they are."""
    producers = (uses.steps[number] for value in loop.reads() for number in uses.writers[value])
    return any(isinstance(step, Matmul) and step.x.shape[1] <= MAX_ROWS for step in producers)


def join_halves(graph: Graph) -> bool:
    """Whether there were any."""
    uses, found = Uses(graph), False
    for buffer, writers in list(uses.writers.items()):
        if len(writers) != 2 or len(uses.readers[buffer]) != 1:
            continue
        (first, second), (reader,) = sorted(writers), uses.readers[buffer]
        if (
            uses.is_private_to(buffer, reader)
            and isinstance(uses.steps[reader], Loop)
            and uses.may_delay(first, second)
        ):
            joined = _joined(uses.steps[first], uses.steps[second])
            if joined and not _follows_few_rows(uses, joined):
                uses.remove(first)
                uses.put(second, joined)
                found = True
    uses.commit()
    return found
