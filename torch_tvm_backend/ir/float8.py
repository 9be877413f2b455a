"""The scaling that `precision="fp8"` uses, for linear layers and attention alike."""

from __future__ import annotations

from . import expr as E
from .dtypes import DTYPES
from .expr import Expr

FLOAT8 = "float8_e4m3fn"
SMALLEST_SCALE = 2.0**-100  # a row of zeros must not be divided by zero


def scale_of(value: Expr) -> Expr:
    """Divided by it, the largest magnitude along the loop's reduced axes is float8's."""
    return E.apply("max", E.reduce("amax", E.apply("abs", value)) / DTYPES[FLOAT8].largest, SMALLEST_SCALE)
