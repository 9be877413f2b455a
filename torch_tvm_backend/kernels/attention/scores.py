"""Evaluates attention's expressions, such as a `score_mod`, at the scores that a thread holds."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace

from ...ir import expr as E
from ...ir.expr import Expr
from ...ir.size import Size, gcd, surely_le
from ...ir.view import Shape, ceil_div, put
from ...ops.attention import Attention
from ..codegen.code import GpuCode, Tir, div, minimum
from ..codegen.emitter import Tile
from ..codegen.gpu_emitter import GpuEmitter

_KEY = E.position(3, 4)


def _number(node: Expr) -> float | None:
    return node.attr if node.op == "const" and not isinstance(node.attr, Size) else None


def split_factor(value: Expr) -> tuple[Expr, float]:
    """A positive constant factor can wait for the multiplication that precedes the exponential."""
    for rest, constant in (value.args, value.args[::-1]) if value.op == "mul" else ():
        if (factor := _number(constant)) and 2**-20 < factor < 2**20:
            return rest, factor
    return value, 1.0


def with_fast_math(value: Expr, dtype: str) -> Expr:
    """Probabilities are rounded to `dtype`, which hides these errors. tanh.approx has 11 bits: enough for bfloat16."""

    def rule(node: Expr) -> Expr:
        if node.dtype != "float32":
            return node
        if node.op == "div" and (divisor := _number(node.args[1])) and math.isfinite(divisor):
            node = node.args[0] * (1 / divisor)
        if node.op == "mul":
            inner, outer = split_factor(node)
            rest, factor = split_factor(inner)
            return rest * (factor * outer) if inner is not node else node
        if node.op in ("add", "sub") and (product := node.args[1]).op == "mul":
            first, second = product.args
            return E.apply("fma", first if node.op == "add" else -first, second, node.args[0])
        if node.op == "add" and node.args[0].op == "mul":
            return E.apply("fma", *node.args[0].args, node.args[1])
        if node.op == "tanh" and dtype == "bfloat16":
            return E.apply("tanh_approx", *node.args)
        if node.op == "tanh":
            return E.apply("times_logistic", 2, node.args[0] * 2) - 1
        return E.apply("fast_div", *node.args) if node.op == "div" and node.args[1].op == "const" else node

    return E.rewrite(value, rule)


def scaled_score(op: Attention) -> Expr:
    """Of the product as the tensor cores give it."""
    return with_fast_math(
        E.substitute(op.score or E.ACCUMULATOR, {E.ACCUMULATOR: E.ACCUMULATOR * op.scale}), op.query.dtype
    )


def is_bounded(score: Expr) -> bool:
    """A soft cap. Any other score may be as low as a finite mask's fill value."""
    return score.op == "tanh_approx" or (
        score.op == "sub" and score.args[0].op == "times_logistic" and score.args[1].op == "const"
    )


def _divisor(node: Expr, op: str) -> int | None:
    """For the key's quotient or remainder by an even number, as for its row or its column in an image."""
    divisor = _number(node.args[1]) if node.op == op and node.args[0] is _KEY else None
    return int(divisor) if divisor and divisor > 0 and divisor % 2 == 0 else None


def _without_remainders(value: Expr) -> Expr:
    """x[key % n] as x[key - key // n * n], which is contiguous along the keys, so that two share one load."""

    def rule(node: Expr) -> Expr:
        for place, index in enumerate(node.args[1:] if node.op == "load" else (), 4):
            view, n = node.attr, _divisor(index, "rem")
            if n and view.strides[place] == 1 and surely_le(n, view.shape[place]):
                shape = put(view.shape, place, ceil_div(view.shape[3], n))
                strides = put(put(view.strides, place, -n), 3, view.strides[3] + 1)
                args = [E.apply("div", _KEY, n) if each is index else each for each in node.args]
                if node.args.count(index) == 1:
                    return Expr("load", node.dtype, args, replace(view, shape=shape, strides=strides))
        return node

    return E.rewrite(value, rule)


def along_row(
    code: GpuCode,
    value: Expr,
    shape: Shape,
    row: Sequence[Tir],
    columns: Sequence[Tir],
    products: Sequence[Tir] = (),
    *,
    inside: bool = False,
) -> list[Tir]:
    """At each of these even columns and the next. Unless all are `inside`, those beyond the last are a neighbour."""
    emitter, width, results = GpuEmitter(code), gcd(2, shape[3]), list[Tir]()
    is_safe = inside or not any(node.op in ("load", "checked") for node in E.walk(value))
    value = _without_remainders(value)
    quotients = {node: n for node in E.walk(value) if (n := _divisor(node, "div"))}  # the same for both of a pair
    for column in (at + n if n else at for at in columns for n in range(0, 2, width)):
        start = code.let(column if is_safe else minimum(column, shape[3] - width))
        given = {E.ACCUMULATOR: [code.let(each) for each in products[len(results) :][:width]]} if products else {}
        given |= {node: [code.let(div(start, n))] * width for node, n in quotients.items()}
        results += emitter.values(value, Tile([*row, start], (1, 1, 1, width), given))
    return results
