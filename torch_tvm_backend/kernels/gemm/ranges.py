"""Costs over a range of sizes. One tiling serves the whole range, so a typical size alone would misjudge it.

Small sizes are the common ones, so samples are spaced geometrically. For fixed sizes, each cost is the exact one.
"""

from __future__ import annotations

import functools
import math
import statistics
from collections.abc import Callable, Sequence

from ...ir.size import Size, Symbol, evaluate
from ...ir.view import ceil_div

_ESTIMATES, _COUNTS = 7, 64  # samples


def _between(symbol: Symbol, fraction: float) -> int:
    return symbol.low + round(max(symbol.low, 1) * ((symbol.high / max(symbol.low, 1)) ** fraction - 1))


@functools.lru_cache(2**12)
def _samples(size: int, count: int) -> list[int]:
    """All symbols go from their low ends to their high ends together."""
    symbols = size.symbols if isinstance(size, Size) else ()
    return [evaluate(size, {each: _between(each, n / (count - 1)) for each in symbols}) for n in range(count)]


def mean_estimate(estimate: Callable[..., float], *sizes: int) -> float:
    """The geometric mean of `estimate`, which takes a value for each size."""
    if not any(isinstance(size, Size) for size in sizes):
        return estimate(*sizes)
    return statistics.geometric_mean(map(estimate, *(_samples(size, _ESTIMATES) for size in sizes)))


@functools.lru_cache(2**14)
def _mean_tiles_along(size: int, length: int) -> float:
    if not isinstance(size, Size):
        return ceil_div(size, length)
    return statistics.fmean(ceil_div(value, length) for value in _samples(size, _COUNTS))


def mean_tiles(shape: Sequence[int], tile: Sequence[int]) -> float:
    """How many tiles cover the shape, on average."""
    return math.prod(map(_mean_tiles_along, shape, tile))
