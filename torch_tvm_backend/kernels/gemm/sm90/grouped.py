"""Grouped products on Hopper: the large matmul with another tile scheduler. An empty group's weight is never read.

The weights are read where they lie, along their depth or along their columns, so the input's gradient is one too.
"""

from __future__ import annotations

import itertools
import math
from dataclasses import dataclass, replace

from ....ir.size import smallest
from ....ir.steps import Launch, Step
from ....ir.target import Feature, Target
from ....ir.view import ALIGNMENT, HALF_TYPES, View
from ....ops.grouped_matmul import GroupedMatmul
from ...codegen.code import GpuCode, Tir, div, equal, every, maximum, mod, select
from ...cuda.epilogue import Located
from ...cuda.mma_sync import cp_async
from ...cuda.pipeline import Pipeline, Stage
from ...cuda.schedulers import GroupedScheduler, GroupWork
from ...cuda.tma import TensorMap
from ...family import TEMPLATE, Config, Family
from ..groups import GroupedGemm, as_grouped_gemm, has_tall_groups
from ..implicit import aligned, copied
from .large import LargeKernel, MulticastLoader
from .large_tiling import PANEL, PANEL_BYTES, ROW_BYTES, LargeTiling

# (warpgroups on a tile, 64-row slices in each, tiles in flight, columns), for groups of few rows and of many
_SHORT = ((1, 1, 2, 128), (1, 1, 2, 64), (1, 1, 2, 256), (1, 2, 2, 128))
_TALL = ((2, 1, 1, 256), (1, 2, 2, 128), (1, 1, 2, 256), (1, 2, 2, 192), (3, 1, 1, 256), (1, 1, 2, 128))
_VECTORS = ROW_BYTES // ALIGNMENT
_BLOCK = 64  # columns; the widest block that `in_runs` permutes


