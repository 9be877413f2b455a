"""Experts with 8-bit weights on Hopper: the grouped product, with producers that dequantize each stage's weights.

They evaluate the loop that would have made the wide copy, so any scheme of scales and zero points will do.
"""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from typing import Any

from ....ir import domain
from ....ir import expr as E
from ....ir.dtypes import QUANTIZED_TYPES
from ....ir.expr import Expr
from ....ir.steps import Loop, Step
from ....ir.target import Feature, Target
from ....ir.view import ALIGNMENT, HALF_TYPES, Shape, View
from ....ops.group import pattern_of
from ....ops.grouped_matmul import GroupedMatmul
from ....ops.grouped_matmul.widened import Widened
from ...codegen.code import GpuCode, Tir, div, minimum
from ...codegen.emitter import Tile
from ...codegen.gpu_emitter import GpuEmitter
from ...cuda.fast_math import with_fast_bytes
from ...cuda.pipeline import Pipeline, Stage
from ...cuda.schedulers import GroupWork
from ...cuda.tma import TensorMap
from ...family import TEMPLATE, Config, Family, launches
from ..groups import GroupedGemm, as_grouped_gemm, has_tall_groups
from .grouped import GatheringLoader, GroupedKernel, GroupedTiling, swizzled
from .large_tiling import ROW_BYTES

_RUN, _DEPTH = ALIGNMENT, ROW_BYTES // 2  # weights in one load, and in a row of a stage
_AHEAD = 4 * _DEPTH  # weights, by which a prefetch to L2 leads the loads
# (warpgroups on a tile, tiles in flight, columns), for groups of few rows and of many
_SHORT, _TALL = ((1, 2, 256), (1, 2, 128)), ((2, 1, 256), (2, 1, 128))


@dataclass(frozen=True, eq=False)
class _Gemm(GroupedGemm):
    """Its weights give only their shape and type, since they are never stored."""

    widening: Expr = field(kw_only=True)  # over `pool`
    pool: Shape = field(kw_only=True)  # the dense array that they would lie in
    places: tuple[Shape, ...] = field(kw_only=True)  # there, each one's offset and its strides by group and by column


class _Tiling(GroupedTiling):
    gemm: _Gemm
    producers, registers = 256, (72, 184)


class _Loader(GatheringLoader):
    tiling: _Tiling

    def weight_maps(self) -> list[TensorMap]:
        return []

    def _tile(self, work: GroupWork, weight: int, row: Tir, depth: Tir) -> Tile:
        """What a row of the stage holds, in the order of `in_runs`. Beyond the last column it is that column again."""
        code, gemm, run = self.code, self.tiling.gemm, self.tiling.run
        block, pair, lane, last = code.unravel(row, (self.tiling.out_columns, run // 2, 4, 2))
        column = minimum(work.corner[1] + (block * 4 + lane) * run + pair * 2 + last, gemm.columns - 1)
        offset, *strides = gemm.places[weight]
        flat = code.position(replace(gemm.x, strides=(*strides, 1), offset=offset), [work.group, column, depth])
        return Tile(code.unravel(flat, gemm.pool), (1,) * (len(gemm.pool) - 1) + (_RUN,))

    def with_weights(self, work: GroupWork, step: Tir) -> Stage:
        code, tiling, gemm, emitter = self.code, self.tiling, self.tiling.gemm, GpuEmitter(self.code)
        rows = self.threads * _RUN // _DEPTH
        row, run = code.unravel(code.thread - tiling.roles.consumers, (rows, _DEPTH // _RUN))
        depth, tops = code.let(step * _DEPTH + run * _RUN), range(0, tiling.columns, rows)
        tiles = [self._tile(work, top // tiling.out_columns, row + top % tiling.out_columns, depth) for top in tops]
        for tile in tiles:
            emitter.start_loads(gemm.widening, tile)
        with code.when(depth + _AHEAD < gemm.weight.shape[4]):
            for view in _narrow_views(gemm.widening):
                for tile in tiles:
                    code.call("prefetch", emitter.address(replace(view, offset=view.offset + _AHEAD), tile))
        stage = self.pipeline.producer_acquire(work.first_step + step)
        for top, tile in zip(tops, tiles, strict=True):
            values = emitter.values(gemm.widening, tile)
            first = div(stage.offset + (tiling.rows + top) * ROW_BYTES, ALIGNMENT)
            for half in range(2):
                words = emitter.pack(values[half * 8 : half * 8 + 8], gemm.x)
                code.shared.store("uint32x4", first + swizzled(row, run * 2 + half), words)
        code.call("fence_proxy_async")
        self.pipeline.producer_commit(stage)
        return stage


class _Kernel(GroupedKernel):
    def __init__(self, tiling: _Tiling) -> None:
        super().__init__(tiling)
        self.arrivals = tiling.producers + tiling.producers // 32

    def loader(self, pipeline: Pipeline) -> _Loader:
        return _Loader(self.tiling, pipeline)


def _narrow_views(value: Expr) -> list[View]:
    views = filter(None, (node.plain_view for node in E.loads(value)))
    return [view for view in views if view.dtype in QUANTIZED_TYPES and view.strides[-1] == 1]


def _as_gemms(step: Step, copies: list[Step]) -> list[_Gemm]:
    loop, product = step.members
    assert isinstance(loop, Loop) and isinstance(product, GroupedMatmul)
    loop, gemm = with_fast_bytes(domain.simplify(loop)), as_grouped_gemm(product, copies, gathers=True)
    places = tuple((each.offset, *each.strides[:2]) for each in gemm.weights)
    numbers = (loop.shape[-1], *(number for place in places for number in place))
    is_whole = not any(number % _RUN for number in numbers) and gemm.weight.shape[4] % _DEPTH == 0
    if not is_whole or not _narrow_views(loop.value) or any(each.strides[4] != 1 for each in gemm.weights):
        return []
    is_rounding = loop.value.op == "round_to" and loop.value.attr == gemm.x.dtype  # which the store does too
    value = loop.value.args[0] if is_rounding else loop.value
    weight = View(gemm.x.buffer, gemm.weight.shape, (0,) * 5, gemm.x.offset)
    operands: dict[str, Any] = {"gate": gemm.gate and weight, "ends": gemm.ends, "rows": gemm.rows}
    return [_Gemm(gemm.x, weight, gemm.epilogue, False, **operands, widening=value, pool=loop.shape, places=places)]


def generate(gemm: _Gemm, config: Config, target: Target) -> GpuCode:
    return _Kernel(_Tiling(gemm, target, slices=1, multicast="none", **config)).build()


def configs(step: Step, target: Target) -> list[Config]:
    product = step.members[-1]
    if not pattern_of(step, Widened) or not isinstance(product, GroupedMatmul) or not target.has(Feature.WGMMA):
        return []
    if product.x.dtype not in HALF_TYPES or product.epilogue.out.strides[1] != 1 or not (gemms := _as_gemms(step, [])):
        return []
    shapes = _TALL if has_tall_groups(product) else _SHORT
    offered: list[Config] = [dict(zip(("groups", "teams", "columns"), each, strict=True)) for each in shapes]
    return [each for each in offered if _Tiling(gemms[0], target, slices=1, multicast="none", **each).is_valid()]


expand = launches("grouped_widening", generate, _as_gemms)
FAMILY = Family("hopper_grouped_widening", configs, expand, quick=2, priority=lambda step, target: TEMPLATE)
