"""Prefix sums. On a GPU a team of threads works along each row, and a long row is cut into parts."""

from __future__ import annotations

from dataclasses import replace

from ...ir import domain
from ...ir import expr as E
from ...ir.size import highest, hint, lowest
from ...ir.steps import Launch, Loop, Step
from ...ir.target import Target
from ...ir.view import allocate, ceil_div
from ...ops.loop.stages import parts_and_rest
from ...ops.scan import Scan, prefix_sum_in
from ..codegen.code import Code, GpuCode, convert, every, select, vector_type
from ..codegen.cpu_math import expand_math
from ..codegen.emitter import identity, widen
from ..family import Config, Family, distinct, power_of_two_above
from .cpu_loop import Nest, is_worth_threads, lanes_within
from .gpu_loop import vector_width
from .teams import RowTeam

_PART_ROUNDS = {True: 2, False: 32}  # loads of a thread in one part, by whether rows are contiguous
_MAX_PARTS = 1024  # each adds up all those before it
_PART_TEAM = 256


def _on_gpu(loop: Loop, config: Config) -> GpuCode:
    axis, node = domain.contiguous_axis(loop), prefix_sum_in(loop)
    team = RowTeam(loop, axis, config | {"width": (width := vector_width(loop, axis))})
    code, emitter, adding = team.code, team.emitter, E.reduce("sum", node.args[0])
    carried = code.filled(1 if team.along_rows else width, identity(adding), node.dtype)
    code.grid_dependency_sync()
    for tile, valid in team.sweep():
        sums = [code.let(select(valid, term, identity(adding))) for term in emitter.values(node.args[0], tile)]
        if team.along_rows:
            for n in range(1, width):
                sums[n] = emitter.combine(adding, sums[n - 1], sums[n])
            before, total = team.exclusive_scan(adding, sums[-1])
            before = emitter.combine(adding, carried[0], before)
            sums = [emitter.combine(adding, before, each) for each in sums]
            totals = [emitter.combine(adding, carried[0], total)]
        else:
            totals = sums = [emitter.combine(adding, carried[n], term) for n, term in enumerate(sums)]
        for n, total in enumerate(totals):
            code.store(carried, n, total)
        with code.when(every(team.active, valid)):
            emitter.evaluate(loop, replace(tile, given={node: sums}))
    return code


def _on_cpu(loop: Loop, config: Config) -> Code:
    """As in eager, a running sum of floats is kept in float64."""
    loop = replace(loop, value=expand_math(loop.value))
    nest, node, lanes = Nest(loop, config | {"rows": 1}), prefix_sum_in(loop), config["lanes"]
    code, adding = nest.code, E.reduce("sum", node.args[0])
    held = vector_type("float64" if node.dtype == "float32" else node.dtype, lanes)
    with nest.rows(parallel=is_worth_threads(loop, [loop.value])) as row:
        running = code.filled(1, convert(widen(identity(adding), lanes), held), held)
        with nest.sweep(row) as (tile, _):
            term = code.let(convert(widen(nest.emitter.values(node.args[0], tile)[0], lanes), held))
            code.store(running, 0, total := nest.emitter.combine(adding, code.let(running[0]), term))
            given = {node: [code.let(convert(total, vector_type(node.dtype, lanes)))]}
            nest.emitter.evaluate(loop, replace(tile, given=given))
    return code


def generate(scan: Scan, config: Config, target: Target) -> Code:
    return _on_gpu(scan.loop, config) if target.is_gpu else _on_cpu(scan.loop, config)


def configs(step: Step, target: Target) -> list[Config]:
    if not isinstance(step, Scan):
        return []
    loop = domain.simplify(step.loop)
    axis, length = domain.contiguous_axis(loop), loop.shape[-1]
    along_rows = axis in loop.reduced
    if not target.is_gpu:
        lanes = 1 if along_rows else lanes_within(lowest(loop.shape[axis]), target.vector_bytes // 2)
        return [{"axis": axis, "lanes": lanes}]
    rows, width = hint(loop.out.numel // length), vector_width(loop, axis)
    widest = min(power_of_two_above(hint(length) // width), 1024) if along_rows else 1
    teams = [widest, min(widest, 256)] if rows < 2 * target.cores else [min(widest, 128), min(widest, 32)]
    offered: list[Config] = [{"team": team} for team in teams]
    team = _PART_TEAM if along_rows else 1
    part = _PART_ROUNDS[along_rows] * (team * 8 if along_rows else 1)
    part *= ceil_div(highest(length), part * _MAX_PARTS)
    is_long = hint(length) >= 4 * part and lowest(length) > part
    if is_long and rows * (teams[0] if along_rows else 1 / width) < target.cores * 512:
        offered.insert(0, {"team": team, "part": part})
    return distinct(offered)


def _in_parts(loop: Loop, part: int) -> tuple[list[Step], list[Loop]]:
    """Loops that find what each part starts from, and scans of the full parts and of the rest."""
    last, node = loop.out.rank - 1, prefix_sum_in(loop)
    (count, rest), rows = parts_and_rest(loop.shape[last], part), loop.shape[:last]
    full = domain.split(domain.narrow(loop, last, 0, count * part), last, count, part)
    order = [*(d for d in (domain.largest_load(loop) or loop.out).order() if d <= last), last + 1]
    totals, starts = (allocate(node.dtype, (*rows, n, 1), order) for n in (count, count + 1))
    pairs = (*rows, count + 1, count)
    each_total = E.load(totals.permute(*range(last), last + 1, last).expand(pairs))
    earlier = E.where(E.position(last + 1, last + 2) < E.position(last, last + 2), each_total, 0)
    steps: list[Step] = [
        Loop(totals.expand(full.shape), E.reduce("sum", prefix_sum_in(full).args[0]), (last + 1,)),
        Loop(starts.expand(pairs), E.reduce("sum", earlier), (last + 1,)),
    ]
    pieces = [(replace(full, reduced=(last + 1,)), starts.narrow(last, 0, count))]
    if rest:
        pieces.append((domain.narrow(loop, last, count * part, rest), starts.select(last, count)))
    return steps, [
        replace(piece, value=E.substitute(piece.value, {own: own + E.load(start.expand(piece.shape))}))
        for piece, start in pieces
        for own in [prefix_sum_in(piece)]
    ]


def expand(step: Scan, config: Config, target: Target) -> list[Step]:
    loop = domain.simplify(step.loop)
    steps, scans = _in_parts(loop, config["part"]) if "part" in config else ([], [loop])
    for each in scans:
        across_rows = target.is_gpu and domain.contiguous_axis(each) not in each.reduced
        steps.append(Launch("scan", generate, Scan(each), {"team": 1} if across_rows else config))
    return steps


FAMILY = Family("scan", configs, expand, quick=3)
