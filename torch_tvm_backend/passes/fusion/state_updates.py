"""Lets a recurrent decoding step read its state once and write it once.

t = s + k * (v - sum(s * k, rows)); y = sum(t * q, rows); s[:] = t  ->  y, s = update(s, k, v, q)
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

from ...ir import domain
from ...ir import expr as E
from ...ir.graph import Graph
from ...ir.hazards import Uses
from ...ir.steps import Loop, Step
from ...ir.view import Role
from ...ops.group import Group
from ...ops.loop.state_update import StateUpdate
from .loops import MAX_NODES


def _like(loop: Loop, model: Loop) -> Loop | None:
    """The loop over the model's domain. If it reduces, they may differ only in the axes before the reduced ones."""
    tails = [
        (each.shape[each.reduced[0] :], [d - each.out.rank for d in each.reduced])
        for each in (loop, model)
        if each.reduced
    ]
    fits = not loop.place and loop.out.numel == model.out.numel and tails[0] == tails[-1]
    reshaped = domain.reshape(loop, model.shape) if fits else None
    return reshaped and replace(reshaped, reduced=model.reduced)


def _fused(new: Loop, readers: list[Loop], model: Loop) -> tuple[Loop, ...] | None:
    """The last of the readers stores the state."""
    made, *others = (_like(loop, model) for loop in (new, *readers))
    loops = [loop for loop in others if loop]
    if not made or len(loops) < len(readers):
        return None
    state, stored = loops[-1].out, E.load(made.out)
    if any(E.loads(loop.value, made.out.buffer) != [stored] for loop in loops):
        return None
    loops = [
        replace(loop, value=E.substitute(loop.value, {stored: E.cast(made.value, stored.attr.dtype)})) for loop in loops
    ]
    if any(
        E.loads(loop.value, state.buffer) != [E.load(state)] or len(E.walk(loop.value)) > MAX_NODES for loop in loops
    ):
        return None
    axes = sorted(range(state.rank), key=model.reduced.__contains__)
    return tuple(domain.permute(replace(loop, origins=()), *axes) for loop in loops)


def _group(uses: Uses, source: int, new: Loop) -> tuple[list[int], int, Group] | None:
    """With its parts' numbers, and its place."""
    numbers = [source, *sorted(uses.readers[new.out.buffer])]
    readers = [step for n in numbers[1:] if isinstance(step := uses.steps[n], Loop)]
    if not 0 < len(readers) == len(numbers) - 1 <= 2 or uses.is_needed_beyond(new.out.buffer, numbers):
        return None
    store, sums = readers[-1], readers[:-1]
    if not store.is_copy or store.out.buffer.role is not Role.STATE or uses.sole_writer(new.out.buffer) != source:
        return None
    if new.out.distinct != new.out.numel or any(
        not loop.reduced or loop.out.buffer.role is Role.STATE for loop in sums
    ):
        return None
    loops = next(filter(None, (_fused(new, readers, model) for model in (new, *sums))), None)
    if not loops or not all(uses.may_move(number, numbers[-2], along=numbers) for number in numbers):
        return None
    return numbers, numbers[-2], Group.of(StateUpdate(loops), [new, *readers], (loop.out for loop in readers))


def fuse_state_updates(graph: Graph, has_kernel: Callable[[Step], bool]) -> None:
    if not any(value.role is Role.STATE for value in graph.input_values()):
        return
    uses = Uses(graph)
    for number in range(len(graph.steps)):
        step = uses.steps.get(number)
        found = _group(uses, number, step) if isinstance(step, Loop) and step.reduced else None
        if found and has_kernel(found[2]):
            uses.fuse(*found)
    uses.commit()
