"""Element-wise sibling loops in one pass on the CPU, such as an optimizer's update of a weight and its moments."""

from __future__ import annotations

from ...ir import domain
from ...ir.steps import Launch, Step
from ...ir.target import Target
from ...ops.group import pattern_of
from ...ops.group.siblings import Siblings
from ..codegen.code import Code
from ..codegen.cpu_math import expand_math
from ..codegen.emitter import Tile
from ..family import Config, Family
from . import Loops
from .cpu_loop import Nest, is_worth_threads


def generate(step: Loops, config: Config, target: Target) -> Code:
    """At each point all the loops load before any stores."""
    nest, values = Nest(step.loops[0], config, step), [expand_math(loop.value) for loop in step.loops]
    with nest.rows(parallel=is_worth_threads(step.loops[0], values)) as row:
        tile = Tile(row, nest.shape, {}, nest.axis, nest.lanes)
        results = [nest.emitter.values(value, tile) for value in values]
        for loop, result in zip(step.loops, results, strict=True):
            nest.emitter.store(loop.out, tile, result)
    return nest.code


def configs(step: Step, target: Target) -> list[Config]:
    siblings = pattern_of(step, Siblings)
    if target.is_gpu or not siblings or any(loop.reduced for loop in siblings.loops):
        return []
    return [{"axis": 1, "lanes": target.vector_bytes // 4, "rows": 1}]


def expand(step: Step, config: Config, target: Target) -> list[Step]:
    """Whole vectors, then the rest one by one: in place, no element may be changed twice."""
    loops = siblings.loops if (siblings := pattern_of(step, Siblings)) else ()
    rest = loops[0].shape[1] % config["lanes"]
    whole = loops[0].shape[1] - rest
    return [
        Launch("cpu_siblings", generate, Loops(tuple(domain.narrow(loop, 1, start, length) for loop in loops)), how)
        for start, length, how in ((0, whole, config), (whole, rest, config | {"lanes": 1}))
        if length
    ]


FAMILY = Family("cpu_siblings", configs, expand, quick=1, any_size=True)
