"""A conv together with the pooling or the depthwise conv behind it, on Hopper.

A tile of the conv's results goes to shared memory, and the warps that made it work out the windows that lie within it.
Neighbouring tiles overlap as the windows do.
"""

from __future__ import annotations

import functools
import itertools
import math
import operator
from dataclasses import replace

from tvm import tirx

from ....ir import domain
from ....ir import expr as E
from ....ir.size import highest
from ....ir.steps import Loop, Step
from ....ir.target import Feature, Target
from ....ir.view import ALIGNMENT, FLOAT_TYPES, Shape, ceil_div, round_up
from ....ops.contraction import Conv
from ....ops.group import Group, pattern_of
from ....ops.group.readers import WindowReader
from ....ops.loop.windows import Window, window_of
from ...codegen.code import GpuCode, Tir, div, every, mod, select, within
from ...codegen.emitter import Tile, constant
from ...codegen.gpu_emitter import access_type
from ...cuda.epilogue import Fragment, StagedEpilogue
from ...cuda.fast_math import with_fast_activations
from ...cuda.schedulers import Work
from ...cuda.tma import MAX_BOX, MAX_STRIDE
from ...cuda.warp_specialized import Consumer
from ...family import Config, Family, launches
from ...loops.direct import as_windows
from ..implicit import Gemm, aligned, from_conv, is_thin, suits_wgmma
from ..ranges import mean_tiles
from .hopper import ConvKernel, ConvLoader
from .tiling import ConvTiling, Costs, PixelTiles, tilings

_LARGEST_WINDOW = 5
_MOST_WORK = 6000  # expression nodes that one thread evaluates for a tile


@functools.lru_cache(16)
def _window(gemm: Gemm) -> Window | None:
    return window_of(gemm.pooling, gemm.epilogue.out.permute(1, 2, 3, 4)) if gemm.pooling else None


@functools.cache
def _outputs_per_tile(outputs: Shape, size: Shape, stride: Shape, rows: int, unit: int, widest: Shape) -> Shape:
    """Down and across, for the fewest tiles of at most `rows` pixels, whose width is a multiple of `unit`."""

    def pixels(count: Shape) -> Shape:
        down, across = ((n - 1) * step + reach for n, step, reach in zip(count, stride, size, strict=True))
        return down, round_up(across, unit)

    counts = itertools.product(*(range(1, min(highest(n), rows) + 1) for n in outputs))
    fitting = (n for n in counts if math.prod(pixels(n)) <= rows and all(map(operator.le, pixels(n), widest)))
    return min(fitting, key=lambda n: (mean_tiles(outputs, n), math.prod(pixels(n)), n[0]))


