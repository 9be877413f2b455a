"""Graphs that change their inputs, such as a cache or running statistics."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import fx

from ..ir.view import ITEM_SIZES
from ..lowering.builder import dtype_name
from ..lowering.fallback import updates_in
from ..lowering.nodes import storage_of

aten = torch.ops.aten
Store = Callable[[list[Any], Sequence[Any]], Sequence[Any]]


def before_updates(nodes: Sequence[fx.Node], updates: Sequence[fx.Node]) -> list[fx.Node]:
    """The nodes, with a copy in place of each whose memory the updates overwrite."""
    overwritten = {storage_of(update.all_input_nodes[0].meta.get("val")) for update in updates} - {None}

    def snapshot(node: fx.Node) -> fx.Node:
        anchor = node.graph.find_nodes(op="placeholder")[-1] if node.op == "placeholder" else node
        with node.graph.inserting_after(anchor):
            clone = node.graph.call_function(aten.clone.default, (node,))
        clone.meta["val"] = node.meta["val"].clone()
        return clone

    stale = (storage_of(node.meta.get("val")) in overwritten and node not in updates for node in nodes)
    return [snapshot(node) if is_stale else node for node, is_stale in zip(nodes, stale, strict=True)]


def _copy_each(targets: list[torch.Tensor], sources: list[torch.Tensor]) -> None:
    for target, source in zip(targets, sources, strict=True):
        target.copy_(source)


def _store(
    copiers: list[tuple[Any, ...]], count: int | None, args: list[Any], returned: Sequence[Any]
) -> Sequence[Any]:
    for copy, targets, values in copiers:
        copy([args[n] for n in targets], [returned[n] for n in values])
    return returned[:count]


def without_updates(module: fx.GraphModule) -> tuple[fx.GraphModule, Store]:
    """For symbolic kernels, which cannot write in place: a graph that returns the inputs' new values too.

    The function stores them, in one call for each dtype, and gives the graph's own results.
    """
    if not updates_in(module.graph):
        return module, partial(_store, [], None)
    graph = fx.Graph()
    results: Any = graph.graph_copy(module.graph, {})
    output, updates, count = graph.output(results), updates_in(graph), len(results)
    sources: list[Any] = [update.args[1] for update in updates]
    output.args = ((*results, *before_updates(sources, updates)),)
    positions = {node: number for number, node in enumerate(graph.find_nodes(op="placeholder"))}
    groups: dict[tuple[torch.dtype, torch.device], list[tuple[int, int]]] = defaultdict(list)
    for number, update in enumerate(updates):
        target = update.all_input_nodes[0]
        groups[target.meta["val"].dtype, target.meta["val"].device].append((positions[target], count + number))
        update.replace_all_uses_with(target)
        graph.erase_node(update)
    copiers: list[tuple[Any, ...]] = [
        (torch._foreach_copy_ if dtype_name(dtype) in ITEM_SIZES else _copy_each, *zip(*pairs, strict=True))
        for (dtype, _), pairs in groups.items()
    ]

    return fx.GraphModule(module, graph), partial(_store, copiers, count)
