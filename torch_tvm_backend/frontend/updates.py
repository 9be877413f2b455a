"""Changes to a graph's inputs, such as running statistics, written back in one call for each dtype.

Left to itself AOTAutograd makes one call for each input, which costs a conv net's host a tenth of a training step.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import fx

from ..ir.view import ITEM_SIZES
from ..lowering.builder import dtype_name
from ..lowering.translate import storage_of

aten = torch.ops.aten
Boxed = Callable[[list[Any]], Sequence[Any]]


def updates_in(graph: fx.Graph) -> list[fx.Node]:
    copies = graph.find_nodes(op="call_function", target=aten.copy_.default)
    return [node for node in copies if node.args[0].op == "placeholder"]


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


def with_updates(module: fx.GraphModule, compile_pure: Callable[[fx.GraphModule], Boxed]) -> Boxed:
    """Compiles a graph that returns the inputs' new values instead of storing them."""
    found = updates_in(module.graph)
    if not found or any(user.op != "output" for update in found for user in update.users):
        return compile_pure(module)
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
    compiled = compile_pure(fx.GraphModule(module, graph))

    def run(args: list[Any]) -> Sequence[Any]:
        returned = compiled(args)
        for copy, targets, values in copiers:
            copy([args[n] for n in targets], [returned[n] for n in values])
        return returned[:count]

    run._boxed_call = True  # type: ignore[attr-defined]
    return run
