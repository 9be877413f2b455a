"""Ops that change a part of a tensor.

Each makes a new version of the tensor's buffer, and stores only the elements that change. `write_in_place` later lets
the versions share their memory, so that a write to a cache costs the same whatever the cache's size.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import torch

from ..ir import domain
from ..ir import expr as E
from ..ir.expr import Expr
from ..ir.size import hint, lowest, surely_le
from ..ir.steps import Inherit, Loop, scatter
from ..ir.view import FLOAT_TYPES, HALF_TYPES, Buffer, View, whole
from .builder import Argument, Builder, with_trailing_axes
from .indexing import checked_index, indexed_place, position
from .registry import lowers, require
from .views import slice_start, wrapped

_SERIAL_POINTS = 2**18  # on the CPU a scatter runs on one thread, so PyTorch's threads win a larger one
_HALF_TERMS = 8  # 16-bit atomics round after each term, so on average an element may get only this many
_COMBINED_BY = {"sum": "add", "amax": "max", "amin": "min"}


def _target(b: Builder, x: View) -> View:
    """`x` in a buffer that a new version may inherit. A slice of a temporary is copied out, to leave the rest."""
    return x if x.distinct == x.numel and (x.covers_buffer or b.is_state(x)) else b.dense(x)


def _new_version(b: Builder, written: View) -> Buffer:
    old = written.buffer
    new = Buffer(old.dtype, old.size)
    b.emit(Inherit(whole(old), whole(new)))
    b.changes[new] = written
    if b.is_state(written):
        b.state_versions.add(new)
    return new


def _stored(b: Builder, source: Argument, shape: Sequence[int]) -> Expr:
    while isinstance(source, View) and source.rank > len(shape):
        source = source.select(0, 0)
    return b.read(source, shape=shape) if isinstance(source, View) else b.read_rounded(source, shape=shape)


def _scatter(b: Builder, x: View, place: Expr, value: Expr, combine: str | None) -> View:
    window, rank = place.attr, len(E.point_strides(place))
    points = replace(window, shape=window.shape[:rank], strides=window.strides[:rank])
    if not b.settings.on_gpu:
        is_worth_it = b.settings.standalone or hint(points.numel) <= _SERIAL_POINTS or b.is_state(x)
        require(is_worth_it, "a large scatter, which PyTorch's threads share")
    elif points.distinct != points.numel and combine in (None, "add"):
        require(not torch.are_deterministic_algorithms_enabled(), "repeated indices must be taken in order")
    if combine:
        few_terms = b.is_state(x) and surely_le(points.numel, _HALF_TERMS * window.distinct)
        require(x.itemsize >= 4 or (x.dtype in HALF_TYPES and (few_terms or combine != "add")), "a narrow type")
    new = _new_version(b, window)
    place = E.load(replace(window, buffer=new), place.args[1:])
    value = E.cast(value, E.compute_type(x.dtype))
    b.emit(Loop(replace(points, buffer=new), scatter(value, place, combine)))
    return replace(x, buffer=new)


@lowers("index_put", "_unsafe_index_put")
def index_put(b: Builder, x: View, indices: list[View | None], values: View, accumulate: bool = False) -> View:
    given = [index for index in indices if index is not None]
    if len(given) == 1 and given[0].dtype == "bool" and values.numel == 1:
        mask = with_trailing_axes(given[0], x.rank - indices.index(given[0]) - given[0].rank)
        value = _stored(b, values, b.shape)
        return b.compute(E.where(b.read(mask, "bool"), b.read(x) + value if accumulate else value, b.read(x)), x)
    x = _target(b, x)
    place = indexed_place(b, x, indices, wrap=True)
    return _scatter(b, x, place, _stored(b, values, place.attr.shape[: -len(given)]), "add" if accumulate else None)


def _write_slices(
    b: Builder, x: View, dim: int, index: View, source: Argument, alpha: float | None, *, wrap: bool
) -> View:
    """With `alpha`, that multiple of the source is added."""
    require(x.rank and (not isinstance(source, View) or source.rank in (0, x.rank)), "a 0-d tensor")
    x = _target(b, x)
    place = indexed_place(b, x, [*[None] * (dim % x.rank), b.reshape(index, (index.numel,))], wrap=wrap)
    value = _stored(b, source, place.attr.shape[:-1])
    return _scatter(b, x, place, value if alpha in (None, 1) else value * alpha, None if alpha is None else "add")


lowers("index_copy")(partial(_write_slices, alpha=None, wrap=False))
lowers("index_fill.int_Scalar", "index_fill.int_Tensor")(partial(_write_slices, alpha=None, wrap=True))
lowers("index_add")(partial(_write_slices, alpha=1, wrap=False))


def _write_elements(b: Builder, x: View, dim: int, index: View, source: Argument, *, combine: str | None) -> View:
    require(x.rank and index.rank == x.rank == getattr(source, "rank", x.rank), "a 0-d tensor")
    x, axis = _target(b, x), dim % x.rank
    place = E.gather(x, index.shape, {axis: checked_index(b, index, x.shape[axis], error=RuntimeError)})
    source = replace(source, shape=index.shape) if isinstance(source, View) else source
    return _scatter(b, x, place, _stored(b, source, index.shape), combine)


lowers("scatter.src", "scatter.value")(partial(_write_elements, combine=None))
lowers("scatter_add")(partial(_write_elements, combine="add"))


@lowers("scatter_reduce.two")
def scatter_reduce(
    b: Builder, x: View, dim: int, index: View, source: View, reduce: str, include_self: bool = True
) -> View:
    require(reduce in _COMBINED_BY and x.dtype != "bool", "no atomics for it")
    if not include_self:
        low, high = (-math.inf, math.inf) if x.dtype in FLOAT_TYPES else E.integer_range(x.dtype)
        x = _write_elements(b, x, dim, index, {"sum": 0, "amax": low, "amin": high}[reduce], combine=None)
    return _write_elements(b, x, dim, index, source, combine=_COMBINED_BY[reduce])


def _differs_only_within(b: Builder, version: Buffer, region: View) -> bool:
    """Whether `version` descends from the region's buffer by changes inside the region."""
    while version is not region.buffer:
        written = b.changes.get(version)
        inside = written and domain.locate(written, region)
        if not written or not inside or min(map(lowest, inside.origin), default=0) < 0:
            return False
        version = written.buffer
    return True


