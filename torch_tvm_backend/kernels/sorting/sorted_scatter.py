"""A sum of many rows into few on the GPU, as of a graph's edges into its nodes.

The rows are taken in the order of their destinations. A thread adds up a few neighbours in registers, and needs one
atomic addition for each run of equal indices. All threads have as many rows, however uneven the runs are.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

from tvm import tirx

from ...ir import domain
from ...ir import expr as E
from ...ir.size import highest, hint
from ...ir.steps import Launch, Loop, Step
from ...ir.target import Target
from ...ir.view import Opaque, View, allocate, ceil_div, put
from ...ops.sort import CountingSort
from ..codegen.code import GpuCode, Tir, convert, equal, minimum, select
from ..codegen.emitter import Placed, Tile, constant
from ..codegen.gpu_emitter import GpuEmitter
from ..family import TEMPLATE, Config, Family
from ..loops.gpu_loop import vector_width
from . import radix

_THREADS = 128
_LEAST_RUN, _LEAST_ROW = 2, 16  # rows for each destination, and elements in a row
_LEAST_POINTS = 2**16  # for each multiprocessor; fewer do not repay the sort's launches


@dataclass(frozen=True, eq=False)
class SortedScatter(Step):
    loop: Loop  # whose index follows its first axis alone
    destinations: View  # those indices, sorted
    rows: View  # where each one came from

    def outputs(self) -> list[View | Opaque]:
        return self.loop.outputs()

    def inner_loops(self) -> Sequence[Loop]:
        return (self.loop,)


def generate(op: SortedScatter, config: Config, target: Target) -> GpuCode:
    loop, count, last = op.loop, config["rows"], op.loop.out.rank - 1
    length, width, term = loop.shape[0], vector_width(loop, last), loop.value.args[0]
    counts = (ceil_div(length, count), *loop.shape[1:last], loop.shape[last] // width)
    code = GpuCode(op, ceil_div(math.prod(counts), _THREADS), _THREADS)
    emitter = GpuEmitter(code)
    number = code.let(convert(code.block, code.index_type) * _THREADS + convert(code.thread, code.index_type))
    code.grid_dependency_sync()
    with code.when(number < math.prod(counts)):
        if config.get("banded"):
            *outer, chunk, vector = code.unravel(number, (*counts[1:-1], counts[0], counts[-1]))
        else:
            chunk, *outer, vector = code.unravel(number, counts)
        places, column = [code.let(chunk * count + n) for n in range(count)], code.let(vector * width)
        inside = [code.let(minimum(place, convert(length - 1, code.index_type))) for place in places]
        keys, rows = ([emitter.read(view, at) for at in inside] for view in (op.destinations, op.rows))
        tiles = [Tile([row, *outer, column], put((1,) * loop.out.rank, last, width)) for row in rows]
        for node in E.loads(term):  # a row's loads depend on each other, so all rows take each step together
            for tile in tiles:
                emitter.start_load(node, tile)
        sums: list[Tir] = []
        for n, (tile, key) in enumerate(zip(tiles, keys, strict=True)):
            terms = [select(places[n] < length, each, constant(-0.0, "float32")) for each in emitter.values(term, tile)]
            if sums:
                goes_on = equal(keys[n - 1], key)
                terms = [select(goes_on, tirx.Add(total, each), each) for total, each in zip(sums, terms, strict=True)]
            sums = list(map(code.let, terms))
            with code.when(n == count - 1 or tirx.NE(keys[n + 1], key)):
                emitter.store(loop.out, tile, [Placed(loop.value, total, (key,)) for total in sums])
    return code


def _sort(loop: Loop) -> CountingSort:
    """Of new buffers."""
    assert loop.place is not None
    keys, destinations, rows = (allocate("int32", (1, loop.shape[0])) for _ in range(3))
    return CountingSort(keys, destinations, rows, highest(loop.place.attr.shape[-1]))


def configs(step: Step, target: Target) -> list[Config]:
    if not (target.is_gpu and isinstance(step, Loop) and step.value.op == "add_at" and step.out.dtype == "float32"):
        return []
    loop = domain.simplify(step)
    assert loop.place is not None
    (index, *others), length = loop.place.args[1:], loop.shape[0]
    if others or loop.reduced or loop.out.strides[0] or index.op != "checked" or E.varying_axes(index) != {0}:
        return []
    if hint(length) < _LEAST_RUN * hint(index.attr) or hint(loop.out.numel) < _LEAST_ROW * hint(length):
        return []
    if hint(loop.out.numel) < _LEAST_POINTS * target.cores or not 1 < highest(index.attr) < 2**30:
        return []
    offered: list[Config] = [{"rows": rows} for rows in (4, 8, 16)]
    if loop.out.rank > 2:  # one head after another, so that the rows which are gathered may stay in L2
        offered.insert(1, {"rows": 4, "banded": True})
    return offered if radix.configs(_sort(loop), target) else []


def expand(step: Loop, config: Config, target: Target) -> list[Step]:
    sort = _sort(loop := domain.simplify(step))
    assert loop.place is not None
    along_rows = domain.Mapping(loop.shape[:1], ((0, 1),), (0,) * loop.out.rank)
    keys = Loop(sort.x.select(0, 0), E.cast(domain.remap_value(loop.place.args[1], along_rows), "int32"))
    op = SortedScatter(loop, sort.values.select(0, 0), sort.indices.select(0, 0))
    sorting = radix.expand(sort, radix.configs(sort, target)[0], target)
    return [keys, *sorting, Launch("sorted_scatter", generate, op, config)]


FAMILY = Family("sorted_scatter", configs, expand, quick=3, priority=lambda step, target: TEMPLATE)
