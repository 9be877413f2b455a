"""Ops that reshape, copy, join or create tensors."""

from __future__ import annotations

import math
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from ..compat import torch_internals
from ..ir import expr as E
from ..ir.size import highest
from ..ir.steps import Loop
from ..ir.view import FLOAT_TYPES, HALF_TYPES, View, allocate
from .builder import Argument, Builder
from .registry import lowers, require


@lowers("view", "_unsafe_view", "_reshape_alias")
def reshape(b: Builder, x: View, *_: Any) -> View:
    return b.regrouped.get((x, b.shape)) or b.reshape(x, b.shape)


@lowers("clone", "_to_copy", "lift_fresh_copy", "prims::convert_element_type")
def convert(b: Builder, x: View, *_: Any, **__: Any) -> View:
    out = b.compute(b.read(x) if b.dtype in FLOAT_TYPES else b.read_rounded(x), x)
    if out.dtype == "int64" and x.dtype in ("int16", "int32") and x.shape == out.shape:
        b.widened[out] = x
    return out


@lowers("copy")
def overwrite(b: Builder, _: View, source: View, non_blocking: bool = False) -> View:
    return convert(b, source)


def _rejoined(pieces: list[View], axis: int) -> list[View]:
    """Consecutive slices of one tensor as one piece, whose copy fusion can remove."""
    first, length = pieces[0], 0
    for piece in pieces:
        if not first.strides[axis] or piece != first.narrow(axis, length, piece.shape[axis]):
            return []
        length += piece.shape[axis]
    return [first.narrow(axis, 0, length)]


@lowers("cat")
def cat(b: Builder, pieces: list[View], dim: int = 0) -> View:
    axis = dim % len(b.shape)
    out = allocate(b.dtype, b.shape, b.order_like(pieces, b.shape))
    pieces = _rejoined(pieces, axis) or pieces
    # A list that grew by one piece (as in DenseNet) extends the earlier result, which can then live inside this one.
    earlier = b.concatenations.get((axis, tuple(pieces[:-1])))
    b.concatenations[axis, tuple(pieces)] = out
    start = 0
    for piece in [earlier, pieces[-1]] if earlier and earlier.dtype == b.dtype else pieces:
        b.emit(Loop(out.narrow(axis, start, piece.shape[axis]), b.read(piece, shape=piece.shape)))
        start += piece.shape[axis]
    return out


@lowers("stack")
def stack(b: Builder, pieces: list[View], dim: int = 0) -> View:
    return cat(b, [piece.unsqueeze(dim % len(b.shape)) for piece in pieces], dim)


@lowers("repeat")
def repeat(b: Builder, x: View, repeats: list[int]) -> View:
    x = x.expand((1,) * (len(repeats) - x.rank) + x.shape)
    shape = tuple(n for pair in zip(repeats, x.shape, strict=True) for n in pair)
    tiled = replace(x, shape=shape, strides=tuple(t for stride in x.strides for t in (0, stride)))
    return b.reshape(b.compute(E.load(tiled), shape=shape), b.shape)


@lowers("pixel_shuffle")
def pixel_shuffle(b: Builder, x: View, factor: int) -> View:
    require(x.rank == 4, "not a batch of images")
    images, channels, height, width = b.shape
    blocks = x.split(1, channels, factor, factor).permute(0, 1, 4, 2, 5, 3)
    out = allocate(b.dtype, (images, channels, height, width), b.order_like([x], b.shape))
    b.emit(Loop(out.split(3, x.shape[3], factor).split(2, x.shape[2], factor), E.load(blocks)))
    return out


def _filled(b: Builder, value: Argument, *sources: object) -> View:
    return b.compute(b.read_rounded(value), *sources)


def _constant(value: int, b: Builder, *args: Any, **_: Any) -> View:
    return _filled(b, value, *args[:1])


lowers("zeros", "zeros_like", "new_zeros", "_efficientzerotensor")(partial(_constant, 0))
lowers("ones", "ones_like", "new_ones")(partial(_constant, 1))


@lowers("empty.memory_format", "empty_like", "new_empty", "empty_strided", "new_empty_strided")
def empty(b: Builder, *args: Any, **_: Any) -> View:
    """Under deterministic algorithms eager marks uninitialized memory with NaN, or with the largest integer."""
    dtype = b.result.dtype
    if not (torch.are_deterministic_algorithms_enabled() and torch_internals.fills_empty_tensors()):
        return _filled(b, 0, *args[:1])
    mark = math.nan if dtype.is_floating_point else True if dtype == torch.bool else torch.iinfo(dtype).max
    return _filled(b, mark, *args[:1])


@lowers("full", "full_like", "new_full", "scalar_tensor", "fill.Scalar", "fill.Tensor")
def full(b: Builder, *args: Any, **_: Any) -> View:
    return _filled(b, args[-1], *args[:-1])


@lowers("eye", "eye.m")
def eye(b: Builder, *_: Any, **__: Any) -> View:
    return b.compute(E.apply("eq", E.position(0, 2), E.position(1, 2)))


@lowers("arange", "arange.start", "arange.start_step")
def arange(b: Builder, *bounds: float, **_: Any) -> View:
    start, step = bounds[0] if len(bounds) > 1 else 0, bounds[2] if len(bounds) > 2 else 1
    require(not start % 1 and not step % 1, "a fractional start or step")
    require(b.dtype not in HALF_TYPES, "a 16-bit range")
    first, stride = (int(each) if isinstance(each, float) else each for each in (start, step))
    narrow = highest(abs(first) + abs(stride) * b.shape[0]) < 2**31
    return b.compute(E.index([stride], first, "int32" if narrow else "int64"))
