"""Convolution and matmul with mma.sync, for every GPU from Turing on, and deformable convolution.

The sum is a flat run of 16-byte vectors over taps and channels. Threads gather each step's vectors into shared
memory while the previous step is multiplied, so no column buffer is ever written.
"""

from __future__ import annotations

import math
from collections.abc import Callable

from ....ir.size import hint
from ....ir.steps import Step
from ....ir.target import Feature, Target
from ....ir.view import ALIGNMENT, View, ceil_div
from ....ops.contraction import Contraction, Conv
from ...codegen.code import GpuCode, Tir, div, every, mod, select, within
from ...cuda.mma_sync import Operand, cp_async, multiply_tile, prefetch_weights, read_channels
from ...family import TEMPLATE, VENDOR, Config, Family, distinct, launches
from ..bilinear import BilinearSampler, can_sample
from ..fusions import for_lone_products, fused_gemms, product_in
from ..implicit import Gemm, has_mma_sync, may_round
from .threadblock import Threadblock, fitting_tiles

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


class _Kernel(Threadblock):
    def __init__(self, gemm: Gemm, config: Config, target: Target) -> None:
        self.pitch = config["vectors"] + 1  # in vectors; the odd pitch keeps ldmatrix free of bank conflicts
        self.stage_vectors = sum(config["tile"][:2]) * self.pitch
        self.channel_vectors = ceil_div(gemm.channel_bytes, ALIGNMENT)
        self.depth = math.prod(gemm.taps) * self.channel_vectors
        super().__init__(gemm, config, target, config["stages"] * self.stage_vectors * ALIGNMENT, min_blocks=0)
        self.vector = self.code.let(mod(self.code.thread, self.vectors), "vector")
        self.x_rows = [(row, exists, *self.pixel(row)) for row, exists in self._my_rows(self.rows)]

    def _my_rows(self, count: int) -> list[tuple[Tir, Tir]]:
        """The rows of a stage that this thread fills."""
        each = self.code.threads // self.vectors
        rows = [(self.code.let(div(self.code.thread, self.vectors) + top), top) for top in range(0, count, each)]
        return [(row, top + each <= count or row < count) for row, top in rows]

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
        cp_async(code, destination, view, select(wanted, code.position(view, coordinates), view.offset), wanted)

    def _fetch(self, step: Tir, sampler: BilinearSampler | None) -> Callable[[], None]:
        """Start filling a stage. The result completes the job, and is best called after other work."""
        code, gemm = self.code, self.gemm
        (tap_y, tap_x, channel), in_sum = self._tap(step)
        start = code.let(mod(step, self.stages) * self.stage_vectors + self.vector)
        for number, weight in enumerate(gemm.weights):
            for row, exists in self._my_rows(self.out_columns):
                column, place = self.first_column + row, self.rows + number * self.out_columns + row
                with code.when(exists):
                    wanted = every(in_sum, gemm.columns % self.out_columns == 0 or column < gemm.columns)
                    self._copy(weight, [self.group, column, tap_y, tap_x, channel], wanted, start + place * self.pitch)
        pending = []
        for number, (row, exists, (image, *pixel), valid) in enumerate(self.x_rows):
            y, x = map(code.let, gemm.input_pixel(pixel, (tap_y, tap_x)))
            if sampler:
                pending.append((row, exists, sampler.sample(number, [self.group, image, y, x, channel], in_sum)))
                continue
            with code.when(exists):
                wanted = every(in_sum, valid, within(y, gemm.x.shape[2]), within(x, gemm.x.shape[3]))
                self._copy(gemm.x, [self.group, image, y, x, channel], wanted, start + row * self.pitch)
        code.call("cp_async_commit")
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
        start, places = (
            base + mod(step, self.stages) * (self.stage_vectors * ALIGNMENT),
            self.ldmatrix_places(self.rows),
        )
        x, weight = (code.let(start + (row * self.pitch + vector) * ALIGNMENT) for row, vector in places)

        def fragment(address: Tir, row: int, vector: int) -> Operand:
            words = code.call_for_four("uint32", "ldmatrix", address + (row * self.pitch + vector) * ALIGNMENT)
            return Operand(code, words, round_to_tf32=gemm.x.dtype == "float32", exact=not gemm.tf32)

        for vector in range(0, self.vectors, 2):
            xs = [fragment(x, row, vector) for row in range(0, self.warp_rows, 16)]
            weights = (fragment(weight, row, vector) for row in self.weight_rows)
            multiply_tile(code, gemm.mma.name, accumulators, xs, weights)

    def write(self) -> GpuCode:
        code, gemm = self.code, self.gemm
        prefetch_weights(code, *gemm.weights)
        code.grid_dependency_sync()
        sampler = BilinearSampler(code, gemm, len(self.x_rows)) if gemm.offsets else None
        if sampler:
            self._read_offsets(0, sampler)
        for step in range(self.stages - 1):
            self._fetch(step, sampler)()
        accumulators = self.zeroed_accumulators()
        base = code.shared_address()
        with code.loop(ceil_div(self.depth, self.vectors)) as step:
            code.call(f"cp_async_wait<{self.stages - 2}>")
            code.call("sync_block")
            land = self._fetch(step + self.stages - 1, sampler)
            self._multiply(step, accumulators, base)
            land()
        return self.finish(accumulators)


def generate(gemm: Gemm, config: Config, target: Target) -> GpuCode:
    return _Kernel(gemm, config, target).write()


def configs(step: Step, target: Target) -> list[Config]:
    if not (product := product_in(step)) or not has_mma_sync(product, target):
        return []
    gemms = fused_gemms(step, [])
    if not gemms or (isinstance(step, Conv) and step.offsets and not can_sample(step)):
        return []
    gemm = gemms[0]
    depth = math.prod(gemm.taps) * ceil_div(hint(gemm.channel_bytes), ALIGNMENT)

    def blocks(tile: tuple[int, ...]) -> int:
        results = (math.prod(gemm.pixels), gemm.columns * len(gemm.weights))
        return hint(gemm.groups * math.prod(map(ceil_div, results, tile)))

    tiles = fitting_tiles(gemm, _DEFORMABLE_TILES if gemm.offsets else _TILES)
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


def expand(step: Step, config: Config, target: Target) -> list[Step]:
    name = "deform" if isinstance(step, Conv) and step.offsets else "mma"
    return launches(name, generate, fused_gemms)(step, config, target)


def priority(step: Contraction, target: Target) -> float:
    limit = _HEAVY_FLOPS if may_round(step) or step.is_quantized else _HEAVY_FLOPS / 10
    is_light = hint(step.flops) < limit and not target.has(Feature.TCGEN05)
    return TEMPLATE if is_light or (isinstance(step, Conv) and step.offsets) else VENDOR + 0.6


FAMILY = Family("mma", for_lone_products(configs), expand, quick=4, priority=priority, outclassed_by="hopper")
