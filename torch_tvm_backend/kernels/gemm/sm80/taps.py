"""The mma.sync pipeline for any conv or matmul: a tile is a run of output pixels, and each tap loads its own x."""

from __future__ import annotations

import math

from ....ir.view import ALIGNMENT, ceil_div
from ...codegen.code import Tir, convert, select, within
from ...family import Config
from ..implicit import Gemm
from .multistage import Copy, Multistage

MAX_TAPS = 31  # one bit of a register for each


class TapMultistage(Multistage):
    def __init__(self, gemm: Gemm, config: Config) -> None:
        rows = config["tile"][0]
        super().__init__(gemm, config, ceil_div(math.prod(gemm.pixels), rows), x_rows=rows)
        self.copies = [self._x_copy(self.row + top) for top in range(0, rows, self.copy_rows)] + self.copies

    def _x_copy(self, row: Tir) -> Copy:
        code, gemm, (image, *pixel) = self.code, self.gemm, self.pixel(row)[0]
        y, x = map(code.let, gemm.input_pixel(pixel, (0, 0)))
        channel = self.vector * (ALIGNMENT // gemm.x.itemsize)
        position = code.let(code.position(gemm.x, [self.group, image, y, x, channel]))
        if gemm.taps == (1, 1) and not any(gemm.padding) and min(gemm.dilation) > 0:
            return Copy(gemm.x, position)
        down, across = (
            sum(select(within(convert(at + tap * gap, "int32"), size), 1 << tap * shift, 0) for tap in range(taps))
            for at, gap, size, taps, shift in zip(
                (y, x), gemm.dilation, gemm.x.shape[2:4], gemm.taps, (gemm.taps[1], 1), strict=True
            )
        )
        return Copy(gemm.x, position, gemm.dilation, code.let(down * across))

    def _tap_and_chunk(self, step: Tir) -> list[Tir]:
        return self.code.unravel(step, (*self.gemm.taps, self.chunks))

    def _x_addresses(self, step: Tir, row: Tir, vector: Tir) -> list[Tir]:
        return self._stage_addresses(step, row, vector, range(0, self.warp_rows, 16))
