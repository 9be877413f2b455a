"""Convolution and matmul with mma.sync, for every GPU from Turing on, and deformable convolution.

The sum is a flat run of 16-byte vectors over taps and channels. Threads gather each step's vectors into shared
memory while the previous step is multiplied, so no column buffer is ever written.
"""

from __future__ import annotations

import math
from collections.abc import Callable

from ....ir.steps import Launch, Step
from ....ir.target import Feature, Target
from ....ir.view import ALIGNMENT, View, ceil_div, round_up
from ....ops.contraction import Contraction, Conv
from ...codegen.code import GpuCode, Tir, div, every, mod, select, within
from ...cuda.epilogue import WarpEpilogue, staging_for
from ...cuda.mma_sync import Fragment, element_position, multiply, prefetch_weights, read_channels, zeroed_accumulators
from ...family import TEMPLATE, VENDOR, Config, Family, distinct
from ..bilinear import BilinearSampler, can_sample
from ..implicit import Gemm, as_gemms, has_mma_sync, may_round

_HEAVY_FLOPS = 1e9  # above this cuDNN and cuBLAS usually beat this template
# (rows, columns, a warp's rows, a warp's columns), from the largest tile down
_TILES = ((128, 128, 32, 64), (128, 64, 32, 32), (64, 64, 32, 32), (64, 32, 16, 32), (32, 32, 16, 16))
_DEFORMABLE_TILES = (
    (64, 256, 32, 64),
    (64, 128, 32, 32),
    (64, 64, 16, 32),
    (64, 256, 32, 32),
    (32, 64, 16, 32),
    (64, 32, 16, 32),
)


