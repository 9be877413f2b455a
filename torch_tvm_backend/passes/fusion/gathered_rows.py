"""The permutations around a grouped product, which would otherwise copy all of its rows.

t = where(mask, 0, x[ids]); y = grouped_matmul(t, w)  ->  r = where(mask, -1, ids); y = grouped_matmul(x, w, rows=r)
t = y * scale[row]; z = sum(t[ids])                   ->  z = sum(y[ids] * scale[ids])    where y is needed elsewhere
"""

from __future__ import annotations

from dataclasses import replace

from ...ir import domain
from ...ir import expr as E
from ...ir.expr import Expr
from ...ir.graph import Graph
from ...ir.hazards import Uses
from ...ir.size import highest, surely_le
from ...ir.steps import Loop, Step, value_of
from ...ir.view import View, allocate
from ...ops.grouped_matmul import GroupedMatmul
from .loops import MAX_NODES

_ZERO = E.const(0, "float32")


def _picked_rows(value: Expr, dtype: str) -> tuple[View, Expr] | None:
    """For rows that are looked up, or else zeros: the lookup's view, and an index that is out of range for zeros."""
    if value.op == "where" and _ZERO in value.args[1:]:
        condition, yes, no = value.args
        found = _picked_rows(no if yes is _ZERO else yes, dtype)
        return found and (found[0], E.where(condition, *((-1, found[1]) if yes is _ZERO else (found[1], -1))))
    if value.op != "load" or len(value.args) != 2 or value.args[1].op != "checked" or value.attr.dtype != dtype:
        return None
    view = value.attr
    return None if view.strides[0] or highest(view.shape[2]) >= 2**31 else (view, E.cast(value.args[1], "int32"))


def gather_in_grouped_products(graph: Graph) -> None:
    uses, lookups = Uses(graph), dict[int, list[Step]]()
    for number, step in enumerate(graph.steps):
        if not isinstance(step, GroupedMatmul) or step.rows or [*map(value_of, step.inputs())].count(step.x.buffer) > 1:
            continue
        for source, loop in uses.private_producers(number, Loop):
            is_x = loop.out.buffer is step.x.buffer and loop.is_elementwise and loop.out.covers_buffer
            value = domain.value_at(step.x, domain.simplify(loop)) if is_x else None
            if value and (found := _picked_rows(value, step.x.dtype)) and E.varying_axes(found[1]) <= {0}:
                rows = allocate("int32", step.x.shape[:1])
                index = domain.remap_value(found[1], domain.Mapping(rows.shape, ((0, 1),), (0, 0)))
                lookups[number] = [Loop(rows, index, origins=loop.origins)]
                uses.fuse([source], number, replace(step, x=found[0], rows=rows, origins=loop.origins + step.origins))
                break
    uses.commit(lookups)


def has_checked_indices(load: Expr) -> bool:
    return all(index.op == "checked" for index in load.args[1:])


def through_gathers(reader: Loop, producer: Loop) -> Loop | None:
    """`reader` with the producer's expression in place of its lookups in the result, whose indices must be in range."""
    producer = domain.simplify(producer)
    while read := next(iter(E.loads(reader.value, producer.out.buffer)), None):
        rank = reader.out.rank
        if value := domain.value_at(read.attr, producer):
            value = domain.at_indices(value, rank, read.args[1:])
            reader = replace(reader, value=E.substitute(reader.value, {read: value}))
        elif (split := domain.find_split(read.attr, producer.out)) and split[0] < rank:
            reader = domain.split(reader, split[0], reader.shape[split[0]] // split[1], split[1])
        else:
            return None
    return reader if len(E.walk(reader.value)) <= MAX_NODES else None


def weigh_rows_in_their_sum(graph: Graph) -> None:
    """In training the product's result is saved, so the routing weight cannot be its epilogue."""
    uses = Uses(graph)
    products = {step.epilogue.out.buffer for step in graph.steps if isinstance(step, GroupedMatmul)}
    for number, step in enumerate(graph.steps):
        if not isinstance(step, Loop) or step.place:
            continue
        for source, loop in uses.private_producers(number, Loop):
            if products.isdisjoint(loop.reads()) or not loop.is_elementwise or not loop.out.covers_buffer:
                continue
            read, *others = E.loads(step.value, loop.out.buffer)
            is_gather = not others and read.args and has_checked_indices(read)
            if is_gather and surely_le(step.out.numel, loop.out.numel) and (fused := through_gathers(step, loop)):
                uses.fuse([source], number, replace(fused, origins=loop.origins + step.origins))
                break
    uses.commit()
