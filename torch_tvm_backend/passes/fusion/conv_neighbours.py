"""Folds the memory-bound layers around a large conv into it: upsampling before it, and squeeze-and-excitation.

A conv that is rewritten here gets a race like any other. Each rewrite is limited to sizes at which it saves a multiple
of what it adds.
"""

from __future__ import annotations

import itertools
import math
from dataclasses import replace

from ...ir import domain
from ...ir import expr as E
from ...ir.graph import Graph
from ...ir.steps import Loop, Step
from ...ir.target import Target
from ...ir.uses import Uses
from ...ir.view import FLOAT_TYPES, HALF_TYPES, View, allocate
from ...kernels.loops import depthwise
from ...ops.contraction import Conv, Matmul
from ...ops.group import Fused
from ...ops.group.pooled import is_depthwise
from ...ops.loop.repeats import repeated_image
from ..simplify.dead_code import remove_dead_steps

_LEAST_PHASE_FLOPS = 2**23  # for each multiprocessor, in each of a transposed conv's launches
_LEAST_PHASE_PIXELS = 512  # with fewer, reading the larger weight takes longer than the products
_LEAST_SCALED = 2**15  # elements for each multiprocessor


def _as_transposed(conv: Conv, upsampling: Loop, target: Target) -> tuple[Loop, Step] | None:
    """A pixel that is repeated meets several taps, so their weights can be summed: a transposed conv, whose stride is
    the factor. For a 3x3 filter after doubling, that is 4 products for 9."""
    found = repeated_image(upsampling) if upsampling.out.is_laid_out_as(conv.x) else None
    if found is None or found[0].dtype != conv.x.dtype or found[0].strides[1] != 1:
        return None
    (x, factors), taps = found, conv.weight.shape[2:]
    shape = (*conv.weight.shape[1::-1], *(n + factor - 1 for n, factor in zip(taps, factors, strict=True)))
    padding, phases = (taps[0] - 1 - conv.padding[0], taps[1] - 1 - conv.padding[1]), math.prod(factors)
    share = math.prod(shape[2:]) / (math.prod(taps) * phases)
    is_large = conv.flops * share >= phases * _LEAST_PHASE_FLOPS * target.cores
    if share > 0.5 or min(padding) < 0 or not is_large or x.numel < _LEAST_PHASE_PIXELS * x.shape[1]:
        return None
    terms = [
        E.gather(
            conv.weight.permute(1, 0, 2, 3),
            shape,
            {2 + d: E.position(2 + d, 4, -1, taps[d] - 1 + repeat) for d, repeat in enumerate(repeats)},
        )
        for repeats in itertools.product(*map(range, factors))
    ]
    weight = allocate(conv.weight.dtype, shape, (1, 2, 3, 0))
    transposed = replace(conv, x=x, weight=weight, stride=factors, padding=padding, transposed=True)
    return Loop(weight, sum(terms[1:], terms[0])), transposed


def _with_scaled_weights(conv: Conv, scaling: Loop, target: Target) -> tuple[Loop, Step] | None:
    """A scale for each image and channel goes into a weight for each image, where that is much smaller than x."""
    (images, channels, *pixels), value = conv.x.shape, scaling.value
    if conv.weight.shape[2:] != (1, 1) or any(conv.padding) or not scaling.out.is_laid_out_as(conv.x):
        return None
    if math.prod(pixels) < 3 * conv.columns or conv.x.numel < _LEAST_SCALED * target.cores:
        return None
    if value.op != "mul":
        return None
    scale, image = sorted(value.args, key=lambda arg: len(E.varying_axes(arg)))
    if image.op != "load" or image.args or E.varying_axes(scale) - {0, 1}:
        return None
    x = image.attr
    rows = x.reshape((images, channels, math.prod(pixels)))
    epilogue = domain.reshape(conv.epilogue, (images, conv.columns, math.prod(pixels)))
    if x.dtype != conv.x.dtype or x.strides[1] != 1 or not rows or not epilogue:
        return None
    weight = allocate(x.dtype, (images, channels, conv.columns), (0, 2, 1))
    scale = domain.remap_value(scale, domain.Mapping(weight.shape, ((0, 1), (1, 1), None), (0,) * 4))
    scaled = E.load(conv.weight.permute(1, 0).expand(weight.shape)) * scale
    return Loop(weight, scaled), Matmul(rows.permute(0, 2, 1), weight, domain.permute(epilogue, 0, 2, 1), conv.tf32)


