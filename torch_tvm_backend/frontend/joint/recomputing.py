"""What the min-cut partitioner may recompute in the backward pass."""

from __future__ import annotations

from collections.abc import Iterable

import torch
from torch import fx
from torch.utils._pytree import tree_leaves
from torch.utils.checkpoint import CheckpointPolicy

from ...lowering.nodes import storage_of

aten = torch.ops.aten


def drop_detaches(graph: fx.Graph) -> None:
    """Autograd detaches each result that it saves. The partitioner does not recompute that op, so it would save all."""
    for node in graph.find_nodes(op="call_function", target=aten.detach.default):
        node.replace_all_uses_with(node.all_input_nodes[0], lambda user: user.op != "output")


def _storages(nodes: Iterable[fx.Node]) -> set[int | None]:
    return {storage_of(meta) for node in nodes for meta in tree_leaves(node.meta.get("val"))} - {None}


def spare_visible_tensors(graph: fx.Graph) -> None:
    """Nothing is recomputed from an input or a result that eager would not save: the caller may change it before the
    backward pass. A checkpointed region is the exception, as in eager."""
    inputs = graph.find_nodes(op="placeholder")
    backward, forward = {node for node in inputs if node.name.startswith("tangents_")}, []
    for node in (node for node in graph.nodes if node.op == "call_function"):
        if node.meta.get("partitioner_tag") == "is_backward" or not backward.isdisjoint(node.all_input_nodes):
            backward.add(node)
        else:
            forward.append(node)
    saved = _storages(source for node in backward for source in node.all_input_nodes)
    spared = _storages([*inputs, *graph.output_node().all_input_nodes]) - saved
    for node in forward:
        if (_storages(node.all_input_nodes) - _storages([node])) & spared:
            node.meta.setdefault("recompute", CheckpointPolicy.MUST_SAVE)
