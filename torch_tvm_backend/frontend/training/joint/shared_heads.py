"""Grouped-query attention whose keys and values the model repeats for each head, as transformers does under a mask.

Before: attention(q, repeat_kv(k), repeat_kv(v)), sums of dk and dv over the repeats
After:  attention(q, k, v), dk and dv

The passes come after the partitioner, too late for the gradients. So their recognizer is asked here, about one copy.
"""

from __future__ import annotations

import operator
from collections import defaultdict

import sympy
import torch
from torch import fx

from ....ir.graph import Graph
from ....ir.steps import copy
from ....ir.view import Shape, View, allocate
from ....passes.simplify.definitions import Definitions
from ....passes.simplify.shared_heads import shared_heads
from .editing import VIEWS, InsertBefore, argument, calls, fake, replace, set_argument, sole_user, update_fake

aten = torch.ops.aten
_TAKING_SHARED_HEADS = ("cudnn_attention", "flash_attention", "flash_attention_for_cpu")


def _shape(node: fx.Node) -> list[str]:
    """As text, so that comparing symbolic sizes adds no guards."""
    return list(map(str, fake(node).shape))


def _stand_in_shapes(*nodes: fx.Node) -> list[Shape]:
    """Each symbolic size becomes a large prime of its own, so that sizes factor alike only if they always do."""
    primes: defaultdict[str, int] = defaultdict(sympy.primerange(2**31, 2**32).__next__)
    return [tuple(int(size) if size.isdigit() else primes[size] for size in _shape(node)) for node in nodes]


def _expansion(operand: fx.Node) -> fx.Node | None:
    """The `expand` whose reshaped copy the operand is, if that repeats heads along its third axis."""
    node = operand.all_input_nodes[0] if calls(operand, aten._to_copy.default) else operand
    if not calls(node, *VIEWS) or not calls(clone := node.all_input_nodes[0], aten.clone.default):
        return None
    if not calls(expanded := clone.all_input_nodes[0], aten.expand.default) or not _shape(operand)[1].isdigit():
        return None
    shared = expanded.all_input_nodes[0]
    source, copied, view = (allocate("float32", shape) for shape in _stand_in_shapes(shared, expanded, operand))
    if source.rank != 5 or source.shape[2] != 1 or view.numel != copied.numel or not view.numel:
        return None
    lowered = Graph([], {}, [copy(source.expand(copied.shape), copied)], [])
    found = shared_heads(Definitions(lowered), View(copied.buffer, view.shape, view.strides))
    is_usable = str(fake(shared).stride(-1)) == "1" and fake(shared).device == fake(operand).device
    return expanded if is_usable and any(source.select(2, 0).is_laid_out_as(heads) for (heads,) in found) else None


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