def _assign(b: Builder, x: View, region: View, source: View) -> View:
    """`x` with `source` in place of `region`, which is a view of it."""
    same_place = (source.shape, source.offset) == (region.shape, region.offset) and source.has_strides(region.strides)
    if same_place and _differs_only_within(b, source.buffer, region):  # as after cache[layer].index_copy_(...)
        return replace(x, buffer=source.buffer)
    new = _new_version(b, region)
    b.emit(Loop(replace(region, buffer=new), _stored(b, source, region.shape)))
    return replace(x, buffer=new)


@lowers("slice_scatter")
def slice_scatter(
    b: Builder, x: View, source: View, dim: int = 0, start: int | None = None, end: int | None = None, step: int = 1
) -> View:
    axis = dim % x.rank
    first = slice_start(start, x.shape[axis])
    if step > 1 or b.is_state(x):
        x = _target(b, x)
        return _assign(b, x, x.narrow(axis, first, source.shape[axis], step), source)
    # A temporary is made whole anyway, and in this form it fuses with what makes it and with what reads it.
    at = position(b, axis, 1, -first)
    inserted = E.cast(
        E.gather(source, b.shape, {axis: at}), b.dtype if source.dtype != b.dtype else E.compute_type(b.dtype)
    )
    return b.compute(E.where((at >= 0) & (at < source.shape[axis]), inserted, b.read(x)), x)


@lowers("select_scatter")
def select_scatter(b: Builder, x: View, source: View, dim: int, index: int) -> View:
    axis = dim % x.rank
    if b.is_state(x):
        x = _target(b, x)
        return _assign(b, x, x.select(axis, wrapped(index, x.shape[axis])), source)
    here = E.apply("eq", position(b, axis), wrapped(index, x.shape[axis]))
    return b.compute(E.where(here, b.read(source.unsqueeze(axis)), b.read(x)), x)
