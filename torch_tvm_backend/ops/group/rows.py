"""Loops that work on the rows of one matrix, rewritten so that a single pass over each row gives all their results."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace

from ...ir import domain
from ...ir import expr as E
from ...ir.expr import Expr
from ...ir.steps import Loop
from ...ir.view import Buffer
from . import Pattern


@dataclass(frozen=True, eq=False)
class RowWise(Pattern):
    """Such as a norm, its largest magnitude and its quantized form."""

    loops: tuple[Loop, ...]  # as `over_rows` gives them


def _value_at(read: Expr, producer: Loop, last: Loop) -> Expr | None:
    """What a load of the producer's result holds, as an expression over the rows."""
    if read.args or not read.attr.covers_buffer or (last.out.rank > 1 and not read.attr.strides[0]):
        return None
    if producer.reduced:
        same_rows = (producer.shape, producer.reduced) == (last.shape, last.reduced) and read is E.load(producer.out)
        return producer.value if same_rows else None
    return domain.value_at(read.attr, producer)


def over_rows(parts: Sequence[Loop], kept: Collection[Buffer]) -> list[Loop] | None:
    """A loop for the last part, then one for each other whose result is `kept`. None reads what a part writes.

    They have one shape, (row, column) or just (column), and reduce along the columns. None if there is no such form.
    """
    last = domain.simplify(parts[-1])
    axis = last.out.rank - 1
    if axis > 1 or last.reduced not in ((), (axis,)) or domain.contiguous_axis(last) != axis:
        return None
    loops = [last := replace(last, reduced=(axis,))]
    for producer in map(domain.simplify, reversed(parts[:-1])):
        reads = {read for loop in loops for read in E.loads(loop.value, producer.out.buffer)}
        if len(reads) != 1 or (value := _value_at(read := reads.pop(), producer, last)) is None:
            return None
        loops = [replace(loop, value=E.substitute(loop.value, {read: value})) for loop in loops]
        if producer.out.buffer in kept:
            loops.append(Loop(read.attr, value, (axis,)))
    return loops
