"""A template that stores its bare sums, and a loop that finishes them. A config names the template.

A template has too few warps to hide the latency of float32's exact division and transcendentals, so behind a short sum
a second pass over the result costs less. That pass also fills the outputs that a transposed conv's taps never reach.
"""

from __future__ import annotations

import math
from dataclasses import replace

from ...ir import expr as E
from ...ir.expr import Expr
from ...ir.size import hint, lowest
from ...ir.steps import Loop, Step
from ...ir.target import Target
from ...ir.view import View, allocate, ceil_div, channels_last
from ...ops.contraction import Contraction, Conv
from ..family import LAST, Config, Family, configs_of
from .implicit import check_conv_sizes
from .sm80 import ampere
from .sm90 import conv3d, hopper, tf32x3

_TEMPLATES = {each.FAMILY.name: each.FAMILY for each in (hopper, conv3d, tf32x3, ampere)}
_LEAST_OUTPUTS = 2**14  # for each multiprocessor
_SHORT_SUM = 1024


def _gaps(step: Contraction) -> list[int]:
    """Where a transposed conv's stride and dilation share a factor, its taps reach only one output in so many."""
    return list(map(math.gcd, step.stride, step.dilation)) if isinstance(step, Conv) and step.transposed else [1]


def _bare(sums: View) -> Loop:
    return Loop(sums, E.ACCUMULATOR)


def _without_gaps(conv: Conv) -> tuple[Conv, Expr]:
    """The conv of the outputs that its taps reach, and the sum for any output."""
    out, gaps = conv.epilogue.out, _gaps(conv)
    firsts = [-pad % gap for pad, gap in zip(conv.padding, gaps, strict=True)]
    sides = [ceil_div(size - first, gap) for size, first, gap in zip(out.shape[2:], firsts, gaps, strict=True)]
    sums, places = allocate("float32", (*out.shape[:2], *sides), out.order()), []
    for axis, (first, gap) in enumerate(zip(firsts, gaps, strict=True), 2):
        at = E.position(axis, out.rank) - first
        places.append(E.where(E.apply("eq", E.apply("rem", at, gap), 0), E.apply("div", at, gap), -1))
    stride, padding, dilation = (
        tuple(map(ceil_div, each, gaps)) for each in (conv.stride, conv.padding, conv.dilation)
    )
    reached = replace(conv, epilogue=_bare(sums), stride=stride, padding=padding, dilation=dilation)
    return reached, E.gather(sums, out.shape, dict(enumerate(places, 2)))


def _split(step: Contraction) -> tuple[Contraction, Loop]:
    shape, product = step.epilogue.shape, step
    if isinstance(step, Conv) and max(_gaps(step)) > 1:
        product, total = _without_gaps(step)
    else:
        sums = allocate("float32", shape, channels_last(len(shape)) if isinstance(step, Conv) else None)
        product, total = replace(step, epilogue=_bare(sums)), E.load(sums)
    return product, replace(step.epilogue, value=E.substitute(step.epilogue.value, {E.ACCUMULATOR: total}))


def _has_slow_epilogue(step: Contraction) -> bool:
    """A 16-bit result gets cheap approximations in the template."""
    costly = (node for node in E.walk(step.epilogue.value) if node.op in E.COSTLY)
    is_short = hint(step.depth) <= _SHORT_SUM and step.epilogue.out.dtype == "float32"
    return is_short and any(E.ACCUMULATOR in E.walk(node) for node in costly)


def configs(step: Step, target: Target) -> list[Config]:
    if not target.is_gpu or not isinstance(step, Contraction) or step.accumulator is not E.ACCUMULATOR:
        return []
    if isinstance(step, Conv):
        check_conv_sizes(step)
    has_gaps = max(_gaps(step)) > 1
    if hint(step.epilogue.out.numel) < _LEAST_OUTPUTS * target.cores or not (has_gaps or _has_slow_epilogue(step)):
        return []
    product = _split(step)[0]
    if min(map(lowest, product.epilogue.shape)) < 1:
        return []
    offers = ([{"template": name, **c} for c in configs_of(f, product, target)] for name, f in _TEMPLATES.items())
    return next(filter(None, offers), [])


def expand(step: Contraction, config: Config, target: Target) -> list[Step]:
    config, (product, rest) = dict(config), _split(step)
    return [*_TEMPLATES[config.pop("template")].expand(product, config, target), rest]


FAMILY = Family("split_epilogue", configs, expand, quick=2, priority=lambda step, target: LAST)
