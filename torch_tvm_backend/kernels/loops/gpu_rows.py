"""Several results from one pass over each row: a norm or an activation, its quantized form, and that form's scale."""

from __future__ import annotations

from ...ir.size import hint
from ...ir.steps import Launch, Step
from ...ir.target import Target
from ...ir.view import ceil_div
from ...ops.group import pattern_of
from ...ops.group.rows import RowWise
from ..codegen.code import GpuCode, equal, every
from ..codegen.gpu_emitter import GpuEmitter
from ..cuda.fast_math import quantizing
from ..family import Config, Family, distinct, power_of_two_above
from . import Loops
from .gpu_loop import vector_width
from .gpu_reduce import Team, reduction_levels

_SMALLEST_BLOCK = 128


def _as_rows(step: Step) -> Loops | None:
    return Loops(pattern.loops) if (pattern := pattern_of(step, RowWise)) else None


def configs(step: Step, target: Target) -> list[Config]:
    rows = _as_rows(step) if target.is_gpu else None
    if rows is None:
        return []
    first = rows.loops[0]
    width = vector_width(first, first.out.rank - 1)
    vectors, count = hint(first.shape[-1]) // width, hint(first.out.numel // first.shape[-1])
    each = (4, 2, 8) if count >= 4 * target.cores else (1, 2, 4)  # vectors that a thread keeps in registers
    return distinct([{"width": width, "team": min(power_of_two_above(ceil_div(vectors, n)), 1024)} for n in each])


def generate(rows: Loops, config: Config, target: Target) -> GpuCode:
    first, size = rows.loops[0], config["team"]
    threads = max(_SMALLEST_BLOCK, size)
    code = GpuCode(rows, ceil_div(first.out.numel // first.shape[-1], threads // size), threads)
    emitter, team = GpuEmitter(code), Team(code, first, first.out.rank - 1, config["width"], size)
    code.grid_dependency_sync()
    for _ in team.bands():
        _evaluate(rows, team, emitter)
    return code


def _evaluate(rows: Loops, team: Team, emitter: GpuEmitter) -> None:
    code, values = team.code, [loop.value for loop in rows.loops]
    for nodes in reduction_levels(values):
        team.reduce(emitter, nodes)
    for loop, value in zip(rows.loops, values, strict=True):
        if loop.out.strides[-1]:
            for tile, valid in team.sweep():
                results = emitter.values(value, tile)
                with code.when(every(team.active, valid)):
                    emitter.store(loop.out, tile, results)
        else:
            with code.when(every(team.active, team.size == 1 or equal(team.member, 0))):
                tile = team.tile([0])
                emitter.store(loop.out, tile, emitter.values(value, tile))


def expand(step: Step, config: Config, target: Target) -> list[Step]:
    rows = _as_rows(step)
    assert rows is not None
    # Every result takes the cheaper arithmetic, or the row would be worked out twice.
    return [Launch("rows", generate, Loops(tuple(map(quantizing, rows.loops))), config)]


FAMILY = Family("rows", configs, expand, quick=3, any_size=True)
