"""Grouped-query attention whose keys and values the model repeats for each head, as transformers does under a mask."""

from __future__ import annotations

import operator
from dataclasses import dataclass

import torch
from torch import fx

from .editing import VIEWS, InsertBefore, argument, calls, fake, replace, set_argument, sole_user, update_fake

aten = torch.ops.aten
_TAKING_SHARED_HEADS = ("cudnn_attention", "flash_attention", "flash_attention_for_cpu")


@dataclass(frozen=True)
class _Repeat:
    shared: fx.Node  # (batch, shared head, 1, position, channel)
    gradient: fx.Node | None  # of the repeated heads, as attention's gradient gives it
    total: fx.Node | None  # its sum over each group


def _past_cast(node: fx.Node) -> fx.Node:
    return node.all_input_nodes[0] if calls(node, aten._to_copy.default) else node


def _expansion(operand: fx.Node) -> fx.Node | None:
    """The `expand` to (batch, shared head, repeat, position, channel) of which the operand is a reshaped copy."""
    node = _past_cast(operand)
    if not calls(node, *VIEWS) or not calls(copy := node.all_input_nodes[0], aten.clone.default):
        return None
    if not calls(expanded := copy.all_input_nodes[0], aten.expand.default) or fake(expanded).dim() != 5:
        return None
    shared = fake(expanded.all_input_nodes[0])
    batch, heads, repeats, *rest = map(str, fake(expanded).shape)  # as text, so that symbolic sizes add no guards
    if not (heads + repeats).isdigit() or [*map(str, shared.shape)] != [batch, heads, "1", *rest]:
        return None
    is_merged = [*map(str, fake(operand).shape)] == [batch, str(int(heads) * int(repeats)), *rest]
    return expanded if is_merged and str(shared.stride(-1)) == "1" and shared.device == fake(operand).device else None


def _repeat(operand: fx.Node, backward: fx.Node, number: int) -> _Repeat | None:
    """`number` is the place of the operand's gradient among the results of `backward`."""
    if (expanded := _expansion(operand)) is None:
        return None
    shared = expanded.all_input_nodes[0]
    used = [user for user in backward.users if calls(user, operator.getitem) and user.args[1] == number and user.users]
    if not used:
        return _Repeat(shared, None, None)
    view = sole_user(used[0])
    view = sole_user(view) if calls(view, aten._to_copy.default) else view
    total = sole_user(view)
    if len(used) > 1 or not calls(view, *VIEWS) or not calls(total, aten.sum.dim_IntList):
        return None
    is_adjoint = str(fake(view).shape) == str(fake(expanded).shape) and str(fake(total).shape) == str(
        fake(shared).shape
    )
    return _Repeat(shared, used[0], total) if is_adjoint and fake(total).is_contiguous() else None


def share_heads(forward: fx.Node, backward: fx.Node) -> None:
    """The fused kernels read shared heads, and sum their gradients, so the copies need be neither made nor saved."""
    if not str(forward.target).split(".")[1].endswith(_TAKING_SHARED_HEADS):
        return
    operands = {name: argument(forward, name) for name in ("key", "value")}
    repeats = [each for n, node in enumerate(operands.values(), 1) if (each := _repeat(node, backward, n))]
    if len(repeats) < 2 or fake(repeats[0].shared).shape[1] != fake(repeats[1].shared).shape[1]:
        return
    add = InsertBefore(forward)
    for (name, operand), repeat in zip(operands.items(), repeats, strict=True):
        shared = add(aten._to_copy.default, add(aten.squeeze.dim, repeat.shared, 2), dtype=fake(operand).dtype)
        for node in (forward, backward):
            set_argument(node, name, shared)
    update_fake(backward)
    for repeat in repeats:
        if repeat.gradient is not None and repeat.total is not None:
            add, how = InsertBefore(repeat.total), {"memory_format": torch.contiguous_format}
            gradient = add(aten.unsqueeze.default, repeat.gradient, 2)
            replace(repeat.total, add(aten._to_copy.default, gradient, dtype=fake(repeat.total).dtype, **how))
