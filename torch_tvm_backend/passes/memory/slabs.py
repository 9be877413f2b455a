"""Lays the activations of a training step end to end in a few slabs, since each allocation costs the host microseconds.

forward: -> a, b, c   backward: a, b, c ->      become      forward: -> slab, None, None   backward: slab, None, None ->

Both graphs know each member's shape, and so work out the same offsets. No kernel changes: this follows the memory plan.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from ...ir.graph import Graph
from ...ir.size import Size
from ...ir.steps import Call
from ...ir.view import Buffer, Shape, View, dense_strides, round_up, whole
from .arena import ALIGNMENT, MemoryPlan


@dataclass(frozen=True, eq=False)
class Slabs:
    """What a forward graph with slabs returns last, with the call's sizes. Indices count backward's arguments."""

    members: dict[int, tuple[int, Shape, Shape, int]]  # the slab's index, and the shape, strides and offset there
    orders: dict[int, Shape]  # of each member's axes in memory
    indices: tuple[int, ...]  # of the slabs, each of which stands in its first member's place
    key: str  # equal where one backward plan serves


def _join(values: list[Any], places: Sequence[int], memory: MemoryPlan) -> None:
    """Puts a slab in the first of these places among a graph's inputs or outputs, and None in the others."""
    buffers: list[Buffer] = [values[n].buffer for n in places]
    slab = Buffer(buffers[0].dtype, 0, buffers[0].role)
    for n, buffer in zip(places, buffers, strict=True):
        memory.hosts[buffer], memory.offsets[buffer], values[n] = slab, slab.nbytes, None
        slab.size += round_up(buffer.size, ALIGNMENT // whole(buffer).itemsize)
    values[places[0]] = whole(slab)


def _joined_inputs(graph: Graph, memory: MemoryPlan) -> Graph:
    inputs, donated, guests = graph.inputs.copy(), set(graph.donated), memory.hosts.copy()
    for places in graph.input_slabs:
        views: Any = [inputs[n] for n in places]
        _join(inputs, places, memory)
        if donated.issuperset(view.buffer for view in views):
            donated.add(memory.hosts[views[0].buffer])
    for guest, host in guests.items():
        if host in memory.hosts:
            memory.hosts[guest] = memory.hosts[host]
            memory.offsets[guest] += memory.offsets[host]
    return replace(graph, inputs=inputs, donated=frozenset(donated))


def fit_for_slabs(graph: Graph) -> dict[int, tuple[int, int]]:
    """The activations that are dense, have a buffer to themselves, and are not allocated by PyTorch."""
    ours = {value for step in graph.steps for value in step.writes()}.difference(graph.input_values())
    ours -= {value for step in graph.steps if isinstance(step, Call) for value in step.writes()}
    uses = Counter(out.buffer for out in graph.outputs if isinstance(out, View))

    def fits(out: Any) -> bool:
        is_alone = isinstance(out, View) and out.buffer in ours and uses[out.buffer] == 1
        return is_alone and out.numel == out.buffer.size and out.has_strides(dense_strides(out.shape, out.order()))

    return {n: place for n, place in graph.activations.items() if fits(graph.outputs[n])}


def _joined_outputs(graph: Graph, memory: MemoryPlan) -> Graph:
    outputs, groups = graph.outputs.copy(), defaultdict[Any, dict[int, int]](dict)
    for n, (period, index) in sorted(graph.activations.items()):
        groups[period, outputs[n].dtype][n] = index
    members, orders, key = {}, {}, []
    for group in (each for each in groups.values() if len(each) > 1):
        _join(outputs, list(group), memory)
        for n, index in group.items():
            view, first = graph.outputs[n], min(group.values())
            members[index] = first, view.shape, view.strides, memory.offsets[view.buffer] // view.itemsize
            orders[index] = view.order()
            key.append((index, first, view.dtype, view.order()))
    if members:
        slabs = Slabs(members, orders, tuple(n for n in members if members[n][0] == n), repr(key))
        outputs.append((slabs, tuple(Size({(each,): 1}) for each in graph.symbols)))
    return replace(graph, outputs=outputs)


def with_slabs(graph: Graph, memory: MemoryPlan) -> Graph:
    """The graph as its callers see it. The members' places are added to `memory`."""
    return _joined_outputs(graph, memory) if graph.activations else _joined_inputs(graph, memory)
