"""Sizes as polynomials in Dynamo's symbols. Two sizes are taken to be equal only if they are for every shape.

Comparing SymInts would answer for the first call's shapes, so only their expressions are used.
"""

from __future__ import annotations

import functools
import math
from typing import Any

import sympy
import torch
from torch.utils._sympy.functions import Max
from torch.utils._sympy.printers import PythonPrinter

Size = Any  # an int, or an expanded SymPy expression
Sizes = tuple[Size, ...]


@functools.lru_cache(4096)
def normal(size: Size) -> Size:
    expanded = sympy.expand(size)
    return int(expanded) if expanded.is_Integer else expanded


@functools.lru_cache(4096)
def product(*sizes: Size) -> Size:
    return normal(math.prod(sizes))


def as_python(size: Size) -> str:
    return PythonPrinter().doprint(size)


def expression(number: int | torch.SymInt) -> Size:
    return number if isinstance(number, int) else normal(number.node.expr)


@functools.lru_cache(4096)
def assuming_elements(size: Size) -> tuple[Size, Sizes]:
    """Strides hold max(1, n) for a size n that may be 0. Returns the size with n instead, and each such n."""
    clamps = (
        [] if isinstance(size, int) else [m for m in size.atoms(Max, sympy.Max) if len(m.args) == 2 and 1 in m.args]
    )
    inner = {clamp: next(arg for arg in clamp.args if arg != 1) for clamp in clamps}
    return (normal(size.xreplace(inner)), tuple(inner.values())) if inner else (size, ())
