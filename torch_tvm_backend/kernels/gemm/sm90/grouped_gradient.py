"""The gradient of experts' weights on Hopper: the large matmul, with a sum that runs over one group's rows.

Both operands are MN-major. A group may end anywhere within a box of rows, so the tensor maps have an axis for the
box's first row and another for the rows in it. Starting that one below 0 leaves out the last rows, and brings zeros.
"""

from __future__ import annotations

from dataclasses import dataclass, field

from ....ir import domain
from ....ir.steps import Step
from ....ir.target import Feature, Target
from ....ir.view import View
from ....ops.grouped_matmul import GroupedGradient
from ...codegen.code import GpuCode, Tir, div, equal, maximum, minimum, mod, select
from ...codegen.gpu_emitter import GpuEmitter
from ...cuda.epilogue import Located
from ...cuda.pipeline import Pipeline
from ...cuda.schedulers import GroupWork, TileScheduler
from ...cuda.tma import TensorMap
from ...cuda.warp_specialized import Loader
from ...family import TEMPLATE, Config, Family, launches
from ..groups import stored_end
from ..implicit import Gemm, aligned, check_sizes
from .large import LargeKernel
from .large_tiling import PANEL, PANEL_BYTES, LargeTiling

_DEPTH = 64  # rows of the operands in a stage
# (warpgroups on a tile, 64-row slices in each, tiles in flight, columns, what a cluster shares)
_SHAPES = (
    (2, 1, 1, 256, "weight"),
    (1, 2, 2, 128, "weight"),
    (2, 1, 1, 256, "none"),
    (1, 2, 2, 192, "x"),
    (1, 1, 2, 256, "weight"),
    (1, 1, 2, 64, "none"),
)


@dataclass(frozen=True, eq=False)
class _Gemm(Gemm):
    ends: View = field(kw_only=True)


@dataclass(frozen=True)
class _Work(GroupWork):
    start: Tir  # of the group's rows


class _Tiling(LargeTiling):
    gemm: _Gemm
    has_panels = True

    def __post_init__(self) -> None:
        super().__post_init__()
        self.all_clusters = self.gemm.ends.shape[0] * self.cluster_grid[0] * self.cluster_grid[1]
        slots = max(1, self.target.cores // self.cluster)
        self.blocks, self.waves = min(self.all_clusters, slots) * self.cluster, self.teams


class _Scheduler(TileScheduler[_Work]):
    """Clusters take the tiles in turn, group by group. An empty group has one step, of zeros."""

    def __init__(self, code: GpuCode, tiling: _Tiling) -> None:
        self._tiling, self._cluster, self._clusters = tiling, div(code.block, code.cluster), code.blocks // code.cluster
        super().__init__(code, div(tiling.all_clusters + self._clusters - 1 - self._cluster, self._clusters))

    def work(self, number: Tir, first_step: Tir) -> _Work:
        code, tiling, ends, emitter = self.code, self._tiling, self._tiling.gemm.ends, GpuEmitter(self.code)
        group, *cell = code.unravel(self._cluster + number * self._clusters, (ends.shape[0], *tiling.cluster_grid))
        axes = zip(cell, (tiling.rows, tiling.out_columns), tiling.cluster_shape, strict=True)
        corner = [code.let(at * (size * n) + code.cluster_rank * size * (n - 1)) for at, size, n in axes]
        rows, previous = tiling.gemm.x.shape[4], code.let(maximum(group - 1, 0))
        start = code.let(select(equal(group, 0), 0, stored_end(emitter, ends, previous, 0, rows)))
        end = code.let(stored_end(emitter, ends, group, start, rows))
        steps = code.let(maximum(div(end - start + (_DEPTH - 1), _DEPTH), 1))
        return _Work(number, corner, steps, first_step, group, end, start)


class _Loader(Loader[_Work]):
    """Each block of a cluster loads every other panel of the shared operand, for both."""

    def __init__(self, tiling: _Tiling, pipeline: Pipeline) -> None:
        self._tiling, self._pipeline, self.pipelines = tiling, pipeline, [pipeline]
        operands = (tiling.gemm.x.permute(4, 4, 3), tiling.gemm.weight.permute(4, 4, 1))
        box = (1, _DEPTH, PANEL)
        self.maps = [TensorMap(pipeline.code, each.narrow(1, 0, _DEPTH), box, (True,) * 3) for each in operands]

    def load(self, work: _Work) -> None:
        code, tiling = self._pipeline.code, self._tiling
        with code.loop(work.steps) as step:
            stage = self._pipeline.producer_acquire(work.first_step + step)
            first = code.let(work.start + step * _DEPTH)
            shift, address = code.let(minimum(work.end - first - _DEPTH, 0)), stage.address
            self._pipeline.producer_expect(stage, tiling.stage_bytes)
            sides = zip(self.maps, work.corner, (tiling.rows, tiling.columns), tiling.cluster_shape[::-1], strict=True)
            for operand, left, width, sharers in sides:
                for turn in range(0, width // PANEL, sharers):
                    panel = turn + mod(code.cluster_rank, sharers)
                    corner = (first, shift, left + panel * PANEL)
                    operand.load(address + panel * PANEL_BYTES, stage.full, corner, multicast=sharers > 1)
                address += width // PANEL * PANEL_BYTES


class _Kernel(LargeKernel[_Work]):
    tiling: _Tiling
    x_has_panels = True

    def loader(self, pipeline: Pipeline) -> _Loader:
        return _Loader(self.tiling, pipeline)

    def scheduler(self) -> _Scheduler:
        return _Scheduler(self.code, self.tiling)

    def locate(self, work: _Work, row: Tir) -> Located:
        return [work.group, 0, 0, row], super().locate(work, row)[1]


def _as_gemm(step: GroupedGradient, copies: list[Step]) -> _Gemm:
    check_sizes(step.epilogue.shape, step.x)
    groups, rows, columns = step.epilogue.shape
    epilogue = domain.reshape(step.epilogue, (groups, 1, 1, rows, columns))
    assert epilogue is not None
    x, y = (aligned(each, copies).permute(1, 0).unsqueeze(0) for each in (step.x, step.y))
    return _Gemm(x.unsqueeze(0).unsqueeze(0), y.unsqueeze(2).unsqueeze(2), epilogue, False, ends=step.ends)


def generate(gemm: _Gemm, config: Config, target: Target) -> GpuCode:
    return _Kernel(_Tiling(gemm, target, **config)).build()


def configs(step: Step, target: Target) -> list[Config]:
    if not isinstance(step, GroupedGradient) or not target.has(Feature.WGMMA) or step.epilogue.out.strides[2] != 1:
        return []
    if step.x.shape[0] == 1:  # it has no stride from row to row, for the tensor maps
        return []
    gemm, names = _as_gemm(step, []), ("groups", "slices", "teams", "columns", "multicast")
    offered: list[Config] = [dict(zip(names, each, strict=True)) for each in _SHAPES]
    return [config for config in offered if _Tiling(gemm, target, **config).is_valid()]


expand = launches("grouped_gradient", generate, lambda step, copies: [_as_gemm(step, copies)])
FAMILY = Family("hopper_grouped_gradient", configs, expand, quick=5, priority=lambda step, target: TEMPLATE)
