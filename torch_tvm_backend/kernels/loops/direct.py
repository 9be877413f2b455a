"""Convs and matmuls that tensor cores cannot help, as plain loops: depthwise convs and matrix-vector products."""

from __future__ import annotations

import functools
import itertools
from dataclasses import replace

from ...ir import domain
from ...ir import expr as E
from ...ir.size import highest, hint
from ...ir.steps import Loop, Step
from ...ir.target import Target
from ...ops.contraction import Contraction, Conv, Matmul
from ...ops.grouped_matmul import GroupedMatmul
from ...ops.grouped_matmul.forms import row_by_row
from ..codegen.fma import add_product
from ..family import FIRST, LAST, TEMPLATE, Config, Family
from ..gemm.implicit import copied, from_conv
from . import cpu_loop, gpu_loop, gpu_reduce

LOOP_FAMILIES = (gpu_loop.FAMILY, gpu_reduce.FAMILY, cpu_loop.FAMILY)
_MAX_TERMS = 81  # products in one unrolled sum
_NARROW = 8  # rows or columns up to which a product is limited by memory, not arithmetic
_TINY_FLOPS = 2**22
_SHORT_GROUP = 2  # rows, on average, up to which reading a weight for each of them may pay


def as_windows(conv: Conv, steps: list[Step]) -> Loop:
    """Over (group, image, y, x, filter of the group)."""
    gemm = from_conv(conv)
    epilogue, weight = gemm.epilogue, gemm.weight
    if conv.groups > 1:  # channels innermost, as in the output
        weight = copied(weight, steps, (2, 3, 4, 0, 1))
    terms = []
    for tap_y, tap_x, channel in itertools.product(*map(range, weight.shape[2:])):
        first = gemm.input_pixel((0, 0), (tap_y, tap_x))
        window = {2 + d: E.position(2 + d, 5, gemm.stride[d], first[d]) for d in range(2)}
        factor = weight.select(4, channel).select(3, tap_x).select(2, tap_y).unsqueeze(1).unsqueeze(1).unsqueeze(1)
        pixel = E.gather(gemm.x.narrow(4, channel, 1), epilogue.shape, window)
        terms.append(domain.product(pixel, E.load(factor.expand(epilogue.shape))))
    exact = conv.accumulator is E.INTEGER_ACCUMULATOR
    total = functools.reduce(lambda total, term: total + term if exact else add_product(term, total), terms)
    return replace(epilogue, value=E.substitute(epilogue.value, {conv.accumulator: total}))


def _as_loop(step: Contraction | GroupedMatmul, steps: list[Step]) -> Loop | None:
    if isinstance(step, GroupedMatmul):
        return row_by_row(step, steps)
    columns = step.columns
    rows = step.epilogue.out.numel // columns // (step.x.shape[0] if isinstance(step, Matmul) else 1)
    narrow = min(hint(rows), hint(columns)) <= _NARROW or hint(step.flops) <= _TINY_FLOPS
    if isinstance(step, Matmul):
        x, weight = step.x.unsqueeze(2), step.weight.permute(0, 2, 1).unsqueeze(1)
        # An exact one was a reduction in eager. As such it splits a long sum over more blocks than a template can.
        return domain.dot_products(step.epilogue, x, weight) if narrow or step.exact else None
    assert isinstance(step, Conv)
    if step.transposed or step.offsets or step.is_3d:
        return None
    if highest(step.depth) <= _MAX_TERMS and (step.groups != 1 or (narrow and step.x.shape[1] <= _NARROW)):
        return as_windows(step, steps)
    if narrow and step.groups == 1 and (step.weight.shape[2:], step.stride, step.padding) == ((1, 1), (1, 1), (0, 0)):
        x, weight = (view.permute(0, 2, 3, 1) for view in (step.x, step.weight))
        return domain.dot_products(step.epilogue, x.unsqueeze(1), weight.unsqueeze(0))
    return None


def _has_short_groups(step: Step) -> bool:
    return isinstance(step, GroupedMatmul) and hint(step.x.shape[0]) <= _SHORT_GROUP * step.groups


def _loop_configs(step: Contraction | GroupedMatmul, target: Target) -> list[Config]:
    loop = _as_loop(step, [])
    return [config for family in LOOP_FAMILIES for config in family.configs(loop, target)]


def configs(step: Step, target: Target) -> list[Config]:
    is_offered = isinstance(step, Contraction) or _has_short_groups(step)
    return _loop_configs(step, target) if is_offered else []  # type: ignore[arg-type]


def _spare_configs(step: Step, target: Target) -> list[Config]:
    """For a GPU that has no template for grouped products, where the library may not run either."""
    is_spare = isinstance(step, GroupedMatmul) and target.is_gpu and not _has_short_groups(step)
    return _loop_configs(step, target) if is_spare else []  # type: ignore[arg-type]


def expand(step: Contraction | GroupedMatmul, config: Config, target: Target) -> list[Step]:
    steps: list[Step] = []
    loop = _as_loop(step, steps)
    family = next(family for family in LOOP_FAMILIES if family.configs(loop, target))
    return steps + family.expand(loop, config, target)


def priority(step: Contraction | GroupedMatmul, target: Target) -> float:
    if isinstance(step, GroupedMatmul):  # it needs neither packed weights nor a wait for the host
        return TEMPLATE + 0.5
    depthwise = isinstance(step, Conv) and step.groups > 1 and step.weight.shape[1] == 1
    narrow = min(hint(step.columns), hint(step.epilogue.out.numel // step.columns)) <= _NARROW // 2
    return FIRST if depthwise or (narrow and target.is_gpu) else LAST


FAMILY = Family("direct", configs, expand, quick=3, priority=priority)
SPARE_GROUPED = Family("spare_grouped", _spare_configs, expand, 1, lambda step, target: LAST, "grouped_library")
