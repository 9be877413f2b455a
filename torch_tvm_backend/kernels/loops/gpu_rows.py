"""Several results from one pass over each row: a norm or an activation, its quantized form, and that form's scale."""

from __future__ import annotations

import math

from ...ir.size import hint
from ...ir.steps import Launch, Step
from ...ir.target import Target
from ...ir.view import ceil_div
from ...ops.group import pattern_of
from ...ops.group.rows import RowWise
from ..codegen.code import GpuCode
from ..cuda.fast_math import quantizing
from ..family import Config, Family, distinct, power_of_two_above
from . import Loops, row_length
from .gpu_loop import vector_width
from .teams import RowTeam, paired_tile


def configs(step: Step, target: Target) -> list[Config]:
    if not target.is_gpu or not (rows := pattern_of(step, RowWise)):
        return []
    first = rows.loops[0]
    tile = {"width": vector_width(first, first.out.rank - 1)} | paired_tile(first)
    vectors, count = hint(row_length(first)) // math.prod(tile.values()), hint(first.out.numel // row_length(first))
    each = (4, 2, 8) if count >= 4 * target.cores else (1, 2, 4)  # vectors that a thread keeps in registers
    return distinct([tile | {"team": min(power_of_two_above(ceil_div(vectors, n)), 1024)} for n in each])


def generate(rows: Loops, config: Config, target: Target) -> GpuCode:
    return along(rows, rows.loops[0].out.rank - 1, config)


def along(rows: Loops, axis: int, config: Config) -> GpuCode:
    """With vectors along this axis."""
    team = RowTeam(rows, axis, config)
    team.code.grid_dependency_sync()
    for _ in team.bands():
        team.reduce([loop.value for loop in rows.loops])
        for loop in rows.loops:
            for tile, wanted in team.outputs(loop):
                results = team.emitter.values(loop.value, tile)  # outside the branch, where the next loop can use them
                with team.code.when(wanted):
                    team.emitter.store(loop.out, tile, results)
    return team.code


def expand(step: Step, config: Config, target: Target) -> list[Step]:
    rows = pattern_of(step, RowWise)
    assert rows is not None
    # Every result takes the cheaper arithmetic, or the row would be worked out twice.
    return [Launch("rows", generate, Loops(tuple(map(quantizing, rows.loops))), config)]


FAMILY = Family("rows", configs, expand, quick=3)
