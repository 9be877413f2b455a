"""Cheaper forms of activations and of quantization, for narrow results, whose rounding hides the difference."""

from __future__ import annotations

import math
from dataclasses import replace

from ...ir import expr as E
from ...ir.dtypes import FP8_TYPES, QUANTIZED_TYPES
from ...ir.expr import Expr
from ...ir.size import Size
from ...ir.steps import Loop
from ...ir.view import HALF_TYPES


def _plus_one(node: Expr, function: str) -> Expr | None:
    """x, if the node is function(x) + 1."""
    matches = node.op == "add" and node.args[0].op == function and node.args[1] is E.const(1, "float32")
    return node.args[0].args[0] if matches else None


def _faster(node: Expr) -> Expr:
    """A rule for `E.rewrite` that puts activations on the special-function unit."""
    if node.dtype != "float32":
        return node
    if node.op == "div" and (x := _plus_one(node.args[1], "exp")):  # sigmoid and SiLU
        return E.apply("times_logistic", node.args[0], x.args[0] if x.op == "neg" else -x)
    if x := _plus_one(node, "tanh"):  # GELU's approximation
        return E.apply("times_logistic", 2, x * 2)
    if x := _plus_one(node, "erf"):  # GELU
        return E.apply("one_plus_erf", x)
    if node.op == "mul" and node.args[0].op == "mul":
        x = node.args[0].args[0]
        if node is x * 0.5 * E.apply("one_plus_erf", x * math.sqrt(0.5)):
            return E.apply("gelu", x)
    return node


def _small_integer(node: Expr) -> int | None:
    """The value of a constant that every cast on the way keeps."""
    converted = node.op in ("cast", "round_to")
    while node.op in ("cast", "round_to"):
        node = node.args[0]
    low, high = (0, 127) if converted else (-255, 255)
    return (
        int(node.attr)
        if node.op == "const" and not isinstance(node.attr, Size) and low <= node.attr <= high and node.attr % 1 == 0
        else None
    )


def _bounded(node: Expr, op: str) -> tuple[Expr, int] | None:
    bound = _small_integer(node.args[1]) if node.op == op else None
    return None if bound is None else (node.args[0], bound)


def _before_saturation(value: Expr, dtype: str) -> Expr | None:
    """For clamp(round(x) + zero point) cast to a byte, the float that a saturating store turns into the same."""
    offset = 0
    if value.op == "cast" and (shifted := _bounded(value.args[0], "add")):  # from int8 to uint8
        value, offset = shifted
    while value.op == "cast" and value.dtype != "float32":
        if value.dtype in ("int8", "uint8") and E.integer_range(value.dtype)[0] + offset != E.integer_range(dtype)[0]:
            return None
        value = value.args[0]
    if not (upper := _bounded(value, "min")) or not (lower := _bounded(upper[0], "max")):
        return None
    rounded, zero = _bounded(lower[0], "add") or (lower[0], 0)
    (lowest, highest), low, high = E.integer_range(dtype), lower[1] + offset, upper[1] + offset
    if rounded.op != "nearbyint" or not lowest <= low <= high <= highest:
        return None
    # The zero point is added after the rounding, or it would move the ties.
    result = rounded + (zero + offset) if zero + offset else rounded.args[0]
    result = E.apply("max", result, low) if low > lowest else result
    return E.apply("min", result, high) if high < highest else result


def _largest_magnitude(node: Expr) -> Expr | None:
    """max(-min(amin(x), 0), max(amax(x), 0)), as symmetric quantization spells it, in one reduction."""
    if node.op != "max" or node.args[0].op != "neg":
        return None
    low, high = _bounded(node.args[0].args[0], "min"), _bounded(node.args[1], "max")
    if not low or not high or (low[1], high[1], low[0].op, high[0].op) != (0, 0, "amin", "amax"):
        return None
    return E.reduce("amax", E.apply("abs", low[0].args[0])) if low[0].args == high[0].args else None


def _faster_quantization(node: Expr) -> Expr:
    if node.dtype != "float32":
        return node
    if node.op == "div" and node.args[1].op != "const":
        return E.apply("quotient", *node.args)
    if node.op == "where" and _never_overflows(node):
        return node.args[2]
    return _largest_magnitude(node) or node


def _never_overflows(node: Expr) -> bool:
    """Whether it is where(|x| > limit, _, x), with x clamped inside the limit, as before a cast to float8."""
    test, _, x = node.args
    if test.op != "lt" or test.args[1] is not E.apply("abs", x) or x.op != "min" or x.args[0].op != "max":
        return False
    limit, high, low = test.args[0], x.args[1], x.args[0].args[1]
    return limit.op == high.op == low.op == "const" and -limit.attr <= low.attr <= high.attr <= limit.attr


def with_fast_bytes(loop: Loop) -> Loop:
    """The same results, with conversions to and from 8 bits in fewer instructions."""

    def widen(node: Expr) -> Expr:
        from_byte = node.op == "cast" and node.dtype == "float32" and node.args[0].dtype in ("int8", "uint8")
        return Expr("widen_byte", "float32", node.args) if from_byte else node

    value = loop.value
    if loop.out.dtype in ("int8", "uint8"):
        value = _before_saturation(value, loop.out.dtype) or value
    elif loop.out.dtype in FP8_TYPES and value.op == "round_to" and value.attr == loop.out.dtype:  # the store rounds
        value = value.args[0]
    return replace(loop, value=E.rewrite(value, widen))


def quantizing(loop: Loop) -> Loop:
    """For a loop of a kernel whose main result has 8 bits."""
    return with_fast_bytes(replace(loop, value=E.rewrite(E.rewrite(loop.value, _faster), _faster_quantization)))


def with_fast_activations(loop: Loop) -> Loop:
    if loop.out.dtype in QUANTIZED_TYPES:
        return quantizing(loop)
    return replace(loop, value=E.rewrite(loop.value, _faster)) if loop.out.dtype in HALF_TYPES else loop