class _Kernel:
    def __init__(self, gemm: Gemm, config: Config, target: Target) -> None:
        self.gemm = gemm
        self.rows, self.columns, self.warp_rows, self.warp_columns = config["tile"]
        self.vectors, self.stages = config["vectors"], config["stages"]
        self.pitch = self.vectors + 1  # in vectors; the odd pitch keeps ldmatrix free of bank conflicts
        self.channel_vectors = ceil_div(gemm.channel_bytes, ALIGNMENT)
        self.depth = math.prod(gemm.taps) * self.channel_vectors
        self.pixels = math.prod(gemm.pixels)
        grid = (gemm.groups, ceil_div(self.pixels, self.rows), ceil_div(gemm.columns, self.columns))
        warps = (self.rows // self.warp_rows, self.columns // self.warp_columns)
        code = self.code = GpuCode(gemm, math.prod(grid), 32 * math.prod(warps))
        self.stage_vectors = (self.rows + self.columns) * self.pitch
        staging = staging_for(gemm.epilogue, self.warp_columns)
        self.warp_scratch = staging.piece_bytes if staging else 0
        code.reserve_shared(max(self.stages * self.stage_vectors * ALIGNMENT, self.warp_scratch * math.prod(warps)))
        self.group, row_tile, column_tile = code.unravel(code.block, grid)
        self.first_row, self.first_column = code.let(row_tile * self.rows), code.let(column_tile * self.columns)
        self.warp = code.let(div(code.thread, 32), "warp")
        warp_row, warp_column = code.unravel(self.warp, warps)
        self.warp_row, self.warp_column = code.let(warp_row * self.warp_rows), code.let(warp_column * self.warp_columns)
        self.vector = code.let(mod(code.thread, self.vectors), "vector")
        self.x_rows = [(row, exists, *self._pixel(row)) for row, exists in self._my_rows(self.rows)]

    def _my_rows(self, count: int) -> list[tuple[Tir, Tir]]:
        """The rows of a stage that this thread fills."""
        each = self.code.threads // self.vectors
        rows = [(self.code.let(div(self.code.thread, self.vectors) + top), top) for top in range(0, count, each)]
        return [(row, top + each <= count or row < count) for row, top in rows]

    def _pixel(self, row: Tir) -> tuple[list[Tir], Tir]:
        flat = self.code.let(self.first_row + row)
        valid = self.code.let(flat < self.pixels)
        return self.code.unravel(select(valid, flat, 0), self.gemm.pixels), valid

    def _tap(self, step: Tir) -> tuple[list[Tir], Tir]:
        """(tap y, tap x, first channel) of this thread's vector, and whether the sum reaches it."""
        flat = self.code.let(self.vector + step * self.vectors)
        valid = self.code.let(flat < self.depth)
        tap_y, tap_x, vector = self.code.unravel(select(valid, flat, 0), (*self.gemm.taps, self.channel_vectors))
        return [tap_y, tap_x, vector * (ALIGNMENT // self.gemm.x.itemsize)], valid

    def _copy(self, view: View, coordinates: list[Tir], wanted: Tir, destination: Tir) -> None:
        code = self.code
        if self.gemm.channel_bytes < ALIGNMENT:
            code.shared.store("uint32x4", destination, read_channels(code, view, coordinates, wanted))
            return
        wanted = code.let(wanted)
        position = select(wanted, element_position(code, view, coordinates), view.offset)
        source = code.memory[view.buffer].address(f"uint{view.itemsize * 8}", position)
        code.call("copy_or_zero", code.shared.address("uint32x4", destination), source, wanted)

    def _fetch(self, step: Tir, sampler: BilinearSampler | None) -> Callable[[], None]:
        """Start filling a stage. The result completes the job, and is best called after other work."""
        code, gemm = self.code, self.gemm
        (tap_y, tap_x, channel), in_sum = self._tap(step)
        start = code.let(mod(step, self.stages) * self.stage_vectors + self.vector)
        for row, exists in self._my_rows(self.columns):
            with code.when(exists):
                column = self.first_column + row
                wanted = every(in_sum, gemm.columns % self.columns == 0 or column < gemm.columns)
                self._copy(
                    gemm.weight,
                    [self.group, column, tap_y, tap_x, channel],
                    wanted,
                    start + (self.rows + row) * self.pitch,
                )
        pending = []
        for number, (row, exists, (image, y, x), valid) in enumerate(self.x_rows):
            y = code.let(y * gemm.stride[0] - gemm.padding[0] + tap_y * gemm.dilation[0])
            x = code.let(x * gemm.stride[1] - gemm.padding[1] + tap_x * gemm.dilation[1])
            if sampler:
                pending.append((row, exists, sampler.sample(number, [self.group, image, y, x, channel], in_sum)))
                continue
            with code.when(exists):
                wanted = every(in_sum, valid, within(y, gemm.x.shape[2]), within(x, gemm.x.shape[3]))
                self._copy(gemm.x, [self.group, image, y, x, channel], wanted, start + row * self.pitch)
        code.call("close_copy_group")
        if sampler:
            self._read_offsets(step + 1, sampler)

        def land() -> None:
            for row, exists, blend in pending:
                with code.when(exists):
                    code.shared.store("uint32x4", start + row * self.pitch, blend())

        return land

    def _read_offsets(self, step: Tir, sampler: BilinearSampler) -> None:
        (tap_y, tap_x, channel), _ = self._tap(step)
        for number, (_, _, pixel, _) in enumerate(self.x_rows):
            sampler.read_offsets(number, pixel, tap_y * self.gemm.taps[1] + tap_x, self.group, channel)

    def _multiply(self, step: Tir, accumulators: Tir, base: Tir) -> None:
        code, gemm = self.code, self.gemm
        start, lane_number = base + mod(step, self.stages) * (self.stage_vectors * ALIGNMENT), mod(code.thread, 32)
        x_row = self.warp_row + mod(lane_number, 16)
        weight_row = self.rows + self.warp_column + mod(lane_number, 8) + div(lane_number, 16) * 8
        x = code.let(start + (x_row * self.pitch + div(lane_number, 16)) * ALIGNMENT)
        weight = code.let(start + (weight_row * self.pitch + mod(div(lane_number, 8), 2)) * ALIGNMENT)

        def fragment(address: Tir, row: int, vector: int) -> Fragment:
            words = code.call_for_four("uint32", "load_matrices", address + (row * self.pitch + vector) * ALIGNMENT)
            return Fragment(code, words, round_to_tf32=gemm.x.dtype == "float32", exact=not gemm.tf32)

        for vector in range(0, self.vectors, 2):
            lefts = [fragment(x, row, vector) for row in range(0, self.warp_rows, 16)]
            for column in range(0, self.warp_columns, 16):
                right = fragment(weight, column, vector)
                for block, left in enumerate(lefts):
                    multiply(code, gemm.mma.name, accumulators, (block * self.warp_columns + column) // 2, left, right)

    def write(self) -> GpuCode:
        code, gemm, slices = self.code, self.gemm, self.warp_rows // 16
        prefetch_weights(code, gemm.weight)
        code.follow_predecessors()
        sampler = BilinearSampler(code, gemm, len(self.x_rows)) if gemm.offsets else None
        if sampler:
            self._read_offsets(0, sampler)
        for step in range(self.stages - 1):
            self._fetch(step, sampler)()
        accumulators = zeroed_accumulators(code, slices * self.warp_columns // 2, gemm.mma.accumulator)
        base = code.shared_address()
        with code.loop(ceil_div(self.depth, self.vectors)) as step:
            code.call(f"finish_copies<{self.stages - 2}>")
            code.call("sync_block")
            land = self._fetch(step + self.stages - 1, sampler)
            self._multiply(step, accumulators, base)
            land()
        code.call("finish_copies<0>")
        code.call("sync_block")

        def locate_row(block: int, row: Tir) -> tuple[list[Tir], Tir]:
            pixel, valid = self._pixel(self.warp_row + block * 16 + row)
            return [self.group, *pixel], valid

        first_column = code.let(self.first_column + self.warp_column)
        epilogue = WarpEpilogue(code, gemm.epilogue, slices, self.warp_columns, first_column, locate_row, self.columns)
        epilogue.finish(accumulators, code.let(self.warp * self.warp_scratch))
        return code


def generate(gemm: Gemm, config: Config, target: Target) -> GpuCode:
    return _Kernel(gemm, config, target).write()


def _accepts(step: Contraction) -> bool:
    return not isinstance(step, Conv) or not step.offsets or can_sample(step)


def configs(step: Step, target: Target) -> list[Config]:
    if not isinstance(step, Contraction) or not has_mma_sync(step, target):
        return []
    _, gemms = as_gemms(step)
    if not gemms or not _accepts(step):
        return []
    gemm = gemms[0]
    depth = math.prod(gemm.taps) * ceil_div(gemm.channel_bytes, ALIGNMENT)

    def blocks(tile: tuple[int, ...]) -> int:
        return gemm.groups * ceil_div(math.prod(gemm.pixels), tile[0]) * ceil_div(gemm.columns, tile[1])

    tiles = [t for t in (_DEFORMABLE_TILES if gemm.offsets else _TILES) if t[1] < 2 * round_up(gemm.columns, 32)]
    tiles.sort(key=lambda tile: -min(blocks(tile), target.cores * 3 // 4))  # the largest that fills the device
    offered = []
    for tile in tiles:
        for vectors in (8, 4) if depth > 16 else (4,):
            room = min(target.shared_memory, 100_000) // ((tile[0] + tile[1]) * (vectors + 1) * ALIGNMENT)
            scratch = tile[0] * tile[1] // (tile[2] * tile[3]) * 16 * (tile[3] + 8) * 4
            if room >= 2 and scratch <= target.shared_memory:
                stages = 2 if gemm.offsets or not target.has(Feature.CP_ASYNC) else min(room, 4)
                offered.append({"tile": list(tile), "vectors": vectors, "stages": stages})
                break
    return distinct(offered)


def expand(step: Contraction, config: Config, target: Target) -> list[Step]:
    copies, gemms = as_gemms(step)
    return [*copies, *(Launch("deform" if gemm.offsets else "mma", generate, gemm, config) for gemm in gemms)]


def priority(step: Contraction, target: Target) -> float:
    limit = _HEAVY_FLOPS if may_round(step) or step.is_quantized else _HEAVY_FLOPS / 10
    is_light = step.flops < limit and not target.has(Feature.TCGEN05)
    return TEMPLATE if is_light or (isinstance(step, Conv) and step.offsets) else VENDOR + 0.6


FAMILY = Family("mma", configs, expand, quick=4, priority=priority, outclassed_by="hopper")
