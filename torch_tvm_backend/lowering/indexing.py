"""Ops that read at computed positions: lookups, padding, flips, masks by position."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from ..ir import domain
from ..ir import expr as E
from ..ir.expr import Expr
from ..ir.size import hint
from ..ir.steps import Call, Loop
from ..ir.view import View, allocate
from .builder import Builder, with_trailing_axes
from .registry import lowers, require

INDEX_CHECK = "check_indices"  # the one call that an exported module can make itself
_INDEX_TYPES = ("int32", "int64")
ZERO_DIVISOR, BAD_OFFSETS = (
    "an integer is divided by zero",
    "embedding_bag's offsets must start at 0 and never decrease",
)
# What an exported module raises for a condition that fails. The first is for any message that is not listed.
FAILURES = {
    "one of the model's assertions fails on these inputs": AssertionError,
    ZERO_DIVISOR: ValueError,
    BAD_OFFSETS: ValueError,
}


def _raise_if_outside(indices: torch.Tensor, low: int, size: int, error: type[Exception]) -> None:
    smallest, largest = map(int, torch.aminmax(indices))
    if smallest < low or largest >= size:
        raise error(f"index out of range: {smallest if smallest < low else largest} is out of bounds for size {size}")


def checked_index(
    b: Builder, indices: View, size: int, *, wrap: bool = False, error: type[Exception] | None = IndexError
) -> Expr:
    """`indices` already has the loop's shape. With `wrap`, negative ones count from the end."""
    require(indices.dtype in _INDEX_TYPES, "a mask as an index")
    value = E.cast(E.load(indices), "int64")
    if wrap:
        value = E.where(value < 0, value + size, value)
    if error is None:
        return value
    if not b.settings.on_gpu:
        arguments = indices.without_repeats(), -size if wrap else 0, size, error
        b.emit(Call(INDEX_CHECK, _raise_if_outside, arguments, (), pure=False))
    return E.checked(value, size)


def check_on_cpu(b: Builder, index: Expr, shape: Sequence[int]) -> None:
    """For a `checked` index that is computed and never stored. Only its extremes are."""
    if b.settings.on_gpu:
        return
    axes, ends = E.varying_axes(index), allocate("int64", (2,))
    for number, end in enumerate(("amin", "amax")):
        loop = Loop(View(ends.buffer, tuple(shape), (0,) * len(shape), number), index.args[0], tuple(sorted(axes)))
        loop = domain.permute(loop, *loop.reduced)
        b.emit(replace(loop, value=E.reduce(end, loop.value)) if axes else loop)
    b.emit(Call(INDEX_CHECK, _raise_if_outside, (ends, 0, index.attr, IndexError), (), pure=False))


def check_truth(b: Builder, condition: View, message: str = "") -> None:
    """An assertion fails as an index does: on the CPU with an error, and on a GPU on the device.

    On a GPU the call only keeps both loops alive and apart, and export drops it. Its lower bound is the
    failure's place in FAILURES, from 1.
    """
    code = list(FAILURES).index(message) + 1 if message in FAILURES else 1
    truth = E.cast(b.read(condition, "bool", condition.shape), "int32")
    checks = [holds := b.compute(truth * code, dtype="int32", shape=condition.shape)]
    if b.settings.on_gpu:
        checks.append(b.compute(E.checked(code - E.load(holds), 1), dtype="int32", shape=holds.shape))
    for each in checks:
        b.emit(Call(INDEX_CHECK, _raise_if_outside, (each, code, code + 1, AssertionError), (), pure=False))


def indexed_place(b: Builder, x: View, indices: Sequence[View | None], **how: Any) -> Expr:
    """x[indices] as a load, over the shape that advanced indexing gives."""
    given = {axis: index for axis, index in enumerate(indices) if index is not None}
    require(all(index.dtype in _INDEX_TYPES for index in given.values()), "a mask as an index")
    axes, rest = list(given), [axis for axis in range(x.rank) if axis not in given]
    aligned = itertools.zip_longest(*(reversed(index.shape) for index in given.values()), fillvalue=1)
    common = tuple(max(sizes, key=hint) for sizes in aligned)[::-1]
    first = axes[0] if axes[-1] - axes[0] == len(axes) - 1 else 0  # where the indices' axes go in the result
    shape, strides = [x.shape[axis] for axis in rest], [x.strides[axis] for axis in rest]
    shape[first:first], strides[first:first] = common, [0] * len(common)
    expressions = []
    for axis, index in given.items():
        index = with_trailing_axes(index, len(rest) - first)
        expressions.append(checked_index(b, index.expand(shape), x.shape[axis], **how))
    indexed = x.permute(*axes)
    return E.load(View(x.buffer, (*shape, *indexed.shape), (*strides, *indexed.strides), x.offset), expressions)


