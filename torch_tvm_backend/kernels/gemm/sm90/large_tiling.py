"""How the template for large matmuls cuts up a product, and an estimate of how long each way takes."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property

from ....ir import expr as E
from ....ir.steps import Loop, Step
from ....ir.target import Target
from ....ir.view import ALIGNMENT, Opaque, View, ceil_div
from ....ops.group.rotary import Section
from ...family import Config

ROW_BYTES = 128  # of each operand's rows in one stage
_BARRIER_BYTES = 256
_WORKING_REGISTERS = 24  # for addresses and arithmetic
_MAX_STAGES = 12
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


def sums_of(weight: int, dtype: str) -> E.Expr:
    """What stands for the sums of the first or the second weight in a product's epilogue."""
    return E.Expr("accumulator", dtype, (), weight or None)


@dataclass(frozen=True, eq=False)
class Product(Step):
    """x (rows, depth) times each of one or two weights (columns, depth), with one epilogue over (rows, columns)."""

    x: View
    weights: tuple[View, ...]
    epilogue: Loop
    sections: tuple[Section, ...] = ()  # if any, they take the epilogue's results, and store their own
    sequels: tuple[Loop, ...] = ()  # further epilogues of the same sums

    @property
    def epilogues(self) -> tuple[Loop, ...]:
        return self.epilogue, *self.sequels

    def outputs(self) -> list[View | Opaque]:
        return [section.loop.out for section in self.sections] or [loop.out for loop in self.epilogues]

    @cached_property
    def nodes(self) -> list[E.Expr]:
        return E.walk(loop.value for loop in self.epilogues)

    @cached_property
    def plain_loads(self) -> list[E.Expr]:
        return [node for node in self.nodes if node.op == "load" and not node.args]

    @property
    def run(self) -> int:
        """The neighbouring columns that one thread finishes, and stores at once."""
        return max(2, ALIGNMENT // self.epilogue.out.itemsize)

    @cached_property
    def vectors(self) -> list[E.Expr]:
        """The epilogue's loads that depend on the column alone, and can pass through shared memory."""
        by_column = (node for node in self.plain_loads if node.attr.strides == (0, 1))
        return [node for node in by_column if node.attr.rows_are_aligned() and node.attr.itemsize in (2, 4)]

    @cached_property
    def residuals(self) -> list[E.Expr]:
        return [node for node in self.plain_loads if all(node.attr.strides)]


@dataclass
class LargeTiling:
    product: Product
    target: Target
    groups: int  # warpgroups that share a tile
    slices: int  # 64-row slices for each of them
    teams: int  # with several, one team's epilogue overlaps another's main loop
    columns: int  # of all the weights together
    multicast: str  # "x" or "weight": what a cluster of two blocks loads once for both; or "none"

    def __post_init__(self) -> None:
        product = self.product
        self.rows, self.out_columns = 64 * self.groups * self.slices, self.columns // len(product.weights)
        self.cluster_shape = (1 + (self.multicast == "weight"), 1 + (self.multicast == "x"))  # in tiles
        self.cluster = self.cluster_shape[0] * self.cluster_shape[1]
        self.cluster_tile = (self.rows * self.cluster_shape[0], self.out_columns * self.cluster_shape[1])
        self.grid = tuple(map(ceil_div, product.epilogue.shape, self.cluster_tile))
        self.turns = ceil_div(self.grid[0] * self.grid[1], max(1, self.target.cores // self.cluster))
        self.clusters = min(self.grid[0] * self.grid[1], max(1, self.target.cores // self.cluster))
        self.band = ceil_div(self.grid[0], ceil_div(self.grid[0] * self.cluster_tile[0], _BAND_ROWS))
        self.steps = ceil_div(product.x.shape[1] * product.x.itemsize, ROW_BYTES)
        self.stage_bytes = (self.rows + self.columns) * ROW_BYTES
        self.vector_bytes = sum(node.attr.itemsize for node in product.vectors) * self.out_columns
        room = self.target.shared_memory - _BARRIER_BYTES - self.vector_bytes * self.teams
        self.stages = min(room // self.stage_bytes, _MAX_STAGES)
        self.consumers = 128 * self.groups * self.teams
        self.accumulators = self.slices * self.columns // 2
        residual_bytes = sum(node.attr.itemsize for node in product.residuals)
        self.residual_registers = self.slices * self.out_columns * residual_bytes // 8
        busy = self.accumulators + len(product.vectors) * product.run + _WORKING_REGISTERS
        self.spare_registers = self.register_split[1] - busy
        self.holds_residuals = self.residual_registers <= max(self.spare_registers, 0)
        self.weight_boxes = max(len(product.weights), self.cluster_shape[0])

    @property
    def register_split(self) -> tuple[int, int]:
        """For each thread of the producer, and of a consumer."""
        return (32, 160) if self.consumers > 256 else (24, 240)

    def is_valid(self) -> bool:
        quad = 4 * self.product.run
        whole_runs = self.columns // self.weight_boxes % quad == 0 and self.product.epilogue.shape[1] % quad == 0
        heads = [section.head_width for section in self.product.sections]
        whole_heads = all(width % (2 * quad) == 0 and self.columns % width == 0 for width in heads)
        fits = self.spare_registers >= 0 and (self.holds_residuals or self.accumulators <= 128)
        return (
            whole_runs and whole_heads and fits and self.stages >= 3 and (self.teams == 1 or self.turns >= self.teams)
        )

    def estimate(self) -> float:
        """Cycles. It only has to rank tilings; a race decides among the best."""
        shared = {"x": self.rows, "weight": self.columns, "none": 0}[self.multicast]
        multiply = self.rows * self.columns / 32
        load = (self.rows + self.columns - shared / 2) * ROW_BYTES / 45
        main = self.steps * (multiply**4 + load**4) ** 0.25
        work = sum(3 if node.op in E.COSTLY else 1 for node in self.product.nodes if node.args)
        work += 8 * bool(self.product.sections)
        stored_bytes = sum(loop.out.itemsize for loop in self.product.epilogues)
        finish = 300 + self.rows * self.out_columns * (3 * stored_bytes + work) / 100
        finish += 0 if self.holds_residuals else 4000
        if self.teams > 1:
            return main + (self.turns - 1) * max(main, (main + 2 * finish) / self.teams) + 2 * finish
        return self.turns * (main + finish)


def large_tilings(product: Product, target: Target) -> list[Config]:
    """Valid configs, the most promising first, with those that differ only in their multicast moved back."""
    ranked = []
    for groups, slices, teams, widths in _ARRANGEMENTS:
        for columns in widths:
            shape = {"groups": groups, "slices": slices, "teams": teams, "columns": columns}
            configs = [shape | {"multicast": shared} for shared in ("weight", "x", "none")]
            tilings = [(LargeTiling(product, target, **config), config) for config in configs]  # type: ignore[arg-type]
            valid = sorted(((t.estimate(), config) for t, config in tilings if t.is_valid()), key=lambda e: e[0])
            ranked += [(cycles * 1.1**place, config) for place, (cycles, config) in enumerate(valid)]
    return [config for _, config in sorted(ranked, key=lambda entry: entry[0])]
