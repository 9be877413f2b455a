"""What the min-cut partitioner may recompute in the backward pass.

Before: y = x * 2; sin(y), where the partitioner would save the input x, and so a copy of it
After:  y is marked MUST_SAVE
"""

from __future__ import annotations

from collections.abc import Iterable

import torch
from torch import fx
from torch.utils._pytree import tree_leaves
from torch.utils.checkpoint import CheckpointPolicy

from ....lowering.nodes import storage_of
from .editing import calls, fake, sole_user

aten = torch.ops.aten
_CHECKPOINTED = (CheckpointPolicy.MUST_RECOMPUTE, CheckpointPolicy.PREFER_RECOMPUTE)
_SIZES = (aten.sym_size.int, aten.sym_stride.int, aten.sym_numel.default, aten.sym_storage_offset.default)


def drop_detaches(graph: fx.Graph) -> None:
    """Autograd detaches each result that it saves. The partitioner does not recompute that op, so it would save all."""
    for node in graph.find_nodes(op="call_function", target=aten.detach.default):
        node.replace_all_uses_with(node.all_input_nodes[0], lambda user: user.op != "output")


def storages(nodes: Iterable[object]) -> set[int | None]:
    metas = (node.meta.get("val") for node in nodes if isinstance(node, fx.Node))
    return {storage_of(leaf) for meta in metas for leaf in tree_leaves(meta)} - {None}


def _backward_nodes(graph: fx.Graph) -> set[fx.Node]:
    nodes = {node for node in graph.find_nodes(op="placeholder") if node.name.startswith("tangents_")}
    for node in (node for node in graph.nodes if node.op == "call_function"):
        if node.meta.get("partitioner_tag") == "is_backward" or not nodes.isdisjoint(node.all_input_nodes):
            nodes.add(node)
    return nodes


def read_in_backward(graph: fx.Graph) -> set[fx.Node]:
    """The nodes that backward reads. Before any rewrite, that is all that eager saves or reads to recompute."""
    readers = _backward_nodes(graph) | {node for node in graph.nodes if node.meta.get("recompute") in _CHECKPOINTED}
    return {source for node in readers if not calls(node, *_SIZES) for source in node.all_input_nodes}


def forbid_recomputing_from_visible_tensors(graph: fx.Graph) -> None:
    """Nothing is recomputed from an input or a result that the backward pass would not read otherwise: the caller may
    change it meanwhile, so it would have to be copied."""
    visible = storages([*graph.find_nodes(op="placeholder"), *graph.output_node().all_input_nodes])
    spared, backward = visible - storages(read_in_backward(graph)), _backward_nodes(graph)
    for node in (node for node in graph.nodes if node.op == "call_function" and node not in backward):
        if (storages(node.all_input_nodes) - storages([node])) & spared:
            cast = sole_user(node)
            if cast and calls(cast, aten._to_copy.default) and fake(cast).itemsize < fake(node).itemsize:
                node = node if cast in backward else cast
            node.meta.setdefault("recompute", CheckpointPolicy.MUST_SAVE)
