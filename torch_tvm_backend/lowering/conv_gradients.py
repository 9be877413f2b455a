"""A convolution's gradients, with images in the channels-last layout."""

from __future__ import annotations

from typing import Any

import torch

from ..ir import expr as E
from ..ir.steps import Call, Conv, Loop
from ..ir.view import FLOAT_TYPES, Shape, View, allocate, channels_last
from .builder import Builder, dtype_name
from .partial_sums import totals
from .registry import lowers, require
from .windows import pair

_ORDER = channels_last(4)
_convolution_backward = torch.ops.aten.convolution_backward.default


def _weight_gradient(grad: torch.Tensor, x: torch.Tensor, shape: Shape, *geometry: Any) -> torch.Tensor:
    """The weight's values play no part, but PyTorch would copy them into the images' layout."""
    weight = torch.empty(shape, dtype=x.dtype, device=x.device, memory_format=torch.channels_last)
    return _convolution_backward(grad, x, weight, None, *geometry, (False, True, False))[1]


@lowers("convolution_backward")
def convolution_backward(
    b: Builder,
    grad: View,
    x: View,
    weight: View,
    _: list[int] | None,
    stride: list[int],
    padding: list[int],
    dilation: list[int],
    transposed: bool,
    output_padding: list[int],
    groups: int,
    wanted: list[bool],
) -> tuple[View | None, ...]:
    require(x.rank in (3, 4), "not a 1-d or 2-d convolution")
    is_1d = x.rank == 3
    if is_1d:
        grad, x, weight = (view.unsqueeze(2) for view in (grad, x, weight))
        stride, dilation, padding, output_padding = [1, *stride], [1, *dilation], [0, *padding], [0, *output_padding]
    require(x.dtype in FLOAT_TYPES and grad.dtype == weight.dtype == x.dtype, "integer or mixed operands")
    cheap_weight = b.settings.device.type == "cuda" or weight.numel <= 4 * x.numel
    require(cheap_weight, "on the CPU, changing so large a weight's layout costs more than changing the images'")
    geometry = pair(stride), pair(padding), pair(dilation)
    # Such padding lets the opposite conv have more outputs than x has elements.
    overhangs = any(extra >= step for extra, step in zip(pair(output_padding), pair(stride), strict=True))
    require(not (transposed and overhangs), "an output padding of a whole stride")
    grad = b.dense(grad, _ORDER)
    of_x, of_weight, of_bias = allocate(x.dtype, x.shape, _ORDER), allocate(x.dtype, weight.shape, _ORDER), None
    if wanted[1]:
        arguments = (grad, b.dense(x, _ORDER), weight.shape, *geometry, transposed, pair(output_padding), groups)
        b.emit(Call("convolution_weight_gradient", _weight_gradient, arguments, (of_weight,)))
        of_weight = of_weight.select(2, 0) if is_1d else of_weight
        of_weight = b.with_strides(of_weight, b.meta[1].stride())  # now, so that only one copy stays alive
    if wanted[2]:
        (total,) = totals(b, [E.load(grad)], grad, (0, 2, 3))
        of_bias = b.dense(b.reshape(total, (total.numel,)), dtype=dtype_name(b.meta[2].dtype))
    if wanted[0]:
        tf32 = b.settings.conv_tf32 and x.dtype == "float32"
        b.emit(Conv(grad, weight, Loop(of_x, E.ACCUMULATOR), tf32, *geometry, groups, not transposed))
    of_x = of_x.select(2, 0) if is_1d else of_x
    return of_x if wanted[0] else None, of_weight if wanted[1] else None, of_bias
