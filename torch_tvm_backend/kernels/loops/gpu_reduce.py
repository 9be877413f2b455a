"""Reductions on the GPU, with whatever precedes and follows them: means, softmax, norms, matrix-vector products."""

from __future__ import annotations

from dataclasses import replace

from ...ir import domain
from ...ir import expr as E
from ...ir.size import highest, hint, lowest
from ...ir.steps import Launch, Loop, Step
from ...ir.target import Feature, Target
from ...ir.view import HALF_TYPES, allocate, ceil_div
from ..codegen.code import GpuCode
from ..cuda.fast_math import with_fast_activations
from ..family import FIRST, Config, Family, distinct, largest_divisor, power_of_two_above
from . import row_length, stores_rows
from .gpu_loop import aligned_width, vector_width
from .teams import UNROLL, RowTeam, paired_tile, reduction_levels

_MAX_RESULTS_PER_TEAM = 8
_LEAST_TEAM = 8  # along a row, if that is long enough
_MAX_CLUSTER = 8  # the most that every card with clusters allows
_MIN_CLUSTERED = 2**14  # points in a row; a shorter one gains less than the barriers cost
_MAX_TERMS = 64  # for each thread of a cluster


def _results_per_team(loop: Loop) -> int:
    """How many results along the first axis are made from the same reductions, so that one team can store them all."""
    reads = (node for node in E.walk(loop.value) if node.op in E.REDUCTIONS or node.op == "load")
    chooses = 0 in E.varying_axes(loop.value) - E.varying_axes(reads) - {*loop.reduced, domain.contiguous_axis(loop)}
    few = isinstance(loop.shape[0], int) and loop.shape[0] <= _MAX_RESULTS_PER_TEAM
    return loop.shape[0] if chooses and not stores_rows(loop) and few else 1


