"""The gradient of a gather by a permutation is a gather by its inverse, which needs no atomics and fuses.

Before: _, order = sort(ids); dx = index_put(zeros, order // k, dy, accumulate=True), as around a mixture's experts
After:  dx = dy[inverse(order)].view(-1, k, width).sum(1)
"""

from __future__ import annotations

import operator
from typing import Any

import torch
from torch import fx

from .editing import InsertBefore, argument, calls, fake, has_shape, is_contiguous, replace

aten = torch.ops.aten
_PUTS = (aten.index_put.default, aten._unsafe_index_put.default)


def _inverted(node: Any) -> fx.Node | None:
    """The permutation whose inverse this is, spelled as `ranks[order] = arange(n)`."""
    if not calls(node, *_PUTS) or argument(node, "accumulate") or len(indices := node.args[1]) != 1:
        return None
    order, counts = indices[0], node.args[2]
    fits = calls(counts, aten.arange.default) and _is_permutation(order) and fake(node).dtype == torch.int64
    return order if fits and has_shape(node, fake(order).shape) and has_shape(counts, fake(order).shape) else None


def _is_permutation(node: Any) -> bool:
    is_order = calls(node, operator.getitem) and calls(node.args[0], aten.sort.default, aten.sort.stable)
    return (is_order and node.args[1] == 1 and fake(node).dim() == 1) or _inverted(node) is not None


def _inverse(op: InsertBefore, order: fx.Node, before: fx.Node) -> fx.Node:
    """The model's own, if it has one."""
    own = (user for user in order.users if user < before and _inverted(user) is order)
    if known := _inverted(order) or next(own, None):
        return known
    counts = op(aten.arange.default, op.size(order, 0), device=fake(order).device)
    return op(aten.index_put.default, op(aten.zeros_like.default, order), [order], counts)


def _divided(index: Any) -> tuple[Any, int]:
    floors = calls(index, aten.floor_divide.default) or (
        calls(index, aten.div.Tensor_mode) and index.kwargs.get("rounding_mode")
    )
    return index.args if floors and type(index.args[1]) is int and index.args[1] > 0 else (index, 1)


def gather_permuted_gradients(graph: fx.Graph) -> None:
    for node in [node for node in graph.nodes if calls(node, *_PUTS) and argument(node, "accumulate")]:
        start, indices, rows = node.args[:3]
        if len(indices) != 1 or not calls(start, aten.new_zeros.default, aten.zeros.default) or not is_contiguous(node):
            continue
        (order, repeats), (count, *rest) = _divided(indices[0]), fake(node).shape
        if not _is_permutation(order) or not has_shape(order, [count * repeats]):
            continue
        if has_shape(rows, [count * repeats, *rest]):
            op = InsertBefore(node)
            result = op(aten.index_select.default, rows, 0, _inverse(op, order, node))
            if repeats > 1:
                shape = [-1, repeats, *(op.size(result, axis) for axis in range(1, 1 + len(rest)))]
                result = op(aten.sum.dim_IntList, op(aten.view.default, result, shape), [1])
            if is_contiguous(result):
                replace(node, result)
