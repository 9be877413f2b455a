"""Convs and matmuls that tensor cores cannot help, as plain loops: depthwise convs and matrix-vector products."""

from __future__ import annotations

import functools
import itertools
import math
from dataclasses import replace

from ...ir import domain
from ...ir import expr as E
from ...ir.steps import Loop, Step
from ...ir.target import Target
from ...ir.view import allocate
from ...ops.contraction import Contraction, Conv, Matmul
from ..codegen.fma import add_product
from ..family import FIRST, LAST, Config, Family
from ..gemm.implicit import from_conv, moved
from . import cpu_loop, gpu_loop, gpu_reduce

LOOP_FAMILIES = (gpu_loop.FAMILY, gpu_reduce.FAMILY, cpu_loop.FAMILY)
_MAX_TERMS = 81  # products in one unrolled sum
_NARROW = 8  # rows or columns up to which a product is limited by memory, not arithmetic
_TINY_FLOPS = 2**22


def as_windows(conv: Conv, steps: list[Step]) -> Loop:
    """Over (group, image, y, x, filter of the group)."""
    gemm = from_conv(conv)
    epilogue, weight = gemm.epilogue, gemm.weight
    if conv.groups > 1:  # channels innermost, as in the output
        weight = moved(weight, steps, allocate(weight.dtype, weight.shape, (2, 3, 4, 0, 1)))
    terms = []
    for tap_y, tap_x, channel in itertools.product(*map(range, weight.shape[2:])):
        window = {
            axis: E.position(axis, 5, stride, tap * gap - pad)
            for axis, tap, stride, gap, pad in zip(
                (2, 3), (tap_y, tap_x), gemm.stride, gemm.dilation, gemm.padding, strict=True
            )
        }
        factor = weight.select(4, channel).select(3, tap_x).select(2, tap_y).unsqueeze(1).unsqueeze(1).unsqueeze(1)
        pixel = E.gather(gemm.x.narrow(4, channel, 1), epilogue.shape, window)
        terms.append(domain.product(pixel, E.load(factor.expand(epilogue.shape))))
    exact = conv.accumulator is E.INTEGER_ACCUMULATOR
    total = functools.reduce(lambda total, term: total + term if exact else add_product(term, total), terms)
    return replace(epilogue, value=E.substitute(epilogue.value, {conv.accumulator: total}))


def _as_loop(step: Contraction, steps: list[Step]) -> Loop | None:
    columns = step.columns
    rows = step.epilogue.out.numel // columns // (step.x.shape[0] if isinstance(step, Matmul) else 1)
    narrow = min(rows, columns) <= _NARROW or step.flops <= _TINY_FLOPS
    if isinstance(step, Matmul):
        return (
            domain.dot_products(step.epilogue, step.x.unsqueeze(2), step.weight.permute(0, 2, 1).unsqueeze(1))
            if narrow
            else None
        )
    assert isinstance(step, Conv)
    if step.transposed or step.offsets or step.is_3d:
        return None
    if step.depth <= _MAX_TERMS and (step.groups > 1 or (narrow and step.x.shape[1] <= _NARROW)):
        return as_windows(step, steps)
    if (
        narrow
        and math.prod(step.weight.shape[2:]) == 1
        and step.groups == 1
        and (step.stride, step.padding) == ((1, 1), (0, 0))
    ):
        x, weight = (view.permute(0, 2, 3, 1) for view in (step.x, step.weight))
        return domain.dot_products(step.epilogue, x.unsqueeze(1), weight.unsqueeze(0))
    return None


def configs(step: Step, target: Target) -> list[Config]:
    loop = _as_loop(step, []) if isinstance(step, Contraction) else None
    return [config for family in LOOP_FAMILIES for config in family.configs(loop, target)]


def expand(step: Contraction, config: Config, target: Target) -> list[Step]:
    steps: list[Step] = []
    loop = _as_loop(step, steps)
    family = next(family for family in LOOP_FAMILIES if family.configs(loop, target))
    return steps + family.expand(loop, config, target)


def priority(step: Contraction, target: Target) -> float:
    depthwise = isinstance(step, Conv) and step.groups > 1 and step.weight.shape[1] == 1
    narrow = min(step.columns, step.epilogue.out.numel // step.columns) <= _NARROW // 2
    return FIRST if depthwise or (narrow and target.is_gpu) else LAST


FAMILY = Family("direct", configs, expand, quick=3, priority=priority)
