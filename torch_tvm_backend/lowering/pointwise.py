"""Element-wise ops. The result's dtype is eager's, and operands are converted to it unless an op says otherwise."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from ..ir import expr as E
from ..ir.expr import Expr, apply, where
from ..ir.size import Size, surely_le
from ..ir.view import FLOAT_TYPES, View
from .builder import Argument, Builder, dtype_name
from .registry import lowers, require

Formula = Callable[..., Expr]


def _read(b: Builder, x: Argument) -> Expr:
    """A 0-d factor such as a loss scale keeps its float32 range beside a 16-bit tensor."""
    return b.read(x, E.compute_type(b.dtype) if isinstance(x, View) and not x.rank else None)


def formula(
    *overloads: str, operands: int = 1, discontinuous: bool = False, floats: bool = False
) -> Callable[[Formula], Formula]:
    """The first `operands` arguments arrive as expressions, which keep eager's rounding if it is `discontinuous`."""

    def register(function: Formula) -> Formula:
        @lowers(*overloads)
        def rule(b: Builder, *args: Any, **kwargs: Any) -> View:
            require(not floats or b.dtype in FLOAT_TYPES, "an integer result")
            values = [b.read_rounded(x) if discontinuous else _read(b, x) for x in args[:operands]]
            # A gradient may come in any layout. The saved activation has the one that the network runs in.
            sources = args[::-1] if overloads[0].endswith("_backward") else args
            return b.compute(function(*values, *args[operands:], **kwargs), *sources)

        return function

    return register


def _is_float(x: Expr) -> bool:
    return x.dtype == "float32"


def _scaled(x: Expr, factor: E.Scalar) -> Expr:
    return x if factor == 1 else x * factor


def _is_nan(x: Expr) -> Expr:
    return apply("ne", x, x)


for _name in sorted(E.LIBM - {"atan2", "pow", "fmod"} | {"sqrt", "rsqrt"}):
    formula(_name)(partial(apply, _name))
for _name, _op in {"floor": "floor", "ceil": "ceil", "trunc": "trunc", "round": "nearbyint"}.items():
    formula(_name, discontinuous=True)(lambda x, op=_op: apply(op, x) if _is_float(x) else x)
for _name in ("and", "or", "xor"):
    formula(f"bitwise_{_name}.Tensor", f"bitwise_{_name}.Scalar", operands=2)(partial(apply, _name))

formula("mul.Tensor", "mul.Scalar", operands=2)(lambda x, y: x * y)
formula("div.Tensor", "div.Scalar", operands=2)(lambda x, y: x / y)
formula("maximum", operands=2)(partial(apply, "max"))
formula("minimum", operands=2)(partial(apply, "min"))
formula("clamp_min", "clamp_min.Tensor", operands=2)(partial(apply, "max"))
formula("clamp_max", "clamp_max.Tensor", operands=2)(partial(apply, "min"))
formula("atan2", operands=2)(partial(apply, "atan2"))
formula("addcmul", operands=3)(lambda x, y, z, value=1: x + _scaled(y, value) * z)
formula("addcdiv", operands=3)(lambda x, y, z, value=1: x + _scaled(y / z, value))
formula("neg")(lambda x: -x)
formula("abs")(lambda x: apply("abs", x) if _is_float(x) else x if x.dtype == "bool" else where(x < 0, -x, x))
formula("sign", "sgn", discontinuous=True, floats=True)(lambda x: E.cast(x > 0, x.dtype) - E.cast(x < 0, x.dtype))
formula("frac", discontinuous=True)(lambda x: x - apply("trunc", x))
formula("reciprocal")(lambda x: 1.0 / x)
formula("bitwise_not")(lambda x: ~x)
formula("relu")(lambda x: apply("max", x, 0))
formula("hardtanh", floats=True)(lambda x, min_val=-1, max_val=1: E.clamp(x, min_val, max_val))
formula("leaky_relu")(lambda x, negative_slope=0.01: where(x > 0, x, x * negative_slope))
formula("_prelu_kernel", operands=2)(lambda x, slope: where(x > 0, x, x * slope))
formula("threshold", discontinuous=True, floats=True)(lambda x, threshold, value: where(x <= threshold, value, x))
formula("hardsigmoid")(lambda x: E.clamp(x + 3, 0, 6) * (1 / 6))
formula("hardswish")(lambda x: x * E.clamp(x + 3, 0, 6) * (1 / 6))
formula("threshold_backward", operands=2, discontinuous=True)(lambda grad, x, threshold: where(x <= threshold, 0, grad))
formula("sigmoid_backward", operands=2)(lambda grad, y: grad * (1 - y) * y)
formula("tanh_backward", operands=2)(lambda grad, y: grad * (1 - y * y))