def _lookup(b: Builder, x: View, indices: Sequence[View | None], **how: Any) -> View:
    return b.compute(indexed_place(b, x, indices, **how), x)


lowers("index.Tensor")(partial(_lookup, wrap=True))
lowers("_unsafe_index.Tensor")(partial(_lookup, wrap=True, error=None))


@lowers("embedding")
def embedding(b: Builder, table: View, indices: View, *_: Any, **__: Any) -> View:
    return _lookup(b, table, [indices])


@lowers("index_select")
def index_select(b: Builder, x: View, dim: int, index: View) -> View:
    require(x.rank, "a 0-d tensor")
    return _lookup(b, x, [*[None] * (dim % x.rank), b.reshape(index, (index.numel,))])


@lowers("gather")
def gather(b: Builder, x: View, dim: int, index: View, sparse_grad: bool = False) -> View:
    require(x.rank and index.rank, "a 0-d tensor")
    axis = dim % x.rank
    return b.compute(E.gather(x, b.shape, {axis: checked_index(b, index, x.shape[axis], error=RuntimeError)}), index)


def position(b: Builder, axis: int, step: int = 1, offset: int = 0) -> Expr:
    require(b.shape[axis] < 2**30, "an axis too long for 32-bit positions")
    return E.position(axis, len(b.shape), step, offset)


def _padded(b: Builder, padding: Sequence[int]) -> dict[int, Expr]:
    """For each padded axis, the position in the input."""
    pairs = zip(reversed(range(len(b.shape))), padding[::2], padding[1::2], strict=False)
    return {axis: position(b, axis, 1, -before) for axis, before, after in pairs if before or after}


@lowers("constant_pad_nd")
def constant_pad(b: Builder, x: View, padding: list[int], value: float = 0) -> View:
    return b.compute(E.gather(x, b.shape, _padded(b, padding), b.read_rounded(value).attr), x)


@lowers("replication_pad1d", "replication_pad2d", "replication_pad3d")
def replication_pad(b: Builder, x: View, padding: list[int]) -> View:
    indices = {axis: E.clamp(at, 0, x.shape[axis] - 1) for axis, at in _padded(b, padding).items()}
    return b.compute(E.gather(x, b.shape, indices), x)


@lowers("reflection_pad1d", "reflection_pad2d", "reflection_pad3d")
def reflection_pad(b: Builder, x: View, padding: list[int]) -> View:
    mirrored = {axis: E.apply("max", at, -at) for axis, at in _padded(b, padding).items()}
    indices = {axis: E.apply("min", at, 2 * (x.shape[axis] - 1) - at) for axis, at in mirrored.items()}
    return b.compute(E.gather(x, b.shape, indices), x)


@lowers("flip")
def flip(b: Builder, x: View, dims: list[int]) -> View:
    require(x.rank, "a 0-d tensor")
    return b.compute(E.gather(x, b.shape, {d % x.rank: position(b, d % x.rank, -1, x.shape[d] - 1) for d in dims}), x)


@lowers("roll")
def roll(b: Builder, x: View, shifts: list[int], dims: Sequence[int] = ()) -> View:
    axes = [dim % max(x.rank, 1) for dim in dims]
    require(axes and x.rank and len(set(axes)) == len(axes), "a flat or repeated roll")
    moved = {axis: position(b, axis, 1, -(shift % x.shape[axis])) for axis, shift in zip(axes, shifts, strict=True)}
    return b.compute(E.gather(x, b.shape, {d: E.where(at < 0, at + x.shape[d], at) for d, at in moved.items()}), x)


def _triangle(upper: bool, b: Builder, x: View, diagonal: int = 0) -> View:
    above = position(b, x.rank - 1) - position(b, x.rank - 2)
    bound = b.read(diagonal, "int32")
    return b.compute(E.where(above >= bound if upper else above <= bound, b.read(x), 0), x)


lowers("triu")(partial(_triangle, True))
lowers("tril")(partial(_triangle, False))
