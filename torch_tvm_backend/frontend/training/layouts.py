"""The layouts of saved tensors: eager's, and those that the forward graph chose instead."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

from torch import fx
from torch.fx.experimental.symbolic_shapes import has_free_unbacked_symbols, statically_known_true

from ...ir.view import Shape, dense_strides
from ...lowering.fallback import needs_own_storage
from ...lowering.nodes import storage_of
from ..graph_info import is_strided, is_symbolic

StrideRule = Callable[[Sequence[int]], Shape]
StridePattern = tuple[tuple[int, int, int], ...]  # innermost first: an axis, and its stride over the last one's reach


def eager_strides(meta: Any) -> StrideRule | None:
    """A function from the real shape to eager's strides, if the fake tensor tells them."""
    if not is_strided(meta):
        return None
    if not is_symbolic(meta):
        strides = meta.stride()
        return lambda shape: strides
    if has_free_unbacked_symbols(meta):
        return None
    order: list[int] = []
    pending, step = sorted(range(meta.dim()), key=lambda d: not statically_known_true(meta.shape[d] == 1)), 1
    while pending:
        fits = (d for d in pending if statically_known_true((meta.shape[d] == 1) | (meta.stride(d) == step)))
        if (axis := next(fits, None)) is None:
            return None
        pending.remove(axis)
        order.insert(0, axis)
        step = step * meta.shape[axis]
    return lambda shape: dense_strides(shape, order)


def observable_storages(module: fx.GraphModule) -> set[int | None]:
    """The storages whose layout is observable: the graph returns a view of them, or addresses them as raw memory."""
    users = (n for n in module.graph.nodes if n.op == "output" or (n.op == "call_function" and needs_own_storage(n)))
    return {storage_of(source.meta.get("val")) for user in users for source in user.all_input_nodes}


@functools.lru_cache(2**12)
def stride_pattern(shape: Shape, strides: Shape) -> StridePattern:
    """The same at every size for a dense tensor, and for a slice of one."""
    pattern, reach = [], 1
    for axis in sorted(range(len(shape)), key=strides.__getitem__):
        if shape[axis] != 1 and strides[axis]:
            pattern.append((axis, *divmod(strides[axis], reach)))
            reach = strides[axis] * shape[axis]
    return tuple(pattern)


def strides_by(pattern: StridePattern, shape: Shape) -> Shape:
    strides, reach = [0] * len(shape), 1
    for axis, multiple, rest in pattern:
        strides[axis] = multiple * reach + rest
        reach = strides[axis] * shape[axis]
    return tuple(strides)
