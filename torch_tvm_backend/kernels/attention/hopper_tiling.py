"""How the Hopper attention kernel cuts up its work, and the ways that are worth a race."""

from __future__ import annotations

import math
from dataclasses import dataclass

from ...ir.target import Target
from ...ir.view import ceil_div, round_up
from ...ops.attention import Attention
from ..family import Config, distinct, largest_divisor

GROUP_ROWS = 64  # queries of one warpgroup
_MAX_SLICE = 256  # features
_REGISTER_FILE = 65536
_PRODUCER_REGISTERS = 24
_OTHER_REGISTERS = 32  # that a consumer needs beside its scores, weights and sums
_BARRIER_BYTES = 256
_SECTION_BYTES = 16 * 2**20  # of keys and values that stay in L2 together
# (warpgroups, overlap, the most keys in a tile)
_SHAPES = [(3, True, 128), (4, False, 96), (2, True, 128), (2, True, 256), (1, True, 128), (1, True, 64)]
_SLOWNESS = {1: 1.6, 2: 1.1, 3: 1.0, 4: 0.97}  # of narrow heads: few warpgroups leave the exponential units idle
_TILE_COST, _ITEM_COST = 16, 64  # in keys


def row_bytes(features: int) -> int:
    """In shared memory a head's features are cut into blocks of one swizzled row's width."""
    return 64 if features <= 32 else 128


def tile_bytes(features: int, rows: int) -> int:
    return rows * round_up(features * 2, row_bytes(features))


@dataclass(frozen=True)
class Plan:
    op: Attention
    target: Target
    groups: int  # consumer warpgroups
    keys: int  # in one tile
    overlap: bool  # a warpgroup's softmax runs beside its own product with the previous tile's values

    @property
    def rows(self) -> int:
        return self.groups * GROUP_ROWS

    @property
    def slices(self) -> int:
        """Values that are too wide for the registers are cut into slices, each of which works out the scores anew."""
        return ceil_div(self.op.value.shape[3], _MAX_SLICE)

    @property
    def width(self) -> int:
        return round_up(ceil_div(self.op.value.shape[3], self.slices), 16)

    @property
    def row_tiles(self) -> int:
        return ceil_div(self.op.query.shape[2], self.rows)

    @property
    def uneven(self) -> bool:
        """Whether later queries are likely to see more keys."""
        return self.op.is_banded or (self.op.mask is not None and self.op.mask.strides[2] != 0 and not self.op.has_bias)

    @property
    def first_row(self) -> int:
        """Under a causal mask the tile that is not full should be the first, which sees the fewest keys."""
        return round_up(self.op.query.shape[2], GROUP_ROWS) - self.row_tiles * self.rows if self.uneven else 0

    @property
    def grid(self) -> tuple[int, int, int, int]:
        """(section, tile of queries, head in the section, slice). Uneven work goes longest first within a section."""
        op, heads = self.op, math.prod(self.op.query.shape[:2])
        head_bytes = ceil_div((op.key.numel + op.value.numel) * op.key.itemsize, heads)
        section = largest_divisor(heads, _SECTION_BYTES // head_bytes) if self.uneven else 1
        return heads // section, self.row_tiles, section, self.slices

    @property
    def items(self) -> int:
        return math.prod(self.grid)

    @property
    def blocks(self) -> int:
        return min(self.items, self.target.cores)

    @property
    def _launch_registers(self) -> int:
        return _REGISTER_FILE // (128 * (self.groups + 1)) // 8 * 8

    @property
    def registers(self) -> tuple[int, int] | None:
        """Of a producer and a consumer thread. They must not total more than the block has: it would wait forever."""
        if self._launch_registers > 240:
            return None
        total = self._launch_registers * (self.groups + 1)
        consumer = min(232, (total - _PRODUCER_REGISTERS) // self.groups // 8 * 8)
        return min(40, total - consumer * self.groups), consumer

    @property
    def stage_bytes(self) -> int:
        return tile_bytes(self.op.key.shape[3], self.keys) + tile_bytes(self.width, self.keys)

    @property
    def _room(self) -> int:
        return self.target.shared_memory - _BARRIER_BYTES

    @property
    def query_stages(self) -> int:
        fits = 2 * (tile_bytes(self.op.query.shape[3], self.rows) + self.stage_bytes) <= self._room
        return 2 if fits and self.blocks < self.items else 1

    @property
    def stages(self) -> int:
        return min(
            4, (self._room - self.query_stages * tile_bytes(self.op.query.shape[3], self.rows)) // self.stage_bytes
        )

    @property
    def cost(self) -> float:
        """A rough time, for ordering the plans."""
        rounds = max(1.0, self.items / self.blocks) if self.uneven else ceil_div(self.items, self.blocks)
        keys = ceil_div(self.op.key.shape[2], self.keys) * (self.keys + _TILE_COST) + _ITEM_COST
        spills = self.op.has_bias and self.groups > 2  # a bias's values need registers too
        return rounds * self.rows * keys * _SLOWNESS[self.groups] * (1.5 if spills else 1)

    def is_valid(self) -> bool:
        held = self.keys // 2 + self.width // 2 + (self.keys // 4 if self.overlap else 0)
        if (
            max(self.keys, self.width) // 2 + _OTHER_REGISTERS > self._launch_registers
        ):  # ptxas holds each instruction to these
            return False
        return self.stages >= 2 and held + _OTHER_REGISTERS <= (self.registers or (0, 255))[1]


def plans(op: Attention, target: Target) -> list[Config]:
    length, found = op.key.shape[2], []
    for groups, overlap, limit in _SHAPES:
        for most in (
            range(limit, 48 if groups > 1 else 16, -16) if groups <= ceil_div(op.query.shape[2], GROUP_ROWS) else ()
        ):
            keys = round_up(ceil_div(length, ceil_div(length, most)), 16)
            config: Config = {"groups": groups, "keys": keys, "overlap": overlap and keys < length}
            if Plan(op, target, **config).is_valid():
                found.append(config)
                break
    return sorted(distinct(found), key=lambda config: Plan(op, target, **config).cost)
