"""How the template for large matmuls cuts up a product, and an estimate of how long each way takes."""

from __future__ import annotations

from dataclasses import dataclass
from typing import ClassVar

from ....ir import expr as E
from ....ir.size import highest, smallest, surely_le
from ....ir.target import Target
from ....ir.view import ALIGNMENT, ceil_div
from ...cuda.epilogue import plain_loads, residuals
from ...cuda.pipeline import BARRIER_BYTES
from ...cuda.warp_specialized import Roles
from ...family import Config
from ..implicit import Gemm
from ..ranges import mean_estimate
from .tiling import MAX_STAGES, WgmmaTiling

ROW_BYTES = 128  # of each operand's rows in one stage
PANEL = 64  # columns in such a row, where the operand is MN-major
PANEL_BYTES = PANEL * ROW_BYTES
_WORKING_REGISTERS = 24  # for addresses and arithmetic
_BAND_ROWS = 2048  # the rows of x that stay in L2 while the weights stream past
# (warpgroups on a tile, 64-row slices in each, tiles in flight, the widths that fit the registers)
_ARRANGEMENTS = (
    (2, 1, 1, (256, 192, 128)),
    (3, 1, 1, (256, 192)),
    (2, 2, 1, (192, 128)),
    (1, 2, 2, (192, 128)),
    (1, 1, 2, (256,)),
    (1, 2, 3, (64,)),
)


@dataclass
class LargeTiling(WgmmaTiling):
    multicast: str  # "x" or "weight": what a cluster of two blocks loads once for both; or "none"
    producers: ClassVar[int] = 128  # threads

    def __post_init__(self) -> None:
        super().__post_init__()
        gemm = self.gemm
        # Neighbouring columns that a thread stores at once.
        self.run = 8 if self.has_panels else max(2, ALIGNMENT // gemm.epilogue.out.itemsize)
        by_column = (node for node in plain_loads(gemm.epilogues) if node.attr.strides == (0, 0, 0, 0, 1))
        self.vectors = [node for node in by_column if node.attr.rows_are_aligned() and node.attr.itemsize in (2, 4)]
        self.cluster_shape = (1 + (self.multicast == "weight"), 1 + (self.multicast == "x"))  # in tiles
        self.cluster = self.cluster_shape[0] * self.cluster_shape[1]
        self.cluster_tile = (self.rows * self.cluster_shape[0], self.out_columns * self.cluster_shape[1])
        self.cluster_grid = tuple(map(ceil_div, gemm.epilogue.shape[3:], self.cluster_tile))
        down, across = self.cluster_grid
        slots = max(1, self.target.cores // self.cluster)
        if gemm.statistics and slots > across:  # a block keeps to its channels, in bands of one row
            slots -= slots % across
        self.waves, self.clusters = ceil_div(down * across, slots), smallest(down * across, slots)
        self.band = 1 if gemm.statistics else ceil_div(down, ceil_div(down * self.cluster_tile[0], _BAND_ROWS))
        self.cut((1, 1, self.rows))
        self.blocks, self.persistent = self.clusters * self.cluster, not surely_le(down * across, slots)
        self.steps = ceil_div(gemm.channel_bytes, ROW_BYTES)
        self.stage_bytes = (self.rows + self.columns) * ROW_BYTES
        self.vector_bytes = sum(node.attr.itemsize for node in self.vectors) * self.out_columns
        room = self.target.shared_memory - BARRIER_BYTES - self.vector_bytes * self.teams
        self.stages = min(room // self.stage_bytes, MAX_STAGES)
        registers = self.registers
        self.roles = Roles(self.groups, self.teams, self.producers, registers)
        residual_bytes = sum(node.attr.itemsize for node in residuals(gemm.epilogues))
        residual_registers = self.slices * self.out_columns * residual_bytes // 8
        busy = self.accumulators + len(self.vectors) * self.run + _WORKING_REGISTERS
        busy += 16 + self.out_columns // 16 if gemm.statistics else 0
        self.spare_registers = registers[1] - busy
        self.holds_residuals = residual_registers <= max(self.spare_registers, 0)
        self.weight_boxes = max(len(gemm.weights), self.cluster_shape[0])

    @property
    def has_panels(self) -> bool:
        """Whether the weights are MN-major, and come in panels of `PANEL` columns."""
        return False

    @property
    def registers(self) -> tuple[int, int]:
        """For a producer and for a consumer."""
        return (32, 160) if self.groups * self.teams > 2 else (40, 232) if self.has_panels else (24, 240)

    def is_valid(self) -> bool:
        quad = 4 * self.run
        box_unit, unit = (PANEL, self.run) if self.has_panels else (quad, quad)
        whole_runs = self.columns // self.weight_boxes % box_unit == 0 and self.gemm.columns % unit == 0
        heads = [section.head_width for section in self.gemm.sections]
        whole_heads = all(width % (2 * quad) == 0 and self.columns % width == 0 for width in heads)
        fits = self.spare_registers >= 0 and (self.holds_residuals or self.accumulators <= 128)
        return whole_runs and whole_heads and fits and self.stages >= 3 and highest(self.waves) >= self.teams

    def suits_reader(self) -> bool:
        """Only clusters that lie side by side, within the output, visit the tiles in `Tiling`'s order."""
        return self.cluster_shape[0] == 1 and self.grid[4] % self.cluster == 0 and self.is_valid()

    def estimate(self) -> float:
        """Cycles. It only has to rank tilings; a race decides among the best."""
        shared = {"x": self.rows, "weight": self.columns, "none": 0}[self.multicast]
        multiply = self.rows * self.columns / 32
        load = (self.rows + self.columns - shared / 2) * ROW_BYTES / 45
        nodes = E.walk(loop.value for loop in self.gemm.epilogues)
        work = sum(3 if node.op in E.COSTLY else 1 for node in nodes if node.args)
        work += 8 * bool(self.gemm.sections)
        stored_bytes = sum(loop.out.itemsize for loop in self.gemm.epilogues)
        finish = 300 + self.rows * self.out_columns * (3 * stored_bytes + work) / 100
        finish += 0 if self.holds_residuals else 4000

        def cycles(steps: int, waves: int) -> float:
            main = steps * (multiply**4 + load**4) ** 0.25
            if self.teams > 1:
                return main + (waves - 1) * max(main, (main + 2 * finish) / self.teams) + 2 * finish
            return waves * (main + finish)

        return mean_estimate(cycles, self.steps, self.waves)


def large_tilings(gemm: Gemm, target: Target) -> list[Config]:
    """Valid configs, the most promising first, with those that differ only in their multicast moved back."""
    ranked = []
    for groups, slices, teams, widths in _ARRANGEMENTS:
        for columns in widths:
            shape = {"groups": groups, "slices": slices, "teams": teams, "columns": columns}
            configs = [shape | {"multicast": shared} for shared in ("weight", "x", "none")]
            tilings = [(LargeTiling(gemm, target, **config), config) for config in configs]  # type: ignore[arg-type]
            valid = sorted(((t.estimate(), config) for t, config in tilings if t.is_valid()), key=lambda e: e[0])
            ranked += [(cycles * 1.1**place, config) for place, (cycles, config) in enumerate(valid)]
    return [config for _, config in sorted(ranked, key=lambda entry: entry[0])]
