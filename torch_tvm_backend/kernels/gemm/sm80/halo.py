"""The mma.sync pipeline for small filters of stride 1, whose taps share one copy of x.

A tile is a box of output pixels. Its patch, the input pixels with their halo, is loaded once for each chunk of
channels, and each tap reads it at shifted rows. Patches are double-buffered, and the stages hold only weights.
"""

from __future__ import annotations

import itertools
import math

from tvm import tirx

from ....ir.target import Target
from ....ir.view import ALIGNMENT, Shape, round_up
from ...codegen.code import Tir, convert, div, equal, every, mod, select, within
from ...cuda.mma_sync import cp_async
from ...family import Config
from ..implicit import Gemm
from ..ranges import mean_tiles
from .multistage import Multistage, channel_chunks

# A box's width is a multiple of 8, so that each matrix of an ldmatrix is eight neighbouring rows of the patch.
# The swizzle keeps those free of bank conflicts at any shift.
_WIDTHS = (8, 16, 32, 64)
_MAX_GROWTH = 2.5  # of a patch over its box
_MAX_COPIES = 15  # of a patch, for one thread of a 64 by 64 warp; each holds a register through the main loop


def _patch(gemm: Gemm, box: Shape) -> Shape:
    halo = ((taps - 1) * abs(gap) for taps, gap in zip(gemm.taps, gemm.dilation, strict=True))
    return box[0], *(size + more for size, more in zip(box[1:], halo, strict=True))


def _patch_rows(gemm: Gemm, box: Shape) -> int:
    return round_up(math.prod(_patch(gemm, box)), 8)  # keeps both buffers aligned to the banks


def _buffers(gemm: Gemm, vectors: int, split: int) -> int:
    return min(channel_chunks(gemm, vectors) // split, 2)


def patch_bytes(gemm: Gemm, box: Shape, vectors: int, split: int) -> int:
    return _buffers(gemm, vectors, split) * _patch_rows(gemm, box) * vectors * ALIGNMENT


def fits_registers(gemm: Gemm, box: Shape, tile: Shape, vectors: int, split: int) -> bool:
    """The limits are those at which ptxas starts to spill."""
    if tile[2] * tile[3] < 64 * 64 or _buffers(gemm, vectors, split) == 1:
        return True
    if vectors == 8 and gemm.channel_bytes % (vectors * ALIGNMENT):
        return False  # no register is left for a partial chunk's mask
    threads = 32 * (tile[0] // tile[2]) * (tile[1] // tile[3])
    return _patch_rows(gemm, box) * vectors <= _MAX_COPIES * threads


def best_box(gemm: Gemm, rows: int) -> Shape | None:
    """The (images, height, width) of `rows` pixels that wastes least. None unless its patch halves the loads of x."""
    if gemm.stride != (1, 1):
        return None
    taps, heights = math.prod(gemm.taps), (2**n for n in range(rows.bit_length()))
    boxes = [(rows // (h * w), h, w) for h, w in itertools.product(heights, _WIDTHS) if h * w <= rows]
    boxes = [box for box in boxes if _patch_rows(gemm, box) <= rows * min(taps / 2, _MAX_GROWTH)]

    def cost(box: Shape) -> float:
        return mean_tiles(gemm.pixels, box) * (rows * taps + _patch_rows(gemm, box))

    return min(boxes, key=cost, default=None)


class HaloMultistage(Multistage):
    """The sum runs over chunks and then over taps, and a split divides the chunks."""

    def __init__(self, gemm: Gemm, config: Config, target: Target) -> None:
        self.box, vectors, split = tuple(config["halo"]), config["vectors"], config["split"]
        self.taps = math.prod(gemm.taps)
        super().__init__(gemm, config, target, patch_bytes(gemm, self.box, vectors, split))
        assert self.chunks % split == 0
        assert self.stages - 1 <= self.taps, "a patch must arrive during the chunk before it"
        self.patch, self.patch_rows = _patch(gemm, self.box), _patch_rows(gemm, self.box)
        self.buffers = _buffers(gemm, vectors, split)
        # The first tap's place in the patch. A transposed conv's taps step backwards, from the far end.
        self.first_tap = [max((1 - taps) * gap, 0) for taps, gap in zip(gemm.taps, gemm.dilation, strict=True)]
        self.sources = {top: self._source(self.row + top) for top in range(0, self.patch_rows, self.copy_rows)}

    def _tap_and_chunk(self, step: Tir) -> list[Tir]:
        return [*self.code.unravel(mod(step, self.taps), self.gemm.taps), self.code.let(div(step, self.taps))]

    def _source(self, row: Tir) -> Tir:
        """The position of the thread's vector of a row of the first patch. Outside the image, negative in any chunk."""
        code, x = self.code, self.gemm.x
        margins = (0, *(pad + first for pad, first in zip(self.gemm.padding, self.first_tap, strict=True)))
        axes = zip(self.corner, code.unravel(row, self.patch), margins, strict=True)
        pixel = [code.let(corner + at - margin) for corner, at, margin in axes]
        inside = every(row < math.prod(self.patch), *map(within, pixel, x.shape[1:4]))
        position = code.position(x, [self.group, *pixel, self.vector * (ALIGNMENT // x.itemsize)])
        return code.let(select(inside, position, -self.chunks * self.vectors * ALIGNMENT))

    def _patch_start(self, number: Tir) -> Tir:
        """In vectors, for one of the block's chunks."""
        return self.stages * self.stage_vectors + mod(number, self.buffers) * (self.patch_rows * self.vectors)

    def _fetch_patch(self, number: Tir) -> None:
        code, x = self.code, self.gemm.x
        chunk = code.let(self.part * (self.steps // self.taps) + number)
        channel = convert(chunk * (self.vectors * ALIGNMENT // x.itemsize), code.index_type)
        start, exists = code.let(self._patch_start(number) + self.destination), self._has_channels(chunk)
        for top, source in self.sources.items():
            # The clamp keeps the compiler from hoisting a 64-bit address for each copy, which would spill.
            position = code.let(source + channel)
            clamped, wanted = tirx.max(position, 0), every(exists, position >= 0)
            with code.when(top + self.copy_rows <= self.patch_rows or self.row < self.patch_rows - top):
                cp_async(code, start + top * self.vectors, x, clamped, wanted)

    def _before_stages(self) -> None:
        self._fetch_patch(0)

    def _before_step(self, step: Tir) -> None:
        if self.buffers > 1:
            with self.code.when(every(equal(mod(step, self.taps), 0), step < self.steps - self.taps)):
                self._fetch_patch(div(step, self.taps) + 1)

    def _patch_row(self, image: Tir, y: Tir, x: Tir) -> Tir:
        return (image * self.patch[1] + y) * self.patch[2] + x

    def _x_addresses(self, step: Tir, row: Tir, vector: Tir) -> list[Tir]:
        code, (*tap, number) = self.code, self._tap_and_chunk(step)
        shift = (first + at * gap for first, at, gap in zip(self.first_tap, tap, self.gemm.dilation, strict=True))
        first = code.let(self._patch_row(*code.unravel(row, self.box)) + self._patch_row(0, *shift))
        start = code.let(self.base + self._patch_start(number) * ALIGNMENT)
        # A box's sides are powers of two, so adding a multiple of 16 rows carries into no other axis.
        rows = (first + self._patch_row(*code.unravel(top, self.box)) for top in range(0, self.warp_rows, 16))
        return [start + self._swizzled(code.let(each), vector) * ALIGNMENT for each in rows]
