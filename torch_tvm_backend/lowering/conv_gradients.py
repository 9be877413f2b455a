"""A convolution's gradients, with images in the channels-last layout."""

from __future__ import annotations

import math
import operator
from typing import Any

from ..ir import expr as E
from ..ir.size import highest
from ..ir.steps import Loop
from ..ir.view import FLOAT_TYPES, HALF_TYPES, View, allocate, channels_last, whole
from ..ops.contraction import Conv, Matmul
from ..ops.weight_gradient import WeightGradient
from ..ops.weight_gradient.library import weight_gradient_steps
from .builder import Builder, Results, dtype_name
from .contractions import conv_geometry, spatial
from .partial_sums import totals
from .registry import lowers, require
from .sizes import strides_of

_MANY_FILTERS = 256  # from here on, copying the patches costs a CPU less than BLAS gains over oneDNN
_MAX_PATCH_ELEMENTS = 2**24


def _as_matmul(b: Builder, step: WeightGradient) -> View:
    """The weight gradient as im2col and a matmul.

    Channels come last in a patch, as in the input, or first, as in most weights: the smaller one gets transposed.
    """
    x, grad = (view.permute(*channels_last(view.rank)) for view in (step.x, step.grad))
    (filters, *patch), axes, rank = step.out.shape, range(1, x.rank - 1), 2 * x.rank - 2
    order = channels_last(x.rank) if step.depth > filters else range(x.rank)
    out = allocate(x.dtype, step.out.shape, order)
    patches = allocate(x.dtype, (*grad.shape[:-1], *patch), (0, *axes, *(len(axes) + d for d in order[1:])))
    places = [
        E.position(d, rank, stride, -pad) + E.position(x.rank - 1 + d, rank, gap)
        for d, stride, pad, gap in zip(axes, step.stride, step.padding, step.dilation, strict=True)
    ]
    strides = (x.strides[0], *[0] * len(axes), x.strides[-1], *[0] * len(axes), *x.strides[1:-1])
    b.emit(Loop(patches, E.load(View(x.buffer, (*patches.shape, *x.shape[1:-1]), strides, x.offset), places)))
    rows = b.reshape(grad, (1, step.depth, filters)).permute(0, 2, 1)
    columns, result = (
        whole(view.buffer).split(0, 1, view.numel // math.prod(patch), math.prod(patch)) for view in (patches, out)
    )
    b.emit(Matmul(rows, columns, Loop(result, E.ACCUMULATOR), False))
    return out


def _weight_gradient(b: Builder, step: WeightGradient) -> View:
    """Where we have no kernel to autotune, PyTorch's is called directly, which saves checking it against itself."""
    filters, for_gpu = step.out.shape[0], b.settings.raced_weight_gradients
    suits_blas = filters >= _MANY_FILTERS and highest(step.depth * step.out.numel) <= _MAX_PATCH_ELEMENTS * filters
    if not for_gpu and suits_blas and step.x.dtype == "float32" and step.groups == 1:
        return _as_matmul(b, step)
    is_raced = for_gpu and step.x.dtype in HALF_TYPES and step.groups == 1
    for each in [step] if is_raced else weight_gradient_steps(step):
        b.emit(each)
    return step.out


@lowers("convolution_backward")
def convolution_backward(b: Builder, grad: View, x: View, weight: View, bias_shape: object, *settings: Any) -> Results:
    *window, transposed, output_padding, groups, wanted = settings
    geometry, is_1d = conv_geometry(x.rank, *window) | {"groups": groups}, x.rank == 3
    require(x.dtype in FLOAT_TYPES and grad.dtype == weight.dtype == x.dtype, "integer or mixed operands")
    # Such padding lets the opposite conv have more outputs than x has elements.
    overhangs = any(map(operator.ge, spatial(output_padding, x.rank, 0), geometry["stride"]))
    require(not (transposed and overhangs), "an output padding of a whole stride")
    grad, x, weight = (view.unsqueeze(2) if is_1d else view for view in (grad, x, weight))
    order = channels_last(x.rank)
    grad = b.dense(grad, order)
    of_x, of_weight, of_bias = allocate(x.dtype, x.shape, order), allocate(x.dtype, weight.shape, order), None
    if wanted[1]:
        # A transposed conv is the gradient of a plain one, whose input and result have changed places.
        operands = (grad, b.dense(x, order)) if transposed else (b.dense(x, order), grad)
        of_weight = _weight_gradient(b, WeightGradient(*operands, of_weight, **geometry))
        of_weight = of_weight.select(2, 0) if is_1d else of_weight
        of_weight = b.with_strides(of_weight, strides_of(b.meta[1]))  # now, so that only one copy stays alive
    if wanted[2]:
        (total,) = totals(b, [E.load(grad)], grad, (0, *range(2, grad.rank)))
        of_bias = b.dense(b.reshape(total, (total.numel,)), dtype=dtype_name(b.meta[2].dtype))
    if wanted[0]:
        tf32 = b.settings.conv_tf32 and x.dtype == "float32"
        b.emit(Conv(grad, weight, Loop(of_x, E.ACCUMULATOR), tf32, transposed=not transposed, **geometry))
    of_x = of_x.select(2, 0) if is_1d else of_x
    return of_x if wanted[0] else None, of_weight if wanted[1] else None, of_bias
