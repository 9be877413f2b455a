"""Stable sort and top-k of rows of moderate length on the GPU.

A value and its position make one 64-bit key, so no two keys tie. Blocks sort chunks of a row with a bitonic network.
If there are several, a second kernel finds each key's final place by a binary search of every chunk.
"""

from __future__ import annotations

from dataclasses import dataclass

from tvm import tirx

from ...ir.size import highest
from ...ir.steps import Launch, Step
from ...ir.target import Target
from ...ir.view import Opaque, View, allocate, ceil_div
from ...ops.sort import Sort
from ..codegen.code import GpuCode, Tir, convert, div, mod, select
from ..codegen.gpu_emitter import GpuEmitter
from ..family import TEMPLATE, Config, Family, distinct, power_of_two_above
from .keys import Order, bits_along, paired

_MAX_CHUNKS = 64
_LAST = 2**64 - 1


@dataclass(frozen=True, eq=False)
class SortChunks(Step):
    x: View
    keys: View  # (row, chunk, key)
    descending: bool

    def outputs(self) -> list[View | Opaque]:
        return [self.keys]


@dataclass(frozen=True, eq=False)
class MergeChunks(Step):
    keys: View
    sort: Sort

    def outputs(self) -> list[View | Opaque]:
        return self.sort.outputs()


@dataclass(frozen=True, eq=False)
class SortPairs(Step):
    """Ends a sort whose results are all among these keys, which are paired with their positions."""

    x: View
    sort: Sort

    def outputs(self) -> list[View | Opaque]:
        return self.sort.outputs()


def _pairs(code: GpuCode, step: Sort | SortChunks | SortPairs, row: Tir, columns: list[Tir]) -> list[Tir]:
    if isinstance(step, SortPairs):
        pairs = bits_along(code, step.x, row, columns)
    else:
        order = Order(step.x.dtype, step.descending)
        stored = zip(bits_along(code, step.x, row, columns), columns, strict=True)
        pairs = [paired(order.key(code, each), column) for each, column in stored]
    return [select(at < step.x.shape[1], pair, _LAST) for at, pair in zip(columns, pairs, strict=True)]


def _write(code: GpuCode, sort: Sort, row: Tir, rank: Tir, key: Tir) -> None:
    with code.when(rank < sort.values.shape[1]):
        emitter, source = GpuEmitter(code), code.let(convert(convert(key, "uint32"), "int64"))
        emitter.write(sort.values, emitter.read(sort.x, row, source), row, rank)
        emitter.write(sort.indices, source, row, rank)


def generate_chunks(step: Sort | SortChunks | SortPairs, config: Config, target: Target) -> GpuCode:
    size, (rows, length) = config["chunk"], step.x.shape
    chunks = ceil_div(highest(length), size)
    code = GpuCode(step, rows * chunks, size // 2)
    code.reserve_shared(size * 8)
    row, chunk = code.unravel(code.block, (rows, chunks))
    mine = [code.thread, code.let(code.thread + size // 2)]
    code.grid_dependency_sync()
    for slot, key in zip(mine, _pairs(code, step, row, [code.let(chunk * size + slot) for slot in mine]), strict=True):
        code.shared.store("uint64", slot, key)
    previous = size
    for run in (2**level for level in range(1, size.bit_length())):
        for distance in (run >> level for level in range(1, run.bit_length())):
            code.call("sync_block" if max(distance, previous) > 32 else "sync_warp")
            low = code.let(div(code.thread, distance) * (2 * distance) + mod(code.thread, distance))
            a, b = (code.let(code.shared.load("uint64", slot)) for slot in (low, low + distance))
            with code.when(tirx.EQ(b < a, tirx.EQ(low & run, 0))):
                code.shared.store("uint64", low, b)
                code.shared.store("uint64", low + distance, a)
            previous = distance
    code.call("sync_block")
    for slot in mine:
        key = code.let(code.shared.load("uint64", slot))
        if not isinstance(step, SortChunks):
            _write(code, step if isinstance(step, Sort) else step.sort, row, slot, key)
        else:
            code.memory[step.keys.buffer].store("uint64", convert(code.block, code.index_type) * size + slot, key)
    return code


def generate_merge(step: MergeChunks, config: Config, target: Target) -> GpuCode:
    _, chunks, size = step.keys.shape
    code = GpuCode(step, step.keys.numel // 128, 128)
    keys = code.memory[step.keys.buffer]
    number = code.let(convert(code.block, code.index_type) * 128 + code.thread)
    row = code.let(div(number, chunks * size))
    code.grid_dependency_sync()
    key, below = code.let(keys.load("uint64", number)), code.filled(chunks, 0, "int32")
    with code.loop(size.bit_length()) as level:
        leap = code.let(tirx.max(convert(size // 2, "int32") >> level, 1))
        with code.loop(chunks, "unrolled") as chunk:  # the searches advance together, which overlaps their loads
            probe = keys.load("uint64", (row * chunks + chunk) * size + below[chunk] + (leap - 1))
            code.store(below, chunk, below[chunk] + select(probe < key, leap, 0))
    with code.when(key < convert(_LAST, "uint64")):
        _write(code, step.sort, row, code.let(sum(below[chunk] for chunk in range(chunks))), key)
    return code


def configs(step: Step, target: Target) -> list[Config]:
    if not isinstance(step, Sort) or not target.is_gpu or step.x.dtype == "int64":
        return []
    length = highest(step.x.shape[1])
    sizes = [max(64, min(size, power_of_two_above(length))) for size in (2048, 1024)]
    return distinct([{"chunk": size} for size in sizes if length <= size * _MAX_CHUNKS])


def expand(sort: Sort, config: Config, target: Target) -> list[Step]:
    rows, length = sort.x.shape[0], highest(sort.x.shape[1])
    if length <= config["chunk"]:
        return [Launch("sort", generate_chunks, sort, config)]
    keys = allocate("int64", (rows, ceil_div(length, config["chunk"]), config["chunk"]))
    return [
        Launch("sort_chunks", generate_chunks, SortChunks(sort.x, keys, sort.descending), config),
        Launch("sort_merge", generate_merge, MergeChunks(keys, sort), config),
    ]


FAMILY = Family("sort", configs, expand, quick=2, priority=lambda step, target: TEMPLATE)
