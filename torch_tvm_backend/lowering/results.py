"""The end of a graph: its outputs as eager would return them, and the new values of the inputs that it writes."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import fx

from ..ir.steps import Call, Commit, Step, copy, value_of
from ..ir.view import Opaque, Value, View, allocate_strided
from .lowered import Lowered
from .nodes import ANY_STRIDES, DONATED, VIEW_OF_INPUT, origin_of, storage_of
from .sizes import strides_of


def outputs(lowered: Lowered, results: Sequence[Any]) -> list[Any]:
    """Eager's strides and eager's aliasing: results alias each other, and the inputs, exactly when its do."""
    nodes = list(dict.fromkeys(node for node in results if isinstance(node, fx.Node)))
    alias_counts = Counter(storage_of(node.meta.get("val")) for node in nodes)
    exposed = {storage_of(node.meta.get("val")) for node in nodes if ANY_STRIDES not in node.meta}
    fresh: dict[fx.Node, Any] = {}
    finished = {}
    for node in nodes:
        meta = node.meta.get("val")
        owner = lowered.owners.get(storage_of(meta), node)
        same_kind = lowered.is_view_within(node, owner)
        lowered.b.origin = origin_of(node)
        if owner is not node and isinstance(lowered.values[owner], Opaque):
            _make_anew_at_each_call(lowered, lowered.values[owner])
        if view := _within_state(lowered, node):
            finished[node] = view
        elif lowered.is_input_memory(meta):
            finished[node] = lowered.within_owner(node, lowered.values[owner]) if same_kind else lowered.values[node]
        elif storage_of(meta) not in exposed and lowered.is_view(node):
            finished[node] = _as_output(lowered, node, any_strides=True)
        elif alias_counts[storage_of(meta)] > 1 and same_kind:
            base = fresh.get(owner) or fresh.setdefault(owner, _as_output(lowered, owner))
            finished[node] = lowered.within_owner(node, base)
        else:
            finished[node] = _as_output(lowered, node)
    return [finished[node] if isinstance(node, fx.Node) else node for node in results]


def _within_state(lowered: Lowered, node: fx.Node) -> View | None:
    """A result that eager gives as a view of a mutated input. The graph has it as a view of the new value."""
    if VIEW_OF_INPUT not in node.meta or not lowered.is_view(node):
        return None
    given, view = lowered.module.graph.find_nodes(op="placeholder")[node.meta[VIEW_OF_INPUT]], lowered.values[node]
    if not isinstance(state := lowered.values[given], View):
        return None
    for update in lowered.updates:
        new = lowered.values[update.args[1]]  # type: ignore[index]
        if update.args[0] is given and isinstance(new, View) and new.is_laid_out_as(state):
            return replace(view, buffer=state.buffer) if view.buffer is new.buffer else None
    return None


def donated(lowered: Lowered) -> frozenset[Value]:
    offered = (node for node in lowered.module.graph.find_nodes(op="placeholder") if DONATED in node.meta)
    return frozenset(value_of(lowered.values[n]) for n in offered if storage_of(n.meta["val"]) not in lowered.aliased)


def commit(lowered: Lowered) -> None:
    """Emits the input mutations. Those of opaque inputs are calls into PyTorch, and come last."""
    last: list[Step] = []
    for update in lowered.updates:
        given, source = update.args[:2]
        assert isinstance(given, fx.Node) and isinstance(source, fx.Node)
        state, new, lowered.b.origin = lowered.values[given], lowered.values[source], origin_of(update)
        if isinstance(state, View) and isinstance(new, View) and update.name not in lowered.excluded:
            last.append(Commit(new.expand(state.shape), state, origins=(lowered.b.origin,)))
            continue
        if storage_of(source.meta.get("val")) in lowered.mutated or (isinstance(new, View) and lowered.b.is_state(new)):
            lowered.b.emit(Call("clone", torch.clone, (new,), (new := Opaque(),)))
        reason = "an input that is empty, dynamic, or of another dtype or device"
        call = Call(str(update.target), update.target, (state, new), (), {}, reason, capturable=False, pure=False)  # type: ignore[arg-type]
        last.append(replace(call, origins=(lowered.b.origin,)))
    lowered.b.steps += sorted(last, key=lambda step: isinstance(step, Call))


def _make_anew_at_each_call(lowered: Lowered, value: Opaque) -> None:
    """The caller gets a view of it, so neither frozen weights nor a CUDA graph may keep it."""
    lowered.b.steps = [
        replace(step, pure=False, capturable=False) if isinstance(step, Call) and value in step.results else step
        for step in lowered.b.steps
    ]


def _as_output(lowered: Lowered, node: fx.Node, *, any_strides: bool = False) -> Any:
    saves_copy = any_strides and not lowered.values[node].has_strides(strides_of(node.meta["val"]))
    value = lowered.values[node] if saves_copy else lowered.as_in_eager(node)
    if isinstance(value, View) and value.buffer in lowered.constants:
        result = allocate_strided(value.dtype, value.shape, value.strides)
        lowered.b.emit(copy(value, result))
        return result
    if isinstance(value, Opaque) and isinstance(lowered.constants.get(value), torch.Tensor):
        lowered.b.emit(Call("clone", torch.clone, (value,), (clone := Opaque(),), capturable=False))
        return clone
    return value
