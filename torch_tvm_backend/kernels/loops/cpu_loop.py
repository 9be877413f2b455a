"""Element-wise, pooling, layout and reduction kernels on the CPU: vectors along one axis, threads over the rest."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from tvm import tirx

from ...ir import domain
from ...ir import expr as E
from ...ir.expr import Expr
from ...ir.size import Size, gcd, highest, hint, largest, lowest
from ...ir.steps import Launch, Loop, Step
from ...ir.target import Target
from ...ir.view import ceil_div, put
from ..codegen.code import Code, Tir, convert, lane, minimum, vector_type
from ..codegen.cpu_emitter import CpuEmitter
from ..codegen.cpu_math import expand_math
from ..codegen.emitter import Tile, identity, lanes_of, widen
from ..family import Config, Family, largest_divisor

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

    def __init__(self, loop: Loop, config: Config, op: Step | None = None) -> None:
        """`op` is the whole step, where the loop is only a part of it."""
        self.code, self.loop = Code(op or loop), loop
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
        nothing, running = widen(identity(node), lanes), code.registers(held, 1)
        code.store(running, 0, convert(nothing, held))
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


def generate(loop: Loop, config: Config, target: Target) -> Code:
    value, nest = expand_math(loop.value), Nest(loop, config)
    parallel = is_worth_threads(loop, [value]) and not _indexed_axes(loop)
    for _ in nest.widths():
        with nest.rows(parallel=parallel) as row:
            for node in E.walk(value):
                if node.op in E.REDUCTIONS:
                    nest.reduce(node, row)
            if any(loop.out.strides[d] for d in loop.reduced):
                with nest.sweep(row) as (tile, _):
                    nest.emitter.store(loop.out, tile, nest.emitter.values(value, tile))
            else:
                lanes = nest.lanes if nest.axis < nest.kept else 1
                tile = Tile(row + [0] * len(loop.reduced), nest.shape, nest.results, nest.axis, lanes)
                nest.emitter.store(loop.out, tile, nest.emitter.values(value, tile))
    return nest.code


def expand(loop: Loop, config: Config, target: Target) -> list[Step]:
    loop, axis = domain.simplify(loop), config["axis"]
    rest = loop.shape[axis] % config["lanes"]
    if not rest or axis in loop.reduced or loop.out.buffer not in loop.reads():
        return [Launch("cpu_loop", generate, loop, config)]
    # In place, a last vector that overlaps the one before would change those elements twice.
    vectors = domain.narrow(loop, axis, 0, loop.shape[axis] - rest)
    remainder = domain.narrow(loop, axis, vectors.shape[axis], rest)
    return [
        Launch("cpu_loop", generate, vectors, config),
        Launch("cpu_loop", generate, remainder, config | {"lanes": 1}),
    ]


FAMILY = Family("cpu_loop", configs, expand, quick=1, any_size=True)
