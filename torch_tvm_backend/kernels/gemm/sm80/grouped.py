"""Grouped products with mma.sync: the multistage template, in a loop over the grouped scheduler's tiles."""

from __future__ import annotations

import itertools
from dataclasses import replace
from typing import Any

from ....ir.size import smallest
from ....ir.steps import Step
from ....ir.target import Feature, Target
from ....ir.view import ALIGNMENT, HALF_TYPES, Shape, View
from ....ops.grouped_matmul import GroupedMatmul
from ...codegen.code import GpuCode, Tir, convert, div, minimum, mod, select
from ...cuda.epilogue import Located
from ...cuda.register_epilogue import ShuffledEpilogue
from ...family import TEMPLATE, VENDOR, Config, Family, launches
from ..groups import GroupedGemm, as_grouped_gemm, has_tall_groups
from ..implicit import aligned, has_tensor_cores
from .ampere import tap_config
from .multistage import Copy, Multistage
from .threadblock import ThreadblockTiling, fitting_tiles

# (rows, columns, a warp's rows, a warp's columns), for groups of few rows and of many
_SHORT = ((32, 128, 32, 32), (64, 128, 32, 64), (64, 64, 32, 32), (32, 64, 16, 32), (64, 32, 16, 32))
_TALL = ((128, 128, 64, 64), (128, 256, 64, 64), (64, 128, 32, 64), (64, 64, 32, 32), (64, 32, 16, 32))
_PANEL = 64  # elements in a row of 8 vectors
_REGISTERS = 2**16  # of a multiprocessor


class _Tiling(ThreadblockTiling):
    persistent = True

    def __init__(
        self, gemm: GroupedGemm, target: Target, tile: Shape, vectors: int, stages: int, **others: Any
    ) -> None:
        super().__init__(gemm, target, tile, **others)
        registers = 32 * self.warps[0] * self.warps[1] * (64 + tile[2] * tile[3] * 3 // 64)  # an estimate
        shared_bytes = stages * (tile[0] + tile[1]) * vectors * ALIGNMENT
        resident = min(target.shared_memory // shared_bytes, _REGISTERS // registers)
        self.blocks = smallest(gemm.most_tiles(self.rows, self.out_columns), target.cores * resident)


class _Kernel(Multistage):
    gemm: GroupedGemm
    tiling_kind = _Tiling

    def _place_block(self, split: int) -> None:
        self.group, self.part, self.corner = 0, 0, []

    def pixel(self, row: Tir) -> Located:
        row = self.code.let(self._work.corner[0] + row)
        valid = self.code.let(row < self._work.end)
        return [0, 0, select(valid, row, 0)], valid

    def _x_copy(self, row: Tir) -> Copy:
        code, x = self.code, self.gemm.x
        source, counts = self.gemm.row_of_x(code, self._work, row)
        position = code.position(x, [0, 0, 0, source, self.vector * (ALIGNMENT // x.itemsize)])
        return Copy(x, code.let(position), meets=convert(counts, "int32"))

    def _weight_copy(self, weight: View, row: Tir) -> Copy:
        first = super()._weight_copy(weight, row)
        further = convert(self._work.group, self.code.index_type) * weight.strides[0]
        return replace(first, position=self.code.let(first.position + further))

    def write(self) -> GpuCode:
        code = self.code
        code.grid_dependency_sync()
        with self.gemm.scheduler(code, (self.rows, self.out_columns), self.steps).tiles() as self._work:
            self.first_column = self._work.corner[1]
            self.copies = self._tile_copies()
            self._write_tile()
            code.call("sync_block")  # the epilogue's scratch becomes the next tile's stages
        return code


class _PanelKernel(_Kernel):
    """For MN-major weights. A stage holds them in square panels, with a row for each term of the sum."""

    def __init__(self, gemm: GroupedGemm, config: Config, target: Target) -> None:
        super().__init__(gemm, config, target)
        if gemm.parities:
            self._epilogues = lambda tile, place: ShuffledEpilogue(gemm.parities, self.code, gemm.epilogues, tile, 8)

    def _weight_copies(self) -> list[Copy]:
        code, panels, copies = self.code, self.gemm.panels, []
        width = self.columns // len(panels)
        for weight, top in itertools.product(panels, range(0, width, self.copy_rows)):
            column = self.first_column * (width // self.out_columns) + top // _PANEL * _PANEL + self.vector * 8
            first = [self._work.group, self.row + top % _PANEL, minimum(column, weight.shape[2] - 8)]
            by_tap = weight.permute(0, 2, 1).unsqueeze(2).unsqueeze(2)
            copies.append(Copy(by_tap, code.let(code.position(weight, first))))
        return copies

    def _weight_loads(self, step: Tir, depth: int, row: Tir, vector: Tir) -> list[tuple[str, Tir]]:
        lane, loads = self.code.lane, []
        for number, left in enumerate(self.weight_rows):
            column = 2 * self.warp_column + 16 * number if self.gemm.parities else self.warp_column + left
            row = self.x_rows + div(column, _PANEL) * _PANEL + depth * 16 + mod(lane, 16)
            (address,) = self._stage_addresses(step, row, div(mod(column, _PANEL), 8) + div(lane, 16), [0])
            loads.append(("ldmatrix_trans", address))
        return loads


def _as_gemms(step: GroupedMatmul, copies: list[Step]) -> list[GroupedGemm]:
    gemm = as_grouped_gemm(step, copies, gathers=True)
    if gemm.panels and gemm.weight.shape[4] % _PANEL == 0 and gemm.columns >= _PANEL:
        return [gemm]
    weight, gate = aligned(gemm.weight, copies), gemm.gate and aligned(gemm.gate, copies)
    return [replace(gemm, weight=weight, gate=gate, panels=(), parities=())]


def generate(gemm: GroupedGemm, config: Config, target: Target) -> GpuCode:
    return (_PanelKernel if gemm.panels else _Kernel)(gemm, config, target).write()


def configs(step: Step, target: Target) -> list[Config]:
    if not isinstance(step, GroupedMatmul) or step.x.dtype not in HALF_TYPES:
        return []
    if not target.has(Feature.CP_ASYNC) or not has_tensor_cores(step.x.dtype, target):
        return []
    (gemm,), is_tall = _as_gemms(step, []), has_tall_groups(step)
    tiles = fitting_tiles(gemm, _TALL if is_tall else _SHORT)
    if gemm.panels:
        tiles = [tile for tile in tiles if tile[1] // len(gemm.panels) % _PANEL == 0]
    if gemm.parities:  # a warp needs four runs of 8 pairs
        tiles = [tile for tile in tiles if tile[3] == 64]
    depths = (8,) if gemm.panels else (8, 4)
    offers = (tap_config(gemm, tile, vectors, 1, target) for tile in tiles for vectors in depths)
    return [*filter(None, offers)]


FAMILY = Family(
    "ampere_grouped",
    configs,
    launches("ampere_grouped", generate, _as_gemms),
    quick=4,
    priority=lambda step, target: VENDOR + 0.55 if target.has(Feature.TCGEN05) else TEMPLATE + 0.2,
    outclassed_by="hopper_grouped",
)
