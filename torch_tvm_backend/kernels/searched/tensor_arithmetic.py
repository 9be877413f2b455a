"""Our scalar operations, spelled so that they keep their meaning through TVM's simplifier.

Every schedule passes through it. It assumes that no float is NaN or infinite, and that no integer overflows.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable

from tvm import te, tirx

from ...ir import expr as E
from ...ir.expr import Expr
from ...ir.view import FLOAT_TYPES
from ..codegen.code import Tir, type_of
from ..codegen.emitter import constant
from ..codegen.fma import is_rounded_addition, may_end_in_a_product

_ARITHMETIC: dict[str, Callable[..., Tir]] = {
    "add": operator.add,
    "sub": lambda a, b: a + -b,  # TVM would cancel (x + y) - y
    "mul": operator.mul,
    "div": operator.truediv,
    "neg": operator.neg,
}
_FUNCTIONS = {op: f"{op}f" for op in E.LIBM | E.ROUNDINGS | {"sqrt"}} | {"abs": "fabsf"}
_COMPARISONS = {"eq": tirx.EQ, "ne": tirx.EQ, "lt": tirx.LT, "le": tirx.LE}
_LOGICAL = {"and": tirx.And, "or": tirx.Or, "not": tirx.Not}
_EXTREMES = {"max": "max", "amax": "max", "min": "min", "amin": "min"}
_MAGNITUDE, _INFINITY = 0x7FFFFFFF, 0x7F800000

REDUCERS = {
    "sum": te.sum,
    "prod": te.comm_reducer(lambda a, b: a * b, lambda dtype: tirx.const(1, dtype), name="prod"),
    "amax": te.max,
    "amin": te.min,
}


def _is_clamp(node: Expr) -> bool:
    return node.op in ("max", "min") and node.args[1].op == "const" and node.args[1].attr == node.args[1].attr


def is_plain_arithmetic(node: Expr) -> bool:
    """What TVM's rules for convs and matmuls, its tensor-core ones included, can have in an epilogue."""
    return node.dtype == "float32" and (node.op in _ARITHMETIC or node.op == "round_to" or _is_clamp(node))


def is_supported(node: Expr) -> bool:
    if node.op in ("const", "index", "where", *_COMPARISONS, "max", "min"):
        return True
    if node.op == "cast":
        return node.dtype == "float32" or node.args[0].dtype == "bool"
    if node.dtype == "bool":
        return node.op in _LOGICAL
    return node.dtype == "float32" and node.op in (*_ARITHMETIC, *_FUNCTIONS, *REDUCERS, "rsqrt", "round_to")


def with_ranked_extremes(root: Expr) -> Expr:
    """TVM's maxima and minima drop NaN. So they are taken of integers in the floats' order, with NaN ahead."""

    def rank(value: Expr, kind: str) -> Expr:
        return value.args[0] if (value.op, value.attr) == ("unrank", kind) else Expr("rank", "int32", (value,), kind)

    def rule(node: Expr) -> Expr:
        kind = _EXTREMES.get(node.op)
        if kind is None or node.dtype != "float32" or _is_clamp(node):
            return node
        return Expr("unrank", "float32", (Expr(node.op, "int32", [rank(arg, kind) for arg in node.args]),), kind)

    return E.rewrite(root, rule)


def tree_size(root: Expr) -> int:
    """TVM's expressions are trees, in which a value counts once for each mention."""
    sizes: dict[Expr, int] = {}
    for node in E.walk(root):
        mentions = 2 if _is_clamp(node) or node.op in _COMPARISONS else 1
        sizes[node] = 1 + mentions * sum(1 if arg.op in REDUCERS else sizes[arg] for arg in node.args)
    return sum(size for node, size in sizes.items() if node is root or node.op in REDUCERS)


def stored_type(dtype: str) -> str:
    """TVM's own bfloat16 needs the CUDA toolkit's headers."""
    return {"bool": "uint8", "bfloat16": "uint16"}.get(dtype, dtype)


