"""Attention as two products with a softmax between them: for the CPU, for float32, and for heads of unusual sizes."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace

from ...ir import domain
from ...ir import expr as E
from ...ir.size import highest
from ...ir.steps import Loop, Step, copy, scatter
from ...ir.target import Target
from ...ir.view import Shape, View, allocate
from ...ops.attention import Attention
from ...ops.attention_gradient import AttentionGradient, BiasGradient
from ...ops.contraction import Matmul
from ..family import LAST, Config, Family, configs_of
from .masking import visible_scores

_MAX_SCORES = 2**28  # elements, all in memory at once
_MAX_FLEX_SCORES = 2**22  # the memory of flex attention is to grow in line with the length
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


def _softmax(step: Attention, scores: View, probs: View) -> list[Loop]:
    loops, visible = visible_scores(step)
    value = step.masked_scores(E.load(scores), visible)
    row_max = E.reduce("amax", value)
    power, is_empty = E.apply("exp", value - row_max), E.apply("eq", row_max, -math.inf)
    loops.append(Loop(probs, E.where(is_empty, 0, power * (1.0 / E.reduce("sum", power))), (3,)))
    if step.log_sums:
        log_sum = E.where(is_empty, -math.inf, row_max + E.apply("log", E.reduce("sum", power)))
        loops.append(Loop(step.log_sums.unsqueeze(3).expand(step.scores), log_sum, (3,)))
    return loops


def _product(x: View, weight: View, out: View, scale: float = 1.0) -> list[Step]:
    """`out` has an axis for the batch and one for the heads."""
    shape, value = (*x.shape[:2], weight.shape[2]), E.ACCUMULATOR if scale == 1 else E.ACCUMULATOR * scale
    result = out if out.reshape(shape) else allocate(out.dtype, out.shape)
    product = Matmul(x, weight, Loop(_reshaped(result, shape), value), tf32=False)
    return [product] if result is out else [product, copy(result, out)]


def _forward_parts(step: Attention) -> list[Step]:
    steps: list[Step] = []
    count = math.prod(step.key.shape[:2])
    query, key, value = (_matrices(view, count, steps) for view in (step.query, step.key, step.value))
    scores, probs = (allocate("float32", step.scores) for _ in range(2))
    steps += [*_product(query, key.permute(0, 2, 1), scores), *_softmax(step, scores, probs)]
    return steps + _product(_matrices(probs, count, steps), value, step.out)


def _bias_gradient(bias: BiasGradient, terms: E.Expr, scores: Shape) -> list[Loop]:
    """Terms along an axis on which the place does not depend are summed before they are scattered."""
    summed = tuple(d for d in range(4) if d not in E.varying_axes(bias.place))
    sums = allocate("float32", [1 if d in summed else n for d, n in enumerate(scores)])
    place = domain.remap_value(bias.place, domain.Mapping(sums.shape, tuple((d, 1) for d in range(4)), (0,) * 4))
    window = bias.out.expand((*sums.shape, *bias.out.shape))
    return [
        Loop(bias.out, E.const(0, "float32")),
        Loop(sums.expand(scores), E.reduce("sum", terms) if summed else terms, summed),
        Loop(window.select(4, 0), scatter(E.load(sums), E.load(window, [place]), "add")),
    ]


def _softmax_gradient(step: AttentionGradient, scores: View, grad_probs: View, probs: View, grads: View) -> list[Loop]:
    forward, deltas = step.forward, allocate("float32", scores.shape[:3])
    loops, visible = visible_scores(forward)

    def of_query(view: View, shape: Sequence[int] = scores.shape) -> E.Expr:
        return E.load(view.unsqueeze(3).expand(shape))

    delta = E.reduce("sum", E.load(forward.out) * E.load(step.grad_out))
    delta = delta - of_query(step.grad_log_sums, forward.out.shape) if step.grad_log_sums else delta
    value = forward.masked_scores(E.load(scores), visible)
    hidden, prob = E.apply("eq", value, -math.inf), E.apply("exp", E.apply("min", value - of_query(step.log_sums), 0))

    def times(factor: E.Expr | None) -> E.Expr:
        grad = E.load(probs) * (E.load(grad_probs) - of_query(deltas))
        return E.where(hidden, 0, grad * step.of_products(factor, E.load(scores))) if factor else grad

    loops += [Loop(deltas.unsqueeze(3).expand(forward.out.shape), delta, (3,)), Loop(probs, E.where(hidden, 0, prob))]
    for bias in step.biases:
        loops += _bias_gradient(bias, times(bias.factor), scores.shape)
    return [*loops, Loop(grads, times(step.slope))]


def _gradient_parts(step: AttentionGradient) -> list[Step]:
    steps: list[Step] = []
    forward, count = step.forward, math.prod(step.forward.key.shape[:2])
    scores, grad_probs, probs, grads = squares = [allocate("float32", forward.scores) for _ in range(4)]
    views = forward.query, forward.key, forward.value, step.grad_out, probs, grads
    query, key, value, grad_out, probs, grads = (_matrices(view, count, steps) for view in views)
    steps += [*_product(query, key.permute(0, 2, 1), scores), *_product(grad_out, value.permute(0, 2, 1), grad_probs)]
    steps += _softmax_gradient(step, *squares)
    factors = {
        "query": (grads, key),
        "key": (grads.permute(0, 2, 1), query),
        "value": (probs.permute(0, 2, 1), grad_out),
    }
    for name, out in step.gradients.items():
        steps += _product(*factors[name], out, 1.0 if name == "value" else forward.scale)
    return steps


def _parts(step: Attention | AttentionGradient) -> list[Step]:
    return _forward_parts(step) if isinstance(step, Attention) else _gradient_parts(step)


def unfused_families(products: Sequence[Family]) -> list[Family]:
    """Each product gets a kernel from the first of `products` that offers one."""

    def kernels(product: Matmul, target: Target) -> list[Step]:
        offers = ((family, config) for family in products for config in configs_of(family, product, target))
        family, config = next(offers, (None, {}))
        return family.expand(product, config, target) if family else []

    def expand(step: Attention | AttentionGradient, config: Config, target: Target) -> list[Step]:
        return [
            each for part in _parts(step) for each in (kernels(part, target) if isinstance(part, Matmul) else [part])
        ]

    def if_feasible(step: Attention | AttentionGradient, forward: Attention, target: Target) -> list[Config]:
        if forward.dropout or highest(math.prod(forward.scores)) > (
            _MAX_FLEX_SCORES if step is forward and not forward.is_plain else _MAX_SCORES
        ):
            return []
        return [{}] if all(kernels(part, target) for part in _parts(step) if isinstance(part, Matmul)) else []

    def family(name: str, *, raced: bool) -> Family:
        def configs(step: Step, target: Target) -> list[Config]:
            if not isinstance(step, Attention) or step.pages or step.only_max:
                return []
            if (step.query.dtype == "float32" and step.flops >= _RACED_FLOPS) != raced:
                return []
            return if_feasible(step, step, target)

        return Family(name, configs, expand, 1, lambda step, target: LAST, "" if raced else "library")

    def gradient_configs(step: Step, target: Target) -> list[Config]:
        return if_feasible(step, step.forward, target) if isinstance(step, AttentionGradient) else []

    spare = family("spare_attention", raced=False)
    gradient = replace(spare, name="unfused_attention_gradient", configs=gradient_configs)
    return [
        family("unfused_attention", raced=True),
        spare,
        replace(gradient, outclassed_by="hopper_attention_gradient"),
    ]
