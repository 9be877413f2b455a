"""Grouped-query attention whose keys and values the model repeats for each head, as transformers does under a mask.

Before: attention(q, repeat_kv(k), repeat_kv(v)), sums of dk and dv over the repeats
After:  attention(q, k, v), dk and dv

`simplify_attention` in passes/ does this for inference, but comes after the partitioner, and needs fixed sizes.
"""

from __future__ import annotations

import operator

import torch
from torch import fx

from .editing import VIEWS, InsertBefore, argument, calls, fake, replace, set_argument, sole_user, update_fake

aten = torch.ops.aten
_TAKING_SHARED_HEADS = ("cudnn_attention", "flash_attention", "flash_attention_for_cpu")


def _shape(node: fx.Node) -> list[str]:
    """As text, so that comparing symbolic sizes adds no guards."""
    return list(map(str, fake(node).shape))


def _expansion(operand: fx.Node) -> fx.Node | None:
    """The `expand` to (batch, shared head, repeat, position, channel) of which the operand is a reshaped copy."""
    node = operand.all_input_nodes[0] if calls(operand, aten._to_copy.default) else operand
    if not calls(node, *VIEWS) or not calls(copy := node.all_input_nodes[0], aten.clone.default):
        return None
    if not calls(expanded := copy.all_input_nodes[0], aten.expand.default) or fake(expanded).dim() != 5:
        return None
    shared, (batch, heads, repeats, *rest) = expanded.all_input_nodes[0], _shape(expanded)
    if not (heads + repeats).isdigit() or _shape(shared) != [batch, heads, "1", *rest]:
        return None
    is_usable = str(fake(shared).stride(-1)) == "1" and fake(shared).device == fake(operand).device
    return expanded if is_usable and _shape(operand) == [batch, str(int(heads) * int(repeats)), *rest] else None


def _sum_over_repeats(gradient: fx.Node, expanded: fx.Node) -> fx.Node | None:
    """The gradient of the `expand`, if nothing else reads that of the repeated heads."""
    view = sole_user(gradient)
    view = sole_user(view) if calls(view, aten._to_copy.default) else view
    if not view or not calls(view, *VIEWS) or not (total := sole_user(view)) or not calls(total, aten.sum.dim_IntList):
        return None
    is_adjoint = _shape(view) == _shape(expanded) and _shape(total) == _shape(expanded.all_input_nodes[0])
    return total if is_adjoint and fake(total).is_contiguous() else None


def share_heads(forward: fx.Node, backward: fx.Node) -> None:
    """The fused kernels read shared heads, and sum their gradients, so the copies need be neither made nor saved."""
    if not str(forward.target).split(".")[1].endswith(_TAKING_SHARED_HEADS):
        return
    key, value = (_expansion(argument(forward, name)) for name in ("key", "value"))
    if not key or not value or _shape(key)[1] != _shape(value)[1]:
        return
    results: dict[object, fx.Node] = {1: key, 2: value}  # by the place of their gradients among backward's results
    used = (user for user in backward.users if calls(user, operator.getitem) and user.args[1] in results and user.users)
    totals = {gradient: _sum_over_repeats(gradient, results[gradient.args[1]]) for gradient in used}
    if not all(totals.values()):
        return
    add = InsertBefore(forward)
    for name, expanded in (("key", key), ("value", value)):
        shared = add(aten.squeeze.dim, expanded.args[0], 2)
        shared = add(aten._to_copy.default, shared, dtype=fake(argument(forward, name)).dtype)
        for node in (forward, backward):
            set_argument(node, name, shared)
    update_fake(backward)
    for gradient, total in totals.items():
        assert total is not None
        add, how = InsertBefore(total), {"dtype": fake(total).dtype, "memory_format": torch.contiguous_format}
        replace(total, add(aten._to_copy.default, add(aten.unsqueeze.default, gradient, 2), **how))
