"""Cheaper forms for the tensors that a forward graph saves. Each function edits the list and the backward graph."""

from __future__ import annotations

import operator
from functools import partial
from typing import Any

import torch
from torch import fx
from torch.fx.experimental.symbolic_shapes import statically_known_true

from ..graph_info import is_symbolic
from .joint.editing import InsertBefore, calls, fake, insert_after

aten = torch.ops.aten
_BATCH_NORMS = (aten._native_batch_norm_legit_functional.default, aten._native_batch_norm_legit.no_stats)
_FEW_STATISTICS = 8  # packing them takes a launch


def _placeholders(backward: fx.Graph) -> dict[str, fx.Node]:
    return {node.name: node for node in backward.find_nodes(op="placeholder")}


def _is_later_result(node: Any, *ops: object) -> bool:
    return calls(node, operator.getitem) and node.args[1] != 0 and calls(node.args[0], *ops)


def _converted(node: fx.Node, meta: torch.Tensor) -> fx.Node:
    converted = insert_after(node, aten._to_copy.default, meta, dtype=meta.dtype)
    converted.meta = node.meta | converted.meta
    return converted


def narrow_pooling_indices(saved: list[Any], backward: fx.Graph) -> None:
    """Saves max-pool indices as narrow integers. As int64 they take more memory and time than the values."""
    inputs = _placeholders(backward)
    for number, node in enumerate(saved):
        if not _is_later_result(node, aten.max_pool2d_with_indices.default) or node.name not in inputs:
            continue
        height, width = fake(node.args[0].args[0]).shape[-2:]
        fitting = (t for t in (torch.int16, torch.int32) if statically_known_true(height * width <= torch.iinfo(t).max))
        if dtype := next(fitting, None):
            wide, receiver = fake(node), inputs[node.name]
            saved[number] = _converted(node, wide.to(dtype))
            receiver.meta["val"] = fake(saved[number])
            restored = _converted(receiver, wide)
            receiver.replace_all_uses_with(restored, partial(operator.is_not, restored))


def _is_batch_statistic(node: fx.Node) -> bool:
    """A 16-bit fake may stand for float32 statistics, which a pack of its type would round."""
    return _is_later_result(node, *_BATCH_NORMS) and fake(node).dtype == torch.float32 and not is_symbolic(fake(node))


def _unpack(meta: torch.Tensor, inputs: list[fx.Node]) -> None:
    """The packed tensor takes the first placeholder's position."""
    graph = inputs[0].graph
    with graph.inserting_before(inputs[0]):
        pack = graph.placeholder("statistics")
    pack.meta = {**inputs[0].meta, "val": meta}
    add = InsertBefore(min(user for receiver in inputs for user in receiver.users))
    pieces = add(aten.split_with_sizes_copy.default, pack, [len(fake(receiver)) for receiver in inputs])
    for number, receiver in enumerate(inputs):
        receiver.replace_all_uses_with(add(operator.getitem, pieces, number))
        graph.erase_node(receiver)


def pack_statistics(saved: list[Any], backward: fx.Graph) -> None:
    """Saves all batch norms' statistics as one tensor, since each saved tensor costs the host more than a launch."""
    inputs = _placeholders(backward)
    members = [node for node in saved if _is_batch_statistic(node) and node.name in inputs]
    if len(members) > _FEW_STATISTICS and len({fake(node).device for node in members}) == 1:
        pack = InsertBefore(members[0].graph.output_node())(aten.flatten_dense_tensors.default, members)
        saved[:] = [pack if node is members[0] else node for node in saved if node not in members[1:]]
        _unpack(fake(pack), [inputs[member.name] for member in members])
