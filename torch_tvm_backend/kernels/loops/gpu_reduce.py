"""Reductions on the GPU, with whatever precedes and follows them: means, softmax, norms, matrix-vector products."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

from ...ir import domain
from ...ir import expr as E
from ...ir.expr import Expr
from ...ir.size import Size, highest, hint, largest, lowest, surely_le
from ...ir.steps import Launch, Loop, Step
from ...ir.target import Target
from ...ir.view import HALF_TYPES, Shape, allocate, ceil_div, put
from ..codegen.code import GpuCode, Tir, convert, div, equal, every, extern, mod, select, within
from ..codegen.emitter import Tile, identity
from ..codegen.gpu_emitter import GpuEmitter
from ..cuda.fast_math import with_fast_activations
from ..family import Config, Family, distinct, largest_divisor, power_of_two_above
from .gpu_loop import aligned_width, vector_width

_UNROLL = 8  # up to this many rounds stay in registers from one pass over a row to the next
_BANDS = (1, 2, 3, 4, 6, _UNROLL)  # a row that varies has code for each of these numbers of rounds
_MAX_RESULTS_PER_TEAM = 8


def _results_per_team(loop: Loop) -> int:
    """How many results along the first axis are made from the same reductions, so that one team can store them all."""
    reads = (node for node in E.walk(loop.value) if node.op in E.REDUCTIONS or node.op == "load")
    chooses = 0 in E.varying_axes(loop.value) - E.varying_axes(reads) - {*loop.reduced, domain.contiguous_axis(loop)}
    whole = any(loop.out.strides[d] for d in loop.reduced)
    few = isinstance(loop.shape[0], int) and loop.shape[0] <= _MAX_RESULTS_PER_TEAM
    return loop.shape[0] if chooses and not whole and few else 1


def reduction_levels(value: Expr | list[Expr]) -> list[list[Expr]]:
    """The reductions, in groups that need only the results of earlier groups."""
    levels: dict[Expr, int] = {}
    groups: dict[int, list[Expr]] = {}
    for node in E.walk(value):
        levels[node] = max((levels[arg] for arg in node.args), default=0) + (node.op in E.REDUCTIONS)
        if node.op in E.REDUCTIONS:
            groups.setdefault(levels[node], []).append(node)
    return [groups[level] for level in sorted(groups)]


def _length(loop: Loop) -> int:
    return math.prod(loop.shape[d] for d in loop.reduced)


def _teams(loop: Loop, target: Target, parts: int = 1) -> tuple[list[Config], int]:
    """Configs for one launch, and into how many parts a row could be split to fill the device."""
    axis = domain.contiguous_axis(loop)
    # The points that whole vectors leave over take one round, so a team must be no smaller than a vector.
    width = (aligned_width if loop.reduced == (axis,) and lowest(_length(loop)) >= 64 * parts else vector_width)(
        loop, axis
    )
    depth = max(1, hint(_length(loop)) // (width if axis in loop.reduced else 1) // parts)
    rows = hint(loop.out.numel // _length(loop)) // (1 if axis in loop.reduced else width) // _results_per_team(loop)
    busy = power_of_two_above(ceil_div(target.cores * 1024, rows))  # threads to a row that would fill the device
    limit = min(power_of_two_above(depth), 1024 if axis in loop.reduced else 128)
    if axis in loop.reduced:
        wanted = [max(busy, power_of_two_above(ceil_div(depth, 4)), 8), 32, 128]
    elif _results_per_team(loop) > 1 and busy <= limit:  # a team that is too large spends its time on combining
        ample = min(busy, power_of_two_above(ceil_div(depth, 8)))
        wanted = [min(ample, 32), busy, max(1, ample // 4)]
    else:
        wanted = [busy, max(1, busy // 4)]
    offered = distinct([{"width": width, "team": min(team, limit)} for team in wanted])
    parts = min(busy // limit, depth // (4 * limit), 64)
    if isinstance(_length(loop), int):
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
    single = len(totals) == 1 and (isinstance(_length(loop), int) or E.loads(totals[0]))
    if single and parts >= 4 and not any(loop.out.strides[d] for d in loop.reduced):
        offered.insert(0, {"parts": parts})  # too few rows to fill the device
    return offered


@dataclass
class Team:
    """The threads that share one row, or one vector of neighbouring rows.

    With several `parts`, the loop's first axis counts the teams that take turns along one row.
    """

    code: GpuCode
    loop: Loop
    axis: int
    width: int
    size: int
    parts: int = 1

    def __post_init__(self) -> None:
        code, loop = self.code, self.loop
        self.along_rows = self.axis in loop.reduced
        self.teams = code.threads // self.size
        self.shape = put((1,) * loop.out.rank, self.axis, self.width)
        self.counts = [n // t for n, t in zip(loop.shape, self.shape, strict=True)]
        self.counts[0] //= _results_per_team(loop)
        self.kept = loop.out.rank - len(loop.reduced)
        # Neighbouring threads read neighbouring memory.
        self.member = code.let(mod(code.thread, self.size) if self.along_rows else div(code.thread, self.teams))
        self.slot = code.let(div(code.thread, self.size) if self.along_rows else mod(code.thread, self.teams))
        rows = math.prod(self.counts[: self.kept])
        row = code.let(convert(code.block, code.index_type) * self.teams + convert(self.slot, code.index_type))
        self.active = rows % self.teams == 0 or code.let(row < rows)
        self.row = self._position(select(self.active, row, 0), range(self.kept))
        self.results: dict[Expr, list[Tir]] = {}
        self.depth, self.stride = math.prod(self.counts[self.kept :]), self.size * self.parts
        self.first = (
            code.let(convert(self.row[0], "int32") * self.size + self.member) if self.parts > 1 else self.member
        )
        self.rounds = ceil_div(self.depth, self.stride)
        self.band = lowest(self.rounds), highest(self.rounds)

    def bands(self, longest: int = _UNROLL) -> Iterator[None]:
        """Repeats the caller's code in a branch for each band of lengths, so that few rounds are masked.

        Around all the sweeps of a row that varies, it keeps the row in registers for up to `longest` rounds.
        """
        low, high = outer = self.band
        edges = itertools.pairwise((0, *(n for n in _BANDS if n < high and n <= longest), high))
        for self.band in [(max(a + 1, low), b) for a, b in edges if b >= low]:
            least, most = self.band
            with self.code.when(self.band == outer or within(convert(self.rounds, "int64") - least, most - least + 1)):
                yield
        self.band = outer

    def _position(self, flat: Tir, axes: range) -> list[Tir]:
        coordinates = self.code.unravel(flat, [self.counts[d] for d in axes])
        return [self.code.let(at * self.shape[d]) for at, d in zip(coordinates, axes, strict=True)]

    def tile(self, inner: list[Tir], shape: Shape | None = None) -> Tile:
        shape = shape or self.shape
        repeats = shape[self.axis] if self.along_rows else 1
        return Tile(self.row + inner, shape, {node: values * repeats for node, values in self.results.items()})

    def _round(self, number: Tir, is_full: bool) -> tuple[list[Tir], Tir]:
        flat = self.code.let(number * self.stride + self.first)
        valid = is_full or self.code.let(convert(flat, "int32") < self.depth)
        return self._position(select(valid, flat, 0), range(self.kept, self.loop.out.rank)), valid

    def _remainder(self) -> tuple[list[Tir], Tir]:
        """The points after the last whole vector."""
        at = self.code.let(self.first + self.depth * self.width)
        valid = self.code.let(at < self.loop.shape[-1])
        return [self.code.let(select(valid, at, 0))], valid

    def sweep(self) -> Iterator[tuple[Tile, Tir]]:
        """This thread's tiles of the row, each with whether it exists."""
        least, most = self.band
        looped = 0 if most <= _UNROLL else largest(self.rounds - 1, 0) // 4
        if looped:
            with self.code.loop(looped) as outer:
                for part in range(4):
                    yield self.tile(self._round(outer * 4 + part, True)[0]), True
        for number in (looped * 4 + n for n in range(4 if isinstance(looped, Size) else most - looped * 4)):
            is_full = surely_le(number + 2, least) or surely_le((number + 1) * self.stride, self.depth)
            is_full = is_full or (number + 1 == least and self.depth % self.stride == 0)
            inner, valid = self.code.once(("round", number), functools.partial(self._round, number, is_full))
            yield self.tile(inner), valid
        if self.loop.shape[self.axis] % self.width:
            inner, valid = self.code.once("remainder", self._remainder)
            yield self.tile(inner, (1,) * len(self.shape)), valid

    def reduce(self, emitter: GpuEmitter, nodes: list[Expr]) -> None:
        code, count = self.code, 1 if self.along_rows else self.width
        partials = {node: code.filled(count, identity(node), node.dtype) for node in nodes}
        for tile, valid in (each for _ in self.bands(4) for each in self.sweep()):
            for node, partial in partials.items():
                for n, value in enumerate(emitter.values(node.args[0], tile)):
                    value = code.let(select(valid, value, identity(node)))
                    code.store(partial, n % count, emitter.combine(node, partial[n % count], value))
        for node, partial in partials.items():
            self._across_threads(emitter, node, [code.let(partial[n]) for n in range(count)])

    def _across_threads(self, emitter: GpuEmitter, node: Expr, totals: list[Tir]) -> None:
        code, partners, partner = self.code, self.size, self.member
        distance = 1 if self.along_rows else self.teams  # the distance between a team's threads
        while distance < 32 and partners > 1:
            totals = [
                emitter.combine(node, v, code.let(extern(node.dtype, "shuffle_xor", v, distance))) for v in totals
            ]
            distance, partners, partner = distance * 2, partners // 2, div(partner, 2)
        self.results[node] = totals if partners == 1 else self._across_warps(emitter, node, totals, partners, partner)

    def _across_warps(
        self, emitter: GpuEmitter, node: Expr, totals: list[Tir], partners: int, partner: Tir
    ) -> list[Tir]:
        code, stored = self.code, "float32" if node.dtype == "float32" else "int64"
        size = 4 if stored == "float32" else 8
        start = code.reserve_shared(partners * self.teams * len(totals) * size) // size

        def place(who: Tir, n: int) -> Tir:
            return start + (who * len(totals) + n) * self.teams + self.slot

        with code.when(self.size == partners or equal(mod(self.member, self.size // partners), 0)):
            for n, total in enumerate(totals):
                code.shared.store(stored, place(partner, n), convert(total, stored))
        code.call("sync_block")
        combined = code.filled(len(totals), identity(node), node.dtype)
        with code.loop(partners, "unrolled") as who:
            for n in range(len(totals)):
                value = code.let(convert(code.shared.load(stored, place(who, n)), node.dtype))
                code.store(combined, n, emitter.combine(node, combined[n], value))
        return [code.let(combined[n]) for n in range(len(totals))]


def generate(loop: Loop, config: Config, target: Target) -> GpuCode:
    loop = with_fast_activations(loop) if loop.out.dtype in HALF_TYPES else loop
    axis, width, size = domain.contiguous_axis(loop), config["width"], config["team"]
    rows = math.prod(loop.shape[: loop.reduced[0]]) // (1 if axis in loop.reduced else width)
    threads = config.get("threads") or max(128, size if axis in loop.reduced else min(size * 4, 512))
    code = GpuCode(loop, ceil_div(rows // _results_per_team(loop), threads // size), threads)
    emitter, team = GpuEmitter(code), Team(code, loop, axis, width, size, config.get("parts", 1))
    code.grid_dependency_sync()
    rereads = len(reduction_levels(loop.value)) > 1 or any(loop.out.strides[d] for d in loop.reduced)
    for _ in team.bands(_UNROLL if rereads else 0):
        _evaluate(loop, team, emitter)
    return code


def _evaluate(loop: Loop, team: Team, emitter: GpuEmitter) -> None:
    code = team.code
    for nodes in reduction_levels(loop.value):
        team.reduce(emitter, nodes)
    if any(loop.out.strides[d] for d in loop.reduced):
        for tile, valid in team.sweep():
            with code.when(every(team.active, valid)):
                emitter.evaluate(loop, tile)
    else:
        with code.when(every(team.active, team.size == 1 or equal(team.member, 0))):
            tile = team.tile([0] * len(loop.reduced))
            emitter.evaluate(loop, tile)
            for number in range(1, _results_per_team(loop)):
                emitter.evaluate(loop, replace(tile, position=[number, *tile.position[1:]]))


def _in_two_stages(loop: Loop, parts: int) -> list[Loop]:
    axis, total = loop.reduced[0], next(node for node in E.walk(loop.value) if node.op in E.REDUCTIONS)
    if isinstance(_length(loop), int):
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
    if isinstance(_length(loop), int):
        return [_launch(domain.simplify(first), target), _launch(domain.simplify(second), target)]
    first = domain.permute(first, loop.reduced[0], *range(loop.reduced[0]), *first.reduced)
    return [_launch(first, target, parts=config["parts"]), _launch(domain.simplify(second), target)]


FAMILY = Family("reduce", configs, expand, quick=3, any_size=True)
