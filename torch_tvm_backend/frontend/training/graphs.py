"""Partitions the joint graph of a training step, and decides how activations pass from forward to backward."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import fx
from torch.fx.experimental.symbolic_shapes import free_symbols

from ...compat.aot_autograd import merging_equal_nodes, min_cut_rematerialization_partition
from ...compat.dynamo import guarded
from ...compat.shape_env import expression
from ...compat.torch_internals import saved_tensor_hooks_active
from ...lowering import ANY_STRIDES, TRAINING
from ...lowering.collectives import communicates
from ...lowering.fallback import updates_in
from ...lowering.nodes import SLABS, storage_of
from ..graph_info import is_strided
from ..metadata import input_metas
from ..zero_points import zero_point_arguments
from .donation import PRIVATE
from .handle import saving_handle, taking_handle
from .joint import rewrite
from .joint.attention_dropout import save_seeds, use_own_dropout
from .joint.editing import InsertBefore, fake, insert_after
from .joint.recomputing import read_in_backward, storages
from .layouts import eager_strides, observable_storages
from .saved_tensors import narrow_pooling_indices, pack_statistics

aten = torch.ops.aten
_PERIODS = 8  # of the backward pass, each with slabs of its own, so that their memory is released in time


def _before_updates(nodes: Sequence[fx.Node], updates: Sequence[fx.Node]) -> list[fx.Node]:
    """The nodes, with a copy in place of each whose memory the updates overwrite."""
    overwritten = {storage_of(update.all_input_nodes[0].meta.get("val")) for update in updates} - {None}
    stale = {node for node in nodes if storage_of(node.meta.get("val")) in overwritten and node not in updates}
    return [insert_after(node, aten.clone.default, fake(node).clone()) if node in stale else node for node in nodes]


def partition(joint: fx.GraphModule, inputs: Any, *, num_fwd_outputs: int, **more: Any) -> tuple[fx.GraphModule, ...]:
    """Saves as few bytes as recomputing the cheap ops allows. Only our backward graph reads the saved tensors."""
    saved_by_eager = read_in_backward(joint.graph)  # the nodes keep their fake storages, and so their ids, alive
    rewrite(joint)
    if inputs:  # a nested region is given none. PyTorch runs it, so it keeps PyTorch's kernels
        use_own_dropout(joint)
    with merging_equal_nodes(not communicates(joint)):  # another rank's operands may differ where ours are the same
        forward, backward = min_cut_rematerialization_partition(joint, inputs, num_fwd_outputs=num_fwd_outputs, **more)
    output = forward.graph.output_node()
    results: Any = output.args[0]
    visible, saved = results[:num_fwd_outputs], list(results[num_fwd_outputs:])
    save_seeds(forward.graph, saved, backward.graph)
    narrow_pooling_indices(saved, backward.graph)
    pack_statistics(saved, backward.graph)
    # An input that the backward graph changes too has to be the caller's own tensor.
    changed_later = {update.all_input_nodes[0].name for update in updates_in(backward.graph)}
    updates = [each for each in updates_in(forward.graph) if each.all_input_nodes[0].name not in changed_later]
    saved = _before_updates(saved, updates)
    # Cross-entropy, for one, needs the logits, which eager does not save and so lets the caller change.
    reachable = storages([*forward.graph.find_nodes(op="placeholder"), *visible])
    changeable = reachable - storages([*saved_by_eager, *(node for node in saved if node.name in changed_later)])
    saved = [
        InsertBefore(output)(aten.clone.default, node) if storages([node]) & changeable else node for node in saved
    ]
    output.args = ((*visible, *saved),)
    for node in set(saved).difference(visible):
        if eager_strides(node.meta.get("val")):
            node.meta[ANY_STRIDES] = True
    for node in (*forward.graph.nodes, *backward.graph.nodes):
        node.meta[TRAINING] = True
    forward.recompile()
    backward.recompile()
    private = [n for n, node in enumerate(saved) if is_strided(fake(node)) and storages([node]).isdisjoint(reachable)]
    # Dynamo's own guard covers only the hooks that it can inline.
    if not private or guarded(saved_tensor_hooks_active) is not False:
        return forward, backward
    # The saved numbers are the forward graph's last results, and the backward graph's first arguments.
    first = sum(isinstance(fake(node), torch.SymInt | torch.SymFloat | torch.SymBool) for node in saved)
    members, inputs = {num_fwd_outputs + n: first + n for n in private}, backward.graph.find_nodes(op="placeholder")
    for n in members.values():
        inputs[n].meta[PRIVATE] = True
    periods = _slab_periods(backward, members.values())
    output.meta[SLABS] = {n: (periods[index], index) for n, index in members.items() if index in periods}, ()
    forward = saving_handle(forward, num_fwd_outputs, members)
    handle = fake(forward.graph.output_node().args[0][num_fwd_outputs])  # type: ignore[index]
    return forward, taking_handle(backward, first, list(members.values()), handle)


def _slab_periods(backward: fx.GraphModule, indices: Iterable[int]) -> dict[int, int]:
    """For the arguments that only the plan looks at: in which part of the pass each is last read."""
    inputs, shown = backward.graph.find_nodes(op="placeholder"), observable_storages(backward)
    numbers = (meta for meta in input_metas(backward) if isinstance(meta, torch.SymInt))
    known, guarded = set(map(expression, numbers)), zero_point_arguments(backward)

    def is_plain(meta: torch.Tensor) -> bool:
        is_dense = meta.dim() and not meta.is_neg() and eager_strides(meta)
        return bool(is_dense) and storage_of(meta) not in shown and free_symbols(meta) <= known

    plain = (n for n in indices if inputs[n].users and is_plain(fake(inputs[n])) and n not in guarded)
    in_order = sorted(plain, key=lambda n: max(inputs[n].users))
    return {n: rank * _PERIODS // len(in_order) for rank, n in enumerate(in_order)}
