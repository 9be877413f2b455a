"""A stable radix sort on the GPU, least significant digit first, for rows of any length. A block takes a tile of a row.

Each pass moves the keys by one digit. To place its tile, a block needs the counts of that digit in all the row's tiles.
A kernel before it finds them, or in a short row each block counts for itself. A counting sort is one or a few passes.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace

from ...ir import expr as E
from ...ir.size import highest, hint
from ...ir.steps import Launch, Loop, Node, Step
from ...ir.target import Target
from ...ir.view import Opaque, View, allocate, ceil_div
from ...ops.scan import Scan, prefix_sum
from ...ops.sort import CountingSort, Sort
from ..codegen.code import GpuCode, Tir, convert, equal, every, extern, select, type_of
from ..codegen.emitter import Tile
from ..family import FIRST, TEMPLATE, VENDOR, Config, Family
from ..loops import scan
from ..loops.teams import COUNTING, Team
from .keys import Order, bits_along, bits_at, keys_along, lanes_before, store_bits, warp_striped

_DIGIT_BITS = 8
_MAX_SUMMED_TILES = 64  # beyond them, a prefix sum over the tiles' counts is a step of its own
_MAX_RECOUNTED = 2**16  # keys in a row
_RECOUNT_LOADS = 16  # that a thread has in flight
_MAX_HELD = 128  # bytes of keys and positions in a thread's registers
_SHORT = 2**13  # up to this length the bitonic network is ahead


@dataclass(frozen=True, eq=False)
class Digit(Node):
    source: View  # the values in the first pass, and then their keys
    order: Order
    shift: int
    bits: int

    def keys(self, code: GpuCode, row: Tir, columns: list[Tir]) -> list[Tir]:
        return keys_along(code, self.order, self.source, row, columns, encoded=self.shift > 0)

    def of(self, code: GpuCode, key: Tir) -> Tir:
        return code.let(convert(key >> convert(self.shift, self.order.key_type), "int32") & 2**self.bits - 1)


@dataclass(frozen=True, eq=False)
class CountDigits(Step):
    digit: Digit
    out: View  # (row, tile, digit)


@dataclass(frozen=True, eq=False)
class MoveByDigit(Step):
    digit: Digit
    positions: View | None  # where the keys were before the first pass
    counts: View | None  # (row, tile, digit)
    cumulative: bool  # whether the counts are prefix sums over the tiles
    keys: View
    indices: View
    x: View | None = None  # in the last pass, which stores values in place of keys
    ranks: View | None = None
    ends: View | None = None

    def outputs(self) -> list[View | Opaque]:
        return [view for view in (self.keys, self.indices, self.ranks, self.ends) if view]


def _start(step: CountDigits | MoveByDigit, config: Config) -> tuple[GpuCode, Tir, Tir, int]:
    """With the block's row, its tile's number, and the keys in a tile."""
    (rows, length), size = step.digit.source.shape, config["threads"] * config["items"]
    tiles = ceil_div(highest(length), size)
    code = GpuCode(step, rows * tiles, config["threads"], min_blocks=1024 // config["threads"])
    row, tile = code.unravel(code.block, (rows, tiles))
    return code, row, tile, size


def zeroed_counters(code: GpuCode, count: int) -> int:
    """Where they start in shared memory, in words. A barrier must follow."""
    start = code.reserve_shared(count * 4) // 4
    with code.strided(count, code.thread, code.threads) as number:
        code.shared.store("int32", start + number, 0)
    return start


def _count(code: GpuCode, digit: Digit, row: Tir, start: Tir, items: int, counters: Callable[[Tir], Tir]) -> None:
    """Counts so many keys in each thread. `counters` says where the histogram for a column starts."""
    columns = [code.let(start + item * code.threads + code.thread) for item in range(items)]
    for column, key in zip(columns, digit.keys(code, row, columns), strict=True):
        with code.when(column < digit.source.shape[1]):
            code.call("shared_increment", code.shared.address("int32", counters(column) + digit.of(code, key)))


def generate_counts(step: CountDigits, config: Config, target: Target) -> GpuCode:
    code, row, tile, size = _start(step, config)
    counters = zeroed_counters(code, bins := 2**step.digit.bits)
    code.call("sync_block")
    code.grid_dependency_sync()
    _count(code, step.digit, row, tile * size, config["items"], lambda column: counters)
    code.call("sync_block")
    with code.when(code.thread < bins):
        store_bits(code, step.out, code.shared.load("int32", counters + code.thread), row, tile, code.thread)
    return code


def _opaque(value: Tir) -> Tir:
    return value if isinstance(value, int) or type_of(value) == "uint64" else extern(type_of(value), "opaque", value)


class _Pass:
    """Thread d keeps the books of digit d."""

    def __init__(self, step: MoveByDigit, config: Config) -> None:
        self.code, self.row, self.tile, self.size = _start(step, config)
        code, self.step, self.digit, self.items = self.code, step, step.digit, config["items"]
        self.bins, self.length, self.warps = 2**step.digit.bits, step.digit.source.shape[1], code.threads // 32
        self.start, self.own_digit = code.let(self.tile * self.size), code.let(code.thread & self.bins - 1)
        self.has_digit = code.threads == self.bins or code.let(code.thread < self.bins)
        self.counters = zeroed_counters(code, (self.warps + 2) * self.bins)  # each warp's, then two for a recount
        self.shifts = code.reserve_shared(self.bins * 4) // 4  # from a key's slot in the tile to its place in the row
        code.call("sync_block")

    def _counter(self, warp: Tir, digit: Tir) -> Tir:
        return self.counters + warp * self.bins + digit

    def _recount(self) -> tuple[Tir, Tir]:
        code, items = self.code, min(_RECOUNT_LOADS, ceil_div(highest(self.length), self.code.threads))
        before, rest = (self._counter(self.warps + n, 0) for n in range(2))
        with code.loop(ceil_div(self.length, items * code.threads)) as turn:
            start = turn * (items * code.threads)
            _count(code, self.digit, self.row, start, items, lambda at: select(at < self.start, before, rest))
        code.call("sync_block")
        earlier = code.let(code.shared.load("int32", before + self.own_digit))
        return earlier, code.let(earlier + code.shared.load("int32", rest + self.own_digit))

    def _row_counts(self) -> tuple[Tir, Tir]:
        """Of this thread's digit: in the tiles before this one, and in all."""
        code, counts = self.code, self.step.counts
        if counts is None:
            return self._recount()

        def count(tile: Tir) -> Tir:
            return code.let(convert(bits_at(code, counts, self.row, tile, self.own_digit), "int32"))

        tiles = counts.shape[1]
        if self.step.cumulative:
            return code.let(select(self.tile > 0, count(select(self.tile > 0, self.tile - 1, 0)), 0)), count(tiles - 1)
        sums = code.filled(2, 0, "int32")
        with code.when(self.has_digit), code.loop(tiles, "unrolled") as tile:
            found = count(tile)
            code.store(sums, 0, sums[0] + select(convert(tile, "int32") < self.tile, found, 0))
            code.store(sums, 1, sums[1] + found)
        return code.let(sums[0]), code.let(sums[1])

    def _rank_in_warp(self, key: Tir) -> Tir:
        """How many keys with the same digit the warp has before this one."""
        code, digit = self.code, self.digit.of(self.code, key)
        alike = code.let(extern("uint32", "matching_lanes", digit, self.digit.bits))
        counter = code.let(self._counter(code.warp, digit))
        rank = code.let(code.shared.load("int32", counter) + lanes_before(code, alike))
        code.call("sync_warp")
        with code.when(equal(alike >> convert(code.lane, "uint32"), 1)):  # the last of those lanes
            code.shared.store("int32", counter, rank + 1)
        code.call("sync_warp")
        return rank

    def _row_start(self, team: Team) -> Tir:
        """The place in the row of this tile's first key with this thread's digit."""
        code, ends, (earlier, total) = self.code, self.step.ends, self._row_counts()
        below = team.exclusive_scan(COUNTING, code.let(select(self.has_digit, total, 0)))[0]
        if ends:
            with code.when(every(equal(self.tile, 0), code.thread < ends.shape[1])):
                team.emitter.store(ends, Tile([self.row, code.thread], (1, 1)), [convert(below + total, ends.dtype)])
        return code.let(below + earlier)

    def _counts_to_slots(self, team: Team, row_start: Tir) -> None:
        """Each warp's count of a digit becomes the slot, in the sorted tile, of its first such key."""
        code, has_digit = self.code, self.has_digit
        places = [code.let(self._counter(warp, self.own_digit)) for warp in range(self.warps)]
        total = sum(code.shared.load("int32", place) for place in places)
        slot = code.let(team.exclusive_scan(COUNTING, code.let(select(has_digit, total, 0)))[0])
        with code.when(has_digit):
            code.shared.store("int32", self.shifts + code.thread, row_start - slot)
            for place in places:
                count = code.let(code.shared.load("int32", place))
                code.shared.store("int32", place, slot)
                slot = code.let(slot + count)

    def _place(self, key: Tir, slot: Tir) -> Tir:
        return self.code.let(slot + self.code.shared.load("int32", self.shifts + self.digit.of(self.code, key)))

    def run(self) -> None:
        """The tile is sorted in shared memory first, so that keys with one digit leave in runs."""
        code, step, row, order, team = (
            self.code,
            self.step,
            self.row,
            self.digit.order,
            Team(self.code, self.code.threads),
        )
        key_bytes, columns = 8 if order.bits > 32 else 4, warp_striped(code, self.start, self.items)
        sorted_keys, sorted_positions = (code.reserve_shared(self.size * n) // n for n in (key_bytes, 4))
        keys, row_start = self.digit.keys(code, row, columns), self._row_start(team)
        ranks = [self._rank_in_warp(key) for key in keys]
        code.call("sync_block")
        self._counts_to_slots(team, row_start)
        code.call("sync_block")
        # The compiler would spill the columns and the counters' addresses, and not work them out again.
        columns, warp = warp_striped(code, _opaque(self.start), self.items), code.let(_opaque(code.warp))
        positions = bits_along(code, step.positions, row, columns) if step.positions else columns
        for key, rank, position in zip(keys, ranks, positions, strict=True):
            slot = code.let(rank + code.shared.load("int32", self._counter(warp, self.digit.of(code, _opaque(key)))))
            code.shared.store(order.key_type, sorted_keys + slot, key)
            code.shared.store("int32", sorted_positions + slot, convert(position, "int32"))
        code.call("sync_block")
        count, is_cut = code.let(self.length - self.start), step.keys.shape != self.digit.source.shape
        for slot in (code.let(item * code.threads + code.thread) for item in range(self.items)):
            key = code.let(code.shared.load(order.key_type, sorted_keys + slot))
            position = code.let(code.shared.load("int32", sorted_positions + slot))
            place = self._place(key, slot)
            with code.when(every(slot < count, not is_cut or place < step.keys.shape[1])):
                stored = order.stored(code, key, bits_at(code, step.x, row, position)) if step.x else key
                store_bits(code, step.keys, stored, row, place)
                store_bits(code, step.indices, position, row, place)
                if step.ranks:
                    store_bits(code, step.ranks, place, row, position)


def generate(step: MoveByDigit, config: Config, target: Target) -> GpuCode:
    work = _Pass(step, config)
    work.code.grid_dependency_sync()
    with work.code.when(isinstance(work.length, int) or work.start < work.length):
        work.run()
    return work.code


def configs(step: Step, target: Target) -> list[Config]:
    """Long tiles leave in long runs, but a few rows need short ones to reach all the multiprocessors."""
    if not isinstance(step, Sort | CountingSort) or not target.is_gpu or (length := highest(step.x.shape[1])) >= 2**30:
        return []
    order = _order(step)
    if length <= _SHORT and not order.bound and order.bits <= 32:
        return []
    bins, item_bytes = 2 ** _digit_bits(order), 12 if order.bits > 32 else 8

    def fits(threads: int, items: int) -> bool:
        shared = threads * items * item_bytes + (threads // 32 + 4) * bins * 4
        return threads >= bins and items * item_bytes <= _MAX_HELD and shared <= target.shared_memory

    def blocks(threads: int, items: int) -> int:
        return hint(step.x.shape[0]) * ceil_div(length, threads * items)

    shapes = [shape for shape in ((256, 16), (512, 16), (512, 8), (256, 8), (512, 4), (512, 2)) if fits(*shape)]
    ample = [shape for shape in shapes if blocks(*shape) >= target.cores] or shapes[::-1]
    offered: list[Config] = [{"threads": t, "items": n} for t, n in ample[:3]] if length > _SHORT else []
    if length > _MAX_RECOUNTED or (offered and blocks(*shapes[0]) >= target.cores):
        return offered
    most = max(target.cores, hint(step.x.shape[0]))
    items = [n for n in (1, 2, 4, 8) if fits(512, n)]
    few = [n for n in items if blocks(512, n) <= most] or items[-1:]
    return [{"threads": 512, "items": n, "recount": True} for n in few[:2]] + offered[:1]


def _digit_bits(order: Order) -> int:
    is_one_pass = 0 < order.bound <= CountingSort.MAX_BOUND
    return order.bits if is_one_pass else ceil_div(order.bits, ceil_div(order.bits, _DIGIT_BITS))


def _order(sort: Sort | CountingSort) -> Order:
    return (
        Order(sort.x.dtype, False, sort.bound)
        if isinstance(sort, CountingSort)
        else Order(sort.x.dtype, sort.descending)
    )


def _counted(digit: Digit, config: Config, target: Target, steps: list[Step]) -> tuple[View, bool]:
    """The tiles' counts, and whether they are cumulative."""
    rows, length = digit.source.shape
    counts = allocate("int32", (rows, ceil_div(highest(length), config["threads"] * config["items"]), 2**digit.bits))
    steps.append(Launch("radix_count", generate_counts, CountDigits(digit, counts), config))
    if counts.shape[1] <= _MAX_SUMMED_TILES:
        return counts, False
    sums = Scan(Loop(allocate("int32", counts.shape), prefix_sum(E.load(counts)), (1,)))
    steps += scan.expand(sums, scan.configs(sums, target)[0], target)
    return sums.loop.out, True


def expand(sort: Sort | CountingSort, config: Config, target: Target) -> list[Step]:
    order, source, positions, steps = _order(sort), sort.x, None, list[Step]()
    bits = _digit_bits(order)
    for shift in range(0, order.bits, bits):
        digit = Digit(source, order, shift, bits)
        counts, cumulative = (None, False) if "recount" in config else _counted(digit, config, target, steps)
        keys, indices = (allocate(dtype, sort.x.shape) for dtype in (order.key_type[1:], "int32"))
        move, source, positions = MoveByDigit(digit, positions, counts, cumulative, keys, indices), keys, indices
        if shift + bits >= order.bits:
            move = replace(move, keys=sort.values, indices=sort.indices, x=sort.x)
        if isinstance(sort, CountingSort):
            move = replace(move, ranks=sort.ranks, ends=sort.ends)
        steps.append(Launch("radix_sort", generate, move, config))
    return steps


def priority(step: Sort | CountingSort, target: Target) -> float:
    """Behind the selection of a few keys, and ahead of the bitonic network on many keys in long rows."""
    if hint(step.x.shape[1]) <= _SHORT:
        return VENDOR + 0.5
    return FIRST + 0.5 if hint(step.x.numel) > _MAX_RECOUNTED else TEMPLATE + 0.5


FAMILY = Family("radix_sort", configs, expand, quick=3, priority=priority)
