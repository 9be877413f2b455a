"""Large matmuls and pointwise convs on Hopper, with whatever `fusions.py` puts into their epilogues.

The kernel is persistent. Clusters of two blocks share one operand by TMA multicast, tiles are visited in bands of rows
that stay in L2, and the epilogue stores straight from the registers.
"""

from __future__ import annotations

from collections.abc import Sequence
from itertools import accumulate
from typing import Any, Generic

from ....ir.steps import Step
from ....ir.target import Target
from ....ir.view import View
from ....ops.contraction import Conv
from ...codegen.code import GpuCode, Tir, div, equal, mod
from ...cuda.epilogue import Epilogue, Located, WarpTile
from ...cuda.pipeline import OrderBarrier, Pipeline, Stage
from ...cuda.register_epilogue import ColumnVectors, RegisterEpilogue, RotaryEpilogue, ShuffledEpilogue, in_runs
from ...cuda.schedulers import SwizzledScheduler, TileScheduler, W, Work
from ...cuda.tma import TensorMap
from ...cuda.warp_specialized import Consumer, Loader, MainLoop, warp_specialized
from ...cuda.wgmma import WgmmaMainLoop, k_major_instructions
from ...family import TEMPLATE, Config, Family, launches
from ..fusions import fills_device, fused_gemms
from ..implicit import Gemm
from ..statistics import RegisterStatistics, zeroed_totals
from .hopper import wgmma_gemms
from .large_tiling import PANEL_BYTES, ROW_BYTES, LargeTiling, large_tilings


