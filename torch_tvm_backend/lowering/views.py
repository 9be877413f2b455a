"""Ops that view a tensor with other sizes and strides. An axis of size 1 gets the stride that PyTorch gives it."""

from __future__ import annotations

import itertools
from dataclasses import replace
from typing import Any

from ..ir.size import largest, smallest
from ..ir.view import View, put
from .builder import Builder
from .registry import lowers
from .sizes import shape_of


def wrapped(index: int, size: int) -> int:
    return index + size if index < 0 else index


@lowers("alias", "detach")
def alias(b: Builder, x: View) -> View:
    return x


@lowers("permute")
def permute(b: Builder, x: View, axes: list[int]) -> View:
    return x.permute(*(axis % x.rank for axis in axes))


@lowers("transpose.int", "t")
def transpose(b: Builder, x: View, first: int = 0, second: int = -1) -> View:
    swaps = {first % x.rank: second % x.rank, second % x.rank: first % x.rank} if x.rank else {}
    return x.permute(*(swaps.get(axis, axis) for axis in range(x.rank)))


@lowers("unsqueeze")
def unsqueeze(b: Builder, x: View, dim: int) -> View:
    axis = dim % (x.rank + 1)
    view = x.unsqueeze(axis)
    return replace(view, strides=put(view.strides, axis, x.shape[axis] * x.strides[axis] if axis < x.rank else 1))


@lowers("squeeze", "squeeze.dim", "squeeze.dims")
def squeeze(b: Builder, x: View, dim: Any = None) -> View:
    named = range(x.rank) if dim is None else dim if isinstance(dim, list) else [dim]
    dropped = {axis % x.rank for axis in named if x.rank and x.shape[axis] == 1}
    return x.permute(*(axis for axis in range(x.rank) if axis not in dropped))


@lowers("expand")
def expand(b: Builder, x: View, *_: Any, **__: Any) -> View:
    shape, strides = b.shape, list(x.expand(b.shape).strides)
    for axis in reversed(range(len(shape)) if x.rank else ()):
        own = axis + x.rank - len(shape)
        if shape[axis] == 1:
            strides[axis] = x.strides[own] if own >= 0 else shape[axis + 1] * strides[axis + 1]
    return replace(x, shape=shape, strides=tuple(strides))


@lowers("select.int")
def select(b: Builder, x: View, dim: int, index: int) -> View:
    return x.select(dim % x.rank, wrapped(index, x.shape[dim]))


def slice_start(start: int | None, size: int) -> int:
    return smallest(largest(wrapped(start or 0, size), 0), size)


@lowers("slice.Tensor")
def slice_(b: Builder, x: View, dim: int = 0, start: int | None = None, end: int | None = None, step: int = 1) -> View:
    return x.narrow(dim % x.rank, slice_start(start, x.shape[dim]), b.shape[dim], step)


@lowers("split.Tensor", "split_with_sizes", "unsafe_split.Tensor", "unsafe_split_with_sizes")
def split(b: Builder, x: View, _: Any, dim: int = 0) -> list[View]:
    lengths = [shape_of(meta)[dim] for meta in b.meta]
    starts = itertools.accumulate(lengths, initial=0)
    return [x.narrow(dim % x.rank, start, length) for start, length in zip(starts, lengths, strict=False)]


@lowers("unbind.int")
def unbind(b: Builder, x: View, dim: int = 0) -> list[View]:
    return [x.select(dim % x.rank, index) for index in range(x.shape[dim])]


@lowers("diagonal")
def diagonal(b: Builder, x: View, offset: int = 0, dim1: int = 0, dim2: int = 1) -> View:
    rest = x.permute(*(axis for axis in range(x.rank) if axis not in (dim1 % x.rank, dim2 % x.rank)))
    start = x.offset + (offset * x.strides[dim2] if offset >= 0 else -offset * x.strides[dim1])
    return View(x.buffer, b.shape, (*rest.strides, x.strides[dim1] + x.strides[dim2]), start)


@lowers("unfold")
def unfold(b: Builder, x: View, dim: int, size: int, step: int) -> View:
    strides = (*put(x.strides, dim % x.rank, x.strides[dim] * step), x.strides[dim]) if x.rank else (1,)
    return replace(x, shape=b.shape, strides=strides)
