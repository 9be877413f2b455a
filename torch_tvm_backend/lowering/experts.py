"""The ops of a mixture of experts: grouped products, and the histogram that sizes their groups."""

from __future__ import annotations

from ..ir import expr as E
from ..ir.size import highest
from ..ir.steps import Loop
from ..ir.view import FLOAT_TYPES, HALF_TYPES, View, allocate
from ..ops.grouped_matmul import GroupedGradient, GroupedMatmul
from .builder import Builder
from .registry import lowers, require

_MAX_COMPARISONS = 2**27  # of elements with bins
_MAX_EXACT = 2**24  # float32 holds every integer up to this


def _grouped(b: Builder, x: View, weight: View, ends: View, value: E.Expr) -> View:
    require(x.dtype == weight.dtype == b.dtype and b.dtype in FLOAT_TYPES, "integer or mixed operands")
    require(isinstance(weight.shape[0], int), "a number of groups that varies")
    out = allocate(b.dtype, b.shape)
    b.emit(GroupedMatmul(x, weight, ends, Loop(out, value)))
    return out


def _gradient(b: Builder, x: View, y: View, ends: View) -> View:
    require(x.dtype == y.dtype == b.dtype and b.dtype in HALF_TYPES, "operands that are mixed, or not of 16 bits")
    require(all(isinstance(n, int) for n in b.shape), "a result whose size varies")
    is_aligned = all(view.rows_are_aligned() and view.shape[1] % 8 == 0 for view in (x, y))
    require(is_aligned, "groups along the sum, in another layout than a gradient's")
    out = allocate(b.dtype, b.shape)
    b.emit(GroupedGradient(x, y, ends, Loop(out, E.ACCUMULATOR)))
    return out


@lowers("_grouped_mm")
def grouped_mm(
    b: Builder, x: View, weight: View, offs: View | None = None, bias: View | None = None, out_dtype: object = None
) -> View:
    """PyTorch leaves the rows beyond the last offset undefined."""
    require(offs and not bias and x.rank == 2, "groups that are no runs of rows")
    assert offs is not None
    if weight.rank == 2:
        return _gradient(b, x.permute(1, 0), weight, offs)
    return _grouped(b, x, weight, offs, E.ACCUMULATOR)


@lowers("transformers::grouped_mm_fallback")
def grouped_mm_with_zeros(b: Builder, x: View, weight: View, offs: View) -> View:
    """What transformers calls in other types than bfloat16. The rows beyond the last offset are 0."""
    end = b.read(offs.select(0, offs.shape[0] - 1), "int64")
    return _grouped(b, x, weight, offs, E.where(E.position(0, 2, dtype="int64") < end, E.ACCUMULATOR, 0))


@lowers("histc")
def histogram(b: Builder, x: View, bins: int = 100, min: float = 0, max: float = 0) -> View:
    """Each bin counts its own elements, which takes no atomics and gives the same sums every time."""
    require(x.dtype in ("float32", "int32", "int64"), "a narrow type")
    require(all(isinstance(n, int) for n in (bins, min, max)) and min < max, "a range that is not given in integers")
    require(min >= -_MAX_EXACT and max <= _MAX_EXACT, "a range whose ends float32 would round")
    require(highest(x.numel) * bins <= _MAX_COMPARISONS and highest(x.numel) <= _MAX_EXACT, "too many elements or bins")
    shape = (bins, *x.shape)
    value = b.read(x, "float32" if x.dtype == "float32" else "int64", shape)
    inside = (value >= min) & (value <= max)
    place = E.cast(E.where(inside, value - min, 0) * bins / (max - min), "int32")
    found = inside & E.apply("eq", E.apply("min", place, bins - 1), E.position(0, len(shape)))
    counts = E.reduce("sum", E.cast(found, "int32"))
    return b.reshape(b.reduce(counts, x.expand(shape), range(1, len(shape)), b.dtype), b.shape)
