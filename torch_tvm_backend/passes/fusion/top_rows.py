"""Fuses top-k of short rows with the loops before and after it, as in the router of a mixture of experts.

p = softmax(x); v, ids = topk(p); w = v / sum(v)  ->  p, v, ids, w = top_rows(x)
"""

from __future__ import annotations

from collections.abc import Callable

from ...ir import expr as E
from ...ir.graph import Graph
from ...ir.hazards import Uses
from ...ir.steps import Loop, Step, views_in
from ...ir.view import View
from ...ops.sort import Sort
from ...ops.sort.top_rows import RowByRow, TopRows, has_short_rows, over_rows


def _is_plain(uses: Uses, loop: Loop) -> bool:
    return uses.sole_writer(loop.out.buffer) is not None and not uses.is_versioned(loop.out.buffer)


def _keeps_to_its_row(loop: Loop, written: list[View]) -> bool:
    def is_in_row(load: E.Expr, view: View) -> bool:
        return load is (E.gather(view, loop.shape, {1: load.args[1]}) if load.args else E.load(view))

    return all(is_in_row(load, view) for view in written for load in E.loads(loop.value, view.buffer))


def _parts(uses: Uses, at: int, sort: Sort) -> dict[int, Step]:
    parts: dict[int, Step] = {at: sort}
    source = uses.sole_writer(sort.x.buffer)
    if source is not None and uses.may_move(source, at) and (loop := over_rows(uses.steps[source], sort.x.shape)):
        parts = {source: loop} | parts if E.load(loop.out) is E.load(sort.x) and _is_plain(uses, loop) else parts
    pending = uses.readers[sort.values.buffer] | uses.readers[sort.indices.buffer]
    while pending:
        pending.remove(number := min(pending))
        loop, written = over_rows(uses.steps[number], sort.values.shape), [*parts.values()]
        fits = loop and _keeps_to_its_row(loop, views_in(view for part in written for view in part.outputs()))
        if loop and fits and _is_plain(uses, loop) and uses.may_move(number, at, along=parts):
            parts[number] = loop
            pending |= uses.readers[loop.out.buffer]
    return parts


def fuse_top_rows(graph: Graph, has_kernel: Callable[[Step], bool]) -> None:
    sorts = {n: step for n, step in enumerate(graph.steps) if isinstance(step, Sort) and has_short_rows(step)}
    if not sorts:
        return
    uses = Uses(graph)
    for number, sort in sorts.items():
        parts = _parts(uses, number, sort)
        group = TopRows.of(RowByRow(), [*parts.values()], (view for part in parts.values() for view in part.outputs()))
        if len(parts) > 1 and has_kernel(group):
            uses.fuse(parts, number, group)
    uses.commit()