def _teams(loop: Loop, target: Target, parts: int = 1) -> tuple[list[Config], int]:
    """Configs for one launch, and into how many parts a row could be split to fill the device."""
    axis = domain.contiguous_axis(loop)
    # The points that whole vectors leave over take one round, so a team must be no smaller than a vector.
    may_leave_rest = loop.reduced == (axis,) and lowest(row_length(loop)) >= 64 * parts
    width = (aligned_width if may_leave_rest else vector_width)(loop, axis)
    paired = paired_tile(loop)
    depth = max(1, hint(row_length(loop)) // (width if axis in loop.reduced else 1) // paired.get("outer", 1) // parts)
    rows = hint(loop.out.numel // row_length(loop)) // (1 if axis in loop.reduced else width) // _results_per_team(loop)
    busy = power_of_two_above(ceil_div(target.cores * 1024, rows))  # threads to a row that would fill the device
    limit = min(power_of_two_above(depth), 1024 if axis in loop.reduced else 128)
    if axis in loop.reduced:
        ample = max(busy, power_of_two_above(ceil_div(depth, 4)))
        wanted = [max(ample, _LEAST_TEAM), 32, 4 if paired else 128]
        if ample < _LEAST_TEAM and not paired and row_length(loop) % width == 0:
            wanted.insert(1, max(ample, 2))  # for many short rows, a thread needs several loads in flight
    elif _results_per_team(loop) > 1 and busy <= limit:  # a team that is too large spends its time on combining
        ample = min(busy, power_of_two_above(ceil_div(depth, 8)))
        wanted = [min(ample, 32), busy, max(1, ample // 4)]
    else:
        wanted = [busy, max(1, busy // 4)]
    offered = distinct([{"width": width, "team": min(team, limit)} | paired for team in wanted])
    parts = min(busy // limit, depth // (4 * limit), 64)
    if isinstance(row_length(loop), int):
        parts = largest_divisor(loop.shape[loop.reduced[0]] // (width if axis == loop.reduced[0] else 1), parts)
    return offered, parts


def configs(step: Step, target: Target) -> list[Config]:
    if not isinstance(step, Loop) or not target.is_gpu:
        return []
    loop = domain.simplify(step)
    if not loop.reduced:
        return []
    offered, parts = _teams(loop, target)
    totals = [node for node in E.walk(loop.value) if node.op in E.REDUCTIONS]
    single = len(totals) == 1 and (isinstance(row_length(loop), int) or E.loads(totals[0]))
    if single and parts >= 4 and not stores_rows(loop):
        offered.insert(0, {"parts": parts})  # too few rows to fill the device
    return offered


def generate(loop: Loop, config: Config, target: Target) -> GpuCode:
    loop = with_fast_activations(loop) if loop.out.dtype in HALF_TYPES else loop
    team = RowTeam(loop, domain.contiguous_axis(loop), config, _results_per_team(loop))
    team.code.grid_dependency_sync()
    rereads = len(reduction_levels(loop.value)) > 1 or stores_rows(loop)
    for _ in team.bands(UNROLL if rereads else 0):
        team.reduce([loop.value])
        for tile, wanted in team.outputs(loop):
            with team.code.when(wanted):
                team.emitter.evaluate(loop, tile)
    if team.code.cluster > 1:
        team.code.call("sync_cluster")
    return team.code


def _in_two_stages(loop: Loop, parts: int) -> list[Loop]:
    axis, total = loop.reduced[0], next(node for node in E.walk(loop.value) if node.op in E.REDUCTIONS)
    if isinstance(row_length(loop), int):
        whole = domain.split(replace(loop, value=total), axis, parts, loop.shape[axis] // parts)
    else:  # each part spans the row, and its team takes turns with the others
        moves = [(d, 1) for d in range(loop.out.rank)]
        shape = (*loop.shape[:axis], parts, *loop.shape[axis:])
        mapping = domain.Mapping(shape, (*moves[:axis], (axis, 0), *moves[axis:]), (0,) * loop.out.rank)
        whole = domain.remap(replace(loop, value=total), mapping)
    order = (axis, *range(axis), *whole.reduced[1:])
    partial = allocate(total.dtype, whole.shape[: axis + 1] + (1,) * len(loop.reduced), order)
    first = Loop(partial.expand(whole.shape), whole.value, whole.reduced[1:])
    after = replace(loop, value=E.substitute(loop.value, {total: E.ACCUMULATOR}))
    rest = domain.narrow(domain.permute(after, *range(axis + 1)), axis, 0, parts)
    combined = E.reduce(total.op, E.load(partial.permute(*range(axis + 1))))
    return [first, replace(rest, value=E.substitute(rest.value, {E.ACCUMULATOR: combined}))]


def _launch(stage: Loop, target: Target, **parts: int) -> Launch:
    return Launch("reduce", generate, stage, _teams(stage, target, **parts)[0][0] | parts)


def expand(loop: Loop, config: Config, target: Target) -> list[Step]:
    loop = domain.simplify(loop)
    if "parts" not in config:
        return [Launch("reduce", generate, loop, config)]
    first, second = _in_two_stages(loop, config["parts"])
    if isinstance(row_length(loop), int):
        return [_launch(domain.simplify(first), target), _launch(domain.simplify(second), target)]
    first = domain.permute(first, loop.reduced[0], *range(loop.reduced[0]), *first.reduced)
    return [_launch(first, target, parts=config["parts"]), _launch(domain.simplify(second), target)]


FAMILY = Family("reduce", configs, expand, quick=3)


def _cluster_configs(step: Step, target: Target) -> list[Config]:
    """For a few long rows that are stored whole, as a softmax over a vocabulary is."""
    if not isinstance(step, Loop) or not target.has(Feature.CLUSTERS) or not stores_rows(step) or step.place:
        return []
    loop = domain.simplify(step)
    length, axis = row_length(loop), domain.contiguous_axis(loop)
    blocks = min(_MAX_CLUSTER, power_of_two_above(target.cores // hint(loop.out.numel // length) + 1) // 2)
    in_words = all(node.dtype in ("float32", "int32") for node in E.reductions(loop.value))
    if loop.reduced != (axis,) or not in_words or blocks < 2 or hint(length) < _MIN_CLUSTERED:
        return []
    width = (aligned_width if lowest(length) >= 64 else vector_width)(loop, axis)
    teams = (team for team in (512, 1024) if highest(length) <= _MAX_TERMS * team * blocks)
    return [{"width": width, "team": team, "cluster": blocks} for team in teams]


CLUSTERED = Family("cluster_reduce", _cluster_configs, expand, quick=2, priority=lambda step, target: FIRST - 1)


def _transposing_configs(step: Step, target: Target) -> list[Config]:
    """For many rows that are stored across, as by a softmax over channels into NCHW. A warp then needs many rows to
    fill the sectors that it stores, so a team is as small as keeps its row in registers."""
    if not isinstance(step, Loop) or not target.is_gpu or not stores_rows(step):
        return []
    loop = domain.simplify(step)
    length, axis = row_length(loop), domain.contiguous_axis(loop)
    if loop.reduced != (axis,) or loop.out.strides[axis] == 1:
        return []
    width = vector_width(loop, axis)
    least = power_of_two_above(ceil_div(highest(length), width * UNROLL))
    fills_device = hint(loop.out.numel // length) * least >= target.cores * 1024
    return [{"width": width, "team": team} for team in (least, 2 * least) if team < _LEAST_TEAM and fills_device]


TRANSPOSING = Family("transposing_reduce", _transposing_configs, expand, 2, lambda step, target: FIRST + 0.1)
