"""Joins two 1x1 convs whose results are added, as a residual block's shortcut is, so that neither result is stored.

t = conv(a, v); y = relu(conv(b, w) * s + t * r)  ->  y = relu(conv(cat(b, a), cat(w * s, v * r)))
"""

from __future__ import annotations

import math
from dataclasses import replace

from ...ir import domain
from ...ir import expr as E
from ...ir.expr import Expr
from ...ir.graph import Graph
from ...ir.hazards import Uses
from ...ir.size import Size, hint
from ...ir.steps import Loop, Step, copy
from ...ir.target import Target
from ...ir.view import ALIGNMENT, FLOAT_TYPES, View, allocate, put
from ...ops.contraction import Conv

_LEAST_SAVED = 2**17  # bytes for each multiprocessor; a smaller shortcut stays in L2, and runs beside the block
_CHANNELS_LAST = (0, 2, 3, 1)
_OTHER_SUM, _ONE = Expr("accumulator", "float32", (), "other"), E.const(1.0, "float32")
_SUMS = {E.ACCUMULATOR, _OTHER_SUM}
_Linear = dict[Expr, Expr]  # a factor for each sum, and under `_ONE` all that is added to them


def _linear(node: Expr) -> _Linear | None:
    """None unless the factors depend on the channel alone."""
    if node in _SUMS or _SUMS.isdisjoint(E.walk(node)):
        return {node: _ONE} if node in _SUMS else {_ONE: node}
    a, b = map(_linear, node.args) if node.op in ("add", "mul") else (None, None)
    if a is None or b is None:
        return None
    if node.op == "add":
        return a | b | {key: a[key] + b[key] for key in a.keys() & b.keys()}
    scale, terms = (a, b) if a.keys() == {_ONE} else (b, a)
    if scale.keys() != {_ONE} or E.varying_axes(scale[_ONE]) - {1}:
        return None
    return {key: scale[_ONE] if each is _ONE else each * scale[_ONE] for key, each in terms.items()}


def as_divisor(magnitude: Expr) -> Expr:
    """1 in place of 0, infinity and NaN."""
    return E.where((magnitude > 0) & (magnitude < math.inf), magnitude, 1)


def _in_range(factors: list[Expr], dtype: str) -> tuple[list[Expr], Expr]:
    """The weights' factors, and the sum. A scaled float16 weight could underflow, so the sum takes the larger scale."""
    if dtype != "float16" or set(factors) == {_ONE}:
        return factors, E.ACCUMULATOR
    common = as_divisor(E.apply("max", *(E.apply("abs", each) for each in factors)))
    return [each / common for each in factors], E.ACCUMULATOR * common


def _pixels_read(conv: Conv) -> View | None:
    """Its input at the output's pixels, if it is a plain 1x1 conv."""
    x, channels = conv.x, conv.x.shape[1]
    is_plain = conv.weight.shape[2:] == (1, 1) and conv.groups == 1 and not (conv.transposed or conv.offsets)
    if not is_plain or any(conv.padding) or x.dtype not in FLOAT_TYPES or not conv.epilogue.is_elementwise:
        return None
    if isinstance(channels, Size) or channels * x.itemsize % ALIGNMENT or conv.weight.dtype != x.dtype:
        return None
    for axis in (2, 3):
        x = x.narrow(axis, 0, conv.epilogue.shape[axis], conv.stride[axis - 2])
    return x


def _pays(convs: tuple[Conv, Conv], target: Target) -> bool:
    """Even if neither input could be written in place. A strided one never can."""
    out, channels = convs[0].epilogue.out, [conv.x.shape[1] for conv in convs]
    columns, copied = hint(out.shape[1]), sum(conv.x.shape[1] for conv in convs if max(conv.stride) > 1)
    saved = hint(out.numel) // columns * (columns - copied) - columns * sum(channels)
    return columns >= sum(channels) and saved * convs[0].x.itemsize >= _LEAST_SAVED * target.cores


def _joined(conv: Conv, other: Conv, target: Target) -> list[Step] | None:
    inputs, stored = [x for x in map(_pixels_read, (conv, other)) if x], E.load(other.epilogue.out)
    if len(inputs) < 2 or (conv.x.dtype, conv.tf32) != (other.x.dtype, other.tf32) or not _pays((conv, other), target):
        return None
    if stored.attr.buffer in (conv.x.buffer, conv.weight.buffer) or stored.attr.shape != conv.epilogue.shape:
        return None
    if E.loads(conv.epilogue.value, stored.attr.buffer) != [stored]:
        return None
    value = E.substitute(conv.epilogue.value, {stored: E.substitute(other.epilogue.value, {E.ACCUMULATOR: _OTHER_SUM})})
    total = next((node for node in E.walk(value) if _SUMS.issubset(E.walk(node))), value)
    terms = _linear(total)
    if not terms or not _SUMS.issubset(terms) or not _SUMS.isdisjoint(E.walk(value, stop=lambda node: node is total)):
        return None
    factors, joined = _in_range([terms[E.ACCUMULATOR], terms[_OTHER_SUM]], conv.x.dtype)
    channels = sum(each.shape[1] for each in inputs)
    x = allocate(conv.x.dtype, put(inputs[0].shape, 1, channels), _CHANNELS_LAST)
    weight = allocate(conv.x.dtype, put(conv.weight.shape, 1, channels), _CHANNELS_LAST)
    steps: list[Step] = []
    for part, source, factor in zip((conv, other), inputs, factors, strict=True):
        span = 1, 0 if part is conv else inputs[0].shape[1], source.shape[1]
        by_filter = domain.remap_value(factor, domain.Mapping(part.weight.shape, ((1, 1), None, None, None), (0,) * 4))
        steps += [Loop(weight.narrow(*span), E.load(part.weight) * by_filter), copy(source, x.narrow(*span))]
    shifted = joined + terms[_ONE] if _ONE in terms else joined
    epilogue = replace(conv.epilogue, value=E.substitute(value, {total: shifted}))
    return [*steps, replace(conv, x=x, weight=weight, epilogue=epilogue, stride=(1, 1), dilation=(1, 1))]


def join_summed_convs(graph: Graph, target: Target) -> None:
    uses, before = Uses(graph), dict[int, list[Step]]()
    for number, conv in enumerate(graph.steps):
        for source, other in uses.private_producers(number, Conv) if isinstance(conv, Conv) else ():
            if isinstance(conv, Conv) and source not in before and (steps := _joined(conv, other, target)):
                *before[number], product = (replace(step, origins=other.origins + conv.origins) for step in steps)
                uses.fuse([source], number, product)
                break
    uses.commit(before)
