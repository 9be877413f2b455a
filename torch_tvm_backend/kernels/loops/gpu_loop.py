"""Element-wise, pooling and layout kernels on the GPU. Each thread computes a small tile of points."""

from __future__ import annotations

import math

from ...ir import domain
from ...ir import expr as E
from ...ir.steps import Launch, Loop, Step
from ...ir.target import Target
from ...ir.view import ALIGNMENT, ceil_div, put
from ..codegen.code import GpuCode, convert
from ..codegen.emitter import Tile
from ..codegen.gpu_emitter import GpuEmitter, with_fast_logistics
from ..cuda.fast_math import with_fast_bytes
from ..family import Config, Family, distinct, largest_divisor

_MAX_WORK = 8000  # expression nodes in one thread; more only slows the build and spills registers


def vector_width(loop: Loop, axis: int) -> int:
    """How many points along `axis` make a 16-byte access to the narrowest large operand."""
    views = [loop.out, *(node.attr for node in E.loads(loop.value))]
    sizes = [view.itemsize for view in views if view.strides[axis] == 1 and view.distinct * 8 >= loop.out.distinct]
    return math.gcd(loop.shape[axis], min(8, ALIGNMENT // min(sizes, default=ALIGNMENT)))


def _transposing(loop: Loop, source_axis: int) -> list[Config]:
    """Lanes run along the source's rows, or `abreast` side by side along the output's, to fill its sectors."""
    last, length = loop.out.rank - 1, loop.shape[source_axis]
    vector = vector_width(loop, last)
    sector = math.gcd(loop.shape[last], min(16, 32 // loop.out.itemsize))

    def config(across: int, along: int, lane_axis: int, abreast: int = 1) -> Config:
        across = loop.shape[last] if loop.shape[last] <= 8 else across
        tile = put(put((1,) * loop.out.rank, last, across), source_axis, along)
        abreast = math.gcd(abreast, loop.shape[last] // across)
        return {"tile": list(tile), "lane_axis": lane_axis} | ({"abreast": abreast} if abreast > 1 else {})

    if length <= 9:
        return [config(vector, length, last), config(sector, 1, source_axis)]
    along, store = min(vector_width(loop, source_axis), 4), math.gcd(sector, ALIGNMENT // loop.out.itemsize)
    filters = [config(9, along, source_axis), config(9, 1, source_axis)]  # a thread writes whole 3x3 filters
    whole_sectors = config(1, math.gcd(length, 8), last)  # for rows that allow no vector stores
    return [
        *([whole_sectors] if store == 1 and loop.shape[last] > 9 else ()),
        *(filters if loop.shape[last] == 9 else ()),
        config(store, along, source_axis, 4),
        config(store, largest_divisor(length, 7) if along == 1 else along, source_axis, 8),
        config(sector, along, source_axis),
        config(store, 1, source_axis, 8),
        config(store, 1, source_axis, 2),
    ]


def _streaming(loop: Loop, target: Target) -> list[Config]:
    rank = loop.out.rank
    width = vector_width(loop, rank - 1)
    base = put((1,) * rank, rank - 1, width)
    loads = E.loads(loop.value)
    windowed = sum(bool(node.args) for node in loads) > 2
    threads = loop.out.numel // width
    tiles = [base]
    if threads < target.cores * 512:  # latency matters more than width
        narrower = (2, 4) if threads < target.cores * 256 else (4, 2)
        tiles[:0] = [put(base, rank - 1, math.gcd(width, n)) for n in narrower if windowed]
    elif rank > 1 and (windowed or any(node.attr.strides[rank - 2] == 0 for node in loads)):
        rows = put(base, rank - 2, largest_divisor(loop.shape[rank - 2], 4))  # neighbours share loads
        tiles.insert(0, rows)
        if windowed and rank > 2:
            narrow = put(base, rank - 1, math.gcd(width, 4))
            tiles.append(put(narrow, rank - 2, largest_divisor(loop.shape[rank - 2], 8)))
            tiles.append(put(put(narrow, rank - 2, rows[rank - 2]), rank - 3, largest_divisor(loop.shape[rank - 3], 2)))
    return [{"tile": list(tile), "lane_axis": rank - 1} for tile in tiles]


def configs(step: Step, target: Target) -> list[Config]:
    if not isinstance(step, Loop) or not target.is_gpu:
        return []
    loop = domain.simplify(step)
    if loop.reduced:
        return []
    rank, source = loop.out.rank, domain.largest_load(loop)
    across = [d for d in range(rank - 1) if source and source.strides[d] == 1 and source.distinct * 4 >= loop.out.numel]
    offered = _transposing(loop, across[-1]) if across else _streaming(loop, target)
    work = len(E.walk(loop.value))
    offered = [config for config in offered if math.prod(config["tile"]) * work <= _MAX_WORK]
    return distinct(offered) or [{"tile": [1] * rank, "lane_axis": rank - 1}]


def generate(loop: Loop, config: Config, target: Target) -> GpuCode:
    shape = tuple(config["tile"])
    order = sorted(range(loop.out.rank), key=lambda axis: axis == config["lane_axis"])
    abreast, last = config.get("abreast", 1), loop.out.rank - 1
    counts = [loop.shape[axis] // shape[axis] // (abreast if axis == last else 1) for axis in order]
    total = math.prod(counts) * abreast
    threads = 256 if total >= target.cores * 1024 else 128 if total >= target.cores * 128 else 64
    code = GpuCode(loop, ceil_div(total, threads), threads)
    emitter = GpuEmitter(code)
    number = code.let(convert(code.block, code.index_type) * threads + convert(code.thread, code.index_type), "number")
    code.grid_dependency_sync()
    with code.when(total % threads == 0 or number < total):
        *outer, beside = code.unravel(number, [*counts, abreast])
        coordinates = dict(zip(order, outer, strict=True))
        coordinates[last] = coordinates[last] * abreast + beside
        tile = Tile([code.let(coordinates[axis] * size, "at") for axis, size in enumerate(shape)], shape)
        emitter.store(loop.out, tile, emitter.values(with_fast_bytes(with_fast_logistics(loop)).value, tile))
    return code


def expand(loop: Loop, config: Config, target: Target) -> list[Step]:
    return [Launch("loop", generate, domain.simplify(loop), config)]


FAMILY = Family("loop", configs, expand, quick=3, any_size=True)
