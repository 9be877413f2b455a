"""Attention as two products with a softmax between them: for the CPU, for float32, and for heads of unusual sizes."""

from __future__ import annotations

import math
from collections.abc import Sequence

from ...ir import expr as E
from ...ir.size import highest
from ...ir.steps import Loop, Step, copy
from ...ir.target import Target
from ...ir.view import View, allocate
from ...ops.attention import Attention
from ...ops.contraction import Matmul
from ..family import LAST, Config, Family, configs_of

_MAX_SCORES = 2**28  # elements, all in memory at once
_RACED_FLOPS = 2**24  # smaller attention cannot gain enough on the library to repay its builds


def _matrices(view: View, count: int, steps: list[Step]) -> View:
    """In float32, as so many matrices. Heads that share their keys become further rows."""
    shape = (count, view.numel // count // view.shape[3], view.shape[3])
    if view.dtype == "float32" and (matrices := view.reshape(shape)):
        return matrices
    steps.append(copy(view, dense := allocate("float32", view.shape)))
    return _reshaped(dense, shape)


def _reshaped(dense: View, shape: Sequence[int]) -> View:
    reshaped = dense.reshape(shape)
    assert reshaped is not None
    return reshaped


def masked_scores(step: Attention, products: E.Expr, mask: E.Expr | None) -> E.Expr:
    """Over (batch, head, query, key)."""
    value = products * step.scale
    if mask:
        value = E.where(E.apply("eq", mask, -math.inf), -math.inf, value + mask) if step.masked_fill else value + mask
    if step.is_banded:
        distance, (low, high) = E.index((0, 0, -1, 1)), step.diagonals
        value = E.where((distance >= low) & (distance <= high), value, -math.inf)
    return value


def _softmax(step: Attention, scores: View, probs: View) -> Loop:
    value = masked_scores(step, E.load(scores), E.load(step.mask) if step.mask else None)
    row_max = E.reduce("amax", value)
    power = E.apply("exp", value - row_max)
    result = E.where(E.apply("eq", row_max, -math.inf), 0, power * (1.0 / E.reduce("sum", power)))
    return Loop(probs, result, (3,))


def _parts(step: Attention) -> list[Step]:
    steps: list[Step] = []
    count = math.prod(step.key.shape[:2])
    query, key, value = (_matrices(view, count, steps) for view in (step.query, step.key, step.value))
    scores, probs = (allocate("float32", (*step.query.shape[:3], key.shape[1])) for _ in range(2))
    square, tall = ((count, query.shape[1], columns) for columns in (key.shape[1], value.shape[2]))
    out = step.out if step.out.reshape(tall) else allocate(step.out.dtype, step.out.shape)
    steps += [
        Matmul(query, key.permute(0, 2, 1), Loop(_reshaped(scores, square), E.ACCUMULATOR), tf32=False),
        _softmax(step, scores, probs),
        Matmul(_reshaped(probs, square), value, Loop(_reshaped(out, tall), E.ACCUMULATOR), tf32=False),
    ]
    return steps if out is step.out else [*steps, copy(out, step.out)]


def unfused_families(products: Sequence[Family]) -> tuple[Family, Family]:
    """Each product gets a kernel from the first of `products` that offers one."""

    def kernels(product: Matmul, target: Target) -> list[Step]:
        offers = ((family, config) for family in products for config in configs_of(family, product, target))
        family, config = next(offers, (None, {}))
        return family.expand(product, config, target) if family else []

    def expand(step: Attention, config: Config, target: Target) -> list[Step]:
        return [
            each for part in _parts(step) for each in (kernels(part, target) if isinstance(part, Matmul) else [part])
        ]

    def family(name: str, *, raced: bool) -> Family:
        def configs(step: Step, target: Target) -> list[Config]:
            if not isinstance(step, Attention):
                return []
            if highest(math.prod(step.query.shape[:3]) * step.key.shape[2]) > _MAX_SCORES:
                return []
            if (step.query.dtype == "float32" and step.flops >= _RACED_FLOPS) != raced:
                return []
            return [{}] if all(kernels(part, target) for part in _parts(step) if isinstance(part, Matmul)) else []

        return Family(name, configs, expand, 1, lambda step, target: LAST, "" if raced else "library")

    return family("unfused_attention", raced=True), family("spare_attention", raced=False)