def _add_or_subtract(op: str, swap: bool, b: Builder, x: Argument, y: Argument, alpha: E.Scalar = 1) -> View:
    """A 16-bit product that another tensor may cancel is rounded first, as in eager: see `kernels.codegen.fma`."""
    buffers = {term.buffer for term in (x, y) if isinstance(term, View) and term.dtype == b.dtype}
    cancels = len(buffers) == 2 and buffers & b.products and (op == "sub" or buffers & b.negations)
    first, second = (b.read_rounded(term) if cancels else _read(b, term) for term in ((y, x) if swap else (x, y)))
    return b.compute(apply(op, first, _scaled(second, alpha)), x, y)


for _name, _op in {"add": "add", "sub": "sub", "rsub": "sub"}.items():
    lowers(f"{_name}.Tensor", f"{_name}.Scalar")(partial(_add_or_subtract, _op, _name == "rsub"))


@formula("sigmoid")
def sigmoid(x: Expr) -> Expr:
    return 1.0 / (apply("exp", -x) + 1)


@formula("silu")
def silu(x: Expr) -> Expr:
    return x / (apply("exp", -x) + 1)


@formula("gelu")
def gelu(x: Expr, approximate: str = "none") -> Expr:
    if approximate == "tanh":
        return x * 0.5 * (apply("tanh", (x + x * x * x * 0.044715) * math.sqrt(2 / math.pi)) + 1)
    return x * 0.5 * (apply("erf", x * math.sqrt(0.5)) + 1)


@formula("softplus")
def softplus(x: Expr, beta: float = 1, threshold: float = 20) -> Expr:
    scaled = _scaled(x, beta)
    return where(scaled > threshold, x, apply("log1p", apply("exp", scaled)) / beta)


@formula("mish")
def mish(x: Expr) -> Expr:
    return x * apply("tanh", apply("log1p", apply("exp", x)))


@formula("elu")
def elu(x: Expr, alpha: float = 1, scale: float = 1, input_scale: float = 1) -> Expr:
    return where(x > 0, _scaled(x, scale), _scaled(apply("expm1", _scaled(x, input_scale)), alpha * scale))


@formula("lerp.Scalar", "lerp.Tensor", operands=3)
def lerp(start: Expr, end: Expr, weight: Expr) -> Expr:
    span = end - start
    return where(apply("abs", weight) < 0.5, start + weight * span, end - span * (1 - weight))


@formula("nan_to_num")
def nan_to_num(x: Expr, nan: float | None = None, posinf: float | None = None, neginf: float | None = None) -> Expr:
    if not _is_float(x):
        return x
    require(x.op == "load", "a converted operand")
    largest = torch.finfo(getattr(torch, x.attr.dtype)).max
    x = x if x.attr.dtype == "float32" else Expr("round_to", "float32", (x,), x.attr.dtype)
    result = where(apply("eq", x, math.inf), largest if posinf is None else posinf, x)
    result = where(apply("eq", x, -math.inf), -largest if neginf is None else neginf, result)
    return where(_is_nan(x), nan or 0.0, result)


@formula("pow.Tensor_Scalar")
def power(x: Expr, exponent: float) -> Expr:
    if exponent in (1, 2, 3):
        return math.prod([x] * (int(exponent) - 1), start=x)
    require(_is_float(x) and isinstance(exponent, int | float), "an integer power")
    shortcuts = {0.5: apply("sqrt", x), -0.5: apply("rsqrt", x), -1: 1.0 / x, -2: 1.0 / (x * x)}
    return shortcuts.get(exponent) or apply("pow", x, exponent)


formula("pow.Tensor_Tensor", "pow.Scalar", operands=2, floats=True)(partial(apply, "pow"))


def _truncating(op: str, x: Expr, y: Expr) -> Expr:
    if _is_float(x):
        return apply("trunc", x / y) if op == "div" else apply("fmod", x, y)
    # Eager raises on a zero divisor where the hardware would trap, as it does on the smallest integer over -1.
    is_safe = y.op == "const" and (surely_le(1, y.attr) or surely_le(y.attr, -2))
    require(is_safe, "an integer divisor that is not a safe constant")
    return apply(op, x, y)


