"""The rule for `flex_attention`, which arrives as one node with a graph for the score and one for the mask."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from ..ir import expr as E
from ..ir.size import surely_le
from ..ir.view import FLOAT_TYPES, Shape, View, allocate, allocate_strided
from ..ops.attention import Attention
from ..ops.attention.blocks import BlockList, Blocks
from .builder import Builder, Results
from .registry import lowers, require
from .sizes import strides_of
from .subgraphs import Subgraph, inline

POSITIONS = [E.position(axis, 4) for axis in range(4)]
_NO_BLOCKS = 2**30  # the size of the one block that PyTorch makes up for a call without a mask


def blocks_of(b: Builder, lists: Sequence[View | None], size: Sequence[int], shape: Shape) -> Blocks | None:
    """`lists` are the counts and indices of the partial and then of the full blocks, for the rows of `shape`."""
    require(all(isinstance(each, int) for each in size), "a block mask whose blocks vary in size")
    if min(size) >= _NO_BLOCKS:
        return None

    def block_list(counts: View | None, indices: View | None) -> BlockList | None:
        if counts is None or indices is None:
            return None
        fits = all(n == 1 or n == wanted for view in (counts, indices) for n, wanted in zip(view.shape, shape[:2]))  # noqa: B905
        require(fits, "a block mask for another batch or other heads")
        return BlockList(*(view.expand((*shape[:2], *view.shape[2:])) for view in (counts, indices)))

    partial, full = block_list(*lists[:2]), block_list(*lists[2:])
    require(partial, "a block mask without its lists")
    assert partial is not None
    return Blocks((size[0], size[1]), partial, full)


def operands_of(b: Builder, query: View, key: View, value: View) -> list[View]:
    """Keys and values may be shared by the whole batch."""
    require(query.dtype in FLOAT_TYPES and query.dtype == key.dtype == value.dtype, "attention in another type")
    views = (view if view.strides[3] == 1 else b.dense(view) for view in (query, key, value))
    return [view.expand((query.shape[0], *view.shape[1:])) for view in views]


def flex_step(
    b: Builder,
    operands: Sequence[View],
    out: View,
    score_mod: Subgraph,
    block_mask: Sequence[Any],
    scale: float,
    score_captures: Sequence[Any],
    mask_captures: Sequence[Any],
) -> Attention:
    """The mask's tuple has more entries in some releases of PyTorch, all between the first ten and the last three."""
    require(isinstance(scale, int | float), "a scale that varies")
    query, key, value = operands_of(b, *operands)
    shape = (*query.shape[:3], key.shape[2])
    require(surely_le(shape[2], 2**30) and surely_le(shape[3], 2**30), "an axis too long for 32-bit positions")
    blocks = blocks_of(b, block_mask[2:6], block_mask[-3:-1], shape)
    score = E.cast(inline(b, score_mod, [E.ACCUMULATOR, *POSITIONS], score_captures, shape), "float32")
    visible = E.cast(inline(b, block_mask[-1], POSITIONS, mask_captures, shape), "bool")
    variant = {
        "score": None if score is E.ACCUMULATOR else score,
        "visible": None if visible is E.const(True, "bool") else visible,
    }
    return Attention(query, key, value, None, out, float(scale), False, blocks=blocks, **variant)  # type: ignore[arg-type]


@lowers("higher_order::flex_attention")
def flex_attention(
    b: Builder,
    query: View,
    key: View,
    value: View,
    score_mod: Subgraph,
    block_mask: Sequence[Any],
    scale: float,
    kernel_options: dict[str, Any],
    score_captures: Sequence[Any] = (),
    mask_captures: Sequence[Any] = (),
) -> Results:
    out = allocate_strided(b.dtype, b.shape, strides_of(b.result))
    step = flex_step(b, (query, key, value), out, score_mod, block_mask, scale, score_captures, mask_captures)
    log_sums, maxima = (allocate("float32", out.shape[:3]) if n in b.used else None for n in (1, 2))
    b.emit(replace(step, log_sums=log_sums))
    if maxima:  # a pass of their own, over one feature of the values, which leaves the result to a faster kernel
        unused = allocate(out.dtype, (*maxima.shape, 1))
        b.emit(replace(step, value=step.value.narrow(3, 0, 1), out=unused, log_sums=maxima, only_max=True))
    in_bits = (x and b.compute(E.load(x) / math.log(2), dtype="float32", shape=x.shape) for x in (log_sums, maxima))
    return out, *in_bits
