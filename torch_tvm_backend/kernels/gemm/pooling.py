"""The epilogue that also does the pooling or the depthwise conv behind a conv.

A tile of the conv's results goes to shared memory, and the warps that made it work out the windows that lie within it.
"""

from __future__ import annotations

import functools
import math

from tvm import tirx

from ...ir import expr as E
from ...ir.steps import Loop
from ...ir.view import HALF_TYPES
from ..codegen.code import GpuCode, Tir, div, every, extern, lane, mod, pack, select, within
from ..codegen.emitter import Tile, constant
from ..codegen.gpu_emitter import access_type
from ..cuda.epilogue import Fragment, StagedEpilogue, WarpTile
from ..cuda.fast_math import with_fast_activations
from .tiles import Place, Tiling, window_in


class WindowEpilogue(StagedEpilogue):
    """Results go to the team's tile in shared memory, from vector `start` on. Outside the image they are the fill."""

    def __init__(self, code: GpuCode, tiling: Tiling, start: int, tile: WarpTile, place: Place) -> None:
        super().__init__(code, tiling.gemm.epilogues, tile)
        loop, window = tiling.gemm.pooling, window_in(tiling.gemm)
        assert loop is not None and window is not None
        self._pooling, self._window = with_fast_activations(loop), window
        self._tiling, self._start, self._place = tiling, start, place
        self._threads, self._row_vectors = 32 * math.prod(tiling.warps), tiling.out_columns // self._width

    def _vector(self, row: Tir, number: Tir) -> Tir:
        return self._start + (self._place.team * self._tiling.rows + row) * self._row_vectors + number

    def _store(self, loop: Loop, fragment: Fragment, results: list[Tir]) -> None:
        if not self._tiling.gemm.pooled_only:
            super()._store(loop, fragment, results)
        code, fill, width = self._code, constant(self._window.fill, "float32"), len(results)
        packed = self._emitter.pack([code.let(select(fragment.valid, each, fill)) for each in results], loop.out)
        row = self._place.row(fragment.slice, fragment.row)
        column = mod(code.warp, self._tiling.warps[1]) * self._tile.columns + fragment.column
        code.shared.store(access_type(loop.out, width), self._vector(row, div(column, width)), packed)

    def finish(self, accumulators: Tir) -> None:
        team = (self._place.team, self._threads)
        if self._tiling.persistent:  # the windows of the tile before
            self._code.call("sync_team", *team)
        super().finish(accumulators)
        self._code.call("sync_team", *team)
        self._read_windows()

    def _with_packed_maximum(self, taps: dict[E.Expr, Tir]) -> dict[E.Expr, Tir]:
        """Max pooling compares 16-bit values in pairs, as they are stored."""
        value, dtype = self._pooling.value, self._out.dtype
        nodes = E.walk(value, stop=taps.__contains__)
        if dtype not in HALF_TYPES or any(node.op != "max" and node not in taps for node in nodes):
            return taps
        larger = functools.partial(extern, "uint32", f"max_pairs_{dtype}")
        words = (functools.reduce(larger, (lane(raw, n) for raw in taps.values())) for n in range(4))
        return {value: self._code.let(pack([self._code.let(word) for word in words]))}

    def _read_windows(self) -> None:
        """A thread keeps to one vector of channels, so that it loads their weights once."""
        code, tiling, window, source, work = self._code, self._tiling, self._window, self._out, self._place.work
        emitter, loop, width = self._emitter, self._pooling, self._width
        member = code.let(mod(code.thread, self._threads))
        first, vector = code.let(div(member, self._row_vectors)), code.let(mod(member, self._row_vectors))
        channel = code.let(work.corner[4] + vector * width)
        has_work = code.let(tirx.And(first < tiling.windows_at_once, channel < tiling.gemm.columns))
        channel, count = code.let(select(has_work, channel, 0)), math.prod(tiling.windows)
        corner = [
            div(at - start, t) for at, start, t in zip(work.corner[2:4], window.start, window.stride, strict=True)
        ]
        for before in range(0, count, tiling.windows_at_once):
            y, x = code.unravel(tirx.min(first + before, count - 1), tiling.windows)
            pixel = [code.let(a + b) for a, b in zip(corner, (y, x), strict=True)]
            valid = code.let(every(has_work, first + before < count, *map(within, pixel, loop.shape[1:3])))
            tile = Tile([work.corner[1], *(code.let(select(valid, at, 0)) for at in pixel), channel], (1, 1, 1, width))
            row = code.let(y * window.stride[0] * tiling.box[2] + x * window.stride[1])
            places = {
                tap: self._vector(row + (dy * tiling.box[2] + dx), vector) for tap, (dy, dx) in window.taps.items()
            }
            packed = {tap: code.let(code.shared.load(access_type(source, width), at)) for tap, at in places.items()}
            for node, raw in self._with_packed_maximum(packed).items():
                tile.given[node] = [code.let(emitter.unpack(raw, source, width, n)) for n in range(width)]
            results = emitter.values(loop.value, tile)
            with code.when(valid):
                emitter.store(loop.out, tile, results)
