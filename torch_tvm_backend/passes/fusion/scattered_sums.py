"""Lets a scattered sum start from its initial values and end in its reader, so that its result is written once.

s = zeros(); s[index] += rows; y = elu(s)  ->  y = group(all three)
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

from ...ir import domain
from ...ir import expr as E
from ...ir.graph import Graph
from ...ir.hazards import Uses
from ...ir.steps import Loop, Step
from ...ops.group import Group
from ...ops.group.scattered_sum import ScatteredSum, scattered_sum
from .loops import MAX_NODES, over_points_of


def _from_start(start: Step, alone: ScatteredSum) -> ScatteredSum | None:
    sums = alone.result.out
    if not (isinstance(start, Loop) and start.is_elementwise and start.out.covers_buffer and sums.covers_buffer):
        return None
    value = None if sums.buffer in start.reads() else domain.value_at(sums, domain.simplify(start))
    return replace(alone, initial=E.cast(value, "float32")) if value else None


def _into_reader(reader: Step, pattern: ScatteredSum) -> ScatteredSum | None:
    """Other threads are still gathering while one stores, so the result must overwrite no operand of theirs."""
    sums, operands = pattern.result.out, E.loads(pattern.initial) + E.loads(pattern.scatter.value)
    if not isinstance(reader, Loop) or not reader.is_elementwise:
        return None
    moved = over_points_of(sums, domain.simplify(reader))
    if not moved or len(E.walk(moved.value)) > MAX_NODES or any(n.attr.buffer is moved.out.buffer for n in operands):
        return None
    value = E.substitute(moved.value, dict.fromkeys(E.loads(moved.value, sums.buffer), E.ACCUMULATOR))
    return replace(pattern, result=Loop(moved.out, value))


def _group(uses: Uses, number: int, alone: ScatteredSum) -> tuple[list[int], int, Group] | None:
    """With its parts' numbers, and its place."""
    buffer = alone.result.out.buffer
    numbers = sorted(uses.writers[buffer])
    pattern = _from_start(uses.steps[numbers[0]], alone) if numbers[1:] == [number] else None
    if not pattern or not uses.may_move(numbers[0], number):
        return None
    longer = [*numbers, last := max(uses.readers[buffer])]
    may_join = not uses.is_needed_beyond(buffer, longer) and all(uses.may_move(n, last, along=longer) for n in numbers)
    if may_join and (ended := _into_reader(uses.steps[last], pattern)):
        numbers, pattern = longer, ended
    parts = [uses.steps[n] for n in numbers]
    return numbers, numbers[-1], Group.of(pattern, parts, [pattern.result.out])


def fuse_scattered_sums(graph: Graph, has_kernel: Callable[[Step], bool]) -> None:
    uses = Uses(graph)
    for number in range(len(graph.steps)):
        alone = scattered_sum(uses.steps.get(number))
        if alone and (found := _group(uses, number, alone)) and has_kernel(found[2]):
            uses.fuse(*found)
    uses.commit()
