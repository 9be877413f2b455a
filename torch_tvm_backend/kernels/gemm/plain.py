"""Any conv or matmul on any target, for an export that has no other kernel of ours for it.

A deformable or 3-d conv is first unfolded into a 2-d one, which a template may take. What none takes is a reduction.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace

from ...ir import domain
from ...ir import expr as E
from ...ir.expr import Expr
from ...ir.steps import Loop, Step
from ...ir.target import Target
from ...ir.view import View, allocate, channels_last
from ...ops.contraction import Contraction, Conv, Matmul
from ..family import LAST, Config, Family, configs_of
from .implicit import check_conv_sizes, copied, scratch_for

_FAR_OUTSIDE = 2.0**24


def _placed(view: View, axes: Sequence[int], shape: Sequence[int]) -> View:
    """The view's leading axes as these axes of `shape`, and its others after all of those."""
    strides = dict(zip(axes, view.strides, strict=False))
    own = [strides.get(axis, 0) for axis in range(len(shape))]
    return View(view.buffer, (*shape, *view.shape[len(axes) :]), (*own, *view.strides[len(axes) :]), view.offset)


def _pixel(conv: Conv, axis: int, out: int, tap: int, rank: int) -> Expr:
    """Along one spatial axis, the input's position for a loop with these axes for the output's and the tap's."""
    stride, padding, dilation = conv.stride[axis], conv.padding[axis], conv.dilation[axis]
    steps = {out: 1, tap: -dilation} if conv.transposed else {out: stride, tap: dilation}
    at = E.index([steps.get(d, 0) for d in range(rank)], padding if conv.transposed else -padding)
    if not conv.transposed or stride == 1:
        return at
    return E.where(E.apply("eq", E.apply("rem", at, stride), 0), E.apply("div", at, stride), -1)


