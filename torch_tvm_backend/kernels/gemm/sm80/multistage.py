"""The main loop of the mma.sync template with cp.async stages. A subclass says how x reaches shared memory.

Each step of the sum stays within one tap, so a copy's address is its row's plus an offset that the block shares. Stages
are swizzled and need no padding, and each warp loads its fragments one instruction's depth ahead, across the barrier
too.
"""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass

from tvm import tirx

from ....ir.view import ALIGNMENT, Shape, View, ceil_div
from ...codegen.code import GpuCode, Tir, convert, div, equal, every, mod
from ...cuda.epilogue import WarpEpilogue, staging_for
from ...cuda.mma_sync import Fragment, element_position, multiply, prefetch_weights, zeroed_accumulators
from ...family import Config
from ..implicit import Gemm


def channel_chunks(gemm: Gemm, vectors: int) -> int:
    return ceil_div(gemm.channel_bytes, vectors * ALIGNMENT)


@dataclass(frozen=True)
class Copy:
    """One of the vectors that a thread copies into each stage."""

    view: View
    position: Tir  # in the first tap and chunk
    gaps: Shape = (1, 1)  # between taps
    meets: Tir | None = None  # a bit for each tap that meets the image


class Pipeline(ABC):
    """A stage holds `x_rows` rows of x and then the weight's, and `extra_bytes` of shared memory follow the stages.

    With a split sum, the epilogue's first axis runs over the parts.
    """

    def __init__(self, gemm: Gemm, config: Config, row_tiles: int, x_rows: int, extra_bytes: int = 0) -> None:
        self.gemm, self.vectors, self.stages, self.x_rows = gemm, config["vectors"], config["stages"], x_rows
        self.rows, self.columns, self.warp_rows, self.warp_columns = config["tile"]
        self.chunks, self.stage_vectors = channel_chunks(gemm, self.vectors), (x_rows + self.columns) * self.vectors
        self.steps = math.prod(gemm.taps) * self.chunks // config["split"]
        grid = (gemm.groups, row_tiles, ceil_div(gemm.columns, self.columns), config["split"])
        warps = (self.rows // self.warp_rows, self.columns // self.warp_columns)
        code = self.code = GpuCode(gemm, math.prod(grid), 32 * math.prod(warps), min_blocks=1)
        staging = staging_for(gemm.epilogue, self.warp_columns)
        self.warp_scratch = staging.piece_bytes if staging else 0
        operand_bytes = self.stages * self.stage_vectors * ALIGNMENT + extra_bytes
        code.reserve_shared(max(operand_bytes, self.warp_scratch * math.prod(warps)))
        self.group, self.row_tile, column_tile, self.part = code.unravel(code.block, grid)
        self.first_column = code.let(column_tile * self.columns)
        self.warp = code.let(div(code.thread, 32), "warp")
        warp_row, warp_column = code.unravel(self.warp, warps)
        self.warp_row, self.warp_column = code.let(warp_row * self.warp_rows), code.let(warp_column * self.warp_columns)
        self.copy_rows = code.threads // self.vectors  # that the block fills with one copy from each thread
        self.row, self.vector = code.unravel(code.thread, (self.copy_rows, self.vectors))
        self.destination, self.base = code.let(self._swizzled(self.row, self.vector)), code.shared_address()
        self.copies = [self._weight_copy(self.row + top) for top in range(0, self.columns, self.copy_rows)]

    @abstractmethod
    def _pixel(self, row: Tir) -> tuple[list[Tir], Tir]:
        """The (image, y, x) of one of the tile's rows, and whether the output has that pixel."""

    @abstractmethod
    def _tap_and_chunk(self, step: Tir) -> list[Tir]:
        """The (tap y, tap x, chunk) of a step of the whole sum."""

    @abstractmethod
    def _x_addresses(self, step: Tir, row: Tir, vector: Tir) -> list[Tir]:
        """Where a step finds a vector of the tile's row, and of every 16th row after it among the warp's."""

    def _before_stages(self) -> None:  # noqa: B027
        """For subclasses: copies started here arrive with the first stage."""

    def _before_step(self, step: Tir) -> None:  # noqa: B027
        """For subclasses: all warps have read the earlier steps. Copies started here arrive `stages` - 1 steps on."""

    def _swizzled(self, row: Tir, vector: Tir) -> Tir:
        """In vectors from the first row. Any eight neighbouring rows put a vector in eight different banks."""
        return row * self.vectors + (vector ^ mod(div(row, 8 // self.vectors), self.vectors))

    def _weight_copy(self, row: Tir) -> Copy:
        weight, column = self.gemm.weight, tirx.min(self.first_column + row, self.gemm.columns - 1)
        first = [self.group, column, 0, 0, self.vector * (ALIGNMENT // weight.itemsize)]
        return Copy(weight, self.code.let(element_position(self.code, weight, first)))

    def _has_channels(self, chunk: Tir) -> Tir:
        """Whether the thread's vector of a chunk exists."""
        count = self.gemm.channel_bytes // ALIGNMENT
        return count % self.vectors == 0 or chunk * self.vectors + self.vector < count

    def _start_copy(self, destination: Tir, view: View, position: Tir, wanted: Tir) -> None:
        source = self.code.memory[view.buffer].address(f"uint{view.itemsize * 8}", position)
        self.code.call("copy_or_zero", self.code.shared.address("uint32x4", destination), source, wanted)

    def _fetch(self, step: Tir, numbers: range) -> None:
        """Start some of the copies that fill a step's stage."""
        code, gemm = self.code, self.gemm
        tap_y, tap_x, chunk = self._tap_and_chunk(self.part * self.steps + step)
        channel, tap = chunk * (self.vectors * ALIGNMENT // gemm.x.itemsize), tap_y * gemm.taps[1] + tap_x
        exists = every(convert(step, "int32") < self.steps, self._has_channels(chunk))
        start = code.let(mod(step, self.stages) * self.stage_vectors + self.destination)
        for number in numbers:
            copy = self.copies[number]
            terms = zip((tap_y * copy.gaps[0], tap_x * copy.gaps[1], channel), copy.view.strides[2:], strict=True)
            position = copy.position + sum(convert(at, code.index_type) * stride for at, stride in terms)
            wanted = every(exists, copy.meets is None or equal(mod(convert(copy.meets, "int32") >> tap, 2), 1))
            self._start_copy(start + number * code.threads, copy.view, position, wanted)

    def _stage_addresses(self, step: Tir, row: Tir, vector: Tir, rows: int) -> list[Tir]:
        """Where a step's stage holds a vector of every 16th of `rows` rows, from `row` on."""
        start = self.code.let(self.base + mod(step, self.stages) * (self.stage_vectors * ALIGNMENT))
        first = start + self._swizzled(row, vector) * ALIGNMENT
        return [first + top * self.vectors * ALIGNMENT for top in range(0, rows, 16)]

    def _load(self, words: Tir, step: Tir, depth: int) -> None:
        """The warp's fragments of x and then of the weight, for 32 bytes of the sum."""
        lane = mod(self.code.thread, 32)
        x = self._x_addresses(step, self.warp_row + mod(lane, 16), depth * 2 + div(lane, 16))
        weight_row = self.x_rows + self.warp_column + mod(lane, 8) + div(lane, 16) * 8
        weight = self._stage_addresses(step, weight_row, depth * 2 + mod(div(lane, 8), 2), self.warp_columns)
        for number, address in enumerate(x + weight):
            self.code.call("load_matrices", tirx.address_of(words[number * 4]), address)

    def _multiply(self, words: Tir, accumulators: Tir) -> None:
        code, slices, rounds = self.code, self.warp_rows // 16, self.gemm.x.dtype == "float32"
        fragments = [
            Fragment(code, [words[first + n] for n in range(4)], round_to_tf32=rounds, exact=False)
            for first in range(0, int(words.shape[0]), 4)
        ]
        for column, right in enumerate(fragments[slices:]):
            for block, left in enumerate(fragments[:slices]):
                first = (block * self.warp_columns + column * 16) // 2
                multiply(code, self.gemm.mma.name, accumulators, first, left, right)

    def _await_stage(self) -> None:
        self.code.call(f"finish_copies<{self.stages - 2}>")
        self.code.call("sync_block")

    def write(self) -> GpuCode:
        code, gemm, slices, depths = self.code, self.gemm, self.warp_rows // 16, self.vectors // 2
        prefetch_weights(code, gemm.weight)
        code.follow_predecessors()
        self._before_stages()
        for step in range(self.stages - 1):
            self._fetch(step, range(len(self.copies)))
            code.call("close_copy_group")
        accumulators = zeroed_accumulators(code, slices * self.warp_columns // 2, gemm.mma.accumulator)
        words = [code.registers("uint32", (self.warp_rows + self.warp_columns) // 4) for _ in range(2)]
        self._await_stage()
        self._load(words[0], 0, 0)
        with code.loop(self.steps) as step:
            self._before_step(step)
            for depth in range(depths):
                if depth < depths - 1:
                    self._load(words[1 - depth % 2], step, depth + 1)
                    self._fetch(step + self.stages - 1, range(depth, len(self.copies), depths - 1))
                else:
                    code.call("close_copy_group")
                    self._await_stage()
                    self._load(words[0], step + 1, 0)
                self._multiply(words[depth % 2], accumulators)
        code.call("finish_copies<0>")
        code.call("sync_block")

        def locate_row(block: int, row: Tir) -> tuple[list[Tir], Tir]:
            pixel, valid = self._pixel(self.warp_row + block * 16 + row)
            return [self.group + self.part, *pixel], valid

        first_column = code.let(self.first_column + self.warp_column)
        epilogue = WarpEpilogue(code, gemm.epilogue, slices, self.warp_columns, first_column, locate_row, self.columns)
        epilogue.finish(accumulators, code.let(self.warp * self.warp_scratch))
        return code
