"""Cheaper forms of activations and of quantization, for narrow results, whose rounding hides the difference."""

from __future__ import annotations

from dataclasses import replace

from ...ir import expr as E
from ...ir.dtypes import QUANTIZED_TYPES
from ...ir.expr import Expr
from ...ir.steps import Loop
from ...ir.view import HALF_TYPES

_ROUNDER = 1.5 * 2**23  # a float32 near this has no fraction, so adding it leaves the nearest integer in the low bits


def _plus_one(node: Expr, function: str) -> Expr | None:
    """x, if the node is function(x) + 1."""
    matches = node.op == "add" and node.args[0].op == function and node.args[1] is E.const(1, "float32")
    return node.args[0].args[0] if matches else None


def faster(node: Expr) -> Expr:
    """A rule for `E.rewrite` that puts activations on the special-function unit."""
    if node.op == "div" and (x := _plus_one(node.args[1], "exp")):  # sigmoid and SiLU
        return E.apply("times_logistic", node.args[0], x.args[0] if x.op == "neg" else -x)
    if x := _plus_one(node, "tanh"):  # GELU's approximation
        return E.apply("times_logistic", 2, x * 2)
    if x := _plus_one(node, "erf"):  # GELU
        return E.apply("one_plus_erf", x)
    return node


def _small_integer(node: Expr) -> int | None:
    """The value of a constant that every cast on the way keeps."""
    converted = node.op in ("cast", "round_to")
    while node.op in ("cast", "round_to"):
        node = node.args[0]
    low, high = (0, 127) if converted else (-255, 255)
    return int(node.attr) if node.op == "const" and low <= node.attr <= high and node.attr % 1 == 0 else None


def _bounded(node: Expr, op: str) -> tuple[Expr, int] | None:
    bound = _small_integer(node.args[1]) if node.op == op else None
    return None if bound is None else (node.args[0], bound)


def _rounded_by_addition(value: Expr) -> Expr | None:
    """clamp(round(x) + zero point) as an int32 that is right in its low bits, without the slow conversion unit."""
    if not (upper := _bounded(value, "min")) or not (lower := _bounded(upper[0], "max")):
        return None
    rounded, zero = _bounded(lower[0], "add") or (lower[0], 0)
    if rounded.op != "nearbyint":
        return None
    shifted = E.clamp(rounded.args[0], lower[1] - zero, upper[1] - zero) + (_ROUNDER + zero - zero % 2)
    bits = Expr("bits", "int32", (shifted,))
    return bits + 1 if zero % 2 else bits  # an odd zero point inside the addition would move the ties


def _largest_magnitude(node: Expr) -> Expr | None:
    """max(-min(amin(x), 0), max(amax(x), 0)), as symmetric quantization spells it, in one reduction."""
    if node.op != "max" or node.args[0].op != "neg":
        return None
    low, high = _bounded(node.args[0].args[0], "min"), _bounded(node.args[1], "max")
    if not low or not high or (low[1], high[1], low[0].op, high[0].op) != (0, 0, "amin", "amax"):
        return None
    return E.reduce("amax", E.apply("abs", low[0].args[0])) if low[0].args == high[0].args else None


def faster_quantization(node: Expr) -> Expr:
    """A rule for `E.rewrite`."""
    if node.dtype == "float32" and node.op == "div" and node.args[1].op != "const":
        return E.apply("quotient", *node.args)
    if node.op == "cast" and node.dtype in ("int8", "uint8") and node.args[0].op == "cast":
        bits = _rounded_by_addition(node.args[0].args[0]) if node.args[0].args[0].dtype == "float32" else None
        return E.cast(bits, node.dtype) if bits else node
    return (node.dtype == "float32" and _largest_magnitude(node)) or node


def with_fast_activations(loop: Loop) -> Loop:
    value = E.rewrite(loop.value, faster) if loop.out.dtype in (*HALF_TYPES, *QUANTIZED_TYPES) else loop.value
    return replace(loop, value=E.rewrite(value, faster_quantization) if loop.out.dtype in QUANTIZED_TYPES else value)