def from_stored(value: Tir, dtype: str) -> Tir:
    if dtype == "bfloat16":
        return tirx.reinterpret("float32", value.astype("int32") << 16)
    if dtype == "bool":
        return tirx.NE(value, tirx.const(0, "uint8"))
    return value.astype("float32") if dtype in FLOAT_TYPES else value


def to_stored(value: Tir, dtype: str) -> Tir:
    return (_named(value, _bfloat16_bits) if dtype == "bfloat16" else value).astype(stored_type(dtype))


def _named(value: Tir, use: Callable[[Tir], Tir]) -> Tir:
    """For a `use` that mentions it several times. Else TVM takes a minute to draw a few schedules of a max pool."""
    value = value.asobject() if isinstance(value, te.TensorSlice) else value
    name = tirx.Var("value", type_of(value))
    return tirx.Let(name, value, use(name))


def _bfloat16_bits(value: Tir) -> Tir:
    bits, one, sixteen = tirx.reinterpret("uint32", value), tirx.const(1, "uint32"), tirx.const(16, "uint32")
    nearest_even = (bits + tirx.const(0x7FFF, "uint32") + (bits >> sixteen & one)) >> sixteen
    return tirx.Select(_is_number(value), nearest_even, tirx.const(0x7FC0, "uint32"))


def _is_number(value: Tir) -> Tir:
    return tirx.LE(tirx.reinterpret("int32", value) & _MAGNITUDE, tirx.const(_INFINITY, "int32"))


def _mirrored(bits: Tir) -> Tir:
    return bits ^ (bits >> 31 & _MAGNITUDE)


def _float_constant(value: float) -> Tir:
    """TVM would fold x * 0 to 0, and refuses x / 0. It does not look into a bit pattern."""
    result = constant(value, "float32")
    if result.value != 0:
        return result
    minus_zero = tirx.reinterpret("float32", tirx.const(_MAGNITUDE + 1, "uint32"))  # it takes 0 for a null pointer
    return minus_zero if math.copysign(1, value) < 0 else -minus_zero


def _compare(node: Expr, args: list[Tir]) -> Tir:
    dtype = node.args[0].dtype
    result = _COMPARISONS[node.op](*(arg.astype("int32") if dtype == "bool" else arg for arg in args))
    if dtype == "float32":  # TVM would turn `not a < b` into `b <= a`, and `x == x` into true
        result = tirx.all(result, *map(_is_number, args))
    return tirx.Not(result) if node.op == "ne" else result


def operation(node: Expr, args: list[Tir]) -> Tir:
    """Any supported node but a load, an index or a reduction, after `with_ranked_extremes`."""
    op = node.op
    if op == "const":
        return _float_constant(node.attr) if node.dtype == "float32" else constant(node.attr, node.dtype)
    if op == "rank":
        ahead = tirx.const(_MAGNITUDE if node.attr == "max" else -_MAGNITUDE, "int32")  # both unrank to a NaN
        return _named(args[0], lambda x: tirx.Select(_is_number(x), _mirrored(tirx.reinterpret("int32", x)), ahead))
    if op == "unrank":
        return tirx.reinterpret("float32", _named(args[0], _mirrored))
    if op in ("max", "min") and node.dtype == "float32":
        value, limit = args[0], constant(node.args[1].attr, "float32")
        return tirx.Select(value < limit if op == "max" else limit < value, limit, value)
    if op in ("max", "min"):
        return (tirx.Max if op == "max" else tirx.Min)(*args)
    if op == "round_to":
        return from_stored(to_stored(args[0], node.attr), node.attr)
    if op == "cast":
        return args[0].astype(node.dtype)
    if op == "where":
        return tirx.Select(*args)
    if op in _COMPARISONS:
        return _compare(node, args)
    if op == "rsqrt":
        return 1.0 / tirx.call_pure_extern("float32", "sqrtf", *args)
    if op in _FUNCTIONS:
        return tirx.call_pure_extern("float32", _FUNCTIONS[op], *args)
    if is_rounded_addition(node):  # contracted or not, a product plus zero is the rounded product
        args = [x + _float_constant(0) if may_end_in_a_product(a) else x for a, x in zip(node.args, args, strict=True)]
    return (_LOGICAL | _ARITHMETIC)[op](*args)