def rounds_down(rest: Expr, divisor: Expr) -> Expr:
    return apply("ne", rest, 0) & apply("xor", rest < 0, divisor < 0)


formula("fmod.Tensor", "fmod.Scalar", operands=2, discontinuous=True)(partial(_truncating, "rem"))


@formula("remainder.Tensor", "remainder.Scalar", operands=2, discontinuous=True)
def remainder(x: Expr, y: Expr) -> Expr:
    rest = _truncating("rem", x, y)
    return where(rounds_down(rest, y), rest + y, rest)


@formula("floor_divide", operands=2)
def floor_divide(x: Expr, y: Expr) -> Expr:
    require(not _is_float(x), "floor division of floats")
    return _truncating("div", x, y) - E.cast(rounds_down(_truncating("rem", x, y), y), x.dtype)


@formula("div.Tensor_mode", "div.Scalar_mode", operands=2)
def divide(x: Expr, y: Expr, rounding_mode: str | None = None) -> Expr:
    if rounding_mode is None:
        return x / y
    require(not _is_float(x), "rounded division of floats")
    return floor_divide(x, y) if rounding_mode == "floor" else _truncating("div", x, y)


def _shift(left: bool, x: Expr, count: int) -> Expr:
    require(x.dtype in ("int32", "int64") and isinstance(count, int) and 0 <= count < 31, "an unusual shift")
    return x * 2**count if left else apply("shift_right", x, count)


for _name in ("left", "right"):
    formula(f"__{_name[0]}shift__.Scalar", f"bitwise_{_name}_shift.Tensor_Scalar")(partial(_shift, _name == "left"))


def _promoted(x: Argument, y: Argument) -> str:
    stand_ins = [
        torch.empty((1,) * min(v.rank, 1), dtype=getattr(torch, v.dtype), device="meta") if isinstance(v, View) else v
        for v in (0 if isinstance(each, Size) else each for each in (x, y))
    ]
    dtype = dtype_name(torch.result_type(*stand_ins))  # type: ignore[arg-type]
    require(dtype != "float64", "a comparison in float64")
    return dtype


def _compare(op: str, swap: bool, b: Builder, x: View, y: Argument) -> View:
    values = [b.read_rounded(operand, _promoted(x, y)) for operand in (x, y)]
    return b.compute(apply(op, *(values[::-1] if swap else values)), x, y)


for _name, _op in {"eq": "eq", "ne": "ne", "lt": "lt", "le": "le", "gt": "lt", "ge": "le"}.items():
    lowers(f"{_name}.Tensor", f"{_name}.Scalar")(partial(_compare, _op, _name in ("gt", "ge")))


def _logical(op: str, b: Builder, *operands: View) -> View:
    return b.compute(apply(op, *(E.cast(b.read_rounded(x, x.dtype), "bool") for x in operands)), *operands)


for _name in ("and", "or", "xor", "not"):
    lowers(f"logical_{_name}")(partial(_logical, _name))


@lowers("isnan")
def isnan(b: Builder, x: View) -> View:
    return b.compute(_is_nan(b.read(x, x.dtype)), x)


@lowers("isinf")
def isinf(b: Builder, x: View) -> View:
    return b.compute(apply("eq", apply("abs", b.read_rounded(x, "float32")), math.inf), x)


@lowers("clamp", "clamp.Tensor")
def clamp(b: Builder, x: View, min: Argument | None = None, max: Argument | None = None) -> View:
    value = b.read(x)
    for op, bound in (("max", min), ("min", max)):
        value = value if bound is None else apply(op, value, b.read(bound))
    return b.compute(value, x, min, max)


@lowers("where.self")
def choose(b: Builder, condition: View, yes: View, no: View) -> View:
    return b.compute(where(b.read(condition, "bool"), b.read(yes), b.read(no)), yes, no, condition)


@lowers("masked_fill.Scalar", "masked_fill.Tensor")
def masked_fill(b: Builder, x: View, mask: View, value: Argument) -> View:
    return b.compute(where(b.read(mask, "bool"), b.read_rounded(value), b.read(x)), x)


@lowers("glu")
def glu(b: Builder, x: View, dim: int = -1) -> View:
    axis = dim % x.rank
    half = x.shape[axis] // 2
    return b.compute(b.read(x.narrow(axis, 0, half)) * sigmoid(b.read(x.narrow(axis, half, half))), x)
