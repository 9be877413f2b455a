"""How the Hopper attention kernel cuts up its work, and the ways that are worth a race."""

from __future__ import annotations

import math
from dataclasses import dataclass

from ...ir.size import gcd, highest, hint, smallest
from ...ir.target import Target
from ...ir.view import ceil_div, round_up
from ...ops.attention import Attention
from ..cuda.pipeline import BARRIER_BYTES
from ..family import Config, distinct, even_tile, largest_divisor
from .block_lists import tiles_fit

GROUP_ROWS = 64  # queries of one warpgroup
_MAX_SLICE = 256  # features
_REGISTER_FILE = 65536
_PRODUCER_REGISTERS = 24
_OTHER_REGISTERS = 32  # that a consumer needs beside its scores, weights and sums
_SECTION_BYTES = 16 * 2**20  # of keys and values that stay in L2 together
# (warpgroups, overlap, the most keys in a tile)
_SHAPES = [(3, True, 128), (4, False, 96), (2, True, 128), (2, True, 256), (1, True, 128), (1, True, 64)]
_SLOWNESS = {1: 1.6, 2: 1.1, 3: 1.0, 4: 0.97}  # of narrow heads: few warpgroups leave the exponential units idle
_SHARERS = 4  # blocks that stream one head's keys at the same time, so that most of their loads hit L2
_TILE_COST, _QUERY_TILE_COST = 16, 64  # in keys


def row_bytes(features: int, itemsize: int = 2) -> int:
    """In shared memory a head's features are cut into blocks of one swizzled row's width."""
    return 64 if features * itemsize <= 64 else 128


def tile_bytes(rows: int, features: int, itemsize: int = 2) -> int:
    return rows * round_up(features * itemsize, row_bytes(features, itemsize))


@dataclass
class AttentionTiling:
    op: Attention
    target: Target
    groups: int  # consumer warpgroups
    keys: int  # in one tile
    overlap: bool  # a warpgroup's softmax runs beside its own product with the previous tile's values

    def __post_init__(self) -> None:
        op, (batch, heads, queries, features) = self.op, self.op.query.shape
        # Values that are too wide for the registers are cut into slices, each of which works out the scores anew.
        self.slices, self.width = ceil_div(op.value.shape[3], _MAX_SLICE), even_tile(op.value.shape[3], _MAX_SLICE)
        self.rows, self.row_tiles = self.groups * GROUP_ROWS, ceil_div(queries, self.groups * GROUP_ROWS)
        # Whether later queries are likely to see more keys. The tile that is not full is then the first.
        self.uneven = op.is_banded or (op.mask is not None and op.mask.strides[2] != 0 and not op.has_bias)
        self.first_row = round_up(queries, GROUP_ROWS) - self.row_tiles * self.rows if self.uneven else 0
        if op.blocks:  # any block of queries may come first, so the last has all its tiles too
            self.row_tiles = ceil_div(queries, op.blocks.size[0]) * (op.blocks.size[0] // self.rows)
            self.uneven, self.first_row = True, 0
        # Uneven work goes longest first within a section of heads, whose keys and values stay in L2.
        head_bytes = ceil_div(hint(op.key.numel + op.value.numel) * op.key.itemsize, hint(batch * heads))
        fitting = _SECTION_BYTES // head_bytes if self.uneven else 1
        section = batch * heads if highest(batch * heads) <= fitting else largest_divisor(gcd(batch * heads), fitting)
        self.dealt_together = 1
        if (op.is_banded or op.blocks) and highest(batch * heads) > fitting:
            is_shared = hint(batch * op.key.shape[1]) * _SHARERS <= self.target.cores
            if is_shared or gcd(self.row_tiles * section * self.slices, 2) == 1:
                section = batch * heads
            else:
                self.dealt_together = 2
        self.grid = (batch * heads // section, self.row_tiles, section, self.slices)
        self.tiles = math.prod(self.grid)
        self.blocks = smallest(self.tiles // self.dealt_together, self.target.cores)
        self._launch_registers = _REGISTER_FILE // (128 * (self.groups + 1)) // 8 * 8
        self.is_float8 = op.query.itemsize == 1
        values = (self.width, self.keys) if self.is_float8 else (self.keys, self.width)
        self.shapes = (self.rows, features), (self.keys, features), values  # of the operands' tiles
        query_bytes, key_bytes, value_bytes = (tile_bytes(*shape, op.query.itemsize) for shape in self.shapes)
        room, stage_bytes = self.target.shared_memory - BARRIER_BYTES, key_bytes + value_bytes
        has_room = 2 * (query_bytes + stage_bytes) <= room
        self.query_stages = 2 if has_room and self.blocks != self.tiles else 1
        self.stages = min(4, (room - self.query_stages * query_bytes) // stage_bytes)

    @property
    def is_shallow(self) -> bool:
        """With two stages, values that were awaited a step early would not have arrived."""
        return self.stages == 2

    @property
    def registers(self) -> tuple[int, int] | None:
        """Of a producer and a consumer thread. They must not total more than the block has: it would wait forever."""
        if self._launch_registers > 240:
            return None
        total = self._launch_registers * (self.groups + 1)
        consumer = min(240 if self.is_float8 else 232, (total - _PRODUCER_REGISTERS) // self.groups // 8 * 8)
        return min(40, total - consumer * self.groups), consumer

    @property
    def cost(self) -> float:
        """A rough time, for ordering the tilings."""
        tiles, blocks = hint(self.tiles), hint(self.blocks)
        rounds = max(1.0, tiles / blocks) if self.uneven else ceil_div(tiles, blocks)
        keys = ceil_div(hint(self.op.key.shape[2]), self.keys) * (self.keys + _TILE_COST) + _QUERY_TILE_COST
        spills = (self.op.has_bias or self.op.inner_loops()) and self.groups > 2  # a bias's values need registers too
        return rounds * self.rows * keys * _SLOWNESS[self.groups] * (1.5 if spills else 1)

    def is_valid(self) -> bool:
        held = self.keys // 2 + self.width // 2 + (self.keys // 4 if self.overlap else 0)
        # ptxas holds each instruction to the registers that a thread has before setmaxnreg.
        if max(self.keys, self.width) // 2 + _OTHER_REGISTERS > self._launch_registers:
            return False
        return self.stages >= 2 and held + _OTHER_REGISTERS <= (self.registers or (0, 255))[1]


def tilings(op: Attention, target: Target) -> list[Config]:
    length, most_groups, found = highest(op.key.shape[2]), ceil_div(highest(op.query.shape[2]), GROUP_ROWS), []
    for groups, overlap, limit in _SHAPES:
        for most in range(limit, 48 if groups > 1 else 16, -16) if groups <= most_groups else ():
            keys = most if op.blocks else even_tile(length, most)
            config: Config = {"groups": groups, "keys": keys, "overlap": overlap and keys < length}
            if tiles_fit(op.blocks, groups * GROUP_ROWS, keys) and AttentionTiling(op, target, **config).is_valid():
                found.append(config)
                break
    return sorted(distinct(found), key=lambda config: AttentionTiling(op, target, **config).cost)
