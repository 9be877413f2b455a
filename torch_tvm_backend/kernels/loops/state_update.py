"""A recurrent step on the GPU. A team holds a row of the state in registers, from its one read to its one write."""

from __future__ import annotations

from ...ir import domain
from ...ir.size import highest
from ...ir.steps import Launch, Step
from ...ir.target import Target
from ...ir.view import ceil_div
from ...ops.group import pattern_of
from ...ops.loop.state_update import StateUpdate
from ..codegen.code import GpuCode
from ..family import Config, Family, distinct, power_of_two_above
from . import Loops, gpu_rows, row_length
from .gpu_loop import vector_width
from .teams import UNROLL

_MAX_TEAM = 128


def configs(step: Step, target: Target) -> list[Config]:
    if not target.is_gpu or not (update := pattern_of(step, StateUpdate)):
        return []
    store = update.loops[-1]
    axis = domain.contiguous_axis(store)
    width = vector_width(store, axis)
    depth = highest(row_length(store)) // (width if axis in store.reduced else 1)
    teams = (power_of_two_above(ceil_div(depth, rounds)) for rounds in (UNROLL, UNROLL // 2))
    return distinct([{"axis": axis, "width": width, "team": team} for team in teams if team <= _MAX_TEAM])


def generate(loops: Loops, config: Config, target: Target) -> GpuCode:
    return gpu_rows.along(loops, config["axis"], config)


def expand(step: Step, config: Config, target: Target) -> list[Step]:
    update = pattern_of(step, StateUpdate)
    assert update is not None
    return [Launch("state_update", generate, Loops(update.loops), config)]


FAMILY = Family("state_update", configs, expand, quick=2)
