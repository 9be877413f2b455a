"""exp, tanh and erf as plain arithmetic, because the C library's take one element at a time."""

import functools
import math
from collections.abc import Sequence

import numpy as np

from ...ir import expr as E
from ...ir.expr import Expr
from .fma import add_product

_LN2_HEAD = 355 / 512  # few enough bits that its product with an exponent is exact
_LEAST_LOG = -87.0  # of a normal float32
_TANH_SERIES = (1, -1 / 3, 2 / 15, -17 / 315, 62 / 2835, -1382 / 155925, 21844 / 6081075)
_ERF_SERIES = tuple(2 / math.sqrt(math.pi) * (-1) ** n / (math.factorial(n) * (2 * n + 1)) for n in range(10))
_EXP2_SERIES = tuple(math.log(2) ** n / math.factorial(n) for n in range(7))
_ERF_SERIES_END, _ERF_IS_ONE = 0.9, 4.0


def _polynomial(x: Expr, coefficients: Sequence[float]) -> Expr:
    result = E.const(coefficients[-1], "float32")
    for coefficient in reversed(coefficients[:-1]):
        result = add_product(result * x, coefficient)
    return result


def _exp_of_rest(x: Expr, exponent: Expr) -> Expr:
    """exp(x) / 2^exponent, which is near 1."""
    rest = add_product(exponent * (_LN2_HEAD - math.log(2)), add_product(exponent * -_LN2_HEAD, x))
    return _polynomial(rest, [1 / math.factorial(n) for n in range(8)])


def _exp(x: Expr) -> Expr:
    x = E.clamp(x, -104.0, 89.0)
    exponent = E.apply("nearbyint", E.where(E.apply("eq", x, x), x, 0.0) * (1 / math.log(2)))
    half = E.apply("floor", exponent * 0.5)  # two factors reach subnormal results and infinity
    return _exp_of_rest(x, exponent) * E.apply("power_of_two", half) * E.apply("power_of_two", exponent - half)


def exp_below_one(x: Expr) -> Expr:
    """For x <= 0 or NaN, as in a softmax. A result that would be subnormal, and slow to multiply, is 0."""
    exponent = E.apply("nearbyint", E.where(x > _LEAST_LOG, x, _LEAST_LOG) * (1 / math.log(2)))
    return E.where(x < _LEAST_LOG, 0, _exp_of_rest(x, exponent) * E.apply("power_of_two", exponent))


def _tanh(x: Expr) -> Expr:
    size = E.apply("abs", x)
    far = 1.0 - 2.0 / (_exp(size * 2.0) + 1.0)
    return E.where(size < 0.4, x * _polynomial(x * x, _TANH_SERIES), E.where(x < 0.0, -far, far))


@functools.cache
def _log_erfc_fit() -> list[float]:
    """Of the logarithm to base 2, with coefficients in x - 1, weighted by how much an error moves erf."""
    points = np.linspace(_ERF_SERIES_END, _ERF_IS_ONE, 400)
    tails = np.array([math.erfc(point) for point in points])
    return np.polynomial.polynomial.polyfit(points - 1, np.log2(tails), 7, w=tails).round(10).tolist()


def _erf(x: Expr) -> Expr:
    """Its exponential has a small range, and so needs none of `_exp`'s care. NaN takes the series."""
    size = E.apply("abs", x)
    power = _polynomial(E.where(size < _ERF_IS_ONE, size, _ERF_IS_ONE) - 1.0, _log_erfc_fit())
    exponent = E.apply("nearbyint", power)
    far = 1.0 - _polynomial(power - exponent, _EXP2_SERIES) * E.apply("power_of_two", exponent)
    return E.where(size >= _ERF_SERIES_END, E.where(x < 0.0, -far, far), x * _polynomial(x * x, _ERF_SERIES))


def _is_bounded(x: Expr, op: str) -> bool:
    return x.op == op and x.args[1].op == "const" and abs(x.args[1].attr) < 2**30


def _expanded(node: Expr) -> Expr:
    rules = {"exp": _exp, "tanh": _tanh, "erf": _erf}
    if node.op == "cast" and node.dtype == "int64" and (x := node.args[0]).dtype == "float32":
        # AVX2 converts to 64 bits one element at a time. A quantized value is clamped, and needs only 32.
        is_narrow = _is_bounded(x, "min") and _is_bounded(x.args[0], "max")
        return E.cast(E.cast(x, "int32"), "int64") if is_narrow else node
    return rules[node.op](node.args[0]) if node.op in rules else node


def expand_math(value: Expr) -> Expr:
    return E.rewrite(value, _expanded)
