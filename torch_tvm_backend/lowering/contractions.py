"""Convolutions and matrix products."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from ..ir import expr as E
from ..ir.size import hint
from ..ir.steps import Loop
from ..ir.view import FLOAT_TYPES, Role, Shape, View, allocate, channels_last
from ..ops.contraction import Conv, Matmul
from .builder import Builder
from .float8_precision import float8_sums, gains_from_float8
from .integer_products import integer_conv, integer_matmul
from .registry import lowers, require

_STEM_CHANNELS = 4  # an image with no more channels than this is read in whatever layout it has
_NARROW_GROUP, _LARGE_RESULT = 16, 2**22  # input channels, and elements
_LONG_ROW = 32  # pixels, which a warp reads together


def _operand_type(b: Builder, *operands: View) -> str:
    require(all(x.dtype == b.dtype for x in operands) and b.dtype in FLOAT_TYPES, "integer or mixed operands")
    return (b.settings.precision or b.dtype) if b.dtype == "float32" else b.dtype


def _as(b: Builder, x: View, dtype: str) -> View:
    return x if x.dtype == dtype else b.dense(x, b.order_like([x], x.shape), dtype)


def _is_planar_input(b: Builder, x: View) -> bool:
    in_planes = x.buffer.role is Role.INPUT and x.strides[-1] == 1 != x.strides[1]
    return b.settings.planar_inputs and in_planes and hint(x.shape[-1]) >= _LONG_ROW


def _stays_in_planes(x: View, columns: int, settings: dict[str, Any]) -> bool:
    """A depthwise conv is bound by memory, so a copy of an NCHW input to channels-last would double its time."""
    return x.rank == 4 and not settings.get("transposed") and settings["groups"] == x.shape[1] == columns != 1


def _races_its_copy(x: View, shape: Sequence[int], settings: dict[str, Any]) -> bool:
    """Whether some kernel may win on an NCHW input. Those that need channels-last then pay for the copy in the race."""
    is_narrow = hint(x.shape[1]) <= _NARROW_GROUP * settings["groups"]
    is_sparse = bool(settings.get("transposed")) and max(settings["dilation"]) > 1
    return (is_narrow or is_sparse) and hint(math.prod(shape)) >= _LARGE_RESULT


def _conv(
    b: Builder, x: View, weight: View, bias: View | None, shape: Sequence[int], tf32: bool, **settings: Any
) -> View:
    if x.rank == 4 and (out := integer_conv(b, x, weight, bias, shape, **settings)):
        return out
    dtype = b.dtype if settings.get("offsets") else _operand_type(b, x, weight)
    is_planar = _is_planar_input(b, x) and not settings.get("offsets")
    order = None if is_planar and _stays_in_planes(x, shape[1], settings) else channels_last(x.rank)
    as_it_lies = not order or hint(x.shape[1]) <= _STEM_CHANNELS or (is_planar and _races_its_copy(x, shape, settings))
    x = _as(b, x, dtype) if as_it_lies else b.dense(x, order, dtype)
    out, value = allocate(b.dtype, shape, order), E.ACCUMULATOR
    if bias is not None:
        value = value + b.read(bias.split(0, shape[1], *[1] * (x.rank - 2)), "float32", shape)
    b.emit(Conv(x, _as(b, weight, dtype), Loop(out, value), tf32 and dtype == "float32", **settings))
    return out


def spatial(values: list[int], rank: int, neutral: int) -> Shape:
    """A stride, padding or dilation for each spatial axis. A 1-d conv gets a second axis."""
    return (neutral, values[0]) if rank == 3 else tuple(values * (rank - 2) if len(values) == 1 else values)


def conv_geometry(rank: int, stride: list[int], padding: list[int], dilation: list[int]) -> dict[str, Any]:
    require(rank in (3, 4, 5), "a convolution over more than 3 axes")
    given = {"stride": (stride, 1), "padding": (padding, 0), "dilation": (dilation, 1)}
    return {name: spatial(values, rank, neutral) for name, (values, neutral) in given.items()}


@lowers("convolution")
def convolution(b: Builder, x: View, weight: View, bias: View | None, *settings: Any) -> View:
    *window, transposed, _, groups = settings
    geometry, is_1d = conv_geometry(x.rank, *window), x.rank == 3
    shape = (*b.shape[:2], 1, b.shape[2]) if is_1d else b.shape
    x, weight = (view.unsqueeze(2) if is_1d else view for view in (x, weight))
    out = _conv(b, x, weight, bias, shape, b.settings.conv_tf32, groups=groups, transposed=transposed, **geometry)
    return out.select(2, 0) if is_1d else out


@lowers("torchvision::deform_conv2d")
def deformable(b: Builder, x: View, weight: View, offsets: View, mask: View, bias: View, *settings: int) -> View:
    _operand_type(b, x, weight, offsets)
    groups, _, use_mask = settings[6:]
    geometry = {"stride": settings[0:2], "padding": settings[2:4], "dilation": settings[4:6], "groups": groups}
    tf32 = b.settings.matmul_tf32  # torchvision multiplies with cuBLAS, so the conv switch does not apply
    return _conv(b, x, weight, bias, b.shape, tf32, offsets=offsets, mask=mask if use_mask else None, **geometry)


def _product(b: Builder, x: View, weight: View, bias: View | None = None, beta: float = 1, alpha: float = 1) -> View:
    dtype = _operand_type(b, x, weight)
    if alpha == beta == 1 and (out := integer_matmul(b, x, weight, bias)):
        return out
    if weight.rank == 1:
        weight, bias = weight.unsqueeze(1), bias and bias.unsqueeze(bias.rank)
    in_float8 = b.settings.float8_products and gains_from_float8(x, weight)
    if in_float8:
        x, weight, value = float8_sums(b, x, weight)
    else:
        x, weight = (_as(b, view, dtype).expand((1,) * (3 - view.rank) + view.shape) for view in (x, weight))
        value = E.ACCUMULATOR
    out = allocate(b.dtype, (*x.shape[:2], weight.shape[2]))
    value = value if alpha == 1 else value * alpha
    if bias is not None and beta != 0:
        term = b.read(bias, "float32", out.shape)
        value = value + (term if beta == 1 else term * beta)
    b.emit(Matmul(x, weight, Loop(out, value), b.settings.matmul_tf32 and x.dtype == "float32", fast_sums=in_float8))
    return b.reshape(out, b.shape)


lowers("mm", "bmm", "mv", "dot")(_product)


@lowers("addmm", "baddbmm", "addmv")
def product_plus(b: Builder, bias: View, x: View, weight: View, beta: float = 1, alpha: float = 1) -> View:
    require(alpha != 0, "with alpha=0, some of PyTorch's kernels ignore NaN in the matrices and others do not")
    return _product(b, x, weight, bias, beta, alpha)
