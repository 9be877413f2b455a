"""What the min-cut partitioner may recompute in the backward pass."""

from __future__ import annotations

import torch
from torch import fx
from torch.utils.checkpoint import CheckpointPolicy

from ...lowering.translate import storage_of

aten = torch.ops.aten


def drop_detaches(graph: fx.Graph) -> None:
    """Autograd detaches each result that it saves. The partitioner does not recompute that op, so it would save all."""
    for node in graph.find_nodes(op="call_function", target=aten.detach.default):
        node.replace_all_uses_with(node.all_input_nodes[0], lambda user: user.op != "output")


def spare_inputs(graph: fx.Graph) -> None:
    """Nothing is recomputed from an input that eager would not save: the caller may change it before the backward
    pass. A checkpointed region is the exception, as in eager."""
    backward = {node for node in graph.find_nodes(op="placeholder") if node.name.startswith("tangents_")}
    spared = {storage_of(node.meta.get("val")) for node in graph.find_nodes(op="placeholder")} - {None}
    for node in graph.nodes:
        in_backward = node.meta.get("partitioner_tag") == "is_backward" or not backward.isdisjoint(node.all_input_nodes)
        if node.op == "call_function" and in_backward:
            backward.add(node)
            spared -= {storage_of(source.meta.get("val")) for source in node.all_input_nodes}
    for node in graph.nodes:
        if node.op != "call_function" or node in backward or storage_of(node.meta.get("val")) in spared:
            continue
        if any(storage_of(source.meta.get("val")) in spared for source in node.all_input_nodes):
            node.meta.setdefault("recompute", CheckpointPolicy.MUST_SAVE)
