"""Sorts integers of a small known range by counting, which also gives their histogram and the inverse permutation.

ids = topk(x).indices; _, order = sort(ids); ends = cumsum(histc(ids)); ranks[order] = arange(n)
    ->  order, ends, ranks = counting_sort(ids)
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

import torch

from ...checking import expected
from ...ir import domain
from ...ir import expr as E
from ...ir.expr import Expr
from ...ir.graph import Graph
from ...ir.hazards import Uses
from ...ir.size import highest
from ...ir.steps import Inherit, Loop, Step
from ...ir.view import View, allocate
from ...ops.scan import Scan, prefix_sum_in
from ...ops.sort import CountingSort, Sort
from ..simplify.dead_code import remove_dead_steps

_EXACT = ("int32", "int64", "float32")  # they hold any count of up to _MAX_LENGTH
_MAX_LENGTH = 2**24


def _uncast(value: Expr) -> Expr:
    while value.op == "cast" and value.dtype in _EXACT:
        value = value.args[0]
    return value


def _bound(uses: Uses, value: Expr) -> int | None:
    """An n for which the value is an integer in [0, n)."""
    if not value.dtype.startswith(("int", "uint")):
        return None
    if value.op == "const":
        return value.attr + 1 if isinstance(value.attr, int) and value.attr >= 0 else None
    if value.plain_view and (number := uses.sole_writer(value.attr.buffer)) is not None:
        writer = uses.steps[number]
        if isinstance(writer, Sort) and writer.indices.buffer is value.attr.buffer:
            return highest(writer.x.shape[1])
        is_plain = isinstance(writer, Loop) and writer.is_elementwise and writer.value.dtype == value.dtype
        return _bound(uses, writer.value) if isinstance(writer, Loop) and is_plain else None
    if value.op in ("cast", "min", "max", "where"):
        found = [_bound(uses, arg) for arg in value.args[value.op == "where" :]]
        bound = (min if value.op == "min" else max)(filter(None, found)) if all(found) else None
        return bound if bound and bound <= E.integer_range(value.dtype)[1] else None
    return None


def _is_all_of(view: View | None, other: View) -> bool:
    """Whether both have each element of one buffer once."""
    return bool(view and view.buffer is other.buffer and view.covers_buffer and other.covers_buffer)


def _is_histogram(step: Step, sort: CountingSort) -> bool:
    """However it is spelled: its term is tried on every pair of a bin and a key."""
    if not isinstance(step, Loop) or step.out.dtype not in _EXACT or (total := _uncast(step.value)).op != "sum":
        return False
    loop = domain.simplify(step)
    if (loop.shape, loop.reduced) != ((sort.bound, sort.x.numel), (1,)) or loop.out.strides != (1, 0):
        return False
    term = _uncast(domain.narrow(loop, 1, 0, sort.bound).value).args[0]
    loads, others = E.loads(loop.value), [node for node in E.walk(term) if node.op != "load"]
    if len(loads) != 1 or E.point_strides(loads[0]) != (0, 1) or total.dtype not in _EXACT or E.reductions(term):
        return False
    is_fixed = all(isinstance(node.attr, int | float) for node in others if node.op == "const")
    if not is_fixed or 1 in E.varying_axes(n for n in others if n.op == "index") or "checked" in (n.op for n in others):
        return False
    if not any(_is_all_of(loads[0].plain_view, keys) for keys in (sort.x, sort.values)):
        return False
    shape = (sort.bound, sort.bound)
    keys, table = allocate("int64", shape[:1]).expand(shape), allocate(total.dtype, shape)
    term = E.substitute(term, {E.loads(term)[0]: E.cast(E.load(keys), loads[0].dtype)})
    (found,) = expected(Loop(table, term), {keys.buffer: torch.arange(sort.bound, device="cpu")})
    return torch.equal(found, torch.eye(sort.bound, dtype=found.dtype, device="cpu"))


def _inverse(uses: Uses, number: int, sort: CountingSort) -> tuple[View, list[int]] | None:
    """The result of a step that inverts the sort's permutation, and the steps that make it."""
    step, length = uses.steps[number], sort.x.numel
    if isinstance(step, Sort) and step.x == sort.indices and step.indices.shape == step.x.shape and not step.descending:
        return None if uses.is_needed_beyond(step.values.buffer, ()) else (step.indices, [number])
    if not isinstance(step, Loop) or step.value.op != "store_at" or (loop := domain.simplify(step)).shape != (length,):
        return None
    (value, place), order = loop.value.args, E.load(sort.indices.select(0, 0))
    ranks = place.attr.permute(0, -1).narrow(0, 0, 1)
    spellings = [(E.checked(at, length),) for at in (order, E.where(order < 0, order + length, order))]
    counts_up = _uncast(value).op == "index" and _uncast(value).attr == ((1,), 0) and ranks.dtype in _EXACT[:2]
    if not counts_up or place.args[1:] not in spellings or place.attr.strides != (0, 1) or not ranks.covers_buffer:
        return None
    first, *others = sorted(uses.writers[ranks.buffer])
    start = uses.steps[first]
    is_fresh = isinstance(start, Inherit) and uses.sole_writer(start.base.buffer) is not None
    return (ranks, [first, number]) if is_fresh and others == [number] and ranks.numel == length else None


