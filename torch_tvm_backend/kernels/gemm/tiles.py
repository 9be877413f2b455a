"""How any tiled template lays its tiles over a product's pixels. That is all that statistics and pooling need of it."""

from __future__ import annotations

import functools
import itertools
import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from ...ir import expr as E
from ...ir.size import highest
from ...ir.steps import Loop
from ...ir.view import ALIGNMENT, Shape, ceil_div, round_up
from ...ops.loop.windows import Window, window_of
from ..codegen.code import GpuCode, Tir, every, within
from ..cuda.epilogue import Located
from ..cuda.schedulers import Work
from .implicit import Gemm
from .ranges import mean_tiles

_MOST_WINDOW_WORK = 6000  # expression nodes that one thread evaluates for a tile


@functools.lru_cache(16)
def window_in(gemm: Gemm) -> Window | None:
    return window_of(gemm.pooling, gemm.epilogue.out.permute(1, 2, 3, 4)) if gemm.pooling else None


def _reach(windows: Shape, size: Shape, stride: Shape, unit: int) -> Shape:
    """The pixels down and across that so many windows read, with the width rounded up to `unit`."""
    down, across = ((n - 1) * step + reach for n, step, reach in zip(windows, stride, size, strict=True))
    return down, round_up(across, unit)


@functools.cache
def _windows_per_tile(outputs: Shape, size: Shape, stride: Shape, rows: int, unit: int, widest: Shape) -> Shape:
    """Down and across, for the fewest tiles of at most `rows` pixels."""
    pixels = functools.partial(_reach, size=size, stride=stride, unit=unit)
    counts = itertools.product(*(range(1, min(highest(n), rows) + 1) for n in outputs))
    fitting = (n for n in counts if math.prod(pixels(n)) <= rows and all(map(operator.le, pixels(n), widest)))
    return min(fitting, key=lambda n: (mean_tiles(outputs, n), math.prod(pixels(n)), n[0]))


class Tiling:
    """The tiles form a row-major `grid` over (group, image, y, x, column). Block b takes tiles b, b + blocks, ..."""

    gemm: Gemm
    rows: int
    out_columns: int
    warps: Shape  # down and across one tile
    teams: int  # sets of such warps in a block, which take its tiles in turn
    blocks: int
    persistent: bool  # whether a block may have several tiles
    is_staged: bool  # whether the output allows a `StagedEpilogue`
    skips_checks = True  # along an axis that its boxes divide

    def cut(self, box: Shape, unit: int = 1, widest: Shape = ()) -> None:
        """Into boxes of (images, height, width), or without a box into runs of pixels.

        Pooling has boxes of its own, within `widest` and with a width that is a multiple of `unit`.
        """
        gemm = self.gemm
        self.box = self.pitch = box
        self.origin: Shape = (0, 0, 0)
        self.kept_bytes = self.window_work = 0  # of shared memory, and of expression nodes for each thread
        if gemm.pooling and (window := window_in(gemm)):
            counts = self._cut_for_windows(gemm.pooling, window, unit, widest)
        else:
            counts = tuple(map(ceil_div, gemm.pixels, box)) or (1, 1, ceil_div(math.prod(gemm.pixels), self.rows))
        self.grid = (gemm.groups, *counts, ceil_div(gemm.columns, self.out_columns))
        self.tiles = math.prod(self.grid)

    def _cut_for_windows(self, loop: Loop, window: Window, unit: int, widest: Shape) -> Shape:
        """Each window lies within one tile, so neighbouring tiles overlap as the windows do."""
        outputs, itemsize = loop.shape[1:3], self.gemm.epilogue.out.itemsize
        self.windows = _windows_per_tile(outputs, window.size, window.stride, self.rows, unit, widest)
        self.box = (1, *_reach(self.windows, window.size, window.stride, unit))
        self.pitch, self.origin = (1, *map(operator.mul, self.windows, window.stride)), (0, *window.start)
        self.kept_bytes = self.teams * self.rows * self.out_columns * itemsize
        self.windows_at_once = 32 * math.prod(self.warps) * ALIGNMENT // (self.out_columns * itemsize)  # in one team
        rounds = ceil_div(math.prod(self.windows), self.windows_at_once)
        self.window_work = rounds * (ALIGNMENT // itemsize) * len(E.walk(loop.value))
        return (loop.shape[0], *map(ceil_div, outputs, self.windows))

    def locate(self, code: GpuCode, corner: Sequence[Tir], row: Tir) -> Located:
        """The (image, y, x) of a row of the box that starts at `corner`."""
        row = code.let(row, "row")
        pixel = [code.let(a + b) for a, b in zip(corner, code.unravel(row, self.box), strict=True)]
        if self.gemm.pooling or not self.skips_checks:  # pooling's first tile may start before the image
            checks = list(map(within, pixel[1:], self.gemm.pixels[1:]))
        else:
            checks = [
                at < size for at, size, side in zip(pixel, self.gemm.pixels, self.box, strict=True) if size % side
            ]
        return pixel, every(math.prod(self.box) == self.rows or row < math.prod(self.box), *checks)

    def suits_reader(self) -> bool:
        """Whether its epilogue can take the statistics or do the pooling that the product asks for."""
        return self.is_staged and self.window_work <= _MOST_WINDOW_WORK

    def is_valid(self) -> bool:
        """A template adds its own limits, such as shared memory."""
        return not self.gemm.pooling or self.suits_reader()


@dataclass(frozen=True)
class Place:
    """Where a warp is among the tiles."""

    work: Work  # its corner is (group, image, y, x, column)
    row: Callable[[int, Tir], Tir]  # in the tile, from a slice of the warp's accumulators and a row in it
    team: Tir = 0
