"""precision="fp8": long attention with wide heads runs in float8, behind loops that quantize its operands.

q = norm(x); y = attention(q, k, v)  ->  q8, sq = quantize(norm(x)); k8, sk = ...; y = attention(q8, k8, v8, scales)

Each query has a scale, which the kernel that makes it can find. Keys and values have one for each head, since a scale
for each key would cost the softmax a multiplication for each score.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import replace

from ...ir import domain
from ...ir import expr as E
from ...ir.expr import Expr
from ...ir.float8 import FLOAT8, scale_of
from ...ir.graph import Graph
from ...ir.hazards import Uses
from ...ir.size import gcd, hint, lowest
from ...ir.steps import Loop, Step
from ...ir.view import HALF_TYPES, View, allocate, put, round_up
from ...ops.attention import Attention
from ...ops.float8_attention import KEY_GROUP, Float8Attention, in_key_order
from ...ops.group import Group
from ...ops.group.rows import RowWise

_WIDTHS = (96, 112, 128)  # narrower heads are bound by their exponentials, and wider ones run out of registers
_LEAST_FLOPS = 2**35  # to repay the launches that quantize
_LEAST_FLOPS_PER_ELEMENT = 4096  # to repay their passes over the operands
_SAMPLED_KEYS = 64


def _gains(op: Attention) -> bool:
    """Masks are left alone: what one hides, such as the unused part of a cache, must not decide a scale."""
    if not op.is_plain or op.mask or op.scale <= 0 or op.query.dtype not in HALF_TYPES:
        return False
    operands = (op.query, op.key, op.value)
    if not all(isinstance(view.shape[3], int) and view.shape[3] in _WIDTHS for view in operands):
        return False
    return op.flops >= max(_LEAST_FLOPS, _LEAST_FLOPS_PER_ELEMENT * sum(hint(view.numel) for view in operands))


def _quantized(value: Expr, scale: Expr) -> Expr:
    return E.cast(value * (1.0 / scale), FLOAT8)


def _quantized_rows(source: Step, query: View, out: View, scales: View) -> Group | None:
    """One pass for the rows of `query` that `source` stores, if it is a reduction over just those rows."""
    if not isinstance(source, Loop) or not source.reduced or source.place:
        return None
    source = domain.split_to_fit(source, query)
    if (mapping := domain.locate(source.out, query)) is None:
        return None
    along_row = tuple(d for d, move in enumerate(mapping.moves) if move and move[0] == 3)
    if along_row != source.reduced or math.prod(source.shape[d] for d in along_row) != query.shape[3]:
        return None
    scale, stores = scale_of(source.value), (out, scales.unsqueeze(3))
    views = [View(view.buffer, source.shape, *mapping.carry(view.strides, view.offset)) for view in stores]
    values = zip(views, (_quantized(source.value, scale), scale), strict=True)
    cast, scaling = (domain.simplify(Loop(*each, source.reduced, origins=source.origins)) for each in values)
    if cast.shape != scaling.shape or domain.contiguous_axis(cast) != cast.out.rank - 1:
        return None
    return Group.of(RowWise((cast, scaling)), (cast, scaling), (cast.out, scaling.out))


def _queries(uses: Uses, number: int, op: Attention, out: View, scales: View) -> dict[int, Group]:
    """By the place of each. They replace the loops that make the queries, where those are norms of the heads."""
    query, buffer = op.query, op.query.buffer
    is_alone = uses.is_private_to(buffer, number) and buffer not in (op.key.buffer, op.value.buffer)
    if is_alone and query.covers_buffer and query.distinct == query.numel and not uses.is_versioned(buffer):
        writers = uses.writers[buffer]
        groups = {n: group for n in writers if (group := _quantized_rows(uses.steps[n], query, out, scales))}
        if groups and len(groups) == len(writers):
            return groups
    group = _quantized_rows(Loop(out, E.load(query), (3,), origins=op.origins), out, out, scales)
    return {number: group} if group else {}


def _head_scales(value: Expr, shape: tuple[int, ...]) -> tuple[Loop, View]:
    scales = allocate("float32", shape[:2])
    return Loop(scales.unsqueeze(2).unsqueeze(3).expand(shape), scale_of(value), (2, 3)), scales


def _keys(key: View) -> tuple[list[Loop], View, View]:
    """An offset that all keys share does not change the softmax, yet it would take up their three bits of precision.
    The mean of a few keys serves to remove it."""
    count = min(_SAMPLED_KEYS, lowest(key.shape[2]))
    sample = key.narrow(2, 0, count, lowest(key.shape[2]) // count)
    offset, out = allocate("float32", put(key.shape, 2, 1)), allocate(FLOAT8, key.shape, _rows_last(key))
    centred = E.load(key) - E.load(offset.expand(key.shape))
    mean = Loop(offset.expand(sample.shape), E.reduce("sum", E.load(sample)) / count, (2,))
    scaling, scales = _head_scales(centred, key.shape)
    return [mean, scaling, Loop(out, _quantized(centred, E.load(scaling.out)))], out, scales


def _values(value: View) -> tuple[list[Loop], View, View]:
    out = allocate(FLOAT8, put(value.shape, 2, round_up(value.shape[2], KEY_GROUP)), (0, 1, 3, 2))
    (scaling, scales), stored = _head_scales(E.load(value), value.shape), in_key_order(out)
    keys = value.split(2, stored.shape[2], 2, 4, 2)
    element = E.load(keys)
    if gcd(value.shape[2], KEY_GROUP) != KEY_GROUP:  # beyond the last key a lookup gives 0
        strides = (*put(keys.strides[:3], 2, 0, 0, 0, 0), value.strides[3], value.strides[2])
        window = View(value.buffer, (*keys.shape, value.shape[2]), strides, value.offset)
        element = E.load(window, [E.index((0, 0, 16, 8, 2, 1, 0))])
    scale = View(scales.buffer, stored.shape, (*scaling.out.strides[:2], 0, 0, 0, 0, 0))
    return [scaling, Loop(stored, _quantized(element, E.load(scale)))], out, scales


def _rows_last(view: View) -> tuple[int, ...]:
    return (*(d for d in view.order() if d != 3), 3)


def attend_in_float8(graph: Graph, has_kernel: Callable[[Step], bool]) -> None:
    uses, replaced = Uses(graph), dict[int, list[Step]]()
    for number, op in enumerate(graph.steps):
        if not isinstance(op, Attention) or not _gains(op):
            continue
        order = _rows_last(op.query)
        query, query_scales = allocate(FLOAT8, op.query.shape, order), allocate("float32", op.scores[:3], order[:3])
        (key_loops, key, key_scales), (value_loops, value, value_scales) = _keys(op.key), _values(op.value)
        narrow = replace(op, query=query, key=key, value=value)
        step = Float8Attention(narrow, query_scales, key_scales, value_scales, origins=op.origins)
        if has_kernel(step) and (groups := _queries(uses, number, op, query, query_scales)):
            replaced |= {n: [group] for n, group in groups.items()}
            loops = (replace(loop, origins=op.origins) for loop in (*key_loops, *value_loops))
            replaced[number] = [*replaced.get(number, ()), *loops, step]
    graph.steps = [new for number, step in enumerate(graph.steps) for new in replaced.get(number, [step])]