class _Tiling(ConvTiling):
    def __post_init__(self) -> None:
        loop, window, itemsize = self.gemm.pooling, _window(self.gemm), self.gemm.epilogue.out.itemsize
        assert loop is not None and window is not None
        self.loop, self.window, self.width = loop, window, ALIGNMENT // itemsize
        super().__post_init__()
        self.kept_bytes = self.teams * self.rows * self.columns * itemsize
        self.outputs_at_once = 128 * self.groups // (self.columns // self.width)  # in one team
        self.work = ceil_div(math.prod(self.outputs), self.outputs_at_once) * self.width * len(E.walk(loop.value))

    def pixel_tiles(self) -> PixelTiles:
        window, outputs, unit = self.window, self.loop.shape[1:3], 8 if self.halo else 1
        widest = tuple(MAX_BOX // stride - (self.span - 1) for stride in self.gemm.stride)
        self.outputs = _outputs_per_tile(outputs, window.size, window.stride, self.rows, unit, widest)
        down, across = ((n - 1) * t + size for n, t, size in zip(self.outputs, window.stride, window.size, strict=True))
        pitch = (1, self.outputs[0] * window.stride[0], self.outputs[1] * window.stride[1])
        counts = (self.loop.shape[0], *map(ceil_div, outputs, self.outputs))
        return PixelTiles((1, down, round_up(across, unit)), pitch, counts, (0, *window.start))

    def bounds_checks(self, pixel: list[Tir]) -> list[Tir]:
        """A tile may start before the image, as the first window does."""
        return list(map(within, pixel[1:], self.gemm.pixels[1:]))

    def finishing_cycles(self, costs: Costs) -> float:
        return super().finishing_cycles(costs) + 200 + self.work * self.groups

    def is_valid(self) -> bool:
        is_plain = self.split == 1 and not self.trim and self.is_staged
        return is_plain and self.work <= _MOST_WORK and super().is_valid()


class _WindowEpilogue(StagedEpilogue):
    """Results go to the team's tile in shared memory, from vector `start` on. Outside the image they are the fill."""

    def __init__(self, kernel: ConvKernel, tiling: _Tiling, start: int, work: Work, consumer: Consumer) -> None:
        self._kernel, self._tiling, self._start, self._work, self._consumer = kernel, tiling, start, work, consumer
        super().__init__(kernel.code, kernel.gemm.epilogues, kernel.warp_tile(work, consumer))

    def _vector(self, row: Tir, number: Tir) -> Tir:
        tiling = self._tiling
        return self._start + (self._consumer.team * tiling.rows + row) * (tiling.columns // tiling.width) + number

    def _store(self, loop: Loop, fragment: Fragment, results: list[Tir]) -> None:
        if not self._tiling.gemm.pooled_only:
            super()._store(loop, fragment, results)
        code, fill, width = self._code, constant(self._tiling.window.fill, "float32"), len(results)
        packed = self._emitter.pack([code.let(select(fragment.valid, each, fill)) for each in results], loop.out)
        row = self._kernel.row(self._consumer, fragment.slice, fragment.row)
        code.shared.store(access_type(loop.out, width), self._vector(row, div(fragment.column, width)), packed)

    def finish(self, accumulators: Tir) -> None:
        team = (self._consumer.team, 128 * self._tiling.groups)
        if self._tiling.persistent:  # the windows of the tile before
            self._code.call("sync_team", *team)
        super().finish(accumulators)
        self._code.call("sync_team", *team)
        self._read_windows()

    def _read_windows(self) -> None:
        """A thread keeps to one vector of channels, so that it loads their weights once."""
        code, tiling, window, source, work = self._code, self._tiling, self._tiling.window, self._out, self._work
        emitter, loop, width = self._emitter, with_fast_activations(tiling.loop), tiling.width
        member = code.let(mod(code.thread, 128 * tiling.groups))
        first, vector = code.let(div(member, tiling.columns // width)), code.let(mod(member, tiling.columns // width))
        channel = code.let(work.corner[4] + vector * width)
        has_work = code.let(tirx.And(first < tiling.outputs_at_once, channel < tiling.gemm.columns))
        channel, count = code.let(select(has_work, channel, 0)), math.prod(tiling.outputs)
        corner = [
            div(at - start, t) for at, start, t in zip(work.corner[2:4], window.start, window.stride, strict=True)
        ]
        for before in range(0, count, tiling.outputs_at_once):
            y, x = code.unravel(tirx.min(first + before, count - 1), tiling.outputs)
            pixel = [code.let(a + b) for a, b in zip(corner, (y, x), strict=True)]
            valid = code.let(every(has_work, first + before < count, *map(within, pixel, loop.shape[1:3])))
            tile = Tile([work.corner[1], *(code.let(select(valid, at, 0)) for at in pixel), channel], (1, 1, 1, width))
            row = code.let(y * window.stride[0] * tiling.box[2] + x * window.stride[1])
            for load, (down, across) in window.taps.items():
                place = self._vector(row + (down * tiling.box[2] + across), vector)
                raw = code.let(code.shared.load(access_type(source, width), place))
                tile.given[load] = [code.let(emitter.unpack(raw, source, width, n)) for n in range(width)]
            results = emitter.values(loop.value, tile)
            with code.when(valid):
                emitter.store(loop.out, tile, results)


def _with_pooling(pair: Group, steps: list[Step]) -> list[Gemm]:
    conv, reader = pair.parts
    if not isinstance(conv, Conv) or conv.is_3d or conv.transposed or conv.offsets or conv.groups > 1:
        return []
    if not suits_wgmma(conv) or is_thin(conv) or max(conv.stride) > MAX_STRIDE:
        return []
    if isinstance(reader, Conv) and math.prod(reader.weight.shape[2:]) <= _LARGEST_WINDOW**2:
        loop = domain.permute(as_windows(reader, steps), 1, 2, 3, 0)
    elif isinstance(reader, Loop) and reader.out.rank == 4:
        loop = domain.permute(reader, 0, 2, 3, 1)
    else:
        return []
    gemm = replace(from_conv(conv), pooling=loop, pooled_only=conv.epilogue.out not in pair.results)
    return [replace(gemm, x=aligned(gemm.x, steps, (1, 2, 3, 0, 4)), weight=aligned(gemm.weight, steps))]


def generate(gemm: Gemm, config: Config, target: Target) -> GpuCode:
    kernel = ConvKernel(tiling := _Tiling(gemm, target, **config))
    start = kernel.code.reserve_shared(tiling.kept_bytes) // ALIGNMENT
    return kernel.write(ConvLoader(kernel), epilogue=functools.partial(_WindowEpilogue, kernel, tiling, start))


def _fits(gemm: Gemm) -> bool:
    out, loop, window = gemm.epilogue.out, gemm.pooling, _window(gemm)
    if loop is None or window is None or max(window.size) > _LARGEST_WINDOW:
        return False
    keeps_axes = out.dtype in FLOAT_TYPES and loop.shape[::3] == (out.shape[1], out.shape[4])
    return keeps_axes and (gemm.pooled_only or window.covers(loop.shape[1:3], out.shape[2:4]))  # type: ignore[arg-type]


def configs(pair: Group, target: Target) -> list[Config]:
    gemms = _with_pooling(pair, []) if pattern_of(pair, WindowReader) and target.has(Feature.WGMMA) else []
    return tilings(gemms[0], target, _Tiling) if gemms and _fits(gemms[0]) else []


FAMILY = Family("hopper_window", configs, launches("hopper_window", generate, _with_pooling), quick=3, tentative=True)
