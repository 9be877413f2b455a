"""Folds the memory-bound layers around a large conv into it.

    t = upsample(x, 2); y = conv(t, w)       ->  y = conv_transpose(x, sums of w's taps)
    t = x * scale[image]; y = conv1x1(t, w)  ->  y = matmul(x, w * scale[image])
    t = depthwise(x, w); m = mean(t)         ->  t, m = group(both)

The first two are limited to sizes at which they save a multiple of what they add.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable
from dataclasses import replace

from ...ir import domain
from ...ir import expr as E
from ...ir.graph import Graph
from ...ir.hazards import Uses
from ...ir.size import hint
from ...ir.steps import Loop, Step
from ...ir.target import Target
from ...ir.view import FLOAT_TYPES, View, allocate
from ...ops.contraction import Conv, Matmul
from ...ops.group import Group
from ...ops.group.pooled import Pooled, is_depthwise, over_planes
from ...ops.loop.repeats import repeated_image
from .summed_convs import as_divisor

_LEAST_PHASE_FLOPS = 2**23  # for each multiprocessor, in each of a transposed conv's launches
_LEAST_PHASE_PIXELS = 512  # with fewer, reading the larger weight takes longer than the products
_LEAST_SCALED = 2**15  # elements for each multiprocessor


def _as_transposed(conv: Conv, upsampling: Loop, target: Target) -> list[Step] | None:
    """A pixel that is repeated meets several taps, so their weights can be summed: a transposed conv, whose stride is
    the factor. For a 3x3 filter after doubling, that is 4 products for 9."""
    found = repeated_image(upsampling) if upsampling.out.is_laid_out_as(conv.x) else None
    if found is None or found[0].dtype != conv.x.dtype or found[0].strides[1] != 1:
        return None
    (x, factors), taps = found, conv.weight.shape[2:]
    shape = (*conv.weight.shape[1::-1], *(n + factor - 1 for n, factor in zip(taps, factors, strict=True)))
    padding, phases = (taps[0] - 1 - conv.padding[0], taps[1] - 1 - conv.padding[1]), math.prod(factors)
    share = math.prod(shape[2:]) / (math.prod(taps) * phases)
    is_large = hint(conv.flops) * share >= phases * _LEAST_PHASE_FLOPS * target.cores
    if share > 0.5 or min(padding) < 0 or not is_large or hint(x.numel) < _LEAST_PHASE_PIXELS * x.shape[1]:
        return None
    flipped = ([E.position(d, 4, -1, taps[d - 2] - 1 + repeat) for repeat in range(factors[d - 2])] for d in (2, 3))
    terms = [E.gather(conv.weight.permute(1, 0, 2, 3), shape, {2: i, 3: j}) for i, j in itertools.product(*flipped)]
    weight = allocate(conv.weight.dtype, shape, (1, 2, 3, 0))
    transposed = replace(conv, x=x, weight=weight, stride=factors, padding=padding, transposed=True)
    return [Loop(weight, sum(terms[1:], terms[0])), transposed]


def _largest_of_each_filter(weight: View) -> Loop:
    """`weight` is (filter, channel)."""
    largest = E.reduce("amax", E.apply("abs", E.load(weight)))
    return Loop(allocate("float32", (weight.shape[0], 1)).expand(weight.shape), as_divisor(largest), (1,))


def _with_scaled_weights(conv: Conv, scaling: Loop, target: Target) -> list[Step] | None:
    """A scale for each image and channel goes into a weight for each image, where that is much smaller than x."""
    (images, channels, *pixels), value = conv.x.shape, scaling.value
    if conv.weight.shape[2:] != (1, 1) or any(conv.padding) or not scaling.out.is_laid_out_as(conv.x):
        return None
    if hint(math.prod(pixels)) < 3 * conv.columns or hint(conv.x.numel) < _LEAST_SCALED * target.cores:
        return None
    if value.op != "mul":
        return None
    scale, image = sorted(value.args, key=lambda arg: len(E.varying_axes(arg)))
    if not (x := image.plain_view) or E.varying_axes(scale) - {0, 1}:
        return None
    rows = x.reshape((images, channels, math.prod(pixels)))
    epilogue = domain.reshape(conv.epilogue, (images, conv.columns, math.prod(pixels)))
    if x.dtype != conv.x.dtype or x.strides[1] != 1 or not rows or not epilogue:
        return None
    weight = allocate(x.dtype, (images, channels, conv.columns), (0, 2, 1))
    scale = domain.remap_value(scale, domain.Mapping(weight.shape, ((0, 1), (1, 1), None), (0,) * 4))
    filters, epilogue, steps = conv.weight.permute(0, 1), domain.permute(epilogue, 0, 2, 1), list[Step]()
    unscaled = E.load(filters.permute(1, 0).expand(weight.shape))
    if x.dtype == "float16":  # filters that reach 1 underflow no sooner than the scale itself
        steps.append(largest := _largest_of_each_filter(filters))
        unscaled *= 1 / E.load(largest.out.permute(0).expand(weight.shape))
        restored = E.ACCUMULATOR * E.load(largest.out.permute(0).expand(epilogue.shape))
        epilogue = replace(epilogue, value=E.substitute(epilogue.value, {E.ACCUMULATOR: restored}))
    return [*steps, Loop(weight, unscaled * scale), Matmul(rows.permute(0, 2, 1), weight, epilogue, conv.tf32)]


def fold_into_convs(graph: Graph, target: Target) -> None:
    uses, before = Uses(graph), dict[int, list[Step]]()
    for number, conv in enumerate(graph.steps):
        if not isinstance(conv, Conv) or conv.x.rank != 4 or conv.x.dtype not in FLOAT_TYPES or conv.epilogue.place:
            continue
        is_plain = {*conv.stride, *conv.dilation, conv.groups} == {1} and not conv.transposed and not conv.offsets
        for source, loop in uses.private_producers(number, Loop) if is_plain else ():
            makes_x = loop.out.buffer is conv.x.buffer and loop.is_elementwise and loop.out.covers_buffer
            if makes_x and (folded := _as_transposed(conv, loop, target) or _with_scaled_weights(conv, loop, target)):
                *before[number], product = (replace(step, origins=loop.origins + conv.origins) for step in folded)
                uses.fuse([source], number, product)
    uses.commit(before)


def pool_in_depthwise_convs(graph: Graph, has_kernel: Callable[[Group], bool]) -> None:
    uses = Uses(graph)
    for number, conv in enumerate(graph.steps):
        if not isinstance(conv, Conv) or not is_depthwise(conv):
            continue
        out = conv.epilogue.out
        for reader in sorted(uses.readers[out.buffer]) if uses.sole_writer(out.buffer) == number else ():
            loop = uses.steps[reader]
            if not isinstance(loop, Loop) or uses.sole_writer(loop.out.buffer) != reader:
                continue
            if loop.reduced and uses.may_move(reader, number) and (pooling := over_planes(conv, loop)):
                pair = Group.of(Pooled(pooling), (conv, loop), (out, loop.out))
                if has_kernel(pair):
                    uses.fuse([reader], number, pair)
                    break
    uses.commit()
