"""Rewrites that move a buffer into a slice of a larger one, so that no step has to copy it there."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable
from dataclasses import replace

from ...ir import domain
from ...ir import expr as E
from ...ir.graph import Graph
from ...ir.steps import Call, Loop, Step, copy
from ...ir.uses import Uses
from ...ir.view import Role, View, allocate
from ...ops.contraction import Matmul
from ...ops.projections import MAX_ROWS


def _relocated(uses: Uses, move: Loop, skip: int) -> dict[int, Step] | None:
    """The steps that touch the source of the copy `move`, rewritten to use its destination instead."""
    move = domain.simplify(move)
    source, destination = move.value.attr, move.out
    buffer = source.buffer
    if (
        buffer in uses.outputs
        or buffer.role is Role.STATE  # the caller's memory, though the graph writes it
        or not uses.writers[buffer]
        or uses.is_versioned(buffer)
        or uses.is_versioned(destination.buffer)
        or destination.buffer.role is Role.STATE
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
        for view in step.operands():
            if isinstance(view, View) and view.buffer is buffer:
                mapping = domain.locate(view, source)
                if mapping is None:
                    return None
                strides, offset = mapping.carry(destination.strides, destination.offset)
                if isinstance(step, Call):  # PyTorch checks the strides even of axes of size 1
                    strides = tuple(
                        new if size > 1 else old
                        for size, old, new in zip(view.shape, view.strides, strides, strict=True)
                    )
                moves[view] = View(destination.buffer, view.shape, strides, offset)
        changed[number] = step.map_views(lambda view, moves=moves: moves.get(view, view))  # type: ignore[misc]
    return changed


def _drop_copies(graph: Graph, as_move: Callable[[Uses, Loop], Loop | None]) -> None:
    uses = Uses(graph)
    for number in range(len(graph.steps)):
        step = uses.steps[number]
        move = as_move(uses, step) if isinstance(step, Loop) and step.is_copy else None
        changed = _relocated(uses, move, number) if move else None
        if changed is not None:
            uses.remove(number)
            for other, rewritten in changed.items():
                uses.put(other, rewritten)
    uses.commit()


def write_into_concatenations(graph: Graph) -> None:
    _drop_copies(graph, lambda uses, step: step if len(uses.writers[step.out.buffer]) > 1 else None)


def read_through_copies(graph: Graph) -> None:
    """A copy that keeps rows contiguous is of no use to readers that take any row strides."""

    def backwards(uses: Uses, step: Loop) -> Loop | None:
        source = step.value.attr
        keeps_rows = domain.simplify(step).value.attr.strides[-1] == 1 and source.distinct == source.numel
        return copy(step.out, source) if keeps_rows and len(uses.writers[step.out.buffer]) == 1 else None

    _drop_copies(graph, backwards)


def _plain_bias(matmul: Matmul) -> list[View] | None:
    """No view or one, if the epilogue does no more than add a constant row."""
    value = matmul.epilogue.value
    if value is E.ACCUMULATOR:
        return []
    if value.op != "add" or value.args[0] is not E.ACCUMULATOR or (bias := value.args[1]).op != "load" or bias.args:
        return None
    return (
        [bias.attr.select(0, 0).select(0, 0)] if bias.attr.buffer.static and bias.attr.strides[:2] == (0, 0) else None
    )


def _merge(uses: Uses, numbers: list[int], before: dict[int, list[Step]]) -> None:
    siblings = [step for number in numbers if isinstance(step := uses.steps[number], Matmul)]
    first, total = siblings[0], sum(step.weight.shape[2] for step in siblings)
    weight = allocate(first.x.dtype, (*first.weight.shape[:2], total), (0, 2, 1))
    out = allocate(first.epilogue.out.dtype, (*first.x.shape[:2], total))
    dtypes = {view.dtype for step in siblings for view in _plain_bias(step) or []}
    biases = [allocate(dtypes.pop() if len(dtypes) == 1 else "float32", (total,))] if dtypes else []
    copies: list[Step] = []
    moves, start = [], 0
    for step in siblings:
        columns = step.weight.shape[2]
        copies.append(copy(step.weight, weight.narrow(2, start, columns)))
        own = next(map(E.load, _plain_bias(step) or []), E.const(0, "float32"))
        copies += [Loop(bias.narrow(0, start, columns), own) for bias in biases]
        moves.append(copy(step.epilogue.out, out.narrow(2, start, columns)))
        start += columns
    if any(_relocated(uses, move, number) is None for move, number in zip(moves, numbers, strict=True)):
        return
    for move, number in zip(moves, numbers, strict=True):
        for other, rewritten in (_relocated(uses, move, number) or {}).items():
            uses.put(other, rewritten)
        uses.remove(number)
    value = sum((E.load(bias.expand(out.shape)) for bias in biases), E.ACCUMULATOR)
    origins = tuple(origin for step in siblings for origin in step.origins)
    uses.put(numbers[0], replace(first, weight=weight, epilogue=Loop(out, value), origins=origins))
    before[numbers[0]] = [replace(step, origins=origins) for step in copies]


def merge_sibling_matmuls(graph: Graph) -> None:
    """Projections of one input, such as Q, K and V, become one product with the weights side by side.

    With few rows they become one launch without that copy of the weights, in projections.py.
    """
    uses = Uses(graph)
    families: dict[object, list[int]] = defaultdict(list)
    for number, step in enumerate(graph.steps):
        if isinstance(step, Matmul) and step.weight.buffer.static and (bias := _plain_bias(step)) is not None:
            given = not any(uses.writers[view.buffer] for view in (step.weight, *bias))
            if given and step.x.shape[0] == 1 and step.x.shape[1] > MAX_ROWS and not step.x.buffer.static:
                families[step.x, step.epilogue.out.dtype, step.tf32].append(number)
    before: dict[int, list[Step]] = {}
    for numbers in families.values():
        if len(numbers) > 1:
            _merge(uses, numbers, before)
    graph.steps = [step for number in sorted(uses.steps) for step in (*before.get(number, ()), uses.steps[number])]
