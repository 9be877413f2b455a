"""The mma.sync pipeline for any conv or matmul: a tile is a run of output pixels, and each tap loads its own x."""

from __future__ import annotations

import math

from ....ir.view import ALIGNMENT, ceil_div
from ...codegen.code import Tir, convert, select, within
from ...cuda.mma_sync import element_position
from ...family import Config
from ..implicit import Gemm
from .multistage import Copy, Pipeline

MAX_TAPS = 31  # one bit of a register for each


class TapPipeline(Pipeline):
    def __init__(self, gemm: Gemm, config: Config) -> None:
        self.pixels, rows = math.prod(gemm.pixels), config["tile"][0]
        super().__init__(gemm, config, ceil_div(self.pixels, rows), x_rows=rows)
        self.first_row = self.code.let(self.row_tile * rows)
        self.copies = [self._x_copy(self.row + top) for top in range(0, rows, self.copy_rows)] + self.copies

    def _pixel(self, row: Tir) -> tuple[list[Tir], Tir]:
        flat = self.code.let(self.first_row + row)
        valid = self.pixels % self.rows == 0 or self.code.let(flat < self.pixels)
        return self.code.unravel(select(valid, flat, 0), self.gemm.pixels), valid

    def _x_copy(self, row: Tir) -> Copy:
        code, gemm, (image, *pixel) = self.code, self.gemm, self._pixel(row)[0]
        y, x = (code.let(at * step - pad) for at, step, pad in zip(pixel, gemm.stride, gemm.padding, strict=True))
        channel = self.vector * (ALIGNMENT // gemm.x.itemsize)
        position = code.let(element_position(code, gemm.x, [self.group, image, y, x, channel]))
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
        return self._stage_addresses(step, row, vector, self.warp_rows)
