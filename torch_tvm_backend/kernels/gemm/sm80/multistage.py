"""The multistage main loop of mma.sync with cp.async, as in CUTLASS, for any conv or matmul.

Each step of the sum stays within one tap, so a copy's address is its row's plus an offset that the block shares. Stages
are swizzled and need no padding, and each warp loads its fragments one instruction's depth ahead, across the barrier
too.
"""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import dataclass

from tvm import tirx

from ....ir.target import Target
from ....ir.view import ALIGNMENT, Shape, View, ceil_div
from ...codegen.code import GpuCode, Tir, convert, div, equal, every, mod, select, within
from ...cuda.mma_sync import Operand, cp_async, multiply_tile, prefetch_weights
from ...family import Config
from ..implicit import Gemm
from .threadblock import Threadblock

MAX_TAPS = 31  # one bit of a register for each


def channel_chunks(gemm: Gemm, vectors: int) -> int:
    return ceil_div(gemm.channel_bytes, vectors * ALIGNMENT)


@dataclass(frozen=True)
class Copy:
    """One of the vectors that a thread copies into each stage."""

    view: View
    position: Tir  # in the first tap and chunk
    gaps: Shape = (1, 1)  # between taps
    meets: Tir | None = None  # a bit for each tap that meets the image


class Multistage(Threadblock):
    """A stage holds one tap's rows of x and then the weights', unless a subclass keeps x in `x_bytes` behind them."""

    def __init__(self, gemm: Gemm, config: Config, target: Target, x_bytes: int = 0) -> None:
        self.x_rows, self.chunks = 0 if x_bytes else config["tile"][0], channel_chunks(gemm, config["vectors"])
        self.stage_vectors = (self.x_rows + config["tile"][1]) * config["vectors"]
        self.steps = math.prod(gemm.taps) * self.chunks // config["split"]
        super().__init__(gemm, config, target, config["stages"] * self.stage_vectors * ALIGNMENT + x_bytes, 1)
        code = self.code
        self.copy_rows = code.threads // self.vectors  # that the block fills with one copy from each thread
        self.row, self.vector = code.unravel(code.thread, (self.copy_rows, self.vectors))
        self.destination, self.base = code.let(self._swizzled(self.row, self.vector)), code.shared_address()
        self.copies = [] if self.tiling.persistent else self._tile_copies()

    def _weight_copies(self) -> list[Copy]:
        tops = range(0, self.out_columns, self.copy_rows)
        return [self._weight_copy(weight, self.row + top) for weight in self.gemm.weights for top in tops]

    def _tile_copies(self) -> list[Copy]:
        weights = self._weight_copies()
        return [self._x_copy(self.row + top) for top in range(0, self.x_rows, self.copy_rows)] + weights

    def _tap_and_chunk(self, step: Tir) -> list[Tir]:
        """The (tap y, tap x, chunk) of a step of the whole sum."""
        return self.code.unravel(step, (*self.gemm.taps, self.chunks))

    def _x_addresses(self, step: Tir, row: Tir, vector: Tir) -> list[Tir]:
        """Where a step finds a vector of the tile's row, and of every 16th row after it among the warp's."""
        return self._stage_addresses(step, row, vector, range(0, self.warp_rows, 16))

    def _before_stages(self) -> None:
        """For subclasses: copies started here arrive with the first stage."""

    def _before_step(self, step: Tir) -> None:
        """For subclasses: all warps have read the earlier steps. Copies started here arrive `stages` - 1 steps on."""

    def _swizzled(self, row: Tir, vector: Tir) -> Tir:
        """In vectors from the first row. Any eight neighbouring rows put a vector in eight different banks."""
        return row * self.vectors + (vector ^ mod(div(row, 8 // self.vectors), self.vectors))

    def _x_copy(self, row: Tir) -> Copy:
        code, gemm, (image, *pixel) = self.code, self.gemm, self.pixel(row)[0]
        y, x = map(code.let, gemm.input_pixel(pixel, (0, 0)))
        channel = self.vector * (ALIGNMENT // gemm.x.itemsize)
        position = code.let(code.position(gemm.x, [self.group, image, y, x, channel]))
        if gemm.taps == (1, 1) and not any(gemm.padding) and min(gemm.dilation) > 0:
            return Copy(gemm.x, position)
        down, across = (
            sum(select(within(convert(at + tap * gap, "int32"), size), 1 << tap * shift, 0) for tap in range(taps))
            for at, gap, size, taps, shift in zip(
                (y, x), gemm.dilation, gemm.x.shape[2:4], gemm.taps, (gemm.taps[1], 1), strict=True
            )
        )
        return Copy(gemm.x, position, gemm.dilation, code.let(down * across))

    def _weight_copy(self, weight: View, row: Tir) -> Copy:
        column = tirx.min(self.first_column + row, self.gemm.columns - 1)
        first = [self.group, column, 0, 0, self.vector * (ALIGNMENT // weight.itemsize)]
        return Copy(weight, self.code.let(self.code.position(weight, first)))

    def _has_channels(self, chunk: Tir) -> Tir:
        """Whether the thread's vector of a chunk exists."""
        count = self.gemm.channel_bytes // ALIGNMENT
        return count % self.vectors == 0 or chunk * self.vectors + self.vector < count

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
            cp_async(code, start + number * code.threads, copy.view, position, wanted)

    def _stage_addresses(self, step: Tir, row: Tir, vector: Tir, tops: Iterable[int]) -> list[Tir]:
        """Where a step's stage holds a vector of `row` + each of `tops`, which are multiples of 16."""
        start = self.code.let(self.base + mod(step, self.stages) * (self.stage_vectors * ALIGNMENT))
        first = start + self._swizzled(row, vector) * ALIGNMENT
        return [first + top * self.vectors * ALIGNMENT for top in tops]

    def _load(self, words: Tir, step: Tir, depth: int) -> None:
        """The warp's fragments of x and then of the weight, for 32 bytes of the sum."""
        (x_row, x_vector), (weight_row, weight_vector) = self.ldmatrix_places(self.x_rows)
        x = self._x_addresses(step, x_row, depth * 2 + x_vector)
        weight = self._weight_loads(step, depth, weight_row, weight_vector)
        for number, (instruction, address) in enumerate([("ldmatrix", each) for each in x] + weight):
            self.code.call(instruction, tirx.address_of(words[number * 4]), address)

    def _weight_loads(self, step: Tir, depth: int, row: Tir, vector: Tir) -> list[tuple[str, Tir]]:
        return [("ldmatrix", each) for each in self._stage_addresses(step, row, depth * 2 + vector, self.weight_rows)]

    def _multiply(self, words: Tir, accumulators: Tir) -> None:
        code, slices, rounds = self.code, self.warp_rows // 16, self.gemm.x.dtype == "float32"
        fragments = [
            Operand(code, [words[first + n] for n in range(4)], round_to_tf32=rounds, exact=False)
            for first in range(0, int(words.shape[0]), 4)
        ]
        multiply_tile(code, self.gemm.mma.name, accumulators, fragments[:slices], fragments[slices:])

    def _await_stage(self) -> None:
        self.code.call(f"cp_async_wait<{self.stages - 2}>")
        self.code.call("sync_block")

    def write(self) -> GpuCode:
        prefetch_weights(self.code, *self.gemm.weights)
        self.code.grid_dependency_sync()
        return self._write_tile()

    def _write_tile(self) -> GpuCode:
        code, depths = self.code, self.vectors // 2
        self._before_stages()
        for step in range(self.stages - 1):
            self._fetch(step, range(len(self.copies)))
            code.call("cp_async_commit")
        accumulators = self.zeroed_accumulators()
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
                    code.call("cp_async_commit")
                    self._await_stage()
                    self._load(words[0], step + 1, 0)
                self._multiply(words[depth % 2], accumulators)
        return self.finish(accumulators)
