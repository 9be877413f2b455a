"""How the Hopper attention kernel cuts up its work, and the ways that are worth a race."""

from __future__ import annotations

import math
from dataclasses import dataclass

from ...ir.steps import Attention
from ...ir.target import Target
from ...ir.view import View, ceil_div, round_up
from ..family import Config, distinct, largest_divisor

GROUP_ROWS = 64  # queries of one warpgroup
_REGISTER_FILE = 65536
_PRODUCER_REGISTERS = 24
_OTHER_REGISTERS = 24  # that a consumer needs beside its scores, weights and sums
_SHARED_PER_BLOCK = 1024  # bytes that CUDA reserves
_BARRIER_BYTES = 256
_SECTION_BYTES = 16 * 2**20  # of keys and values that stay in L2 together


def row_bytes(view: View) -> int:
    """In shared memory a head's features are cut into blocks of one swizzled row's width."""
    return 64 if view.shape[3] <= 32 else 128


def tile_bytes(view: View, rows: int) -> int:
    return rows * round_up(view.shape[3] * view.itemsize, row_bytes(view))


@dataclass(frozen=True)
class Plan:
    op: Attention
    target: Target
    groups: int  # consumer warpgroups
    keys: int  # in one tile
    resident: int  # blocks on one multiprocessor
    overlap: bool  # a warpgroup's softmax runs beside its own product with the previous tile's values
    turns: bool = False  # ping-pong scheduling: the warpgroups start their products in turn
    persistent: bool = True

    @property
    def rows(self) -> int:
        return self.groups * GROUP_ROWS

    @property
    def width(self) -> int:
        return round_up(self.op.value.shape[3], 16)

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
    def grid(self) -> tuple[int, int, int]:
        """(section, tile of queries, head in the section). Uneven work goes longest first within a section."""
        op, heads = self.op, math.prod(self.op.query.shape[:2])
        head_bytes = ceil_div((op.key.numel + op.value.numel) * op.key.itemsize, heads)
        section = largest_divisor(heads, _SECTION_BYTES // head_bytes) if self.uneven else 1
        return heads // section, self.row_tiles, section

    @property
    def items(self) -> int:
        return math.prod(self.grid)

    @property
    def blocks(self) -> int:
        return min(self.items, self.target.cores * self.resident) if self.persistent else self.items

    @property
    def _launch_registers(self) -> int:
        return _REGISTER_FILE // (128 * (self.groups + 1) * self.resident) // 8 * 8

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
        return tile_bytes(self.op.key, self.keys) + tile_bytes(self.op.value, self.keys)

    @property
    def _room(self) -> int:
        return (self.target.shared_memory + _SHARED_PER_BLOCK) // self.resident - _SHARED_PER_BLOCK - _BARRIER_BYTES

    @property
    def query_stages(self) -> int:
        fits = 2 * (tile_bytes(self.op.query, self.rows) + self.stage_bytes) <= self._room
        return 2 if fits and self.blocks < self.items else 1

    @property
    def stages(self) -> int:
        return min(4, (self._room - self.query_stages * tile_bytes(self.op.query, self.rows)) // self.stage_bytes)

    def is_valid(self) -> bool:
        held = self.keys // 2 + self.width // 2 + (self.keys // 4 if self.overlap else 0)
        if max(self.keys, self.width) // 2 + 32 > self._launch_registers:  # ptxas holds each instruction to these
            return False
        return self.stages >= 2 and held + _OTHER_REGISTERS <= (self.registers or (0, 255))[1]


def plans(op: Attention, target: Target) -> list[Config]:
    length = op.key.shape[2]

    def widest(groups: int, resident: int, overlap: bool, limit: int) -> list[Config]:
        for most in range(limit, 48, -16):
            keys = round_up(ceil_div(length, ceil_div(length, most)), 16)
            config = {"groups": groups, "keys": keys, "resident": resident, "overlap": overlap and keys < length}
            if Plan(op, target, **config).is_valid():
                return [config]
        return []

    shapes = [
        (3, 1, True, 128),
        (2, 1, True, 128),
        (2, 1, True, 256),
        (1, 2, True, 128),
        (4, 1, False, 128),
        (1, 3, False, 128),
    ]
    return distinct([config for shape in shapes for config in widest(*shape)])
