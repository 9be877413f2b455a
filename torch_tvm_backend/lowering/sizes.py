"""Dynamo's symbolic integers as the IR's sizes.

Converting a `SymInt` with `int()` would silently give the value of the first call, so rules read shapes through here.
"""

from __future__ import annotations

import contextlib
import functools
import math
import operator
from collections.abc import Iterator, Mapping
from contextvars import ContextVar
from typing import Any

import sympy
import torch

from ..ir.size import SizeDependent, highest, largest, lowest, smallest
from ..ir.view import Shape, ceil_div

Sizes = Mapping[sympy.Symbol, int]  # for each of Dynamo's symbols, an int or a Size
_MAX_DENOMINATOR = 2**10  # a float with no larger one scales a size exactly
_sizes: ContextVar[Sizes] = ContextVar("sizes")
_OF_INTEGERS: dict[str, Any] = {
    **dict.fromkeys(("FloorDiv", "CleanDiv"), operator.floordiv),
    **dict.fromkeys(("Mod", "PythonMod"), operator.mod),
    **{"Max": largest, "Min": smallest, "Add": operator.add, "Mul": operator.mul},
    **dict.fromkeys(("Pow", "PowByNatural"), operator.pow),
}


@contextlib.contextmanager
def with_sizes(sizes: Sizes) -> Iterator[None]:
    token = _sizes.set(sizes)
    try:
        yield
    finally:
        _sizes.reset(token)


def _fraction(expr: Any, sizes: Sizes) -> tuple[int, int]:
    """A float that is a size over a constant, as a scale factor or `ceil(n / 2)` makes one."""
    kind = type(expr).__name__
    if expr.is_Number and (ratio := sympy.Rational(float(expr))).q <= _MAX_DENOMINATOR:
        return int(ratio.p), int(ratio.q)
    if kind == "ToFloat":
        return from_sympy(expr.args[0], sizes), 1
    if kind == "Mul":
        above, below = zip(*(_fraction(arg, sizes) for arg in expr.args), strict=True)
        return math.prod(above), math.prod(below)
    if kind in ("IntTrueDiv", "FloatTrueDiv"):
        (a, b), (c, d) = (_fraction(arg, sizes) for arg in expr.args)
        return a * d, b * c
    return from_sympy(expr, sizes), 1


def from_sympy(expr: Any, sizes: Sizes) -> int:
    kind = type(expr).__name__
    if expr.is_Integer:
        return int(expr)
    if expr in sizes:
        return sizes[expr]
    if kind in _OF_INTEGERS:
        return functools.reduce(_OF_INTEGERS[kind], (from_sympy(arg, sizes) for arg in expr.args))
    if kind == "Identity":
        return from_sympy(expr.args[0], sizes)
    if kind in ("FloorToInt", "TruncToInt", "CeilToInt"):
        above, below = _fraction(expr.args[0], sizes)
        if kind != "TruncToInt" or above >= 0:
            return ceil_div(above, below) if kind == "CeilToInt" else above // below
    raise SizeDependent(f"the value of {expr}")


def size_of(value: int | torch.SymInt) -> int:
    """Raises SizeDependent for one that depends on data."""
    return from_sympy(value.node.expr, _sizes.get({})) if isinstance(value, torch.SymInt) else value


def shape_of(tensor: torch.Tensor) -> Shape:
    return tuple(map(size_of, tensor.shape))


def strides_of(tensor: torch.Tensor) -> Shape:
    return tuple(map(size_of, tensor.stride()))


def known_number(meta: Any) -> int | None:
    """The size that a node's result is, or the truth that it has all over the range."""
    with contextlib.suppress(SizeDependent):
        if isinstance(meta, torch.SymInt):
            return size_of(meta)
    return known_truth(meta.node.expr) if isinstance(meta, torch.SymBool) else None


def known_truth(relation: Any) -> bool | None:
    with contextlib.suppress(SizeDependent):
        if relation in (sympy.true, sympy.false):
            return bool(relation)
        if isinstance(relation, sympy.Rel):
            gap = from_sympy(relation.lhs - relation.rhs, _sizes.get({}))
            signs = range(sympy.sign(lowest(gap)), sympy.sign(highest(gap)) + 1)
            truths = {bool(relation.func(sign, 0)) for sign in signs}
            return truths.pop() if len(truths) == 1 else None
    return None
