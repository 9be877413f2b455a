"""Pads a linear layer's outputs, such as a vocabulary, so that its rows are aligned for tensor cores and vectors.

Before: x @ w, with 50257 columns
After:  (x @ pad(w) + pad(0, fill))[:, :50257], with 50304. Both gradients' matmuls are padded too
"""

from __future__ import annotations

from typing import Any

import torch
from torch import fx

from ....ir.view import round_up
from .editing import InsertBefore, calls, fake, has_shape, replace

aten = torch.ops.aten
_ALIGNED, _PADDED_TO = 8, 64  # elements
_MANY_COLUMNS = 1024


def pad(op: InsertBefore, node: Any, axis: int, size: int, fill: float = 0) -> fx.Node:
    """Pads before any transpose or cast, so that forward and backward share one copy, which fuses with the cast."""
    if calls(node, aten.t.default):
        return op(aten.t.default, pad(op, node.args[0], 1 - axis, size, fill))
    if calls(node, aten._to_copy.default) and fake(node.args[0]).is_floating_point():
        return op.once(aten._to_copy.default, pad(op, node.args[0], axis, size, fill), **node.kwargs)
    later = fake(node).dim() - 1 - axis
    return op.once(aten.constant_pad_nd.default, node, [0, 0] * later + [0, size - fake(node).shape[axis]], fill)


def pad_columns(product: fx.Node, fill: float) -> fx.Node | None:
    """The product with more columns, which hold `fill`. None if it is no linear layer, or gains nothing.

    Its users get a copy of the original columns.
    """
    meta = fake(product)
    if not calls(product, aten.mm.default, aten.addmm.default) or product.kwargs:
        return None
    *bias, x, weight = product.args
    columns = meta.shape[1]
    is_odd = isinstance(columns, int) and columns % _ALIGNED != 0 and columns >= _MANY_COLUMNS
    if not is_odd or not all(has_shape(each, (columns,)) for each in bias):
        return None
    op, size = InsertBefore(product), round_up(columns, _PADDED_TO)
    shift = bias[0] if bias else op(aten.zeros.default, [columns], dtype=meta.dtype, device=meta.device)
    padded = op(aten.addmm.default, pad(op, shift, 0, size, fill), x, pad(op, weight, 1, size))
    replace(product, _unpad(op, padded, 1, columns))
    return padded


def _unpad(op: InsertBefore, node: fx.Node, axis: int, size: int) -> fx.Node:
    return op(aten.clone.default, op(aten.slice.Tensor, node, axis, 0, size), memory_format=torch.contiguous_format)


def _multiply_padded(matrix: fx.Node, padded: fx.Node, axis: int) -> None:
    size = fake(padded).shape[axis]
    for user in list(matrix.users):
        if calls(user, aten.t.default):
            _multiply_padded(user, InsertBefore(user)(aten.t.default, padded), 1 - axis)
        elif calls(user, aten.mm.default) and len(user.all_input_nodes) == 2:
            op, operands, side = InsertBefore(user), list(user.args), user.args.index(matrix)
            operands[side] = padded
            if side == axis:  # the padding shows in the result
                replace(user, _unpad(op, op(aten.mm.default, *operands), axis, fake(matrix).shape[axis]))
            else:
                operands[1 - side] = pad(op, operands[1 - side], side, size)
                replace(user, op(aten.mm.default, *operands))


def read_padded(matrix: fx.Node, padded: fx.Node) -> None:
    """Has the matrix's users read `padded`, which has further columns of zeros."""
    _multiply_padded(matrix, padded, 1)
    replace(matrix, _unpad(InsertBefore(matrix), padded, 1, fake(matrix).shape[1]))
