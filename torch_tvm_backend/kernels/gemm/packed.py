"""Convs of very few input channels, as in a video net's stem, on a copy in which some of the taps lie side by side.

The copy is a partial im2col. Its channels fill the tensor cores' depth, and an ordinary 2-d conv remains.
"""

from __future__ import annotations

import math

from ...ir import domain
from ...ir import expr as E
from ...ir.expr import Expr
from ...ir.size import hint
from ...ir.steps import Launch, Loop, Step
from ...ir.target import Feature, Target
from ...ir.view import FLOAT_TYPES, Shape, allocate, round_up
from ...ops.contraction import Conv
from ..family import TEMPLATE, VENDOR, Config, Family
from ..loops import gpu_loop
from . import any_template
from .implicit import check_conv_sizes, is_thin, scratch_for

_MOST_CHANNELS = 80  # of the copy; one thread writes a pixel's
_LEAST_OUTPUTS = 2**15  # for each multiprocessor, in 2-d, where the stem template needs no copy


def _digits(number: Expr, sizes: Shape) -> list[Expr]:
    """The first is not reduced, so that a number beyond them all gives an index out of range."""
    digits = []
    for size in sizes[:0:-1]:
        digits.append(E.apply("rem", number, size))
        number = E.apply("div", number, size)
    return [number, *digits[::-1]]


def _packed(conv: Conv, keeps_rows: bool) -> tuple[Loop, Loop, Conv] | None:
    """The copies of x and of the weight, and their conv. With `keeps_rows` the taps along y stay taps."""
    x, out, rank = conv.x, conv.epilogue.out, conv.x.rank
    kept, spatial = rank - 2 if keeps_rows else None, range(2, rank)
    axes = [1, *(axis for axis in spatial if axis != kept)]
    sizes = tuple(conv.weight.shape[axis] for axis in axes)
    channels = round_up(math.prod(sizes), 32 // x.itemsize)
    epilogue = domain.permute(conv.epilogue, 0, *spatial, 1)
    flat = domain.reshape(epilogue, (math.prod(epilogue.shape[:-3]), *epilogue.shape[-3:]))
    if channels > _MOST_CHANNELS or flat is None or conv.epilogue.place:
        return None
    digits = dict(zip(axes, _digits(E.position(1, rank), sizes), strict=True))
    pixels = {
        axis: E.position(axis, rank, conv.stride[axis - 2], -conv.padding[axis - 2]) + tap * conv.dilation[axis - 2]
        for axis, tap in digits.items()
        if axis > 1
    }
    shape = (x.shape[0], channels, *((x if axis == kept else out).shape[axis] for axis in spatial))
    filters = (conv.columns, channels, *(conv.weight.shape[axis] if axis == kept else 1 for axis in spatial))
    image, weight = allocate(x.dtype, shape, (0, *spatial, 1)), scratch_for(conv.weight, filters, (0, *spatial, 1))
    planes = image.permute(0, *spatial, 1).reshape((flat.shape[0], *shape[-2:], channels))
    assert planes is not None

    def along_rows(values: Shape, plain: int) -> Shape:
        return values[-2] if keeps_rows else plain, plain

    remaining = Conv(
        planes.permute(0, 3, 1, 2),
        weight.permute(0, 1, rank - 2, rank - 1),
        domain.permute(flat, 0, 3, 1, 2),
        conv.tf32,
        along_rows(conv.stride, 1),
        along_rows(conv.padding, 0),
        along_rows(conv.dilation, 1),
        groups=1,
    )
    copy = Loop(image, E.gather(x, shape, {1: digits[1], **pixels}))
    return domain.permute(copy, 0, *spatial, 1), Loop(weight, E.gather(conv.weight, filters, digits)), remaining


def configs(step: Step, target: Target) -> list[Config]:
    if not target.is_gpu or not isinstance(step, Conv) or not is_thin(step) or step.x.dtype not in FLOAT_TYPES:
        return []
    check_conv_sizes(step)
    is_small = hint(step.epilogue.out.numel) < _LEAST_OUTPUTS * target.cores
    if step.transposed or step.groups > 1 or (is_small and not step.is_3d):
        return []
    ways = []
    for keeps_rows in (False, True) if step.is_3d and step.weight.shape[3] > 1 else (False,):
        if packed := _packed(step, keeps_rows):
            offered = any_template.configs(packed[2], target)
            ways += [(place, {"keeps_rows": keeps_rows, **each}) for place, each in enumerate(offered)]
    return [config for _, config in sorted(ways, key=lambda way: way[0])]


def expand(conv: Conv, config: Config, target: Target) -> list[Step]:
    config = dict(config)
    packed = _packed(conv, config.pop("keeps_rows"))
    assert packed is not None
    copy, weight, remaining = packed
    # With a whole pixel to a thread, the taps' offsets are constants.
    whole_pixels = {"tile": [*[1] * (copy.out.rank - 1), copy.shape[-1]], "lane_axis": copy.out.rank - 2}
    return [
        weight,
        Launch("loop", gpu_loop.generate, copy, whole_pixels),
        *any_template.expand(remaining, config, target),
    ]


def priority(conv: Conv, target: Target) -> float:
    return TEMPLATE - 0.1 if conv.is_3d and not target.has(Feature.TCGEN05) else VENDOR + 0.1


FAMILY = Family("packed", configs, expand, quick=3, priority=priority)
