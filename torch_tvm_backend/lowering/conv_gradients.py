"""A convolution's gradients, with images in the channels-last layout."""

from __future__ import annotations

from ..ir import expr as E
from ..ir.gradients import WeightGradient
from ..ir.steps import Conv, Loop
from ..ir.view import FLOAT_TYPES, HALF_TYPES, View, allocate, channels_last
from ..kernels import library
from .builder import Builder, dtype_name
from .contractions import spatial
from .partial_sums import totals
from .registry import lowers, require


def _emit_weight_gradient(b: Builder, step: WeightGradient) -> None:
    """Where no template can compete, PyTorch's kernel needs no check against itself."""
    is_raced = b.settings.raced_weight_gradients and step.x.dtype in HALF_TYPES and step.groups == 1
    for each in [step] if is_raced else library.weight_gradient(step):
        b.emit(each)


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
    require(x.rank in (3, 4, 5), "a convolution over more than 3 axes")
    require(x.dtype in FLOAT_TYPES and grad.dtype == weight.dtype == x.dtype, "integer or mixed operands")
    cheap_weight = b.settings.device.type == "cuda" or weight.numel <= 4 * x.numel
    require(cheap_weight, "on the CPU, changing so large a weight's layout costs more than changing the images'")
    is_1d, rank = x.rank == 3, x.rank
    geometry = spatial(stride, rank, 1), spatial(padding, rank, 0), spatial(dilation, rank, 1)
    # Such padding lets the opposite conv have more outputs than x has elements.
    overhangs = any(extra >= step for extra, step in zip(spatial(output_padding, rank, 0), geometry[0], strict=True))
    require(not (transposed and overhangs), "an output padding of a whole stride")
    grad, x, weight = (view.unsqueeze(2) if is_1d else view for view in (grad, x, weight))
    order = channels_last(x.rank)
    grad = b.dense(grad, order)
    of_x, of_weight, of_bias = allocate(x.dtype, x.shape, order), allocate(x.dtype, weight.shape, order), None
    if wanted[1]:
        # A transposed conv is the gradient of a plain one, whose input and result have changed places.
        operands = (grad, b.dense(x, order)) if transposed else (b.dense(x, order), grad)
        _emit_weight_gradient(b, WeightGradient(*operands, of_weight, *geometry, groups))
        of_weight = of_weight.select(2, 0) if is_1d else of_weight
        of_weight = b.with_strides(of_weight, b.meta[1].stride())  # now, so that only one copy stays alive
    if wanted[2]:
        (total,) = totals(b, [E.load(grad)], grad, (0, *range(2, grad.rank)))
        of_bias = b.dense(b.reshape(total, (total.numel,)), dtype=dtype_name(b.meta[2].dtype))
    if wanted[0]:
        tf32 = b.settings.conv_tf32 and x.dtype == "float32"
        b.emit(Conv(grad, weight, Loop(of_x, E.ACCUMULATOR), tf32, *geometry, groups, not transposed))
    of_x = of_x.select(2, 0) if is_1d else of_x
    return of_x if wanted[0] else None, of_weight if wanted[1] else None, of_bias
