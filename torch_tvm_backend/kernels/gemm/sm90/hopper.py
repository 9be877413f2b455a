"""Convolution and matmul on Hopper's tensor cores, as an implicit GEMM.

One thread loads boxes of pixels and of weights with TMA, which fills whatever lies outside a tensor with zeros: padding
and ragged edges cost nothing. A large product runs on a persistent grid; a small, deep one splits K over a cluster.
The other convs of this folder are this kernel with another loader or main loop.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence

from ....ir.size import highest, hint
from ....ir.steps import Step
from ....ir.target import Feature, Target
from ....ir.view import View, ceil_div
from ....ops.contraction import Contraction
from ...codegen.code import GpuCode, Tir, div, mod
from ...cuda.epilogue import Located, SplitKEpilogue, WarpTile
from ...cuda.locality import outgrows_l2
from ...cuda.mma_sync import prefetch_weights
from ...cuda.pipeline import OrderBarrier, Pipeline
from ...cuda.schedulers import RoundRobinScheduler, Work
from ...cuda.tma import MAX_STRIDE, TensorMap
from ...cuda.warp_specialized import Consumer, Loader, Roles, TileEpilogue, warp_specialized
from ...cuda.wgmma import Instruction, WgmmaMainLoop, k_major_instructions
from ...family import TEMPLATE, VENDOR, Config, Family, launches
from ..fusions import for_lone_products, fused_gemms, product_in, tile_epilogues
from ..implicit import Gemm, suits_wgmma
from ..tiles import Place
from .tiling import ConvTiling, live_taps, tilings

_HEAVY_FLOPS = 1.5e11  # above this cuDNN and cuBLAS usually beat this template


def _goes_backwards(gemm: Gemm) -> bool:
    """A product that narrows often follows one that widens. Statistics need ascending tiles."""
    return not gemm.statistics and outgrows_l2(gemm.x) and hint(gemm.x.distinct) > hint(gemm.epilogue.out.numel)


class ConvKernel:
    """The shared memory and the scheduler of one tiling. A tile's corner is (group, image, y, x, column)."""

    def __init__(self, tiling: ConvTiling, roles: Roles | None = None, arrivals: int = 1) -> None:
        """`arrivals` fill a stage."""
        self.gemm, self.tiling, self.roles = tiling.gemm, tiling, roles or tiling.roles
        min_blocks, warps = 1 + tiling.shares_core, 4 * tiling.groups
        code = GpuCode(self.gemm, tiling.blocks, self.roles.threads, cluster=tiling.split, min_blocks=min_blocks)
        stages, scratch = tiling.stages * tiling.stage_bytes, tiling.warp_scratch * tiling.consumers // 32
        code.reserve_shared(stages if tiling.persistent else max(stages, scratch))
        self.code, self._scratch = code, code.reserve_shared(scratch) if tiling.persistent else 0
        wraps = tiling.persistent or highest(tiling.steps) > tiling.stages
        self.pipeline = Pipeline(code, 0, tiling.stages, tiling.stage_bytes, warps, arrivals, wraps=wraps)
        self._order = OrderBarrier(code, tiling.teams, warps)
        self._epilogues = tile_epilogues(code, tiling)

    def taps(self, corner: Sequence[Tir]) -> list[tuple[Tir, Tir]]:
        """The first and the count of those that a tile runs, along y and along x."""
        gemm, tiling = self.gemm, self.tiling
        if not tiling.trim:
            return [(0, gemm.taps[0] // tiling.span), (0, gemm.taps[1])]
        ranges = (live_taps(gemm, axis, corner[2 + axis], tiling.box[1 + axis]) for axis in range(2))
        return [(self.code.let(first), self.code.let(count)) for first, count in ranges]

    def pixel(self, work: Work, row: Tir) -> Located:
        """The (group, image, y, x) of a tile's row."""
        pixel, valid = self.tiling.locate(self.code, work.corner[1:4], row)
        return [work.corner[0], *pixel], valid

    def instructions(self, widest: int = 256) -> list[Instruction]:
        """With a halo, each tap along y reads the same x, shifted by one row of the box."""
        tiling, row_bytes = self.tiling, self.tiling.row_bytes
        width = tiling.columns // ceil_div(tiling.columns, widest)
        depth = min(row_bytes, highest(self.gemm.channel_bytes))
        return [
            each.moved(tap * tiling.box[2] * row_bytes, tap * tiling.columns * row_bytes)
            for tap in range(tiling.span)
            for each in k_major_instructions(row_bytes, depth, tiling.slices, tiling.columns, width)
        ]

    def _epilogue(self, work: Work, consumer: Consumer) -> TileEpilogue:
        code, tiling = self.code, self.tiling

        def tile_row(block: int, row: Tir) -> Tir:
            return consumer.group * tiling.slices * 64 + mod(code.warp, 4) * 16 + block * 64 + row

        tile = WarpTile(
            tiling.slices,
            tiling.out_columns,
            work.corner[4],
            lambda block, row: self.pixel(work, tile_row(block, row)),
            weights=len(self.gemm.weights),
            scratch=code.let(self._scratch + code.warp * tiling.warp_scratch, "scratch"),
            scratch_users=0 if tiling.persistent else tiling.consumers,
            spare_registers=not tiling.shares_core,
        )
        if tiling.split > 1:
            return SplitKEpilogue(code, self.gemm.epilogues, tile)
        return self._epilogues(tile, Place(work, tile_row, consumer.team))

    def write(
        self,
        loader: Loader[Work],
        *,
        main_loop: type[WgmmaMainLoop] = WgmmaMainLoop,
        instructions: Sequence[Instruction] = (),
    ) -> GpuCode:
        tiling, row_bytes = self.tiling, self.tiling.row_bytes

        def trimmed_steps(corner: list[Tir]) -> Tir:
            return math.prod(count for _, count in self.taps(corner)) * tiling.chunks

        pitch, steps = (1, *tiling.pitch, tiling.out_columns), trimmed_steps if tiling.trim else tiling.steps
        order = tiling.split, _goes_backwards(self.gemm)
        scheduler = RoundRobinScheduler(self.code, tiling.grid, pitch, steps, (0, *tiling.origin, 0), *order)
        operands = (row_bytes, instructions or self.instructions(), tiling.slices * 64, tiling.x_bytes)
        loop = main_loop(self.pipeline, self.gemm.mma, *operands, tiling.persistent, self._order)
        return warp_specialized(self.code, self.roles, scheduler, loader, loop, self._epilogue)


class ConvLoader(Loader[Work]):
    """A step is one chunk of channels of one tap, or with a halo of one column of taps."""

    def __init__(self, kernel: ConvKernel, gemm: Gemm | None = None) -> None:
        """`gemm` has the operands, if they are not the kernel's own."""
        self.kernel, self.code, self.gemm, self.tiling = kernel, kernel.code, gemm or kernel.gemm, kernel.tiling
        self.depth, self.pipelines = self.tiling.row_bytes // self.gemm.x.itemsize, [kernel.pipeline]
        self.weights = [self.map(each, (1, self.tiling.out_columns, 1, 1, self.depth)) for each in self.gemm.weights]
        self.x = self.x_map()
        self.maps = [*filter(None, [self.x]), *self.weights]

    def map(self, view: View, *layout: Sequence[Tir]) -> TensorMap:
        return TensorMap(self.code, view, *layout, rounds_to_tf32=self.gemm.tf32)

    def x_map(self) -> TensorMap | None:
        gemm, (images, down, across) = self.gemm, self.tiling.box
        geometry = zip(gemm.taps, gemm.padding, gemm.pixels[1:], strict=True)
        shifted = [taps > 1 or pad != 0 or size != 1 for taps, pad, size in geometry]
        box = (1, images, down + self.tiling.span - 1, across, self.depth)
        return self.map(gemm.x, box, (False, False, *shifted, True), (1, 1, *gemm.stride, 1))

    def box_corner(self, output: Sequence[Tir], tap_y: Tir, tap_x: Tir) -> list[Tir]:
        top = self.tiling.halo_taps[0]
        return self.gemm.input_pixel(output, (tap_y + top if top else tap_y, tap_x))

    def corners(self, work: Work, step: Tir) -> tuple[Sequence[Tir], Sequence[Tir]]:
        """Of the boxes of x and of the weight, for a step of the whole sum."""
        code, chunks = self.code, self.tiling.chunks
        (group, image, y, x, column), ((first_y, _), (first_x, across)) = work.corner, self.kernel.taps(work.corner)
        is_uneven = self.tiling.splits_unevenly
        tap, chunk = (0, step) if is_uneven else (code.let(div(step, chunks)), mod(step, chunks))
        channel = code.let(chunk * self.depth)
        tap_row = code.let(div(tap, across))
        taps = code.let(first_y + tap_row), code.let(first_x + tap - tap_row * across)
        return (group, image, *self.box_corner((y, x), *taps), channel), (group, column, *taps, channel)

    def prefetch(self) -> None:
        prefetch_weights(self.code, *self.gemm.weights)

    def load(self, work: Work) -> None:
        code, tiling, pipeline = self.code, self.tiling, self.kernel.pipeline
        with code.loop(work.steps) as step:
            stage = pipeline.producer_acquire(work.first_step + step)
            corners = self.corners(work, code.let(code.cluster_rank * tiling.steps + step))
            pipeline.producer_expect(stage, tiling.loaded_bytes)
            self.load_boxes(stage.address, stage.full, *corners)

    def load_boxes(self, address: Tir, barrier: Tir, x_corner: Sequence[Tir], weight_corner: Sequence[Tir]) -> None:
        tiling, (group, column, tap_y, *rest) = self.tiling, weight_corner
        assert self.x is not None
        self.x.load(address, barrier, x_corner)
        for number, (row, weight) in enumerate(itertools.product(tiling.halo_taps, self.weights)):
            start = address + tiling.x_bytes + number * tiling.out_columns * tiling.row_bytes
            weight.load(start, barrier, (group, column, tap_y + row, *rest), evict_first=tiling.streams_weights)


def generate(gemm: Gemm, config: Config, target: Target) -> GpuCode:
    kernel = ConvKernel(ConvTiling(gemm, target, **config))
    return kernel.write(ConvLoader(kernel))


def wgmma_gemms(step: Step, target: Target) -> list[Gemm]:
    """As `fused_gemms`, but none where wgmma may not run the step's product."""
    product = product_in(step)
    return fused_gemms(step, []) if target.has(Feature.WGMMA) and product and suits_wgmma(product) else []


def configs(step: Step, target: Target) -> list[Config]:
    gemms = wgmma_gemms(step, target)
    if not gemms or gemms[0].offsets or max(gemms[0].stride) > MAX_STRIDE:
        return []
    return [c for c in tilings(gemms[0], target) if all(ConvTiling(gemm, target, **c).is_valid() for gemm in gemms[1:])]


def priority(step: Contraction, target: Target) -> float:
    return VENDOR + 0.5 if hint(step.flops) > _HEAVY_FLOPS else TEMPLATE


FAMILY = Family(
    "hopper", for_lone_products(configs), launches("hopper", generate, fused_gemms), quick=4, priority=priority
)