def _take_prefix_sum(uses: Uses, counts: View, sort: CountingSort) -> CountingSort:
    for number in sorted(uses.readers[counts.buffer]):
        if isinstance(scan := uses.steps[number], Scan) and sort.ends is None:
            loop = domain.simplify(scan.loop)
            total, ends = prefix_sum_in(loop), loop.out.unsqueeze(0)
            reads_counts = _uncast(total.args[0]).plain_view == counts and _uncast(loop.value) is total
            is_own = uses.sole_writer(ends.buffer) is not None and not uses.is_versioned(ends.buffer)
            if reads_counts and is_own and {total.dtype, ends.dtype} <= {*_EXACT}:
                uses.remove(number)
                sort = replace(sort, ends=ends, origins=sort.origins + scan.origins)
    return sort


def _with_readers(uses: Uses, at: int, sort: CountingSort) -> CountingSort:
    """Of a single row."""
    readers = {n for view in (sort.x, sort.values, sort.indices) for n in uses.readers[view.buffer] if n > at}
    for number in sorted(readers):
        step = uses.steps[number]
        if sort.ranks is None and (found := _inverse(uses, number, sort)):
            sort = replace(sort, ranks=found[0], origins=sort.origins + step.origins)
            for each in found[1]:
                uses.remove(each)
        elif isinstance(step, Loop) and _is_histogram(step, sort):
            counts = domain.simplify(step).out.select(1, 0)
            sort = _take_prefix_sum(uses, counts, sort)
            sort = replace(sort, ends=(ends := sort.ends or allocate("int32", (1, sort.bound))))
            upper, lower = (E.gather(ends.select(0, 0), counts.shape, {0: E.position(0, 1, 1, n)}) for n in (0, -1))
            uses.put(number, Loop(counts, E.cast(upper - lower, counts.dtype), origins=step.origins))
    return sort


def sort_by_counting(graph: Graph, has_kernel: Callable[[Step], bool]) -> None:
    if not any(isinstance(step, Sort) for step in graph.steps):
        return
    uses = Uses(graph)
    for number, step in enumerate(graph.steps):
        if not isinstance(step, Sort) or number not in uses.steps or step.descending or step.x.buffer.static:
            continue
        bound, is_whole = _bound(uses, E.load(step.x)), step.values.shape == step.x.shape
        if bound and 1 < bound <= CountingSort.MAX_BOUND and is_whole and highest(step.x.shape[1]) <= _MAX_LENGTH:
            sort = CountingSort(step.x, step.values, step.indices, bound, origins=step.origins)
            if has_kernel(sort):
                uses.put(number, _with_readers(uses, number, sort) if step.x.shape[0] == 1 else sort)
    uses.commit()
    remove_dead_steps(graph)
