"""Divides a function's grid among plans, as `torch.compile` would divide such calls.

A trace holds where its guards do, and the model is traced again where they fail, as at a size of 1. Each trace gets a
plan for each of `frontend/ranges.py`'s boxes that it is needed in. The boxes are not cut to the grid, since they are
part of the tuning records' keys.
"""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import sympy

from ..axes import Varying
from ..compat.shape_env import as_python, conditions, env_of, expression, name_of, pinned_in_tracing, python_function
from ..errors import ExportError
from ..frontend.metadata import copy_of, input_metas
from ..frontend.ranges import Box, Ranges
from ..lowering import SIZES
from . import tracing
from .grid import Grid, Point
from .symbolic import SymbolicAxes, simplify_quotients, symbolic_tracing
from .tracing import Traced

_MAX_TRACES, _MAX_PLANS = 32, 250
_UNSERVED = 255  # in a table of bytes


@dataclass(frozen=True)
class Region:
    """The part of a grid that one plan serves."""

    traced: Traced
    symbols: list[tuple[Varying, int]]  # each of the plan's is the extent of such an axis, over this divisor
    bounds: list[range]  # for each size, the places among which its points lie
    points: list[Point]  # its first, a ragged one and its last


def _at_all(function: Callable[..., Any], values: Sequence[Any]) -> Any:
    """Most guards are plain arithmetic, which NumPy does for many points at once."""

    def at_one(*point: int) -> bool:
        with contextlib.suppress(ArithmeticError, ValueError):
            return function(*map(int, point))
        return False

    try:
        with np.errstate(all="ignore"):
            return function(*values)
    except (ArithmeticError, TypeError, ValueError):
        return np.vectorize(at_one, otypes=[bool])(*values)


class _Trace:
    def __init__(self, grid: Grid, point: Point) -> None:
        model, example, self._grid = grid.model, grid.example_at(point), grid
        inputs = tracing.flat_inputs(model, example)[1]
        axes = [(x, {d: each for d, each in grid.axes[name].items() if x.shape[d] > 1}) for name, x in inputs.items()]
        symbolic = SymbolicAxes(axes) if any(each for _, each in axes) else None
        try:
            with symbolic_tracing() if symbolic else contextlib.nullcontext():
                self.traced = tracing.trace(model, example, symbolic)
        except ExportError as error:
            if not grid.shape:
                raise
            raise ExportError(f"at {grid.describe(point)}, {error}") from error.__cause__
        module = self.traced.module
        if symbolic:
            simplify_quotients(module)
        self.ranges, self._env = Ranges.of(module), env_of(module)
        metas = dict(zip((each.name for each in self.traced.arguments if each.is_input), self._inputs(), strict=True))
        # A symbol of our own for each varying axis: the trace says which axes are equal only by replacing its symbols.
        self._axes: dict[sympy.Symbol, Varying] = {}
        facts = list(conditions(self._env)) if self.ranges.symbols else []
        for name, axes_of_input in grid.axes.items():
            for axis, varying in axes_of_input.items():
                size = expression(metas[name].shape[axis])
                if not size.is_Symbol or self._axes.setdefault(size, varying) != varying:
                    self._axes[own := sympy.Symbol(f"axis{len(self._axes)}", integer=True)] = varying
                    facts.append(sympy.Eq(own, size, evaluate=False))
        shown = self._axes.keys()  # other symbols depend on data
        self._facts = [each for each in dict.fromkeys(facts) if each.free_symbols and each.free_symbols <= shown]

    def _inputs(self) -> list[Any]:
        pairs = zip(input_metas(self.traced.module), self.traced.arguments, strict=True)
        return [meta for meta, argument in pairs if argument.is_input]

    def _values(self, symbols: Iterable[sympy.Symbol], point: Sequence[Any]) -> list[Any]:
        return [each.start + each.step * point[size] for size, each in map(self._axes.__getitem__, symbols)]

    def holds(self, point: Sequence[Any]) -> Any:
        """The point may be of arrays."""
        result = np.True_
        for fact in self._facts:
            symbols = sorted(fact.free_symbols, key=str)
            function = python_function(f"lambda {', '.join(map(str, symbols))}: {as_python(fact)}")
            result = result & _at_all(function, self._values(symbols, point))
            if not result.any():
                break
        return result

    def box_for(self, point: Point) -> Box:
        return self.ranges.box_for(tuple(self._values(self.ranges.symbols, point)))

    def serves(self, box: Box) -> Any:
        """Which of the grid's points."""
        shape = self._grid.shape
        places, served = [np.arange(count) for count in shape], np.zeros(shape, bool)
        for symbol, span in zip(self.ranges.symbols, box, strict=True):
            if isinstance(span, range):
                size = self._axes[symbol].name
                places[size] = places[size][np.isin(self._values([symbol], places)[0], span)]
        points = np.ix_(*places)
        values, holds = self._values(self.ranges.symbols, points), self.holds(points)
        for value, leader in zip(values, box, strict=True):
            holds = holds & (value == values[leader]) if isinstance(leader, int) else holds
        served[points] = holds
        return served

    def region(self, box: Box, served: Any) -> Region:
        traced, every = self.traced, range(served.ndim)
        if self.ranges.symbols:
            traced = replace(traced, module=copy_of(traced.module))
            traced.module.meta[SIZES] = self.ranges.sizes_in(box)
        spans = zip(self.ranges.symbols, box, strict=True)
        symbols = [(self._axes[each], span.step) for each, span in spans if isinstance(span, range) and len(span) > 1]
        used = (np.flatnonzero(served.any(tuple(other for other in every if other != size))) for size in every)
        bounds = [range(each[0], each[-1] + 1) for each in used]
        ragged = np.ravel_multi_index(list(map(self._grid.ragged, every, bounds)), served.shape) if bounds else 0
        points = [_first(served), _first(served, int(ragged)), _last(served)]
        return Region(traced, symbols, bounds, points)

    def pins(self) -> list[str]:
        """The source lines that need a size's value."""
        pinned = pinned_in_tracing(self._env) if self._env else ()
        return [f"{name_of(each, self._env)} is made a constant by {line}" for each, _, line in pinned]

    def pinned_points(self) -> int:
        """How many traces the sizes that it has as constants would take."""
        symbolic = {self._axes[each].name for each in self.ranges.symbols}
        return int(np.prod([count for size, count in enumerate(self._grid.shape) if size not in symbolic]))