def _as_reduction(step: Contraction, steps: list[Step]) -> Loop:
    """A conv's is over (image, group, filter, pixel..., tap..., channel)."""
    if isinstance(step, Matmul):
        return domain.dot_products(step.epilogue, step.x.unsqueeze(2), step.weight.permute(0, 2, 1).unsqueeze(1))
    assert isinstance(step, Conv)
    groups, axes = step.groups, step.x.rank - 2
    x, spatial = step.x.split(1, groups, step.x.shape[1] // groups), range(3, 3 + axes)
    weight = step.weight.split(0, groups, step.weight.shape[0] // groups)
    weight = copied(weight.permute(0, 2, *spatial, 1) if step.transposed else weight.permute(0, 1, *spatial, 2), steps)
    epilogue = domain.split(step.epilogue, 1, groups, weight.shape[1])
    shape, kept = (*epilogue.shape, *weight.shape[2:]), epilogue.out.rank
    summed = tuple(range(kept, len(shape)))
    pixels = [_pixel(step, axis, 3 + axis, kept + axis, len(shape)) for axis in range(axes)]
    values = E.load(_placed(x, (0, 1, summed[-1]), shape), pixels), E.load(_placed(weight, (1, 2, *summed), shape))
    moves = (*((axis, 1) for axis in range(kept)), *[None] * len(summed))
    deep = domain.remap(epilogue, domain.Mapping(shape, moves, (0,) * kept))
    return Loop(
        deep.out, E.substitute(deep.value, {step.accumulator: E.reduce("sum", domain.product(*values))}), summed
    )


def _sampled(conv: Conv, steps: list[Step]) -> Conv:
    """A deformable conv as a 1x1 conv of its samples. Their loop is over (image, y, x, set, part, taps, channel)."""
    assert conv.offsets is not None
    (images, channels), taps, plane = conv.x.shape[:2], conv.weight.shape[2:], conv.epilogue.shape[2:]
    sets = conv.offsets.shape[1] // (2 * math.prod(taps))
    width = math.gcd(channels // sets, channels // conv.groups)  # a part's channels share their offsets and filters
    shape = (images, *plane, sets, channels // sets // width, *taps, width)
    offsets, fields = conv.offsets.split(1, sets, *taps, 2), (0, 3, 5, 6, 1, 2)
    x, sides = _placed(conv.x.split(1, *shape[3:5], width), (0, 3, 4, 7), shape), []
    for axis in range(2):
        offset = E.clamp(E.load(_placed(offsets.select(4, axis), fields, shape)), -_FAR_OUTSIDE, _FAR_OUTSIDE)
        floor = E.apply("floor", offset)
        low = _pixel(conv, axis, 1 + axis, 5 + axis, len(shape)) + E.cast(floor, "int32")
        sides.append([(low, 1 - (offset - floor)), (low + 1, offset - floor)])
    first, *others = (E.load(x, [row, column]) * (a * b) for row, a in sides[0] for column, b in sides[1])
    value = sum(others, first)
    value = value * E.load(_placed(conv.mask.split(1, sets, *taps), fields, shape)) if conv.mask else value
    samples = allocate(conv.x.dtype, (images, channels * math.prod(taps), *plane), channels_last(4))
    steps.append(Loop(samples.permute(0, 2, 3, 1).split(3, *shape[3:]), value))
    parts = conv.weight.split(1, conv.weight.shape[1] // width, width).permute(0, 1, 3, 4, 2)
    weight = copied(parts, steps).reshape((conv.columns, math.prod(parts.shape[1:]), 1, 1))
    assert weight is not None
    return Conv(samples, weight, conv.epilogue, conv.tf32, (1, 1), (0, 0), (1, 1), conv.groups)


def _by_planes(conv: Conv, steps: list[Step]) -> Conv | None:
    """A 3-d conv as a 2-d conv of each output plane, on a copy in which the taps along the depth are channels."""
    images, filters, depth, *plane = conv.epilogue.shape
    flat = domain.reshape(domain.permute(conv.epilogue, 0, 2, 1, 3, 4), (images * depth, filters, *plane))
    if flat is None or conv.epilogue.place:
        return None
    (taps, *window), groups = conv.weight.shape[2:], conv.groups
    channels = conv.x.shape[1] // groups
    shape = (images, depth, groups, taps, channels, *conv.x.shape[3:])
    x = conv.x.split(1, groups, channels).permute(0, 1, 2, 4, 5, 3)
    planes = allocate(x.dtype, (images * depth, groups * taps * channels, *shape[5:]), channels_last(4))
    value = E.load(_placed(x, (0, 2, 4, 5, 6), shape), [_pixel(conv, 0, 1, 3, len(shape))])
    steps.append(Loop(planes.split(1, *shape[2:5]).split(0, images, depth), value))
    if conv.transposed:
        weight = scratch_for(conv.weight, (planes.shape[1], filters // groups, *window))
        source = conv.weight.split(0, groups, channels).permute(0, 3, 1, 2, 4, 5)
        steps.append(Loop(weight.split(0, *shape[2:5]), E.load(source)))
    else:
        weight = scratch_for(conv.weight, (filters, taps * channels, *window))
        steps.append(Loop(weight.split(1, taps, channels), E.load(conv.weight.permute(0, 2, 1, 3, 4))))
    geometry = {name: getattr(conv, name)[1:] for name in ("stride", "padding", "dilation")}
    return replace(conv, x=planes, weight=weight, epilogue=flat, **geometry)


def family_over(templates: Sequence[Family]) -> Family:
    def expand(step: Contraction, config: Config, target: Target) -> list[Step]:
        steps: list[Step] = []
        if isinstance(step, Conv) and step.offsets:
            step = _sampled(step, steps)
        unfolding: list[Step] = []
        flat = _by_planes(step, unfolding) if isinstance(step, Conv) and step.is_3d else step
        offers = [(family, each) for family in templates for each in configs_of(family, flat or step, target)[:1]]
        if not flat or not offers:
            reduction = _as_reduction(step, steps)
            return [*steps, reduction]
        family, best = min(offers, key=lambda offer: offer[0].priority(flat, target))
        return [*steps, *unfolding, *family.expand(flat, best, target)]

    def configs(step: Step, target: Target) -> list[Config]:
        if isinstance(step, Conv):
            check_conv_sizes(step)
        return [{}] if isinstance(step, Contraction) else []

    return Family("plain", configs, expand, quick=1, priority=lambda step, target: LAST + 1, last_resort=True)
