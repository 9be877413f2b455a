"""How the streaming template divides its work and its shared memory."""

from __future__ import annotations

import itertools

from ...ir.size import highest
from ...ir.target import Feature, Target
from ...ir.view import ITEM_SIZES, ceil_div, round_up
from ...ops.projections import Branch, Projections
from ..cuda.mma_sync import CACHE_LINE
from ..family import Config
from .layouts import LAYOUTS, TILE, Layout

SUMS_PITCH = TILE + 4  # floats between the rows of a warp's sums, which avoids bank conflicts
_MAX_STAGES = 24
_FILE_REGISTERS = 16384
_MAX_UNROLLED = 384  # products of chunks; twice as many take the compiler half a minute
_SYSTEM_BYTES = 1024  # of shared memory, which CUDA takes for each block
_SMALL_REGIONS = 1024  # bytes: barriers, a prologue's partial results, and alignment


def branch_tiles(branch: Branch) -> int:
    """With two sources, a tile holds 8 columns of each."""
    return ceil_div(branch.columns * len(branch.sources), TILE)


class StreamingTiling:
    """A block takes neighbouring tiles, each in `steps` stages along the depth.

    Its warps are specialized: `warps` multiply and split a stage between them, `epilogue_warps` finish alternate
    tiles, and the last `copiers` threads are the producers. A config also has the chunks in a "stage", the stages
    "in_flight", the blocks "resident" on a multiprocessor, and whether "x" lies in shared memory or in registers.
    """

    def __init__(self, op: Projections, config: Config, target: Target) -> None:
        self.op, self.config, self.warps = op, config, config["warps"]
        self.branch_starts = [0, *itertools.accumulate(map(branch_tiles, op.branches))]
        self.tiles = self.branch_starts[-1]
        # Under dependent launch a block starts wherever there is room, and two of one kernel on a multiprocessor would
        # take twice as long. So each kernel puts a block on every one, with all its share of the shared memory.
        self.fills_shared_memory = op.early_weights and target.has(Feature.DEPENDENT_LAUNCH)
        self.blocks = target.cores if self.fills_shared_memory else min(self.tiles, target.cores)
        self.block_tiles = ceil_div(self.tiles, self.blocks)

        self.chunk_depth = Layout.chunk_depth(op.sources[0])
        self.chunks = ceil_div(op.depth, self.chunk_depth)
        self.steps = ceil_div(self.chunks, config["stage"])
        self.stage_chunks = min(round_up(ceil_div(self.chunks, self.steps), self.warps), self.chunks)
        self.steps = ceil_div(self.chunks, self.stage_chunks)
        self.warp_chunks = ceil_div(self.stage_chunks, self.warps)
        self.layout = LAYOUTS[op.sources[0].layout](op, self.stage_chunks)
        self.most_rows = highest(op.rows)  # registers and shared memory have room for so many
        self.row_blocks = ceil_div(self.most_rows, 8)

        self.bulk = config["copy"] == "bulk"
        self.epilogue_warps = min(self.block_tiles, 2 if self.most_rows <= 8 else 1)
        self.copiers = 32 * config["copiers"]
        self.threads = (self.warps + self.epilogue_warps) * 32 + self.copiers

        # A multiprocessor has four register files, each for a quarter of the warps.
        self.registers = min(
            _FILE_REGISTERS // (32 * ceil_div(self.threads // 32 * config["resident"], 4)) // 8 * 8, 248
        )

        self.sums_bytes = self.warps * self.most_rows * SUMS_PITCH * 4
        x_bytes = round_up(self.chunks * self.chunk_depth * ITEM_SIZES[op.dtype], CACHE_LINE)
        self.x_pitch = x_bytes + (64 if self.layout.x_run == 4 else 16)  # no bank conflicts for either way of reading
        self.x_bytes = self.most_rows * self.x_pitch if config["x"] == "shared" else 0
        self.shared_bytes = min(config["shared_kb"] * 1024, target.shared_memory) - _SYSTEM_BYTES
        room = self.shared_bytes - _SMALL_REGIONS - self.x_bytes - self.epilogue_warps * self.sums_bytes
        self.block_stages = self.block_tiles * self.steps
        self.stages = min(room // self.layout.stage_bytes, self.block_stages, _MAX_STAGES)

    @property
    def is_feasible(self) -> bool:
        padded = self.op.depth % self.chunk_depth  # only shared memory has the zeros that fill the last chunk
        products = 3 if self.op.dtype == "float32" and not self.op.tf32 else 1
        streams_x = not padded and self.steps * self.warp_chunks * products <= _MAX_UNROLLED
        return self.stages >= min(2, self.block_stages) and bool(self.x_bytes or streams_x)
