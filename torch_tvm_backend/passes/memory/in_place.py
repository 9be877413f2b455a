"""Lets the versions of a buffer share their memory, so that state is written in place.

    v1 = inherit(cache); v1[at] = k; y = attend(q, v1); commit(v1, cache)  ->  cache[at] = k; y = attend(q, cache)

Where an old value is still needed after the write, the `Inherit` or the `Commit` becomes a copy.
"""

from __future__ import annotations

from dataclasses import replace

from ...ir import expr as E
from ...ir.graph import Graph
from ...ir.hazards import Uses
from ...ir.steps import Call, Commit, Inherit, Loop, Step, copy
from ...ir.view import Buffer, Role, View, allocate
from ...ops.contraction import Contraction


def _is_ours(uses: Uses, buffer: Buffer) -> bool:
    """Whether it is a temporary that our own steps make. What PyTorch returns may be a view of anything."""
    writers = [uses.steps[number] for number in uses.writers[buffer]]
    internal = buffer.role in (Role.TEMPORARY, Role.WEIGHT) and bool(writers)
    return internal and not any(isinstance(step, Call) for step in writers)


def _reuse_dead_base(uses: Uses, number: int, inherit: Inherit) -> None:
    base = inherit.base.buffer
    if _is_ours(uses, base) and max(uses.readers[base]) == number:
        uses.remove(number)
        uses.rename(base, inherit.out.buffer)


def _reads_only_what_it_stores(step: Step, state: Buffer, new: Buffer) -> bool:
    """Then each thread reads an element of the state just before it replaces that element."""
    loop = step.epilogue if isinstance(step, Contraction) else step
    if not isinstance(loop, Loop) or not loop.is_elementwise or loop.out.buffer is not new:
        return False
    if any(node.op == "checked" for node in E.walk(loop.value)):  # timed again and again, an index could run away
        return False
    own = E.load(replace(loop.out, buffer=state))
    reads = [view for view in step.inputs() if isinstance(view, View) and view.buffer is state]
    return reads == [own.attr] and own in E.loads(loop.value)


def _store_directly(uses: Uses, number: int, commit: Commit) -> None:
    """Has the steps that make the new value write it into the state itself."""
    new, state = commit.source.buffer, commit.state.buffer
    if not _is_ours(uses, new) or not commit.source.is_laid_out_as(commit.state):
        return
    first, *others = sorted(uses.writers[new])
    writer = uses.steps[first]
    inherits = isinstance(writer, Inherit) and writer.base.buffer is state
    if not inherits and not commit.state.covers_buffer:  # the gaps between its elements are someone else's
        return
    if not inherits and first in uses.readers[state] and not _reads_only_what_it_stores(writer, state, new):
        return
    if max(uses.readers[state], default=first) > first:
        # Fusion has moved a read of the old value down, so the write waits for the end if it can.
        alone = not others and uses.readers[new] == {number} and len(writer.writes()) == 1
        if not alone or max(uses.readers[state]) > number or not uses.may_move(first, number):
            return
        uses.fuse([first], number, writer)
    else:
        uses.remove(number)
        if inherits:
            uses.remove(first)
    uses.rename(new, state)


def _with_snapshots(steps: list[Step]) -> list[Step]:
    """A new value that is just another state's old one, as in a swap, is set aside before anything is written."""
    snapshots: list[Step] = []
    result = []
    for step in steps:
        if isinstance(step, Commit) and step.source.buffer.role is Role.STATE:
            aside = allocate(step.source.dtype, step.source.shape, step.state.order())
            snapshots.append(replace(copy(step.source, aside), origins=step.origins))
            step = replace(step, source=aside)
        result.append(step)
    return snapshots + result


def _as_copy(step: Step) -> Step:
    if isinstance(step, Inherit):
        return replace(copy(step.base, step.out), origins=step.origins)
    if isinstance(step, Commit):
        once = step.state.without_repeats()
        return replace(copy(replace(step.source, shape=once.shape), once), origins=step.origins)
    return step


def write_in_place(graph: Graph) -> None:
    if not any(isinstance(step, Inherit | Commit) for step in graph.steps):
        return
    graph.steps = _with_snapshots(graph.steps)
    uses = Uses(graph)
    for number in reversed(range(len(graph.steps))):  # from the last version, so that each step is renamed once
        if isinstance(step := uses.steps[number], Inherit):
            _reuse_dead_base(uses, number, step)
    for number in range(len(graph.steps)):
        if isinstance(commit := uses.steps.get(number), Commit):
            _store_directly(uses, number, commit)
    uses.commit()


def copy_remaining_versions(graph: Graph) -> None:
    graph.steps = list(map(_as_copy, _with_snapshots(graph.steps)))
