"""A conv together with a sum over each of its output's planes, as in squeeze-and-excitation."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace

from ...ir import domain
from ...ir import expr as E
from ...ir.steps import Loop, Step
from ...ir.view import FLOAT_TYPES
from ..contraction import Conv
from . import Pattern


@dataclass(frozen=True, eq=False)
class Pooled(Pattern):
    pooling: Loop  # as `over_planes` gives it


def is_depthwise(step: Step) -> bool:
    """Whether it is a conv with one filter for each channel of a channels-last image."""
    if not isinstance(step, Conv) or step.transposed or step.offsets or step.is_quantized or step.epilogue.place:
        return False
    x, out = step.x, step.epilogue.out
    is_channels_last = x.rank == 4 and x.strides[1] == out.strides[1] == 1
    return is_channels_last and step.groups == x.shape[1] == step.columns != 1 and out.dtype in FLOAT_TYPES


def over_planes(conv: Conv, loop: Loop) -> Loop | None:
    """`loop` over (image, channel), with the plane's sum as its accumulator, if it reads nothing but those sums."""
    out = conv.epilogue.out
    shape = (*out.shape[:2], math.prod(out.shape[2:]))
    simple, planes = domain.simplify(loop), out.reshape(shape)
    if planes is None or simple.out.numel != out.numel or simple.place or len(simple.reduced) != 1:
        return None
    flat = domain.reshape(simple, shape) if simple.shape[-1] == shape[2] else None
    if flat is None or flat.out.strides[2]:
        return None
    value = E.substitute(flat.value, {E.reduce("sum", E.load(planes)): E.ACCUMULATOR})
    if any(node.op in ("load", "index", *E.REDUCTIONS) for node in E.walk(value)):
        return None
    return domain.permute(replace(flat, value=value), 0, 1)
