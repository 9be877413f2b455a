"""Sibling loops in one pass over their matrix, with the sums down its columns carried along in registers.

A team of threads takes a row at a time, or a piece of one. The rows are dealt out to `parts` blocks, each of which
stores its own sums, and a second launch of the same template adds those up.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

from ...ir import domain
from ...ir import expr as E
from ...ir.expr import Expr
from ...ir.size import gcd, highest, hint
from ...ir.steps import Launch, Loop, Step
from ...ir.target import Target
from ...ir.view import ALIGNMENT, View, allocate, ceil_div
from ...ops.group import pattern_of
from ...ops.group.siblings import ALONG_ROWS, DOWN_COLUMNS, Siblings, column_sums
from ..codegen.code import GpuCode, Tir, convert, div, equal, every, mod, select
from ..codegen.emitter import Tile, identity
from ..family import Config, Family, distinct, power_of_two_above
from . import Loops, gpu_rows, stores_rows
from .teams import Team, reduction_levels

_THREADS, _WARP = 256, 32
_MAX_HELD = 32  # elements of a row in one thread


@dataclass(frozen=True, eq=False)
class Sweep(Loops):
    """A loop down the columns has a row of results for each part."""

    shape: tuple[int, ...]

    @property
    def rows(self) -> int:
        return math.prod(self.shape) // self.shape[1]

    @property
    def sums(self) -> list[Expr]:
        return list(dict.fromkeys(node for loop in self.loops for node in column_sums(loop)))

    @property
    def point_values(self) -> list[Expr]:
        """All that is worked out at each point."""
        stored = [loop.value for loop in self.loops if loop.reduced != DOWN_COLUMNS]
        return [*stored, *(node.args[0] for node in self.sums)]

    @property
    def width(self) -> int:
        """How many neighbours make a 16-byte access to the narrowest large operand."""
        views = [view for view in self.operands() if isinstance(view, View) and view.strides[1] == 1]
        sizes = [view.itemsize for view in views if hint(view.distinct) > hint(self.shape[1]) or self.rows == 1]
        return gcd(self.shape[1], min(8, ALIGNMENT // min(sizes, default=4)))


def _sweep_of(step: Step) -> Sweep | None:
    return Sweep(found.loops, found.loops[0].shape) if (found := pattern_of(step, Siblings)) else None


def _whole_rows(sweep: Sweep, target: Target) -> list[Config]:
    rows, columns, offered = hint(sweep.rows), (highest if sweep.sums else hint)(sweep.shape[1]), []
    for width, most in ((math.gcd(sweep.width, 4), 4), (sweep.width, 4), (sweep.width, 2)):
        team = min(power_of_two_above(ceil_div(columns // width, most)), 1024)
        config = {"width": width, "team": team}
        if sweep.sums:
            blocks = target.cores * (1 if most * width >= _MAX_HELD else 2)
            config |= {"rows": 1, "parts": min(blocks, ceil_div(rows * team, _THREADS))}
        offered.append(config)
    return offered


def _pieces_of_rows(sweep: Sweep, target: Target) -> list[Config]:
    rows, width = hint(sweep.rows), sweep.width
    vectors = hint(sweep.shape[1]) // width
    if not sweep.sums:
        team = min(power_of_two_above(vectors), _THREADS)
        return [{"width": width, "team": team, "rows": 1, "parts": ceil_div(rows * team, _THREADS)}]
    team, offered = min(power_of_two_above(vectors), max(8, math.gcd(vectors, _WARP))), []
    for blocks_per_core, at_once in ((4, 2), (2, 4)):
        at_once = gcd(sweep.shape[0], at_once)
        parts = min(target.cores * blocks_per_core // ceil_div(vectors, team), rows * team // (at_once * _THREADS))
        offered.append({"width": width, "team": team, "rows": at_once, "parts": max(1, parts)})
    return offered


def configs(step: Step, target: Target) -> list[Config]:
    sweep = _sweep_of(step) if target.is_gpu else None
    if sweep is None:
        return []
    return distinct((_whole_rows if E.reductions(sweep.point_values) else _pieces_of_rows)(sweep, target))


class _Kernel(Team):
    def __init__(self, sweep: Sweep, config: Config) -> None:
        self.sweep, self.width, self.at_once, size = sweep, config["width"], config["rows"], config["team"]
        self.parts = config["parts"] if sweep.sums else ceil_div(sweep.rows * size, _THREADS)
        self.rounds = ceil_div(highest(sweep.shape[1] // self.width), size) if E.reductions(sweep.point_values) else 1
        self.span = self.rounds * size * self.width
        pieces = ceil_div(sweep.shape[1], self.span)
        super().__init__(code := GpuCode(sweep, self.parts * pieces, max(_THREADS, size)), size)
        self.iterations = ceil_div(sweep.rows, self.parts * self.teams * self.at_once) if sweep.sums else 1
        self.part, piece = code.unravel(convert(code.block, code.index_type), (self.parts, pieces))
        self.first_column = code.let(piece * self.span)
        self.columns = [self._column((n * self.size + self.member) * self.width) for n in range(self.rounds)]
        self.totals = {node: code.filled(self.rounds * self.width) for node in sweep.sums}

    def _column(self, within_span: Tir) -> tuple[Tir, Tir]:
        """A column that is safe to read, and whether it is the one that was asked for."""
        code, columns = self.code, self.sweep.shape[1]
        column = code.let(convert(self.first_column, code.index_type) + convert(within_span, code.index_type))
        valid = columns % self.span == 0 or code.let(column < columns)
        return code.let(select(valid, column, 0)), valid

    def take_rows(self, iteration: Tir) -> None:
        code, emitter, rows = self.code, self.emitter, self.sweep.rows
        row = code.let(((iteration * self.parts + self.part) * self.teams + self.slot) * self.at_once)
        active = rows == self.iterations * self.parts * self.teams * self.at_once or code.let(row < rows)
        row, given = code.let(select(active, row, 0)), dict[Expr, list[Tir]]()
        groups = self.sweep.shape[2:]
        *group, row = code.unravel(row, (*groups, self.sweep.shape[0])) if groups else [row]
        shape = (self.at_once, self.width, *(1 for _ in groups))
        tiles = [(Tile([row, column, *group], shape, given), valid) for column, valid in self.columns]
        for tile, _ in tiles:
            for value in self.sweep.point_values:
                emitter.start_loads(value, tile)
        for nodes in reduction_levels(self.sweep.point_values):
            for node in nodes:
                total = identity(node)
                for tile, valid in tiles:
                    for term in emitter.values(node.args[0], tile):
                        total = emitter.combine(node, total, code.let(select(valid, term, identity(node))))
                given[node] = self.all_reduce(node, [total], packed=True) * self.width
        if given and self.size > _WARP:
            code.call("sync_block")  # the next row's results go to the same shared memory
        for number, (tile, valid) in enumerate(tiles):
            self._finish_tile(number, tile, every(active, valid))

    def _finish_tile(self, number: int, tile: Tile, valid: Tir) -> None:
        code, emitter = self.code, self.emitter
        loops = [loop for loop in self.sweep.loops if loop.reduced != DOWN_COLUMNS]
        results = [emitter.values(loop.value, tile) for loop in loops]
        terms = {node: emitter.values(node.args[0], tile) for node in self.totals}
        with code.when(valid):
            for loop, values in zip(loops, results, strict=True):
                if stores_rows(loop) or not loop.reduced:
                    emitter.store(loop.out, tile, values)
                elif number == 0:
                    with code.when(equal(self.member, 0)):
                        row, _, *group = tile.position
                        emitter.store(loop.out, Tile([row, 0, *group], (1,) * len(tile.shape)), values[:1])
            for node, registers in self.totals.items():
                for point, term in enumerate(terms[node]):
                    place = number * self.width + point % self.width
                    code.store(registers, place, emitter.combine(node, registers[place], term))

    def store_sums(self) -> None:
        """The teams' sums meet in shared memory, one kind of sum at a time."""
        code, span, sharing = self.code, self.span, max(1, _WARP // self.size)
        layers = self.teams // sharing
        start, passes = code.reserve_shared(layers * span * 4) // 4, range(ceil_div(span, code.threads))
        places = [code.let(n * code.threads + code.thread) for n in passes]
        combined: list[dict[Expr, list[Tir]]] = [{} for _ in passes]
        for node, registers in self.totals.items():
            values = [code.let(registers[n]) for n in range(self.rounds * self.width)]
            for distance in (n for n in (1, 2, 4, 8, 16) if n >= self.size):
                values = [code.let(value + code.shuffle_xor(value, distance)) for value in values]
            code.call("sync_block")
            with code.when(sharing == 1 or equal(mod(self.slot, sharing), 0)):
                for n, value in enumerate(values):
                    column = (n // self.width * self.size + self.member) * self.width + n % self.width
                    code.shared.store("float32", start + div(self.slot, sharing) * span + column, value)
            code.call("sync_block")
            for place, given in zip(places, combined, strict=True):
                safe = code.let(select(span % code.threads == 0 or place < span, place, 0))
                first, *rest = (code.let(code.shared.load("float32", start + n * span + safe)) for n in range(layers))
                given[node] = [code.let(sum(rest, first))]
        for place, given in zip(places, combined, strict=True):
            column, valid = self._column(place)
            with code.when(every(valid, span % code.threads == 0 or place < span)):
                tile = Tile([self.part, column], (1, 1), given)
                for loop in (loop for loop in self.sweep.loops if loop.reduced == DOWN_COLUMNS):
                    self.emitter.evaluate(loop, tile)


def generate(sweep: Sweep, config: Config, target: Target) -> GpuCode:
    kernel = _Kernel(sweep, config)
    kernel.code.grid_dependency_sync()
    with kernel.code.loop(kernel.iterations) as iteration:
        kernel.take_rows(iteration)
    if sweep.sums:
        kernel.store_sums()
    return kernel.code


def second_stage(loops: Sequence[Loop], partials: dict[Expr, View]) -> Launch:
    """Finishes the loops that run down the columns, given a (part, column) matrix for each of their sums."""
    shape = next(iter(partials.values())).shape
    marks = {node: Expr("mark", "float32", (), number) for number, node in enumerate(partials)}
    totals = {marks[node]: E.reduce("sum", E.load(out)) for node, out in partials.items()}
    second = []
    for loop in (loop for loop in loops if loop.reduced == DOWN_COLUMNS):
        one_group = domain.permute(replace(loop, value=E.substitute(loop.value, marks)), 0, 1)
        rest = domain.narrow(one_group, 0, 0, shape[0])
        second.append(replace(rest, value=E.substitute(rest.value, totals)))
    sweep = Sweep(tuple(replace(loop, origins=()) for loop in second), shape)
    return Launch("sweep", generate, sweep, {"width": sweep.width, "team": 2, "rows": gcd(shape[0], 4), "parts": 1})


def expand(step: Step, config: Config, target: Target) -> list[Step]:
    sweep = _sweep_of(step)
    assert sweep is not None
    if "parts" not in config:
        axes = (*range(2, len(sweep.shape)), 0, 1)
        rows = Loops(tuple(domain.permute(replace(loop, reduced=ALONG_ROWS), *axes) for loop in sweep.loops))
        return [Launch("rows", gpu_rows.generate, rows, config)]
    if not sweep.sums or config["parts"] == 1:
        return [Launch("sweep", generate, sweep, config)]
    partials = {node: allocate("float32", (config["parts"], sweep.shape[1])) for node in sweep.sums}
    first = [loop for loop in sweep.loops if loop.reduced != DOWN_COLUMNS]
    first += [Loop(out, node, DOWN_COLUMNS) for node, out in partials.items()]
    return [Launch("sweep", generate, Sweep(tuple(first), sweep.shape), config), second_stage(sweep.loops, partials)]


FAMILY = Family("sweep", configs, expand, quick=3, beats_parts=True)
