"""Top-k of long rows on the GPU, by radix select.

A block keeps the first k keys of its tile, in the order of their positions. The same is done to what all the blocks
have kept, until a bitonic network can sort the rest.
"""

from __future__ import annotations

from dataclasses import dataclass

from tvm import tirx

from ...ir.size import highest, hint
from ...ir.steps import Launch, Step
from ...ir.target import Target
from ...ir.view import View, allocate, ceil_div
from ...ops.sort import Sort
from ..codegen.code import GpuCode, Tir, convert, every, extern, select
from ..family import FIRST, TEMPLATE, Config, Family, power_of_two_above
from ..loops.teams import COUNTING, Team
from . import gpu_sort
from .keys import Order, bits_along, keys_along, lanes_before, paired, store_bits, warp_striped
from .radix import zeroed_counters

_BINS = 256
_ITEMS = 16  # keys in a thread
_SORTED = 1024  # so many keys are sorted in less time than another selection takes
_MAX_KEPT = 2048


@dataclass(frozen=True, eq=False)
class Select(Step):
    source: View  # the values, or what an earlier selection kept
    order: Order
    is_first: bool
    out: View  # (row, tile, rank) of keys paired with their positions


def _threshold(team: Team, keys: list[Tir], bits: int, wanted: Tir) -> tuple[Tir, Tir]:
    """The last of the tile's first `wanted` keys, and how many of those equal it. It is found digit by digit."""
    code, prefix = team.code, convert(0, "uint32")
    counters = zeroed_counters(code, bits // 8 * _BINS)
    code.call("sync_block")
    for number, shift in enumerate(reversed(range(0, bits, 8))):
        histogram, found = counters + number * _BINS, code.reserve_shared(8) // 4
        for key in keys:
            digit = code.let(key >> convert(shift, "uint32") ^ prefix)
            with code.when(number == 0 or digit < convert(_BINS, "uint32")):
                code.call("shared_increment", code.shared.address("int32", histogram + convert(digit, "int32")))
        code.call("sync_block")
        count = code.let(
            select(code.thread < _BINS, code.shared.load("int32", histogram + (code.thread & _BINS - 1)), 0)
        )
        below = code.let(team.exclusive_scan(COUNTING, count)[0])
        with code.when(every(below < wanted, below + count >= wanted)):
            code.shared.store("int32", found, code.thread)
            code.shared.store("int32", found + 1, wanted - below)
        code.call("sync_block")
        prefix = code.let((prefix | code.shared.load("uint32", found)) << convert(8 if shift else 0, "uint32"))
        wanted = code.let(code.shared.load("int32", found + 1))
    return prefix, wanted


def generate(step: Select, config: Config, target: Target) -> GpuCode:
    (rows, tiles, kept), length = step.out.shape, step.source.shape[1]
    code = GpuCode(step, rows * tiles, config["threads"], min_blocks=1024 // config["threads"])
    team, items = Team(code, code.threads), min(_ITEMS, ceil_div(highest(length), code.threads))
    row, tile = code.unravel(code.block, (rows, tiles))
    positions = columns = warp_striped(code, tile * (code.threads * items), items)
    code.grid_dependency_sync()
    if step.is_first:
        keys = keys_along(code, step.order, step.source, row, columns)
    else:
        pairs = zip(columns, bits_along(code, step.source, row, columns), strict=True)
        padding = paired(step.order.last, 2**31 - 1)
        positions = [code.let(select(column < length, pair, padding)) for column, pair in pairs]
        keys = [code.let(convert(pair >> convert(32, "uint64"), "uint32")) for pair in positions]
    last, ties = _threshold(team, keys, step.order.bits, kept)
    # One prefix sum counts the smaller keys in its low half, and the equal ones in its high half.
    own = sum(select(key < last, 1, select(tirx.EQ(key, last), 2**16, 0)) for key in keys)
    before = code.let(extern("int32", "warp_uniform", team.exclusive_scan(COUNTING, code.let(own))[0]))
    counts = [code.let(before & 2**16 - 1), code.let(before >> 16)]
    for key, position in zip(keys, positions, strict=True):
        votes = [code.let(extern("uint32", "ballot", vote)) for vote in (key < last, tirx.EQ(key, last))]
        with code.when(key <= last):
            smaller, equal = (code.let(n + lanes_before(code, lanes)) for n, lanes in zip(counts, votes, strict=True))
            with code.when(tirx.Or(key < last, equal < ties)):
                store_bits(code, step.out, paired(key, position), row, tile, smaller + tirx.min(equal, ties))
        counts = [code.let(n + extern("int32", "__popc", lanes)) for n, lanes in zip(counts, votes, strict=True)]
    return code


def configs(step: Step, target: Target) -> list[Config]:
    if not isinstance(step, Sort) or not target.is_gpu or step.x.dtype == "int64":
        return []
    length, kept = highest(step.x.shape[1]), highest(step.values.shape[1])
    if kept > _MAX_KEPT or not max(_SORTED, 2 * kept) < length < 2**30:
        return []
    threads = (512, 256, 1024) if hint(step.x.shape[1]) > 256 * _ITEMS else (256, 512)
    return [{"threads": each} for each in threads if each * _ITEMS >= 4 * kept]


def expand(sort: Sort, config: Config, target: Target) -> list[Step]:
    source, kept, steps = sort.x, highest(sort.values.shape[1]), list[Step]()
    while (length := highest(source.shape[1])) > max(_SORTED, power_of_two_above(kept)):
        out = allocate("int64", (source.shape[0], ceil_div(length, config["threads"] * _ITEMS), kept))
        step = Select(source, Order(sort.x.dtype, sort.descending), not steps, out)
        steps.append(Launch("select", generate, step, config))
        source = View(out.buffer, (out.shape[0], out.shape[1] * kept), (out.strides[0], 1))
    chunk = {"chunk": max(64, power_of_two_above(length))}
    return [*steps, Launch("sort", gpu_sort.generate_chunks, gpu_sort.SortPairs(source, sort), chunk)]


def priority(step: Sort, target: Target) -> float:
    return FIRST if hint(step.x.shape[1]) > 4 * _SORTED else TEMPLATE + 0.5


FAMILY = Family("select", configs, expand, quick=3, priority=priority)
