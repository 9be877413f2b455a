"""Element-wise, pooling and layout kernels on the GPU. Each thread computes a small tile of points."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace

from ...ir import domain
from ...ir import expr as E
from ...ir.size import Size, gcd, hint
from ...ir.steps import SCATTERS, Launch, Loop, Step
from ...ir.target import Target
from ...ir.view import ALIGNMENT, Shape, View, ceil_div, put
from ..codegen.code import GpuCode, Tir, convert
from ..codegen.emitter import Tile
from ..codegen.gpu_emitter import GpuEmitter
from ..cuda.fast_math import with_fast_bytes
from ..cuda.locality import block_for
from ..family import Config, Family, distinct, largest_divisor

_MAX_WORK = 8000  # expression nodes in one thread; more only slows the build and spills registers


def _large_operands(loop: Loop, axis: int) -> tuple[list[View], int]:
    """Those that are contiguous along `axis`, and how many points make a 16-byte access to the narrowest."""
    views = [loop.out, *(node.attr for node in E.loads(loop.value))]
    views = [view for view in views if view.strides[axis] == 1 and hint(view.distinct) * 8 >= hint(loop.out.distinct)]
    return views, min(8, ALIGNMENT // min((view.itemsize for view in views), default=ALIGNMENT))


def vector_width(loop: Loop, axis: int) -> int:
    """The points along `axis` that are best accessed together. They divide it."""
    return gcd(loop.shape[axis], _large_operands(loop, axis)[1])


def aligned_width(loop: Loop, axis: int) -> int:
    """The same, but it leaves a remainder of an axis that varies, if the rows are aligned whatever their length."""
    views, widest = _large_operands(loop, axis)
    starts = (n for view in views for n in (view.offset, *put(view.strides, axis, 0)))
    return max(vector_width(loop, axis), gcd(widest, *starts) if isinstance(loop.shape[axis], Size) else 1)


def _tile_length(size: int, limit: int) -> int:
    """It divides a fixed size. A size that varies may leave a remainder."""
    divisor = largest_divisor(gcd(size), limit)
    return limit if isinstance(size, Size) and divisor * 2 <= limit <= hint(size) // 4 else divisor


def _is_at_most(size: int, limit: int) -> bool:
    return isinstance(size, int) and size <= limit


def _transposing(loop: Loop, source_axis: int) -> list[Config]:
    """Lanes run along the source's rows, or `abreast` side by side along the output's, to fill its sectors."""
    last, length = loop.out.rank - 1, loop.shape[source_axis]
    vector = vector_width(loop, last)
    sector = gcd(loop.shape[last], min(16, 32 // loop.out.itemsize))

    def config(across: int, along: int, lane_axis: int, abreast: int = 1) -> Config:
        across = loop.shape[last] if _is_at_most(loop.shape[last], 8) else across
        tile = put(put((1,) * loop.out.rank, last, across), source_axis, along)
        count = loop.shape[last] // across
        abreast = abreast if isinstance(count, Size) and hint(count) >= 4 * abreast else gcd(abreast, count)
        return {"tile": list(tile), "lane_axis": lane_axis} | ({"abreast": abreast} if abreast > 1 else {})

    if _is_at_most(length, 9):
        return [config(vector, length, last), config(sector, 1, source_axis)]
    along, store = min(vector_width(loop, source_axis), 4), gcd(sector, ALIGNMENT // loop.out.itemsize)
    filters = [config(9, along, source_axis), config(9, 1, source_axis)]  # a thread writes whole 3x3 filters
    scalars = _tile_length(length, 8) if isinstance(length, Size) else gcd(length, 8)
    whole_sectors = config(1, scalars, last)  # for rows that allow no vector stores
    return [
        *([whole_sectors] if store == 1 and hint(loop.shape[last]) > 9 else ()),
        *(filters if loop.shape[last] == 9 else ()),
        config(store, along, source_axis, 4),
        config(store, _tile_length(length, 7) if along == 1 else along, source_axis, 8),
        config(sector, along, source_axis),
        config(store, 1, source_axis, 8),
        config(store, 1, source_axis, 2),
    ]


def _interleaving(loop: Loop, source_axis: int) -> list[Config]:
    """A transpose into bytes whose order is shuffled within each vector. A thread stores whole vectors, or sectors."""
    first = loop.out.rank - 3
    if loop.out.itemsize != 1 or source_axis >= first - 1 or not all(_is_at_most(n, 4) for n in loop.shape[first:]):
        return []
    if math.prod(loop.shape[first:]) != ALIGNMENT:
        return []

    def config(along: int, vectors: int) -> Config:
        tile = (*[1] * (first - 1), gcd(loop.shape[first - 1], vectors), *loop.shape[first:])
        return {"tile": list(put(tile, source_axis, gcd(loop.shape[source_axis], along))), "lane_axis": source_axis}

    return [config(2, 2), config(4, 2), config(4, 1)]


def _streaming(loop: Loop, target: Target) -> list[Config]:
    rank = loop.out.rank
    width = aligned_width(loop, rank - 1)
    base = put((1,) * rank, rank - 1, width)
    loads = E.loads(loop.value)
    windowed = sum(bool(node.args) for node in loads) > 2
    threads = hint(loop.out.numel) // width
    tiles = [base]
    if threads < target.cores * 512:  # latency matters more than width
        narrower = (2, 4) if threads < target.cores * 256 else (4, 2)
        tiles[:0] = [put(base, rank - 1, math.gcd(width, n)) for n in narrower if windowed]
    elif rank > 1 and (windowed or any(node.attr.strides[rank - 2] == 0 for node in loads)):
        rows = put(base, rank - 2, _tile_length(loop.shape[rank - 2], 4))  # neighbours share loads
        tiles.insert(0, rows)
        if windowed and rank > 2:
            narrow = put(base, rank - 1, math.gcd(width, 4))
            tiles.append(put(narrow, rank - 2, _tile_length(loop.shape[rank - 2], 8)))
            tiles.append(put(put(narrow, rank - 2, rows[rank - 2]), rank - 3, _tile_length(loop.shape[rank - 3], 2)))
    if SCATTERS.get(loop.value.op) and (loop.value.op, loop.out.dtype) != ("add_at", "float32"):
        tiles.insert(0, (1,) * rank)  # these atomics take no vectors, but those of neighbouring lanes travel together
    return [{"tile": list(tile), "lane_axis": rank - 1} for tile in tiles]


def configs(step: Step, target: Target) -> list[Config]:
    if not isinstance(step, Loop) or not target.is_gpu:
        return []
    loop = domain.simplify(step)
    if loop.reduced:
        return []
    rank, source = loop.out.rank, domain.largest_load(loop)
    is_large = source and hint(source.distinct) * 4 >= hint(loop.out.numel)
    across = [d for d in range(rank - 1) if source and source.strides[d] == 1 and is_large]
    offered = _interleaving(loop, across[-1]) or _transposing(loop, across[-1]) if across else _streaming(loop, target)
    work = len(E.walk(loop.value))
    offered = [config for config in offered if math.prod(config["tile"]) * work <= _MAX_WORK]
    return distinct(offered) or [{"tile": [1] * rank, "lane_axis": rank - 1}]


def _with_fast_sigmoids(loop: Loop) -> Loop:
    """Sigmoid and SiLU on the special-function unit, where 16-bit storage hides the last bits that this costs."""

    def rule(node: E.Expr) -> E.Expr:
        power = node.args[1].args[0] if node.op == "div" and node.args[1].op == "add" else None
        if power is None or power.op != "exp" or node.args[1].args[1] is not E.const(1, "float32"):
            return node
        return E.apply("fast_div", node.args[0], E.apply("fast_exp", *power.args) + 1)

    return replace(loop, value=E.rewrite(loop.value, rule)) if loop.out.dtype == "float16" else loop


def _tiles(code: GpuCode, sizes: Shape, coordinates: Sequence[Tir], shape: Shape) -> Iterator[Tile]:
    """Along each axis the whole tiles come first, and then each point that they leave over. Each kind has a branch."""
    if not shape:
        yield Tile([], ())
        return
    whole, rest = divmod(sizes[-1], shape[-1])
    for tile in _tiles(code, sizes[:-1], coordinates[:-1], shape[:-1]):
        for length in code.either(rest == 0 or coordinates[-1] < whole, shape[-1], 1):
            at = coordinates[-1] * length if length == shape[-1] else coordinates[-1] + whole * (shape[-1] - 1)
            yield Tile([*tile.position, code.let(at, "at")], (*tile.shape, length))


def generate(loop: Loop, config: Config, target: Target) -> GpuCode:
    shape = tuple(config["tile"])
    order = sorted(range(loop.out.rank), key=lambda axis: axis == config["lane_axis"])
    abreast, last = config.get("abreast", 1), loop.out.rank - 1
    tiles = [sum(divmod(size, length)) for size, length in zip(loop.shape, shape, strict=True)]
    counts = [ceil_div(tiles[axis], abreast if axis == last else 1) for axis in order]
    total = math.prod(counts) * abreast
    threads = 256 if hint(total) >= target.cores * 1024 else 128 if hint(total) >= target.cores * 128 else 64
    code = GpuCode(loop, ceil_div(total, threads), threads)
    emitter = GpuEmitter(code)
    block = convert(block_for(loop, code.block, code.blocks), code.index_type)
    number = code.let(block * threads + convert(code.thread, code.index_type), "number")
    code.grid_dependency_sync()
    with code.when(total % threads == 0 or number < total):
        *outer, beside = code.unravel(number, [*counts, abreast])
        coordinates = [outer[order.index(axis)] for axis in range(loop.out.rank)]
        coordinates[last] = coordinates[last] * abreast + beside
        with code.when(tiles[last] % abreast == 0 or coordinates[last] < tiles[last]):
            for tile in _tiles(code, loop.shape, coordinates, shape):
                emitter.evaluate(with_fast_bytes(_with_fast_sigmoids(loop)), tile)
    return code


def expand(loop: Loop, config: Config, target: Target) -> list[Step]:
    return [Launch("loop", generate, domain.simplify(loop), config)]


FAMILY = Family("loop", configs, expand, quick=3)
