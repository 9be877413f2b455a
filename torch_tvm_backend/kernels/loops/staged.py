"""Long reductions with few results, split over blocks or threads: group norms, losses, the softmax of a few rows."""

from __future__ import annotations

from dataclasses import replace

from ...ir import domain
from ...ir import expr as E
from ...ir.instances import typical
from ...ir.size import gcd, hint
from ...ir.steps import Loop, Step
from ...ir.target import Target
from ...ir.view import HALF_TYPES, ceil_div
from ...ops.loop.stages import Cut, channel_axis, fits_one_loop, in_stages, rows_then_points
from ..cuda.fast_math import with_fast_activations
from ..family import FIRST, Config, Family, distinct, power_of_two_above
from . import gpu_reduce, row_length, stores_rows
from .gpu_loop import vector_width

_BLOCK = 256
_BLOCKS_PER_CORE = (4, 2, 8)
_ROWS_SIDE_BY_SIDE = 64  # for a block to read whole cache lines, where neighbours in memory are in different rows
_LEAST_ROUNDS = 2  # loads of a thread
_SHORT_ROW = 2**13  # up to this length one launch is quicker
_LEAST_TRANSPOSED = 2**13  # points for each multiprocessor
_CPU_PART = 2**15  # elements, which stay in the cache from one sweep over them to the next
_CPU_LEAST_TERMS = 64


def _length(loop: Loop) -> int:
    return hint(row_length(loop))


def _side_by_side(vectors: int) -> int:
    """How many neighbouring vectors of results a block takes: 256 bytes of each row, if they divide it."""
    return max(min(4, power_of_two_above(hint(vectors))), gcd(vectors, 16))


def _parts(loop: Loop, target: Target) -> list[int]:
    axis, channels = domain.contiguous_axis(loop), channel_axis(loop)
    length = _length(loop) // (1 if channels is None else loop.shape[channels])
    side_by_side = 1  # sums whose terms are neighbours in memory
    if channels or axis not in loop.reduced:
        pitch = (domain.largest_load(loop) or loop.out).strides[max(set(loop.reduced) - {channels})]
        side_by_side = max(1, min(pitch, loop.out.numel // length))
    if not target.is_gpu:
        return [length // max(_CPU_PART // side_by_side, _CPU_LEAST_TERMS)]
    team = _BLOCK // _side_by_side(ceil_div(side_by_side, 8))
    vectors = loop.out.numel // 8
    rounds = (max(_LEAST_ROUNDS, ceil_div(vectors, target.cores * blocks * _BLOCK)) for blocks in _BLOCKS_PER_CORE)
    return [length // (each * team * (8 if side_by_side == 1 else 1)) for each in rounds]


def configs(step: Step, target: Target) -> list[Config]:
    if not isinstance(step, Loop) or (_length(step) <= _SHORT_ROW and fits_one_loop(step.shape, step.reduced)):
        return []
    loop = domain.simplify(step)
    abreast = 1 if domain.contiguous_axis(loop) in loop.reduced else _ROWS_SIDE_BY_SIDE
    has_rows_enough = hint(loop.out.numel) // _length(loop) >= 2 * target.cores * abreast and channel_axis(loop) is None
    if fits_one_loop(loop.shape, loop.reduced) and (not target.is_gpu or has_rows_enough):
        return []
    return distinct([{"parts": max(2, parts)} for parts in _parts(typical(loop), target)])


def _launched(stage: Loop, target: Target) -> list[Step]:
    """A pass over the data has as many blocks as it has parts for, so their size is fixed."""
    stage = domain.simplify(stage)
    axis = domain.contiguous_axis(stage)
    width = vector_width(stage, axis)
    abreast = 1 if axis in stage.reduced else _side_by_side(stage.shape[axis] // width)
    return gpu_reduce.expand(stage, {"width": width, "team": _BLOCK // abreast, "threads": _BLOCK}, target)


def expand(step: Loop, config: Config, target: Target) -> list[Step]:
    loop = domain.simplify(step)
    steps: list[Step] = []
    for stage in in_stages(loop, Cut.of(loop, config["parts"]), planar=target.is_gpu):
        stage = with_fast_activations(stage) if target.is_gpu and stage.out.dtype in HALF_TYPES else stage
        is_pass = target.is_gpu and hint(stage.out.numel) * 2 > hint(loop.out.numel) and _length(stage) > 1
        steps += _launched(stage, target) if is_pass else [stage]
    return steps


def priority(step: Loop, target: Target) -> float:
    return FIRST + 0.5 if fits_one_loop(step.shape, step.reduced) else FIRST - 0.5


def unless_too_long(family: Family) -> Family:
    """In one block, so long a float32 sum is inaccurate as well as slow. The CPU's kernel sums in float64."""

    def offer(step: Step, target: Target) -> list[Config]:
        too_long = target.is_gpu and isinstance(step, Loop) and not fits_one_loop(step.shape, step.reduced)
        return [] if too_long else family.configs(step, target)

    return replace(family, configs=offer)


FAMILY = Family("staged", configs, expand, quick=2, priority=priority)


def _transposing_configs(step: Step, target: Target) -> list[Config]:
    """For rows that are stored in another order than they are read in. A plain loop transposes in whole sectors."""
    if not isinstance(step, Loop) or not target.is_gpu or not stores_rows(step) or step.place:
        return []
    loop = domain.simplify(step)
    is_large = hint(loop.out.numel) >= _LEAST_TRANSPOSED * target.cores and fits_one_loop(loop.shape, loop.reduced)
    in_floats = {node.dtype for node in E.reductions(loop.value)} == {"float32"}
    return [{}] if is_large and in_floats and loop.out.strides[domain.contiguous_axis(loop)] != 1 else []


ROWS_FIRST = Family(
    "rows_first",
    _transposing_configs,
    lambda step, config, target: list(rows_then_points(domain.simplify(step))),
    quick=1,
    priority=lambda step, target: FIRST + 0.2,
)
