"""Sibling fusion: loops that share a large operand become one pass with several results.

m = mean(x); y = (x - m) * w                 ->  m, y = group(both)
dx = f(dy, x); dw = column sums of (dy * x)  ->  dx, dw = group(both)

In inference only reductions along rows are fused, and only of a matrix that would not stay in L2 between them.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

from ...ir import domain
from ...ir import expr as E
from ...ir.graph import Graph
from ...ir.hazards import Uses
from ...ir.size import hint
from ...ir.steps import Loop, Step, is_pure, views_in
from ...ir.target import Target
from ...ir.view import Value
from ...ops.group import Group, pattern_of
from ...ops.group.siblings import DOWN_COLUMNS, Siblings, column_sums, over_matrix

_MAX_NODES, _MAX_PARTS, _MAX_SUMS = 200, 10, 4
_MANY_ROWS = 1024
_LEAST_BYTES_IN_INFERENCE = 2**17  # for each multiprocessor


def _group(uses: Uses, numbers: list[int], target: Target) -> Group | None:
    """The steps as one, if a kernel can run that."""
    parts = tuple(part for number in numbers for part in uses.steps[number].members)
    written = views_in(out for number in numbers for out in uses.steps[number].outputs())
    results = [out for out in written if uses.is_needed_beyond(out.buffer, numbers)]
    loops = over_matrix(parts, results) if len(parts) <= _MAX_PARTS else None
    if not loops or len(E.walk(loop.value for loop in loops)) > _MAX_NODES:
        return None
    if loops[0].out.rank > 2 and not target.is_gpu:  # the CPU's kernel has no groups of rows
        return None
    few_sums = len({node for loop in loops for node in column_sums(loop)}) <= _MAX_SUMS
    return Group.of(Siblings(tuple(loops)), parts, results) if few_sums else None


def _shared(step: Loop) -> list[Value]:
    """The operands that are worth fusing for."""
    return [view.buffer for view in views_in(step.inputs()) if view.distinct == step.out.numel]


def _reduces_large_rows(loop: Loop, target: Target) -> bool:
    source = domain.largest_load(loop)
    if not source or source.buffer.static or domain.contiguous_axis(loop) not in loop.reduced:
        return False
    return hint(source.distinct) * source.itemsize >= _LEAST_BYTES_IN_INFERENCE * target.cores


def _is_candidate(uses: Uses, step: Step | None, target: Target, training: bool) -> bool:
    """The CPU's kernel has no reductions."""
    if isinstance(step, Loop):
        suits = not step.place and (target.is_gpu or not step.reduced)
        suits = suits and (training or _reduces_large_rows(step, target))
        return suits and step.out.covers_buffer and len(uses.writers[step.out.buffer]) == 1
    return step is not None and pattern_of(step, Siblings) is not None


def _join_earlier(
    uses: Uses, number: int, loop: Loop, barrier: int, target: Target, is_candidate: Callable[[Step | None], bool]
) -> None:
    while True:
        sharers = {n for value in _shared(loop) for n in uses.readers[value] | uses.writers[value]}
        for earlier in sorted((n for n in sharers if barrier < n < number), reverse=True):
            places = (at for at, moved in ((earlier, number), (number, earlier)) if uses.may_move(moved, at))
            place = next(places, None) if is_candidate(uses.steps[earlier]) else None
            if place is not None and (group := _group(uses, [earlier, number], target)):
                uses.fuse([earlier, number], place, group)
                number = place
                break
        else:
            return


def fuse_siblings(graph: Graph, target: Target) -> None:
    uses, barrier = Uses(graph), -1
    is_candidate = partial(_is_candidate, uses, target=target, training=graph.training)
    for number, step in enumerate(graph.steps):
        if not is_pure(step):
            barrier = number
        elif isinstance(step, Loop) and is_candidate(step):
            _join_earlier(uses, number, step, barrier, target, is_candidate)
    for number, step in list(uses.steps.items()):  # the same kernel is the best for a long sum down the columns
        is_sum = isinstance(step, Loop) and step.reduced and is_candidate(step)
        if is_sum and (alone := _group(uses, [number], target)) and (pattern := pattern_of(alone, Siblings)):
            (loop,) = pattern.loops
            if loop.reduced == DOWN_COLUMNS and hint(loop.out.numel) >= _MANY_ROWS * hint(loop.shape[1]):
                uses.put(number, alone)
    uses.commit()
