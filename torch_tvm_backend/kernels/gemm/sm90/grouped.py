"""Grouped products on Hopper: the large matmul with another tile scheduler. An empty group's weight is never read."""

from __future__ import annotations

from dataclasses import dataclass, field
from functools import partial

from ....ir.size import hint, smallest
from ....ir.steps import Launch, Step
from ....ir.target import Feature, Target
from ....ir.view import HALF_TYPES, View, ceil_div
from ....ops.grouped_matmul import GroupedMatmul
from ...codegen.code import GpuCode, Tir
from ...codegen.gpu_emitter import GpuEmitter
from ...cuda.schedulers import GroupedScheduler, GroupWork
from ...family import TEMPLATE, Config, Family
from ..groups import as_gemm, group_end
from ..implicit import Gemm, aligned, copied_as
from .large import LargeKernel
from .large_tiling import LargeTiling

# (warpgroups on a tile, 64-row slices in each, tiles in flight, columns), for groups of few rows and of many
_SHORT = ((1, 1, 2, 128), (1, 1, 2, 64), (1, 1, 2, 256), (1, 2, 2, 128))
_TALL = ((2, 1, 1, 256), (1, 2, 2, 128), (1, 1, 2, 256), (1, 2, 2, 192), (3, 1, 1, 256), (1, 1, 2, 128))


@dataclass(frozen=True, eq=False)
class GroupedGemm(Gemm):
    """`weight` is the first group's."""

    stacked: View = field(kw_only=True)  # all groups' weights, as (group and column, depth)
    ends: View = field(kw_only=True)


class _Tiling(LargeTiling):
    gemm: GroupedGemm

    def __post_init__(self) -> None:
        super().__post_init__()
        (down, across), groups = self.cluster_grid, self.gemm.ends.shape[0]
        most_tiles = smallest(down + groups - 1, self.gemm.pixels[2]) * across
        self.blocks = smallest(most_tiles, max(1, self.target.cores // self.cluster)) * self.cluster
        self.waves = self.teams  # the data decide


class _Kernel(LargeKernel[GroupWork]):
    tiling: _Tiling

    def weights(self) -> list[View]:
        return [self.tiling.gemm.stacked]

    def scheduler(self) -> GroupedScheduler:
        code, tiling, gemm = self.code, self.tiling, self.tiling.gemm
        end_of = partial(group_end, GpuEmitter(code), gemm.ends, rows=gemm.pixels[2])
        tile = (tiling.rows, tiling.out_columns)
        return GroupedScheduler(code, gemm.ends.shape[0], end_of, gemm.columns, tile, tiling.steps)

    def weight_row(self, work: GroupWork) -> Tir:
        """A tile's last columns may be the next group's, and are not stored."""
        return self.code.let(work.group * self.tiling.gemm.columns + work.corner[1])

    def has_row(self, work: GroupWork, row: Tir) -> Tir:
        return row < work.end


def _as_gemm(step: GroupedMatmul, copies: list[Step]) -> GroupedGemm:
    gemm = as_gemm(step)
    weights = aligned(gemm.weight, copies)
    shape = (step.groups * gemm.columns, weights.shape[4])
    stacked = weights.reshape(shape) or copied_as(weights, shape, copies)
    first = stacked.narrow(0, 0, gemm.columns).unsqueeze(1).unsqueeze(1).unsqueeze(0)
    return GroupedGemm(aligned(gemm.x, copies), first, gemm.epilogue, False, stacked=stacked, ends=step.ends)


def generate(gemm: GroupedGemm, config: Config, target: Target) -> GpuCode:
    return _Kernel(_Tiling(gemm, target, **config)).build()


def configs(step: Step, target: Target) -> list[Config]:
    if not isinstance(step, GroupedMatmul) or not target.has(Feature.WGMMA) or step.x.dtype not in HALF_TYPES:
        return []
    if step.epilogue.out.strides[1] != 1:
        return []
    gemm, is_tall = _as_gemm(step, []), ceil_div(hint(step.x.shape[0]), step.groups) > 48
    names = ("groups", "slices", "teams", "columns")
    shapes = [dict(zip(names, each, strict=True)) for each in (_TALL if is_tall else _SHORT)]
    offered: list[Config] = [shape | {"multicast": "none"} for shape in shapes]
    if is_tall and gemm.columns > 256:
        offered = [shape | {"multicast": "x"} for shape in shapes[:2]] + offered
    return [config for config in offered if _Tiling(gemm, target, **config).is_valid()]


def expand(step: GroupedMatmul, config: Config, target: Target) -> list[Step]:
    copies: list[Step] = []
    gemm = _as_gemm(step, copies)
    return [*copies, Launch("grouped", generate, gemm, config)]


FAMILY = Family("hopper_grouped", configs, expand, quick=4, priority=lambda step, target: TEMPLATE)
