"""A plan's Sizes as Python functions of a point. Walking the polynomials at each call would take far longer."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from ..ir.size import Atom, Size, Symbol
from ..ir.view import Layout
from ..plan.plan import Plan

Point = Sequence[int]  # the call's sizes, and then the value of each of the plan's `places`
Formula = Callable[[Point], Any]
_SPELLINGS = {"div": "(({}) // ({}))", "min": "min({}, {})", "max": "max({}, {})"}


def source(item: Any, spellings: Mapping[str, str] = _SPELLINGS) -> str:
    """With other `spellings` of the atoms, a size's source is C too."""
    if isinstance(item, Symbol):
        return f"point[{item.number}]"
    if isinstance(item, Atom):
        return spellings[item.kind].format(source(item.a, spellings), source(item.b, spellings))
    if isinstance(item, Size):
        products = ((factor, *monomial) for monomial, factor in item.terms.items())
        return " + ".join("*".join(source(each, spellings) for each in product) for product in products)
    if isinstance(item, Layout):
        return f"Layout{source((item.dtype, item.shape, item.strides))}"
    if isinstance(item, tuple):
        return f"({''.join(f'{source(part)}, ' for part in item)})"
    return repr(item if isinstance(item, str) else int(item))


@functools.lru_cache(2**12)
def formula(item: Any) -> Formula:
    """For a size, a layout, or tuples of those. Equal items get the same function."""
    return eval(f"lambda point: {source(item)}", {"Layout": Layout})


def locator(plan: Plan) -> Callable[[Sequence[int]], Point]:
    """A function from a call's sizes to its point. It is generated, since a plan has a place for each temporary."""
    lines = ["def locate(sizes):", "point = list(sizes)"]
    lines += [f"point.append({f'max{source(ends)}' if ends[1:] else source(ends[0])})" for ends in plan.places]
    generated: dict[str, Any] = {}
    exec("\n    ".join([*lines, "return point"]), generated)
    symbols = plan.symbols

    def locate(sizes: Sequence[int]) -> Point:
        if len(sizes) != len(symbols) or not all(s.low <= n <= s.high for s, n in zip(symbols, sizes, strict=True)):
            raise ValueError(f"the sizes {tuple(sizes)} are outside this plan's ranges, {symbols}")
        return generated["locate"](sizes)

    return locate
