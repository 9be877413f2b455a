"""Functional collectives. Each is a start and a wait, between which another thread or stream uses its tensors.

A result that is in flight is opaque, so no kernel reads it and nothing copies it. The wait has the start's operands
among its own, so they keep their memory and their values until then.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import fx
from torch.utils._pytree import tree_leaves

from ..ir.steps import Call, Wait
from ..ir.view import Opaque, View
from .nodes import storage_of

_FUNCTIONAL = "_c10d_functional"
_NAMESPACES = (_FUNCTIONAL, "_c10d_functional_autograd", "c10d_functional", "c10d", "_dtensor", "symm_mem")
_WAIT = f"{_FUNCTIONAL}.wait_tensor.default"
REASON = "a collective"


def is_wait(node: fx.Node) -> bool:
    return str(node.target) == _WAIT


def is_start(node: fx.Node) -> bool:
    return getattr(node.target, "namespace", "") == _FUNCTIONAL and not is_wait(node)


def is_point_to_point(op: object) -> bool:
    """A receive writes its operand, though its schema does not say so."""
    return str(op).startswith(tuple(f"{_FUNCTIONAL}.{name}." for name in ("isend", "irecv", "batch_p2p_ops")))


def communicates(module: fx.GraphModule) -> bool:
    graphs = (each.graph for each in module.modules() if isinstance(each, fx.GraphModule))
    return any(getattr(node.target, "namespace", "") in _NAMESPACES for graph in graphs for node in graph.nodes)


def wait(tensor: torch.Tensor, aliases: Sequence[torch.Tensor], held: object) -> list[torch.Tensor]:
    """`held` is an operand only for the sake of its lifetime."""
    return [torch.ops._c10d_functional.wait_tensor.default(tensor), *aliases]


def _storage(node: Any) -> int | None:
    return storage_of(node.meta.get("val"))


class InFlight:
    """While a graph is lowered: eager's storages that a collective may still be writing."""

    def __init__(self, graph: fx.Graph) -> None:
        self._awaited = {_storage(node.args[0]) for node in graph.nodes if is_wait(node)} - {None}
        self._aliases: dict[int | None, list[fx.Node]] = {}
        self._held: dict[int | None, list[View | Opaque]] = {}

    def __contains__(self, meta: Any) -> bool:
        return bool(self._aliases) and storage_of(meta) in self._aliases

    def is_awaited(self, meta: Any) -> bool:
        """Whether this graph waits for each of its tensors."""
        return bool(self._awaited) and self._awaited.issuperset(map(storage_of, tree_leaves(meta)))

    def begin(self, meta: Any) -> None:
        if (storage := storage_of(meta)) is not None:
            self._aliases.setdefault(storage, [])

    def hold(self, start: Call, metas: Sequence[Any]) -> None:
        self._held |= dict.fromkeys(map(storage_of, metas), start.inputs())

    def note(self, node: fx.Node) -> None:
        self._aliases.get(_storage(node), []).append(node)

    def end(self, node: fx.Node, values: dict[fx.Node, Any], describe: Callable[[Any], View | Opaque]) -> Wait:
        """The step for a wait. The tensor and its views get new values too, so their later readers follow it."""
        source = node.all_input_nodes[0]
        aliases = [each for each in self._aliases.pop(_storage(source)) if max(each.users, default=node) > node]
        arguments = values[source], [values[each] for each in aliases], self._held.pop(_storage(source), [])
        results = {each: describe(each.meta["val"]) for each in (node, *aliases)}
        values.update(results)
        return Wait(_WAIT, wait, arguments, tuple(results.values()), {}, REASON, capturable=False, pure=False)