def _point(mask: Any, flat: int) -> Point:
    return tuple(map(int, np.unravel_index(flat, mask.shape)))


def _first(mask: Any, start: int = 0) -> Point:
    """Or the last of all, if none is left from there on."""
    flat = start + int(mask.ravel()[start:].argmax())
    return _point(mask, flat) if mask.flat[flat] else _last(mask)


def _last(mask: Any) -> Point:
    return _point(mask, mask.size - 1 - int(mask.ravel()[::-1].argmax()))


def _generic(grid: Grid) -> Point:
    """Where no size is 1 and no two are equal, if it can be, so that the first trace holds nearly everywhere."""
    point, taken = [], {1}
    for size, extents in enumerate(grid.ranges):
        ragged = grid.ragged(size, range(len(extents)))
        places = itertools.chain(range(ragged, len(extents)), range(ragged))
        point.append(next((place for place in places if extents[place] not in taken), len(extents) - 1))
        taken.add(extents[point[-1]])
    return tuple(point)


def _too_many(what: str, traces: Sequence[_Trace]) -> ExportError:
    pins = "".join(f"\n  {line}" for line in dict.fromkeys(line for each in traces for line in each.pins()))
    return ExportError(
        f"cannot export the model, because its ranges need over {what}; narrow them, or fix a size{pins}"
    )


def divide(grid: Grid, restore: Callable[[], None]) -> tuple[list[Region], Any]:
    """Also gives the number of each point's region. `restore` undoes what tracing does to the model."""
    table, point = np.full(grid.shape, _UNSERVED, np.uint8), _generic(grid)
    traces: list[_Trace] = []
    regions: list[Region] = []
    while True:
        if not (trace := next((each for each in traces if each.holds(point)), None)):
            traces.append(trace := _Trace(grid, point))
            restore()
            grid.paddings = traces[0].traced.paddings
            if trace.traced.paddings != grid.paddings:
                raise ExportError(f"cannot export the model, because it uses nms otherwise at {grid.describe(point)}")
            if max(len(traces), traces[0].pinned_points()) > _MAX_TRACES:
                raise _too_many(f"{_MAX_TRACES} traces", traces)
            if not trace.holds(point):
                raise ExportError(f"cannot export the model, because it asserts against {grid.describe(point)}")
        served = np.asarray(trace.serves(box := trace.box_for(point)) & (table == _UNSERVED))
        table[served] = len(regions)
        regions.append(trace.region(box, served))
        if not (unserved := np.asarray(table == _UNSERVED)).any():
            return regions, table
        if len(regions) == _MAX_PLANS:
            raise _too_many(f"{_MAX_PLANS} plans", traces)
        point = _last(unserved)
