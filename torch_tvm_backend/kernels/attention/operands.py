"""How the Hopper attention kernels read tiles of Q, K, V or dO, and write tiles of results."""

from __future__ import annotations

from collections.abc import Sequence

from ...ir.view import View
from ..codegen.code import GpuCode, Tir, div, equal, every, extern, mod, pack, select, within
from ..cuda.pipeline import Pipeline
from ..cuda.tma import TensorMap
from ..cuda.wgmma import descriptors
from .hopper_tiling import row_bytes, tile_bytes


class Operand(Pipeline):
    """The tiles of one operand. In a stage, a tile's features are cut into panels of one swizzled row's width."""

    def __init__(self, code: GpuCode, view: View, start: int, shape: Sequence[int], stages: int, warps: int) -> None:
        self._rows, self._row_bytes, self._itemsize = shape[0], row_bytes(shape[1], view.itemsize), view.itemsize
        super().__init__(code, start, stages, tile_bytes(shape[0], shape[1], view.itemsize), warps)
        self.map = TensorMap(code, view, (1, 1, self._rows, self._row_bytes // view.itemsize), (True,) * 4)

    def load(self, step: Tir, batch: Tir, head: Tir, row: Tir, feature: Tir = 0) -> None:
        self.producer_expect(stage := self.producer_acquire(step), self.stage_bytes)
        for offset in range(0, self.stage_bytes, self._rows * self._row_bytes):
            left = feature + offset // self._rows // self._itemsize
            self.map.load(stage.address + offset, stage.full, (batch, head, row, left))

    def descriptors(self, step: Tir, places: list[tuple[int, int]], first_row: Tir = 0) -> list[Tir]:
        """At each (row, feature) of a tile."""
        size, panel = self._row_bytes, self._rows * self._row_bytes
        at = descriptors(self.code, self.stage(step).address + first_row * size, size, panel, uniform=False)
        in_bytes = ((row, feature * self._itemsize) for row, feature in places)
        return [at(row * size + left // size * panel + left % size) for row, left in in_bytes]


def store_rows(code: GpuCode, out: View, corner: Sequence[Tir], sums: Tir, last_corner: int = 0) -> None:
    """A warp's 16 rows of accumulators, from a corner whose feature is at most `last_corner`.

    Neighbouring threads swap a pair of features, so that each row's four threads write one whole sector.
    """
    batch, head, top, feature = corner
    odd = code.let(equal(mod(code.thread, 2), 1))
    column = code.let(feature + mod(code.thread, 2) * 8 + (code.thread & 2) * 2)
    for half in range(2):
        row = code.let(top + div(code.lane, 4) + 8 * half)
        start = code.let(div(code.position(out, [batch, head, row, column]), 4))
        for left in range(0, 2 * int(sums.shape[0]), 16):
            first, second = (
                code.let(extern("uint32", f"pair_{out.dtype}", sums[n], sums[n + 1]))
                for n in (left // 2 + half * 2, left // 2 + half * 2 + 4)
            )
            other = code.let(extern("uint32", "shuffle_xor", select(odd, first, second), 1))
            inside = last_corner + left + 16 <= out.shape[3] or column < out.shape[3] - left
            with code.when(every(within(row, out.shape[2]), inside)):
                words = pack([select(odd, other, first), select(odd, second, other)])
                code.memory[out.buffer].store("uint32x2", start + left // 4, words)