@dataclass
class GroupedTiling(LargeTiling):
    gemm: GroupedGemm
    gather: bool = False  # whether the loader looks up the rows of x, and not a loop before it

    def __post_init__(self) -> None:
        super().__post_init__()
        clusters = smallest(self.gemm.most_tiles(*self.cluster_tile), max(1, self.target.cores // self.cluster))
        self.blocks, self.waves = clusters * self.cluster, self.teams  # the data decide the waves

    @property
    def has_panels(self) -> bool:
        return bool(self.gemm.panels)

    @property
    def registers(self) -> tuple[int, int]:
        return (40, 232) if self.gather else super().registers


def _pitch(weight: View) -> int:
    """The columns from one group's weight to the next, or 0 if one tensor map cannot reach both."""
    pitch, rest = divmod(weight.strides[0], weight.strides[1] or 1) if weight.shape[0] > 1 else (_BLOCK, 0)
    return 0 if rest else pitch


def swizzled(row: Tir, vector: Tir) -> Tir:
    """In vectors from an operand's start, where TMA would put it."""
    return row * _VECTORS + (vector ^ mod(row, _VECTORS))


class _Loader(MulticastLoader[GroupWork]):
    tiling: GroupedTiling

    def weight_maps(self) -> list[TensorMap]:
        gemm = self.tiling.gemm
        if gemm.panels:
            return [TensorMap(self.code, each, (1, self.depth, PANEL), (False, True, True)) for each in gemm.panels]
        rows = (gemm.weight.shape[0] - 1) * _pitch(gemm.weight) + gemm.columns
        return [self.permuting_map(each.permute(1, 4).narrow(0, 0, rows)) for each in gemm.weights]

    def weight_row(self, work: GroupWork) -> Tir:
        """Of K-major weights, a tile's last columns may be another's, and are not stored."""
        gemm = self.tiling.gemm
        if gemm.panels:
            return work.corner[1] * (len(gemm.weights) // len(gemm.panels))
        return self.code.let(work.group * _pitch(gemm.weight) + work.corner[1])

    def load_weights(self, work: GroupWork, stage: Stage, column: Tir, at: Tir) -> None:
        if not self.tiling.has_panels:
            return super().load_weights(work, stage, column, at)
        start, panels = stage.address + self.tiling.rows * ROW_BYTES, self.tiling.columns // PANEL
        for number in range(panels):
            which, panel = divmod(number, panels // len(self.weights))
            self.weights[which].load(start + number * PANEL_BYTES, stage.full, (work.group, at, column + panel * PANEL))


class GatheringLoader(_Loader):
    """TMA cannot look rows up, so all producers copy x with cp.async, eight threads to a row.

    The copies complete on the stage's barrier, as TMA's do, and no proxy fence stands between them and wgmma.
    """

    def __init__(self, tiling: GroupedTiling, pipeline: Pipeline) -> None:
        super().__init__(tiling, pipeline)
        self.threads = tiling.roles.producers

    def x_map(self) -> None:
        return None

    def with_weights(self, work: GroupWork, step: Tir) -> Stage:
        """Acquires the step's stage, and makes the weights' arrivals."""
        code, stage = self.code, self.pipeline.producer_acquire(work.first_step + step)
        with code.when(equal(code.thread, self.tiling.roles.consumers)):
            self.pipeline.producer_expect(stage, self.tiling.columns * ROW_BYTES)
            self.load_weights(work, stage, self.weight_row(work), code.let(step * self.depth))
        return stage

    def load(self, work: GroupWork) -> None:
        code, gemm, rows = self.code, self.tiling.gemm, self.threads // _VECTORS
        row, vector = code.unravel(code.thread - self.tiling.roles.consumers, (rows, _VECTORS))
        found = (gemm.row_of_x(code, work, row + top) for top in range(0, self.tiling.rows, rows))
        sources, first = [code.let(select(counts, at, -1)) for at, counts in found], code.let(swizzled(row, vector))
        with code.loop(work.steps) as step:
            stage = self.with_weights(work, step)
            channel = code.let(step * self.depth + vector * (self.depth // _VECTORS))
            exists = gemm.x.shape[4] % self.depth == 0 or code.let(channel < gemm.x.shape[4])
            for number, source in enumerate(sources):
                position = code.position(gemm.x, [0, 0, 0, maximum(source, 0), select(exists, channel, 0)])
                target = div(stage.offset, ALIGNMENT) + first + number * self.threads
                cp_async(code, target, gemm.x, position, every(exists, source >= 0))
            code.call("cp_async_mbarrier_arrive", stage.full)

    def leave(self) -> None:
        self.code.call("cp_async_wait_all")


class GroupedKernel(LargeKernel[GroupWork]):
    tiling: GroupedTiling

    def __init__(self, tiling: GroupedTiling) -> None:
        super().__init__(tiling)
        self.arrivals, self.parities = 1 + tiling.roles.producers * tiling.gather, tiling.gemm.parities

    def loader(self, pipeline: Pipeline) -> _Loader:
        return (GatheringLoader if self.tiling.gather else _Loader)(self.tiling, pipeline)

    def scheduler(self) -> GroupedScheduler:
        return self.tiling.gemm.scheduler(self.code, (self.tiling.rows, self.tiling.out_columns), self.tiling.steps)

    def locate(self, work: GroupWork, row: Tir) -> Located:
        return [0, 0, 0, row], row < work.end


def _as_gemm(step: GroupedMatmul, copies: list[Step], gathers: bool) -> GroupedGemm:
    if (gemm := as_grouped_gemm(step, copies, gathers=gathers)).panels:
        return gemm
    weights = [aligned(each, copies) for each in gemm.weights]
    if not (pitch := _pitch(weights[0])) or pitch != _pitch(weights[-1]) or pitch % math.gcd(_BLOCK, gemm.columns):
        weights = [copied(each, copies) for each in weights]
    return replace(gemm, weight=weights[0], gate=weights[1] if gemm.gate else None)


def generate(gemm: GroupedGemm, config: Config, target: Target) -> GpuCode:
    return GroupedKernel(GroupedTiling(gemm, target, **config)).build()


def configs(step: Step, target: Target) -> list[Config]:
    if not isinstance(step, GroupedMatmul) or not target.has(Feature.WGMMA) or step.x.dtype not in HALF_TYPES:
        return []
    if step.epilogue.out.strides[1] != 1:
        return []
    gemm, is_tall = _as_gemm(step, [], False), has_tall_groups(step)
    names = ("groups", "slices", "teams", "columns")
    shapes = [dict(zip(names, each, strict=True)) for each in (_TALL if is_tall else _SHORT)]
    offered: list[Config] = [shape | {"multicast": "none"} for shape in shapes]
    gathering = [each | {"gather": True} for each in offered if step.rows and each["groups"] * each["teams"] == 2]
    if is_tall and gemm.columns * len(gemm.weights) > 256:
        offered = [shape | {"multicast": "x"} for shape in shapes[:2]] + offered
    in_turns = filter(None, itertools.chain(*itertools.zip_longest(gathering, offered)))
    return [config for config in in_turns if GroupedTiling(gemm, target, **config).is_valid()]


def expand(step: GroupedMatmul, config: Config, target: Target) -> list[Step]:
    copies: list[Step] = []
    gemm = _as_gemm(step, copies, "gather" in config)
    return [*copies, Launch("grouped", generate, gemm, config)]


FAMILY = Family("hopper_grouped", configs, expand, quick=6, priority=lambda step, target: TEMPLATE)
