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


def outputs(done: Lowered, results: Sequence[Any]) -> list[Any]:
    """Eager's strides and eager's sharing: results alias each other, and the inputs, exactly when its do."""
    nodes = list(dict.fromkeys(node for node in results if isinstance(node, fx.Node)))
    sharers = Counter(storage_of(node.meta.get("val")) for node in nodes)
    exposed = {storage_of(node.meta.get("val")) for node in nodes if ANY_STRIDES not in node.meta}
    fresh: dict[fx.Node, Any] = {}
    finished = {}
    for node in nodes:
        meta = node.meta.get("val")
        owner = done.owners.get(storage_of(meta), node)
        same_kind = done.is_view_within(node, owner)
        done.b.origin = origin_of(node)
        if owner is not node and isinstance(done.values[owner], Opaque):
            _make_anew_at_each_call(done, done.values[owner])
        if view := _within_state(done, node):
            finished[node] = view
        elif done.is_input_memory(meta):
            finished[node] = done.within_owner(node, done.values[owner]) if same_kind else done.values[node]
        elif storage_of(meta) not in exposed and done.is_view(node):
            finished[node] = _owned(done, node, any_strides=True)
        elif sharers[storage_of(meta)] > 1 and same_kind:
            finished[node] = done.within_owner(node, fresh.get(owner) or fresh.setdefault(owner, _owned(done, owner)))
        else:
            finished[node] = _owned(done, node)
    return [finished[node] if isinstance(node, fx.Node) else node for node in results]


def _within_state(done: Lowered, node: fx.Node) -> View | None:
    """A result that eager gives as a view of a mutated input. The graph has it as a view of the new value."""
    if VIEW_OF_INPUT not in node.meta or not done.is_view(node):
        return None
    given, view = done.module.graph.find_nodes(op="placeholder")[node.meta[VIEW_OF_INPUT]], done.values[node]
    state = done.values[given]
    for update in done.updates:
        new = done.values[update.args[1]]  # type: ignore[index]
        if update.args[0] is given and isinstance(new, View) and new.is_laid_out_as(state):
            return replace(view, buffer=state.buffer) if view.buffer is new.buffer else None
    return None


def donated(done: Lowered) -> frozenset[Value]:
    offered = (node for node in done.module.graph.find_nodes(op="placeholder") if DONATED in node.meta)
    return frozenset(value_of(done.values[n]) for n in offered if storage_of(n.meta["val"]) not in done.aliased)


def commit(done: Lowered) -> None:
    """Inputs that only PyTorch handles get their new values from it."""
    last: list[Step] = []
    for update in done.updates:
        given, source = update.args[:2]
        assert isinstance(given, fx.Node) and isinstance(source, fx.Node)
        state, new, done.b.origin = done.values[given], done.values[source], origin_of(update)
        if isinstance(state, View) and isinstance(new, View) and update.name not in done.excluded:
            last.append(Commit(new.expand(state.shape), state, origins=(done.b.origin,)))
            continue
        if storage_of(source.meta.get("val")) in done.mutated or (isinstance(new, View) and done.b.is_state(new)):
            done.b.emit(Call("clone", torch.clone, (new,), (new := Opaque(),)))
        reason = "an input that is empty, dynamic, or of another dtype or device"
        call = Call(str(update.target), update.target, (state, new), (), {}, reason, capturable=False, pure=False)  # type: ignore[arg-type]
        last.append(replace(call, origins=(done.b.origin,)))
    done.b.steps += sorted(last, key=lambda step: isinstance(step, Call))


def _make_anew_at_each_call(done: Lowered, value: Opaque) -> None:
    """The caller gets a view of it, so neither frozen weights nor a CUDA graph may keep it."""
    done.b.steps = [
        replace(step, pure=False, capturable=False) if isinstance(step, Call) and value in step.results else step
        for step in done.b.steps
    ]


def _owned(done: Lowered, node: fx.Node, *, any_strides: bool = False) -> Any:
    saves_copy = any_strides and not done.values[node].has_strides(node.meta["val"].stride())
    value = done.values[node] if saves_copy else done.as_in_eager(node)
    if isinstance(value, View) and value.buffer in done.constants:
        result = allocate_strided(value.dtype, value.shape, value.strides)
        done.b.emit(copy(value, result))
        return result
    if isinstance(value, Opaque) and isinstance(done.constants.get(value), torch.Tensor):
        done.b.emit(Call("clone", torch.clone, (value,), (clone := Opaque(),), capturable=False))
        return clone
    return value
