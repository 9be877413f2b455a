"""Moves a temporary into a slice of another buffer, so that no step has to copy it.

t = conv(x); c[:, :n] = t         ->  c[:, :n] = conv(x)     (write_into_concatenations)
t = copy(x[:, :n]); y = matmul(t) ->  y = matmul(x[:, :n])   (read_through_copies)
"""

from __future__ import annotations

from collections.abc import Callable

from ...ir import domain
from ...ir.graph import Graph
from ...ir.hazards import Uses
from ...ir.steps import Call, Loop, Step, copy, value_of, views_in
from ...ir.view import Role, View


def relocated(uses: Uses, move: Loop, skip: int) -> dict[int, Step] | None:
    """The steps that touch the source of the copy `move`, rewritten to use its destination instead."""
    move = domain.simplify(move)
    source, destination = move.value.attr, move.out
    buffer = source.buffer
    # State is the caller's memory, though the graph writes it.
    if any(each.role is Role.STATE or uses.is_versioned(each) for each in (buffer, destination.buffer)):
        return None
    if (
        buffer in uses.outputs
        or not uses.writers[buffer]
        or not source.covers_buffer
        or source.distinct != source.numel
    ):
        return None
    if source.strides[-1] != 1 or (source.rows_are_aligned() and not destination.rows_are_aligned()):
        return None
    changed = {}
    for number in (uses.readers[buffer] | uses.writers[buffer]) - {skip}:
        step = uses.steps[number]
        if isinstance(step, Call) and (number in uses.writers[buffer] or not step.any_strides):
            return None
        moves = {}
        for view in (view for view in views_in(step.operands()) if view.buffer is buffer):
            if (mapping := domain.locate(view, source)) is None:
                return None
            strides, offset = mapping.carry(destination.strides, destination.offset)
            if isinstance(step, Call):  # PyTorch checks the strides even of axes of size 1
                strides = tuple(view.strides[d] if view.shape[d] == 1 else new for d, new in enumerate(strides))
            moves[view] = View(destination.buffer, view.shape, strides, offset)
        changed[number] = step.map_views(lambda view, moves=moves: moves.get(view, view))  # type: ignore[misc]
    return changed


def _drop_copies(graph: Graph, as_move: Callable[[Uses, Loop], Loop | None]) -> None:
    uses = Uses(graph)
    for number in range(len(graph.steps)):
        step = uses.steps[number]
        move = as_move(uses, step) if isinstance(step, Loop) and step.is_copy else None
        changed = relocated(uses, move, number) if move else None
        if changed is not None:
            uses.remove(number)
            for other, rewritten in changed.items():
                uses.put(other, rewritten)
    uses.commit()


def write_into_concatenations(graph: Graph) -> None:
    """Also where a step's own results make up a concatenation that is only copied, as attention's gradients may."""

    def as_move(uses: Uses, step: Loop) -> Loop | None:
        source = step.value.attr.buffer
        is_packed = any(
            sum(value_of(out) is source for out in uses.steps[n].outputs()) > 1 for n in uses.writers[source]
        )
        return (
            step if len(uses.writers[step.out.buffer]) > 1 or (is_packed and len(uses.readers[source]) == 1) else None
        )

    _drop_copies(graph, as_move)


def read_through_copies(graph: Graph) -> None:
    """A copy that keeps rows contiguous is of no use to readers that take any row strides."""

    def backwards(uses: Uses, step: Loop) -> Loop | None:
        source = step.value.attr
        keeps_rows = domain.simplify(step).value.attr.strides[-1] == 1 and source.distinct == source.numel
        return copy(step.out, source) if keeps_rows and len(uses.writers[step.out.buffer]) == 1 else None

    _drop_copies(graph, backwards)
