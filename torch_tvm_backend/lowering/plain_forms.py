"""For export: ordinary ops that have neither a rule that is worth using nor a decomposition of PyTorch's."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ..ir import expr as E
from ..ir.size import surely_le
from ..ir.view import FLOAT_TYPES, View, dense_strides
from .builder import Argument, Builder
from .indexing import BAD_OFFSETS, ZERO_DIVISOR, check_truth
from .pointwise import rounds_down
from .registry import decomposes, lowers_plainly, require
from .sizes import size_of, strides_of

aten = torch.ops.aten


def _integer_division(kind: str, b: Builder, x: Argument, y: Argument, rounding_mode: str = "floor") -> View:
    """The hardware would trap on a divisor of 0, and on the smallest integer over -1."""
    require(b.dtype not in FLOAT_TYPES, "floats")
    above, below = b.read(x), b.read(y)
    if isinstance(y, View):
        divisors = y.without_repeats()
        check_truth(
            b,
            b.compute(E.apply("ne", b.read(divisors, shape=divisors.shape), 0), dtype="bool", shape=divisors.shape),
            ZERO_DIVISOR,
        )
    elif not (surely_le(1, below.attr) or surely_le(below.attr, -1)):
        check_truth(b, b.compute(E.apply("ne", below, 0), dtype="bool", shape=()), ZERO_DIVISOR)
    negates = E.apply("eq", below, -1) & (below < 0)
    safe = E.where(E.apply("eq", below, 0) | negates, 1, below)
    quotient, rest = E.where(negates, -above, E.apply("div", above, safe)), E.apply("rem", above, safe)
    if rounding_mode == "floor":
        down = rounds_down(rest, safe)
        quotient, rest = quotient - E.cast(down, b.dtype), E.where(down, rest + safe, rest)
    return b.compute(quotient if kind == "div" else rest, x, y)


lowers_plainly("floor_divide", "div.Tensor_mode", "div.Scalar_mode")(partial(_integer_division, "div"))
lowers_plainly("remainder.Tensor", "remainder.Scalar")(partial(_integer_division, "rem"))
lowers_plainly("fmod.Tensor", "fmod.Scalar")(partial(_integer_division, "rem", rounding_mode="trunc"))


@lowers_plainly("as_strided")
def as_strided(b: Builder, x: View, shape: Sequence[int], strides: Sequence[int], offset: int | None = None) -> View:
    """It addresses eager's storage, of which we have only the tensor's own part."""
    given = b.operands[0]
    x, start = b.with_strides(x, strides_of(given)), 0 if offset is None else offset - size_of(given.storage_offset())
    end = start + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True)) + 1
    is_within = x.has_strides(dense_strides(x.shape, x.order())) and surely_le(0, start) and surely_le(end, x.numel)
    require(is_within, "elements outside the tensor")
    return View(x.buffer, tuple(shape), tuple(strides), x.offset + start)


@lowers_plainly("signbit", "prims::signbit")
def signbit(b: Builder, x: View) -> View:
    """A NaN counts as positive."""
    value = b.read_rounded(x, "float32")
    return b.compute((value < 0) | (1.0 / value < 0), x)


decomposes("sign", "sgn")(lambda x: (x > 0).to(x.dtype) - (x < 0).to(x.dtype))
decomposes("fmax")(lambda x, y: torch.where(y.isnan() | (x > y), x, y))
decomposes("fmin")(lambda x, y: torch.where(y.isnan() | (x < y), x, y))


@decomposes("hypot")
def hypot(x: Tensor, y: Tensor) -> Tensor:
    """The squares themselves could overflow."""
    sides = x.float().abs(), y.float().abs()
    long, short = torch.maximum(*sides), torch.minimum(*sides)
    length = long * (1 + (short / long).masked_fill(long == 0, 0).square()).sqrt()
    return length.masked_fill(x.isinf() | y.isinf(), math.inf).to(torch.result_type(x, y))


@decomposes("mm", "bmm")
def integer_product(x: Tensor, y: Tensor) -> Tensor:
    require(not x.is_floating_point(), "floats")
    return (x.unsqueeze(-1) * y.unsqueeze(-3)).sum(-2).to(x.dtype)


@decomposes("_trilinear")
def trilinear(*args: Any) -> Tensor:
    """That of `nn.Bilinear`: three tensors, the axes that each lacks, and the axes of the sum."""
    factors, lacking, summed = list(args[:3]), args[3:6], args[6]
    rank = factors[0].dim() + len(lacking[0])
    for number, axes in enumerate(lacking):
        for axis in sorted(axis % rank for axis in axes):
            factors[number] = factors[number].unsqueeze(axis).float()
    product = factors[0] * factors[1] * factors[2]
    return (product.sum(summed) if summed else product).to(args[0].dtype)


@decomposes("_cdist_forward")
def distances(x: Tensor, y: Tensor, p: float, compute_mode: int | None) -> Tensor:
    return torch.linalg.vector_norm(x.unsqueeze(-2) - y.unsqueeze(-3), p, -1)


@decomposes("searchsorted.Tensor")
def searchsorted(
    rows: Tensor,
    x: Tensor,
    *,
    out_int32: bool = False,
    right: bool = False,
    side: str | None = None,
    sorter: Any = None,
) -> Tensor:
    """It counts the smaller elements, for which their order does not matter. NaN is the largest."""
    rows, x = rows.unsqueeze(-2) if rows.dim() > 1 else rows, x.unsqueeze(-1)
    beyond = rows > x if right or side == "right" else rows >= x
    return (x.isnan() | ~(beyond | rows.isnan())).sum(-1, dtype=torch.int32 if out_int32 else torch.int64)


@decomposes("masked_scatter")
def masked_scatter(x: Tensor, mask: Tensor, source: Tensor) -> Tensor:
    x, mask = torch.broadcast_tensors(x, mask)
    places = (mask.flatten().cumsum(0) - 1).clamp(min=0)
    return torch.where(mask, source.flatten().index_select(0, places).view(x.shape), x)


@decomposes("kthvalue")
def kthvalue(x: Tensor, k: int, dim: int = -1, keepdim: bool = False) -> list[Tensor]:
    return [each.narrow(dim, k - 1, 1) if keepdim else each.select(dim, k - 1) for each in x.sort(dim=dim, stable=True)]


@decomposes("median.dim")
def median(x: Tensor, dim: int, keepdim: bool = False) -> list[Tensor]:
    """With a NaN it is the first NaN, which is also what `max` gives."""
    has_nan, middle = x.isnan().any(dim, keepdim), kthvalue(x, (x.shape[dim] + 1) // 2, dim, keepdim)
    return [torch.where(has_nan, *pair) for pair in zip(x.max(dim, keepdim), middle, strict=True)]


decomposes("median")(lambda x: median(x.flatten(), 0)[0])


def _in_32_bits(op: Any, x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    """For a scatter that adds, since atomics take no narrower type."""
    require(x.itemsize < 4, "a wide type")
    wide = torch.float32 if x.is_floating_point() else torch.int32
    place = 1 if op is aten.index_put else 2
    return op(x.to(wide), *args[:place], args[place].to(wide), *args[place + 1 :], **kwargs).to(x.dtype)


for _name in ("index_put", "index_add", "scatter_add"):
    decomposes(_name)(partial(_in_32_bits, getattr(aten, _name)))


@decomposes("scatter_reduce.two")
def scatter_reduce(x: Tensor, dim: int, index: Tensor, source: Tensor, reduce: str, include_self: bool = True) -> Any:
    require(reduce == "sum" or (reduce == "mean" and x.is_floating_point()), "only sums have atomics")
    total = (x if include_self else x.scatter(dim, index, 0)).scatter_add(dim, index, source)
    if reduce == "sum":
        return total
    counts = torch.full_like(x, include_self, dtype=torch.int32)
    return total / counts.scatter_add(dim, index, torch.ones_like(index, dtype=torch.int32)).clamp(min=1)


@decomposes("_embedding_bag", "_embedding_bag_forward_only")
def embedding_bag(
    table: Tensor,
    indices: Tensor,
    offsets: Tensor,
    scale_grad_by_freq: bool = False,
    mode: int = 0,
    sparse: bool = False,
    per_sample_weights: Tensor | None = None,
    include_last_offset: bool = False,
    padding_idx: int = -1,
) -> tuple[Tensor, None, None, None]:
    """Sums and means. Each item finds its bag by counting the offsets up to it."""
    require(mode < 2, "the largest of each bag")
    items, count = indices.shape[0], offsets.shape[0]
    before = torch.cat([offsets.new_zeros(1), offsets[:-1]])
    aten._assert_async.msg((offsets >= before).all() & (offsets[0] == 0), BAD_OFFSETS)
    starts = offsets.new_zeros(items + 1).index_add(0, offsets, torch.ones_like(offsets))
    bags, skipped = starts[:items].cumsum(0) - 1, (indices == padding_idx)[:, None]
    rows = table.index_select(0, indices).float()
    rows = rows if per_sample_weights is None else rows * per_sample_weights[:, None]
    sums = rows.new_zeros(count, rows.shape[1]).index_add(0, bags, rows.masked_fill(skipped, 0))
    if mode:
        sums = sums / rows.new_zeros(count, 1).index_add(0, bags, (~skipped).float()).clamp(min=1)
    return sums[: count - include_last_offset].to(table.dtype), None, None, None


decomposes("_is_all_true")(torch.all)
decomposes("_is_any_true")(torch.any)
