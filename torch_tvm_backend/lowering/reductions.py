"""Reductions along axes, softmax, and sorting."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

from ..ir import expr as E
from ..ir.dtypes import FP8_TYPES
from ..ir.expr import Expr
from ..ir.size import highest
from ..ir.view import FLOAT_TYPES, View, allocate, dense_strides
from ..ops.loop.stages import fits_one_loop
from ..ops.sort import Sort
from .builder import Builder
from .partial_sums import SplitReduction
from .registry import lowers, require

Dims = int | Sequence[int] | None


def axes_of(x: View, dim: Dims) -> list[int]:
    dims = [dim] if isinstance(dim, int) else dim or range(x.rank)
    return sorted({d % x.rank for d in dims}) if x.rank else []


def mean(value: Expr, x: View, axes: Sequence[int], correction: float = 0) -> Expr:
    count = math.prod(x.shape[axis] for axis in axes) - (correction if correction % 1 else int(correction))
    return E.reduce("sum", value) / max(0, count)


def _finish(b: Builder, value: Expr, x: View, axes: Sequence[int]) -> View:
    return b.reshape(b.reduce(value, x, axes, b.dtype), b.shape)


def _reduction(op: str, b: Builder, x: View, dim: Dims = None, keepdim: bool = False, dtype: Any = None) -> View:
    require(b.dtype != "bool" or op in ("amax", "amin"), "a sum or product of booleans")
    value, axes = b.read(x, shape=x.shape), axes_of(x, dim)
    if op in ("amax", "amin") and not fits_one_loop(x.shape, axes):  # as for the scale of a whole tensor
        split = SplitReduction(x, axes)
        x, axes = b.reduce(E.reduce(op, split.over(value)), split.x, split.inner, b.dtype), split.outer
        value = E.load(x)
    return _finish(b, E.reduce(op, value), x, axes)


lowers("sum", "sum.dim_IntList")(partial(_reduction, "sum"))
lowers("prod", "prod.dim_int")(partial(_reduction, "prod"))
lowers("amax", "max")(partial(_reduction, "amax"))
lowers("amin", "min")(partial(_reduction, "amin"))


def _arg_reduction(op: str, b: Builder, x: View, dim: int | None = None, keepdim: bool = False) -> View:
    """Where the largest or smallest value first occurs. NaN beats every number."""
    axes, value = axes_of(x, dim), b.read_rounded(x, x.dtype, x.shape)
    lengths = [size if axis in axes else 1 for axis, size in enumerate(x.shape)]
    require(highest(math.prod(lengths)) < 2**31, "too many elements for 32-bit positions")
    steps = [stride if size != 1 else 0 for size, stride in zip(lengths, dense_strides(lengths), strict=True)]
    found = E.apply("eq", value, E.reduce(op, value)) | E.apply("ne", value, value)
    first = E.reduce("amin", E.where(found, E.index(steps), math.prod(lengths) - 1))
    return b.reshape(b.reduce(first, x, axes, "int64"), b.shape)


def _with_indices(op: str, b: Builder, x: View, dim: int, keepdim: bool = False) -> tuple[View, View]:
    return _reduction(op, b, x, dim), _arg_reduction(op, b, x, dim)


lowers("argmax")(partial(_arg_reduction, "amax"))
lowers("argmin")(partial(_arg_reduction, "amin"))
lowers("max.dim")(partial(_with_indices, "amax"))
lowers("min.dim")(partial(_with_indices, "amin"))


def _any_or_all(op: str, b: Builder, x: View, dim: Dims = None, keepdim: bool = False) -> View:
    require(dim not in ([], ()), "an empty list of axes")
    return _finish(b, E.reduce(op, b.read(x, "bool", x.shape)), x, axes_of(x, dim))


lowers("any", "any.dim", "any.dims")(partial(_any_or_all, "amax"))
lowers("all", "all.dim", "all.dims")(partial(_any_or_all, "amin"))


@lowers("mean", "mean.dim")
def average(b: Builder, x: View, dim: Dims = None, keepdim: bool = False, dtype: Any = None) -> View:
    axes = axes_of(x, dim)
    return _finish(b, mean(b.read(x, "float32", x.shape), x, axes), x, axes)


def variance(x: View, axes: Sequence[int], correction: float = 0) -> Expr:
    centred = E.load(x) - mean(E.load(x), x, axes)
    return mean(centred * centred, x, axes, correction)


def _var_or_std(
    root: bool, b: Builder, x: View, dim: Dims = None, correction: float | None = None, keepdim: bool = False
) -> View:
    axes = axes_of(x, dim)
    value = variance(x, axes, 1 if correction is None else correction)
    return _finish(b, E.apply("sqrt", value) if root else value, x, axes)


lowers("var.correction")(partial(_var_or_std, False))
lowers("std.correction")(partial(_var_or_std, True))


@lowers("var_mean.correction")
def variance_and_mean(b: Builder, x: View, dim: Dims = None, **kwargs: Any) -> tuple[View, View]:
    return _var_or_std(False, b, x, dim, **kwargs), average(b, x, dim)


@lowers("linalg_vector_norm")
def vector_norm(
    b: Builder, x: View, ord: float = 2, dim: Dims = None, keepdim: bool = False, dtype: Any = None
) -> View:
    require(ord in (1, 2), "an order other than 1 or 2")
    value = b.read(x, "float32", x.shape)
    total = E.apply("sqrt", E.reduce("sum", value * value)) if ord == 2 else E.reduce("sum", E.apply("abs", value))
    return _finish(b, total, x, axes_of(x, dim))


def _softmax(kind: str, b: Builder, x: View, dim: int, *_: Any, **__: Any) -> View:
    require(x.dtype in FLOAT_TYPES, "an integer operand")
    value = b.read(x, "float32")
    row_max = E.reduce("amax", value)
    power = E.apply("exp", value - row_max)
    total = E.reduce("sum", power)
    result = value - row_max - E.apply("log", total) if kind == "log" else power * (1.0 / total)
    if kind == "safe":
        result = E.where(E.apply("eq", row_max, -math.inf), 0, result)
    return b.reduce(result, x, axes_of(x, dim), b.dtype, whole=True)


lowers("_softmax")(partial(_softmax, "plain"))
lowers("_safe_softmax")(partial(_softmax, "safe"))
lowers("_log_softmax")(partial(_softmax, "log"))


@lowers("logsumexp")
def logsumexp(b: Builder, x: View, dim: Dims, keepdim: bool = False) -> View:
    value = b.read(x, "float32", x.shape)
    top = E.reduce("amax", value)
    shift = E.where(E.apply("eq", E.apply("abs", top), math.inf), 0, top)  # inf - inf would be NaN
    return _finish(b, E.apply("log", E.reduce("sum", E.apply("exp", value - shift))) + shift, x, axes_of(x, dim))


def _sorted(b: Builder, x: View, dim: int, descending: bool, stable: bool) -> tuple[View, ...]:
    require(x.rank and x.dtype not in ("bool", *FP8_TYPES), "a 0-d, boolean or float8 tensor")
    axis = dim % x.rank
    order = [*(d for d in range(x.rank) if d != axis), axis]
    rows = x.numel // x.shape[axis]
    results = [allocate(dtype, b.shape, order) for dtype in (x.dtype, "int64")]
    values, indices = (b.reshape(result.permute(*order), (rows, b.shape[axis])) for result in results)
    b.emit(Sort(b.reshape(x.permute(*order), (rows, x.shape[axis])), values, indices, descending, stable))
    return tuple(results)


@lowers("sort", "sort.stable")
def sort(b: Builder, x: View, dim: int = -1, descending: bool = False, stable: bool | None = False) -> tuple[View, ...]:
    return _sorted(b, x, dim, descending, bool(stable))


@lowers("topk")
def topk(b: Builder, x: View, k: int, dim: int = -1, largest: bool = True, sorted: bool = True) -> tuple[View, ...]:
    return _sorted(b, x, dim, largest, False)
