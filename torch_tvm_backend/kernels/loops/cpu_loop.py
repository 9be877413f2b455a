"""Element-wise, pooling, layout and reduction kernels on the CPU: vectors along one axis, threads over the rest."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager

from tvm import tirx

from ...ir import domain
from ...ir import expr as E
from ...ir.expr import Expr
from ...ir.size import Size, gcd, highest, hint, largest, lowest
from ...ir.steps import Launch, Loop, Step
from ...ir.target import Target
from ...ir.view import ceil_div, put
from ...ops.group import pattern_of
from ...ops.group.siblings import Siblings
from ..codegen.code import Code, Tir, convert, lane, minimum, vector_type
from ..codegen.cpu_emitter import CpuEmitter
from ..codegen.cpu_math import expand_math
from ..codegen.emitter import Tile, identity, lanes_of, widen
from ..family import Config, Family, largest_divisor
from . import Loops, stores_rows

PARALLEL_WORK = 100_000  # expression nodes; less is done before other threads would wake
_RUN = 256  # vectors that one task handles along the vector axis
_FLOAT32_TERMS = 256  # a longer running sum is kept in float64


def _indexed_axes(loop: Loop) -> set[int]:
    """Those along which a scatter's indices change. Indices may repeat, so such points go one by one, in order."""
    return E.varying_axes(loop.place.args[1:]) if loop.place else set()


def lanes_within(length: int, limit: int) -> int:
    return min(limit, 1 << max(length, 1).bit_length() - 1)


def _rows(loop: Loop, length: int) -> int:
    """How many neighbours share their windows' loads. Along a long axis that varies, the last ones may overlap."""
    may_overlap = isinstance(length, Size) and lowest(length) >= 16 and loop.out.buffer not in loop.reads()
    return 4 if may_overlap else largest_divisor(gcd(length), 4)


def configs(step: Step, target: Target) -> list[Config]:
    if not isinstance(step, Loop) or target.is_gpu:
        return []
    loop = domain.simplify(step)
    rank = loop.out.rank
    axis = domain.contiguous_axis(loop) if loop.reduced else rank - 1
    if not loop.reduced and rank > 1 and highest(loop.shape[axis]) < 4:
        axis -= 1
    windowed = sum(bool(node.args) for node in E.loads(loop.value)) > 2
    lanes = target.vector_bytes // 4 * (2 if loop.reduced else 1)  # two vectors hide an addition's latency
    lanes = 1 if axis in _indexed_axes(loop) else lanes
    shares_loads = windowed and not loop.reduced and axis > 0 and len(E.walk(loop.value)) < 400
    rows = _rows(loop, loop.shape[axis - 1]) if shares_loads else 1
    return [{"axis": axis, "lanes": lanes_within(hint(loop.shape[axis]), lanes), "rows": rows}]


class Nest:
    """Where an axis is no multiple of the lanes, its last vector overlaps the one before."""

    def __init__(self, op: Loop | Loops, config: Config) -> None:
        loop = op.inner_loops()[0]
        self.code, self.loop = Code(op), loop
        self.axis, self.lanes = config["axis"], config["lanes"]
        self.emitter = CpuEmitter(self.code)
        self.shape = (1,) * loop.out.rank
        if config["rows"] > 1:
            self.shape = put(self.shape, self.axis - 1, config["rows"])
        self.kept = loop.out.rank - len(loop.reduced)
        self.results: dict[Expr, list[Tir]] = {}

    @property
    def vectors(self) -> int:
        return ceil_div(self.loop.shape[self.axis], self.lanes)

    def widths(self) -> Iterator[None]:
        """Sets the lanes for each copy of the nest. An axis that may be shorter than a vector needs a narrower copy."""
        length, lanes = self.loop.shape[self.axis], self.lanes
        fits = lowest(length) >= lanes or length % lanes == 0 or convert(length, "int64") >= lanes
        for width in self.code.either(fits, lanes, lanes_within(lowest(length), lanes)):
            self.lanes, self.results = width, {}
            yield

    def _start(self, tile: Tir, axis: int, length: int) -> Tir:
        last = self.loop.shape[axis] - length
        return self.code.let(minimum(tile * length, last) if last % length else tile * length)

    @contextmanager
    def rows(self, parallel: bool) -> Iterator[list[Tir]]:
        """Positions along the axes that are kept."""
        code, axis = self.code, self.axis
        counts = [ceil_div(self.loop.shape[d], self.shape[d]) for d in range(self.kept)]
        run = 1
        if axis < self.kept:
            counts[axis] = self.vectors if self.loop.reduced else largest(ceil_div(self.vectors, _RUN), 1)
            run = 1 if self.loop.reduced else ceil_div(self.vectors, counts[axis])
        with code.loop(math.prod(counts), "parallel" if parallel else "serial", code.index_type) as task:
            position = [self._start(at, d, self.shape[d]) for d, at in enumerate(code.unravel(task, counts))]
            if axis >= self.kept:
                yield position
                return
            first = position[axis] * run
            ragged = self.vectors != counts[axis] * run
            with code.loop(tirx.min(run, self.vectors - first) if ragged else run, dtype=code.index_type) as step:
                position[axis] = self._start(first + step, axis, self.lanes)
                yield position

    @contextmanager
    def sweep(self, row: list[Tir]) -> Iterator[tuple[Tile, Tir]]:
        """Tiles along the reduced axes, each with the number of its leading lanes that were seen before."""
        counts = [self.vectors if d == self.axis else self.loop.shape[d] for d in self.loop.reduced]
        starts = [d for d, count in enumerate(counts) if not d or isinstance(count, Size)]  # it would take a division
        with ExitStack() as loops:
            position, repeated = list(row), 0
            for part in (counts[a:b] for a, b in itertools.pairwise([*starts, None])):
                step = loops.enter_context(self.code.loop(math.prod(part), dtype=self.code.index_type))
                position += self.code.unravel(step, part)
            if self.axis >= self.kept:
                vector = position[self.axis]
                position[self.axis] = self._start(vector, self.axis, self.lanes)
                if self.loop.shape[self.axis] % self.lanes:
                    repeated = vector * self.lanes - position[self.axis]
            yield Tile(position, self.shape, dict(self.results), self.axis, self.lanes), repeated

    def reduce(self, node: Expr, row: list[Tir]) -> None:
        code, lanes, across = self.code, self.lanes, self.axis >= self.kept
        terms = math.prod(self.loop.shape[self.kept :]) // (lanes if across else 1)
        long_sum = node.op == "sum" and node.dtype == "float32" and highest(terms) > _FLOAT32_TERMS
        held = vector_type("float64" if long_sum else "uint8" if node.dtype == "bool" else node.dtype, lanes)
        combiner = Expr(node.op, "uint8") if node.dtype == "bool" else node
        nothing = widen(identity(node), lanes)
        running = code.filled(1, convert(nothing, held), held)
        with self.sweep(row) as (tile, repeated):
            value = widen(self.emitter.values(node.args[0], tile)[0], lanes)
            if not isinstance(repeated, int):
                fresh = tirx.LE(widen(convert(repeated, "int32"), lanes), tirx.Ramp(0, 1, lanes))
                value = tirx.Select(fresh, value, nothing)
            code.store(running, 0, self.emitter.combine(combiner, code.let(running[0]), code.let(convert(value, held))))
        parts = [code.let(running[0])]
        if across:
            parts = [code.let(lane(parts[0], n)) for n in range(lanes)]
            while len(parts) > 1:
                parts = [self.emitter.combine(combiner, a, b) for a, b in zip(parts[::2], parts[1::2], strict=True)]
        self.results[node] = [code.let(convert(parts[0], vector_type(node.dtype, lanes_of(parts[0]))))]


