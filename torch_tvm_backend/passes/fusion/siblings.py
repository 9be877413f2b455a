"""Fuses loops that have several results: a norm with its statistics, its gradient with its weights', an optimizer's
moments with the weight."""

from __future__ import annotations

from ...ir import expr as E
from ...ir.graph import Graph, is_pure
from ...ir.steps import Loop, Step
from ...ir.target import Target
from ...ir.uses import Uses
from ...ir.view import Role, Value, View
from ...ops.group import parts_of
from ...ops.group.siblings import DOWN_COLUMNS, Siblings, column_sums

_MAX_NODES, _MAX_PARTS, _MAX_SUMS = 200, 10, 4
_MANY_ROWS = 1024


def _group(uses: Uses, numbers: list[int], target: Target) -> Siblings | None:
    """The steps as one, if a kernel can run that."""
    parts = tuple(part for number in numbers for part in parts_of(uses.steps[number]))
    written = (out for number in numbers for out in uses.steps[number].outputs() if isinstance(out, View))
    results = tuple(
        out
        for out in written
        if out.buffer in uses.outputs or out.buffer.role is Role.STATE or uses.readers[out.buffer].difference(numbers)
    )
    group = Siblings(parts, results, origins=tuple(origin for part in parts for origin in part.origins))
    loops = group.over_matrix() if len(parts) <= _MAX_PARTS else None
    if not loops or len(E.walk(loop.value for loop in loops)) > _MAX_NODES:
        return None
    if loops[0].out.rank > 2 and not target.is_gpu:  # the CPU's kernel has no groups of rows
        return None
    return group if len({node for loop in loops for node in column_sums(loop)}) <= _MAX_SUMS else None


def _blockers(uses: Uses, number: int) -> set[int]:
    """The steps that it cannot move across."""
    step = uses.steps[number]
    others = [uses.writers[value] for value in (*step.reads(), *step.writes())]
    return set().union(*others, *(uses.readers[value] for value in step.writes()))


def _shared(step: Loop) -> list[Value]:
    """The operands that are worth fusing for."""
    views = (view for view in step.inputs() if isinstance(view, View))
    return [view.buffer for view in views if view.distinct == step.out.numel]


def _is_candidate(uses: Uses, step: Step | None, target: Target) -> bool:
    """The CPU's kernel has no reductions."""
    if isinstance(step, Loop):
        suits = not step.place and (target.is_gpu or not step.reduced)
        return suits and step.out.covers_buffer and len(uses.writers[step.out.buffer]) == 1
    return isinstance(step, Siblings)


def _join_earlier(uses: Uses, number: int, loop: Loop, barrier: int, target: Target) -> None:
    while True:
        sharers = {n for value in _shared(loop) for n in uses.readers[value] | uses.writers[value]}
        for earlier in sorted((n for n in sharers if barrier < n < number), reverse=True):
            between = range(earlier + 1, number)
            places = (at for at, moved in ((earlier, number), (number, earlier)) if _is_free(uses, moved, between))
            place = next(places, None) if _is_candidate(uses, uses.steps[earlier], target) else None
            if place is not None and (group := _group(uses, [earlier, number], target)):
                uses.remove(earlier)
                uses.remove(number)
                uses.put(number := place, group)
                break
        else:
            return


def _is_free(uses: Uses, number: int, between: range) -> bool:
    return not any(other in between for other in _blockers(uses, number))


def fuse_siblings(graph: Graph, target: Target) -> None:
    uses, barrier = Uses(graph), -1
    for number, step in enumerate(graph.steps):
        if not is_pure(step):
            barrier = number
        elif isinstance(step, Loop) and _is_candidate(uses, step, target):
            _join_earlier(uses, number, step, barrier, target)
    for number, step in list(uses.steps.items()):  # the same kernel is the best for a long sum down the columns
        if (
            isinstance(step, Loop)
            and step.reduced
            and _is_candidate(uses, step, target)
            and (alone := _group(uses, [number], target))
        ):
            (loop,) = alone.over_matrix() or []
            if loop.reduced == DOWN_COLUMNS and loop.out.numel >= _MANY_ROWS * loop.shape[1]:
                uses.put(number, alone)
    uses.commit()