class MulticastLoader(Loader[W]):
    """Each block of a cluster loads one half of the shared operand, for both."""

    def __init__(self, tiling: LargeTiling, pipeline: Pipeline) -> None:
        self.code, self.tiling, self.pipeline, self.pipelines = pipeline.code, tiling, pipeline, [pipeline]
        self.depth = ROW_BYTES // tiling.gemm.x.itemsize
        self.x, self.weights = self.x_map(), self.weight_maps()
        self.maps = [*filter(None, [self.x]), *self.weights]

    def x_map(self) -> TensorMap | None:
        box = (self.tiling.rows // self.tiling.cluster_shape[1], self.depth)
        return TensorMap(self.code, self.tiling.gemm.x.permute(3, 4), box, (True,) * 2)

    def weight_maps(self) -> list[TensorMap]:
        return [self.permuting_map(weight.permute(1, 4)) for weight in self.tiling.gemm.weights]

    def permuting_map(self, weight: View) -> TensorMap:
        tiling, run = self.tiling, self.tiling.run
        box = (tiling.columns // tiling.weight_boxes // (4 * run), run // 2, 4, 2, self.depth)
        return TensorMap(self.code, in_runs(weight, run), box, (True,) * 5)

    def weight_row(self, work: W) -> Tir:
        return work.corner[1]

    def load_weights(self, work: W, stage: Stage, column: Tir, at: Tir) -> None:
        code, tiling, weights = self.code, self.tiling, self.weights
        box_columns = tiling.columns // tiling.weight_boxes
        for number in range(tiling.weight_boxes):
            weight, left = (weights[number], 0) if len(weights) > 1 else (weights[0], number * box_columns)
            start = stage.address + (tiling.rows + number * box_columns) * ROW_BYTES
            with code.when(tiling.multicast != "weight" or equal(code.cluster_rank, number)):
                corner = (div(column + left, 4 * tiling.run), 0, 0, 0, at)
                is_shared = tiling.multicast == "weight"
                weight.load(start, stage.full, corner, multicast=is_shared, evict_first=tiling.streams_weights)

    def load(self, work: W) -> None:
        assert self.x is not None
        code, tiling, column, shares_x = self.code, self.tiling, self.weight_row(work), self.tiling.multicast == "x"
        with code.loop(work.steps) as step:
            stage, at = self.pipeline.producer_acquire(work.first_step + step), code.let(step * self.depth)
            self.pipeline.producer_expect(stage, tiling.stage_bytes)
            top = code.let(code.cluster_rank * (tiling.rows // 2)) if shares_x else 0
            self.x.load(stage.address + top * ROW_BYTES, stage.full, (work.corner[0] + top, at), multicast=shares_x)
            self.load_weights(work, stage, column, at)


class LargeKernel(Generic[W]):
    """Grouped products and their gradients replace what stands before `build`."""

    arrivals = 1  # that fill a stage
    x_has_panels = False  # as the weights then have
    parities: Sequence[int] = ()  # as `ShuffledEpilogue` takes them

    def __init__(self, tiling: LargeTiling) -> None:
        self.tiling = tiling
        self.code = GpuCode(tiling.gemm, tiling.blocks, tiling.roles.threads, cluster=tiling.cluster, min_blocks=1)

    def loader(self, pipeline: Pipeline) -> Loader[W]:
        return MulticastLoader(self.tiling, pipeline)

    def scheduler(self) -> TileScheduler[Any]:
        tiling = self.tiling
        tile = (tiling.rows, tiling.out_columns)
        return SwizzledScheduler(self.code, tiling.cluster_grid, tile, tiling.steps, tiling.cluster_shape, tiling.band)

    def locate(self, work: W, row: Tir) -> Located:
        rows = self.tiling.gemm.pixels[2]
        return [0, 0, 0, row], rows % self.tiling.cluster_tile[0] == 0 or row < rows

    def build(self) -> GpuCode:
        code, tiling, gemm = self.code, self.tiling, self.tiling.gemm
        roles, warps = tiling.roles, 4 * tiling.groups
        stages = code.reserve_shared(tiling.stages * tiling.stage_bytes)
        pipeline = Pipeline(code, stages, tiling.stages, tiling.stage_bytes, warps, self.arrivals, tiling.cluster)
        order = OrderBarrier(code, tiling.teams, warps)
        vectors_start = code.reserve_shared(tiling.vector_bytes * tiling.teams)
        totals = zeroed_totals(code, tiling) if gemm.statistics else None

        def epilogue(work: W, consumer: Consumer) -> Epilogue:
            first_row = code.let(work.corner[0] + consumer.group * tiling.slices * 64 + mod(code.warp, 4) * 16)

            def locate_row(block: int, row: Tir) -> Located:
                return self.locate(work, code.let(first_row + row + block * 64))

            place = (tiling.slices, tiling.out_columns, work.corner[1], locate_row, tiling.cluster_tile[1])
            tile = WarpTile(*place, len(gemm.weights), spare_registers=tiling.holds_residuals)
            sizes = (node.attr.itemsize * tiling.out_columns for node in tiling.vectors)
            starts = accumulate(sizes, initial=vectors_start + consumer.team * tiling.vector_bytes)
            vectors = ColumnVectors(code, dict(zip(tiling.vectors, starts, strict=False)), consumer.team, 32 * warps)
            how = (code, gemm.epilogues, tile, tiling.run, vectors if tiling.vectors else None)
            if gemm.statistics:
                return RegisterStatistics(tiling, totals, work, *how)
            if tiling.has_panels:
                return ShuffledEpilogue(self.parities, *how)
            return RotaryEpilogue(gemm.sections, *how) if gemm.sections else RegisterEpilogue(*how)

        scheduler = self.scheduler()
        # ptxas wants each instruction to fit the 128 registers that a thread of so large a block starts with.
        width = tiling.columns // 2 if roles.threads > 384 and tiling.columns > 192 else tiling.columns
        instructions = k_major_instructions(ROW_BYTES, ROW_BYTES, tiling.slices, tiling.columns, width)
        if tiling.has_panels:
            instructions = [each.in_panels(self.x_has_panels) for each in instructions]
        operands = (ROW_BYTES, instructions, tiling.slices * 64, tiling.rows * ROW_BYTES)
        panels = (PANEL_BYTES * tiling.has_panels, not self.x_has_panels)
        main_loop: MainLoop[Any] = WgmmaMainLoop(pipeline, gemm.mma, *operands, True, order, *panels)
        return warp_specialized(code, roles, scheduler, self.loader(pipeline), main_loop, epilogue)


def generate(gemm: Gemm, config: Config, target: Target) -> GpuCode:
    return LargeKernel[Work](LargeTiling(gemm, target, **config)).build()


def configs(step: Step, target: Target) -> list[Config]:
    gemms = wgmma_gemms(step, target)
    if len(gemms) != 1 or not (gemm := gemms[0]).is_matrix_product or gemm.epilogue.out.strides[-1] != 1:
        return []
    return large_tilings(gemm, target) if fills_device(gemm, target) else []


def priority(step: Step, target: Target) -> float:
    return TEMPLATE + 0.1 if isinstance(step, Conv) and not step.is_quantized else TEMPLATE - 0.1


FAMILY = Family("hopper_large", configs, launches("large", generate, fused_gemms), quick=4, priority=priority)
WITH_EXTRA_OUTPUTS = Family(
    "hopper_sequels", configs, launches("hopper_sequels", generate, fused_gemms), quick=4, tentative=True
)
