"""Lets attention read a paged cache where it lies.

Before: attention(q, keys[table].flatten(1, 2).transpose(1, 2), values[table].flatten(1, 2).transpose(1, 2))
After:  attention(q, keys, values, pages=table)
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

from ...ir import domain
from ...ir import expr as E
from ...ir.expr import Expr
from ...ir.graph import Graph
from ...ir.size import gcd
from ...ir.steps import Loop, Step
from ...ir.view import View
from ...ops.attention import Attention, Pages
from ..simplify.definitions import Definitions


def _page_sizes(definitions: Definitions, view: View) -> list[int]:
    """The candidates: the axes of the gather that the view comes from, through any copies."""
    while isinstance(loop := definitions.writer(view), Loop) and loop.is_copy:
        view = loop.value.attr
    if not isinstance(loop, Loop) or loop.value.op != "load":
        return []
    return sorted({1, *(size for size in loop.shape if isinstance(size, int))}, reverse=True)


def _pool(definitions: Definitions, view: View, size: int) -> tuple[View, Expr] | None:
    """The pool, as (page, head, row, feature), and the number of the page over (batch, place in the table)."""
    batch, heads, length, width = view.shape
    if gcd(length, size) != size:
        return None
    load = definitions.of(definitions.source(E.load(view.split(2, length // size, size))))
    if load is None or load.op != "load" or len(load.args) != 2 or load.attr.dtype != view.dtype:
        return None
    index, source = load.args[1], load.attr
    if index.op != "checked" or not E.varying_axes(index) <= {0, 2} or source.strides[0] or source.strides[2]:
        return None
    strides = (source.strides[5], source.strides[1], *source.strides[3:5])
    table = domain.Mapping((batch, length // size), ((0, 1), (2, 1)), (0,) * 5)
    return View(source.buffer, (source.shape[5], heads, size, width), strides, source.offset), domain.remap_value(
        index, table
    )


def _paged(definitions: Definitions, step: Attention) -> Attention | None:
    for size in _page_sizes(definitions, step.key):
        keys, values = (_pool(definitions, view, size) for view in (step.key, step.value))
        if keys and values and definitions.inlined(keys[1]) is definitions.inlined(values[1]):
            return replace(step, key=keys[0], value=values[0], pages=Pages(keys[1], step.key.shape[2] // size))
    return None


def read_pages(graph: Graph, has_kernel: Callable[[Step], bool]) -> None:
    if not any(isinstance(step, Attention) for step in graph.steps):
        return
    definitions = Definitions(graph)
    for number, step in enumerate(graph.steps):
        if isinstance(step, Attention) and (paged := _paged(definitions, step)) and has_kernel(paged):
            graph.steps[number] = paged
