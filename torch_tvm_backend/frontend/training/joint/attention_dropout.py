"""Attention's dropout with a mask of our own, on a card where our kernels can draw it.

Before: attention(q, k, v, dropout_p), whose gradient takes its seed
After:  seeds = draw_seeds(q, k); our attention(q, k, v, seeds), whose gradient takes the same seeds
"""

from __future__ import annotations

import operator
from typing import Any

import torch
from torch import fx
from torch.fx.experimental.symbolic_shapes import guard_int
from torch.utils.checkpoint import CheckpointPolicy

from .... import compiler
from ....compat.dynamo import guarded
from ....compat.shape_env import hint_of
from ....ir.target import Feature
from ....lowering.attention import is_trainable_width
from ....lowering.attention_dropout import BACKWARD, DRAW_SEEDS, FORWARD, threshold_for
from ...recomputation import may_be_recomputed
from .attention import gradients_of
from .editing import InsertBefore, argument, calls, fake

aten = torch.ops.aten
_FLASH = aten._scaled_dot_product_flash_attention.default
_FUSED = (
    _FLASH,
    aten._scaled_dot_product_cudnn_attention.default,
    aten._scaled_dot_product_efficient_attention.default,
)
_OPERANDS = ("query", "key", "value")


def _has_kernels(forward: fx.Node) -> bool:
    query, key, value = (fake(argument(forward, name)) for name in _OPERANDS)
    if query.itemsize != 2 or query.device.type not in ("cpu", "cuda") or (query.is_cuda and torch.version.hip):
        return False
    if not compiler.target_for(query.device).has(Feature.WGMMA):
        return False
    mask, is_causal = argument(forward, "attn_bias"), argument(forward, "is_causal")
    if mask is not None and (is_causal or fake(mask).dtype != query.dtype):
        return False
    if is_causal and calls(forward, _FLASH) and query.shape[2] != key.shape[2]:  # it is aligned with the last key
        return False
    return all(is_trainable_width(guard_int(each.shape[3])) for each in (query, value))


def _order(x: torch.Tensor) -> list[int]:
    return [*sorted(range(3), key=lambda axis: -hint_of(x.stride(axis))), 3]


def _take_over(old: fx.Node, new: fx.Node) -> None:
    """The results that are still read keep their fakes, whose storages later views share."""
    for result in [each for each in old.users if not each.users]:
        old.graph.erase_node(result)
    values = {result.args[1]: fake(result) for result in old.users}
    new.meta["val"] = tuple(values.get(n, own) for n, own in enumerate(fake(new)))
    old.replace_all_uses_with(new)
    old.graph.erase_node(old)


def _rewrite(forward: fx.Node, gradients: list[fx.Node], number: int) -> None:
    add, (query, key, value) = InsertBefore(forward), (argument(forward, name) for name in _OPERANDS)
    seeds = add(DRAW_SEEDS, query, key, calls(forward, _FLASH), number)
    seeds.meta["recompute"] = CheckpointPolicy.MUST_SAVE  # a checkpoint recomputes the rest from them
    settings = (argument(forward, name) for name in ("dropout_p", "is_causal", "scale"))
    shared = query, key, value, argument(forward, "attn_bias"), seeds, *settings
    ours = add(FORWARD, *shared, _order(fake(forward)[0]))
    log_sums = add(operator.getitem, ours, 1)
    for gradient in gradients:
        orders = [axis for grad in fake(gradient)[:3] for axis in _order(grad)]
        for_mask = any(result.args[1] == 3 and result.users for result in gradient.users)
        given = gradient.args[0], argument(gradient, "out"), log_sums
        _take_over(gradient, InsertBefore(gradient)(BACKWARD, *given, *shared, orders, for_mask))
    _take_over(forward, ours)


def use_own_dropout(module: fx.GraphModule) -> None:
    for number, forward in enumerate([node for node in module.graph.nodes if calls(node, *_FUSED)]):
        if not threshold_for(argument(forward, "dropout_p")) or not _has_kernels(forward):
            continue
        gradients = gradients_of(forward)
        is_private = all(set(gradients).issuperset(result.users) for result in forward.users if result.args[1] != 0)
        if is_private and guarded(may_be_recomputed) is False:
            _rewrite(forward, gradients, number)
            module.recompile()


def save_seeds(forward: fx.Graph, saved: list[Any], backward: fx.Graph) -> None:
    """With an activation memory budget of 0 the partitioner recomputes everything, and would draw other seeds."""
    drawn = {node.args[-1]: node for node in forward.find_nodes(op="call_function", target=DRAW_SEEDS)}
    for again in backward.find_nodes(op="call_function", target=DRAW_SEEDS):
        first = next(node for node in backward.find_nodes(op="placeholder") if isinstance(fake(node), torch.Tensor))
        with backward.inserting_before(first):
            again.replace_all_uses_with(backward.placeholder("seeds"), propagate_meta=True)
        saved.insert(0, drawn[again.args[-1]])
        backward.erase_node(again)