def peak(work: int) -> int:
    """Threads that are not needed cost less than missing ones, so a wide range is judged near its top."""
    return max(hint(work), highest(work) // 4)


def is_worth_threads(loop: Loop, values: list[Expr]) -> bool:
    return peak(loop.out.numel * len(E.walk(values))) >= PARALLEL_WORK


def generate(op: Loop | Loops, config: Config, target: Target) -> Code:
    nest, values = Nest(op, config), [expand_math(loop.value) for loop in op.inner_loops()]
    parallel = is_worth_threads(nest.loop, values) and not _indexed_axes(nest.loop)

    def evaluate(tile: Tile) -> None:
        """At each point all the loops load before any stores."""
        for loop, results in zip(op.inner_loops(), [nest.emitter.values(v, tile) for v in values], strict=True):
            nest.emitter.store(loop.out, tile, results)

    for _ in nest.widths():
        with nest.rows(parallel=parallel) as row:
            for node in E.reductions(values):
                nest.reduce(node, row)
            if stores_rows(nest.loop):
                with nest.sweep(row) as (tile, _):
                    evaluate(tile)
            else:
                lanes = nest.lanes if nest.axis < nest.kept else 1
                evaluate(Tile(row + [0] * len(nest.loop.reduced), nest.shape, nest.results, nest.axis, lanes))
    return nest.code


def _without_overlap(name: str, loops: Sequence[Loop], config: Config) -> list[Step]:
    """Whole vectors, then the rest one by one. In place, overlapping vectors would change some elements twice."""
    axis = config["axis"]
    whole = loops[0].shape[axis] - (rest := loops[0].shape[axis] % config["lanes"])
    return [
        Launch(name, generate, Loops(tuple(domain.narrow(loop, axis, start, length) for loop in loops)), how)
        for start, length, how in ((0, whole, config), (whole, rest, config | {"lanes": 1}))
        if length
    ]


def expand(step: Step, config: Config, target: Target) -> list[Step]:
    if siblings := pattern_of(step, Siblings):
        return _without_overlap("cpu_siblings", siblings.loops, config)
    loop, axis = domain.simplify(step.inner_loops()[0]), config["axis"]
    if loop.shape[axis] % config["lanes"] and axis not in loop.reduced and loop.out.buffer in loop.reads():
        return _without_overlap("cpu_loop", [loop], config)
    return [Launch("cpu_loop", generate, loop, config)]


def _sibling_configs(step: Step, target: Target) -> list[Config]:
    """For element-wise loops that share one pass, such as an optimizer's update of a weight and its moments."""
    siblings = pattern_of(step, Siblings)
    if target.is_gpu or not siblings or any(loop.reduced for loop in siblings.loops):
        return []
    return [{"axis": 1, "lanes": target.vector_bytes // 4, "rows": 1}]


FAMILY = Family("cpu_loop", configs, expand, quick=1)
SIBLINGS = Family("cpu_siblings", _sibling_configs, expand, quick=1)