def _private_producer(uses: Uses, view: View, reader: int) -> tuple[int, Loop] | None:
    source = uses.sole_writer(view.buffer) if uses.is_private_to(view.buffer, reader) else None
    if source is None or not isinstance(loop := uses.steps[source], Loop) or loop.reduced or loop.place:
        return None
    return (source, loop) if loop.out.covers_buffer and uses.may_delay(source, reader) else None


def _fold_producers(graph: Graph, target: Target) -> None:
    uses, before = Uses(graph), dict[int, Step]()
    for number, conv in enumerate(graph.steps):
        if not isinstance(conv, Conv) or conv.x.rank != 4 or conv.x.dtype not in FLOAT_TYPES or conv.epilogue.place:
            continue
        is_plain = (conv.stride, conv.dilation, conv.groups, conv.transposed, conv.offsets) == (
            (1, 1),
            (1, 1),
            1,
            False,
            None,
        )
        if not is_plain or not (producer := _private_producer(uses, conv.x, number)):
            continue
        source, loop = producer
        if folded := _as_transposed(conv, loop, target) or _with_scaled_weights(conv, loop, target):
            origins = loop.origins + conv.origins
            uses.remove(source)
            uses.put(number, replace(folded[1], origins=origins))
            before[number] = replace(folded[0], origins=origins)
    graph.steps = [step for n in sorted(uses.steps) for step in (before.get(n), uses.steps[n]) if step]


def gather_before_widening(graph: Graph) -> None:
    """PyTorch decomposes the resizing of a 16-bit image into a copy to float32, and lookups in that copy.

    This comes before fusion, which would have the image's producer store float32.
    """
    uses = Uses(graph)
    for number, step in enumerate(graph.steps):
        if not isinstance(step, Loop) or step.reduced or step.value.op != "load" or step.value.args:
            continue
        narrow, wide = step.value.attr, step.out
        if narrow.dtype not in HALF_TYPES or wide.dtype != "float32" or wide.rank < 4 or not wide.covers_buffer:
            continue
        readers = {n: uses.steps[n] for n in uses.readers[wide.buffer]}
        is_lone = uses.sole_writer(wide.buffer) == number and wide.buffer not in uses.outputs
        if not is_lone or not narrow.has_strides(wide.strides):
            continue

        def redirect(view: View, narrow: View = narrow, wide: View = wide) -> View:
            return (
                replace(view, buffer=narrow.buffer, offset=view.offset + narrow.offset)
                if view.buffer is wide.buffer
                else view
            )

        if all(_only_gathers(reader, wide) and uses.may_delay(number, n) for n, reader in readers.items()):
            for n, reader in readers.items():
                uses.put(n, reader.map_views(redirect))
    uses.commit()
    remove_dead_steps(graph)


def _only_gathers(step: Step, view: View) -> bool:
    if not isinstance(step, Loop) or step.place:
        return False
    return all(node.args for node in E.loads(step.value) if node.attr.buffer is view.buffer)


def _pool_in_depthwise_convs(graph: Graph, target: Target) -> None:
    """Only where a kernel offers to run both, since a pair's parts have no races of their own."""
    uses = Uses(graph)
    for number, conv in enumerate(graph.steps):
        if not isinstance(conv, Conv) or not is_depthwise(conv):
            continue
        out = conv.epilogue.out
        for reader in sorted(uses.readers[out.buffer]) if uses.sole_writer(out.buffer) == number else ():
            loop = uses.steps[reader]
            if isinstance(loop, Loop) and loop.reduced and uses.sole_writer(loop.out.buffer) == reader:
                pair = Fused((conv, loop), (out, loop.out), origins=conv.origins + loop.origins)
                if depthwise.configs(pair, target):
                    uses.remove(reader)
                    uses.put(number, pair)
                    break
    uses.commit()


def fuse_around_convs(graph: Graph, target: Target) -> None:
    _fold_producers(graph, target)
    _pool_in_depthwise_convs(graph, target)
