"""Teams of threads within a block: their collective operations, and how a team works along a row."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Iterator
from dataclasses import replace

from ...ir import domain
from ...ir import expr as E
from ...ir.expr import Expr
from ...ir.size import Size, highest, largest, lowest, surely_le
from ...ir.steps import Loop, Step
from ...ir.view import Shape, ceil_div, put
from ..codegen.code import GpuCode, Tir, convert, div, equal, every, mod, select, within
from ..codegen.emitter import Tile, identity
from ..codegen.gpu_emitter import GpuEmitter
from ..cuda.locality import block_for
from ..family import Config
from . import stores_rows

COUNTING = E.reduce("sum", E.const(0, "int32"))  # for a team's sums of counts
UNROLL = 8  # up to this many rounds stay in registers from one pass over a row to the next
_BANDS = (1, 2, 3, 4, 6, UNROLL)  # a row that varies has code for each of these numbers of rounds


def reduction_levels(value: Expr | list[Expr]) -> list[list[Expr]]:
    """The reductions, in groups that need only the results of earlier groups."""
    levels: dict[Expr, int] = {}
    groups: dict[int, list[Expr]] = {}
    for node in E.walk(value):
        levels[node] = max((levels[arg] for arg in node.args), default=0) + (node.op in E.REDUCTIONS)
        if node.op in E.REDUCTIONS:
            groups.setdefault(levels[node], []).append(node)
    return [groups[level] for level in sorted(groups)]


def paired_tile(loop: Loop) -> Config:
    """Where a row's elements are mixed in pairs, as by a rotary embedding: a tile that holds both of each pair.

    The last two axes are then (pair, element) or (half, pair). For any other loop it is empty.
    """
    last = loop.out.rank - 1
    if loop.reduced != (last - 1, last) or not stores_rows(loop) or domain.contiguous_axis(loop) != last:
        return {}
    outer, inner = loop.shape[-2:]
    if not isinstance(outer * inner, int) or not (axes := [d for d in loop.reduced if loop.shape[d] == 2]):
        return {}
    halves = [node.attr.buffer for node in E.loads(loop.value) if not node.attr.strides[axes[-1]]]
    if len(set(halves)) == len(halves):
        return {}
    return {"outer": math.gcd(outer, 4) if inner == 2 else 2}


class Team:
    """`size` threads of a block. They are consecutive, or else `interleaved` with those of the block's other teams."""

    def __init__(self, code: GpuCode, size: int, *, interleaved: bool = False) -> None:
        self.code, self.emitter, self.size, self.teams = code, GpuEmitter(code), size, code.threads // size
        self.member = code.let(div(code.thread, self.teams) if interleaved else mod(code.thread, size))
        self.slot = code.let(mod(code.thread, self.teams) if interleaved else div(code.thread, size))
        pitch = self.teams if interleaved else 1
        self._distances = [n for n in (1, 2, 4, 8, 16) if pitch <= n < pitch * size]  # of a butterfly within a warp
        self._lanes = 2 ** len(self._distances)  # the team's threads in one warp
        self._warps = size // self._lanes

    def _exchange(self, dtype: str, totals: list[Tir], packed: bool) -> Callable[[Tir, int], Tir]:
        """Passes the warps' totals through shared memory. Gives a function that loads total n of a warp.

        If `packed`, a team's totals are adjacent and load as vectors, which takes fewer loads but more registers.
        """
        code, warps, count = self.code, self._warps, len(totals)
        stored, size = ("float32", 4) if dtype == "float32" else ("int64", 8)
        start = code.reserve_shared(warps * self.teams * count * size) // size

        def place(warp: Tir, n: int) -> Tir:
            at = warp * count + n
            return start + self.slot * (warps * count) + at if packed else start + at * self.teams + self.slot

        with code.when(self._lanes == 1 or equal(mod(self.member, self._lanes), 0)):
            for n, total in enumerate(totals):
                code.shared.store(stored, place(div(self.member, self._lanes), n), convert(total, stored))
        code.call("sync_block")
        return lambda warp, n: code.let(convert(code.shared.load(stored, place(warp, n)), dtype))

    def all_reduce(self, node: Expr, totals: list[Tir], *, packed: bool = False) -> list[Tir]:
        """Each of the values combined over the team. All its threads get the results."""
        code, combine = self.code, functools.partial(self.emitter.combine, node)
        for distance in self._distances:
            totals = [combine(total, code.shuffle_xor(total, distance)) for total in totals]
        if self._warps == 1:
            return totals
        load = self._exchange(node.dtype, totals, packed)
        combined = code.filled(len(totals), identity(node), node.dtype)
        with code.loop(self._warps, "unrolled") as warp:
            for n in range(len(totals)):
                code.store(combined, n, combine(combined[n], load(warp, n)))
        return [code.let(combined[n]) for n in range(len(totals))]

    def exclusive_scan(self, node: Expr, total: Tir) -> tuple[Tir, Tir]:
        """From each thread's total: the sum of those before it, and of all."""
        code, add, before = self.code, functools.partial(self.emitter.combine, node), identity(node)
        for distance in self._distances:
            other = code.shuffle_xor(total, distance)
            before = code.let(select(equal(self.member & distance, 0), before, add(other, before)))
            total = add(total, other)
        if self._warps == 1:
            return before, total
        load = self._exchange(node.dtype, [total], packed=True)
        earlier = total = identity(node)
        for warp in range(self._warps):
            earlier = code.let(select(equal(div(self.member, self._lanes), warp), total, earlier))
            total = add(total, load(warp, 0))
        return add(earlier, before), total


class RowTeam(Team):
    """A kernel in which a team takes one row, or one vector of neighbouring rows. Vectors run along `axis`.

    With several "parts", the loop's first axis counts the teams that take turns along one row. In a "cluster", so many
    blocks of one team each take turns, and share their results. With several `copies`, a team stores all the results
    along the first axis. With "outer", a tile also spans the reduced axis before `axis`.
    """

    def __init__(self, op: Step, axis: int, config: Config, copies: int = 1) -> None:
        loop, size, parts = op.inner_loops()[0], config["team"], config.get("parts", 1)
        self.loop, self.axis, self.width, self._copies = loop, axis, config["width"], copies
        self.along_rows, self.kept = axis in loop.reduced, loop.out.rank - len(loop.reduced)
        self.shape = put((1,) * loop.out.rank, axis, self.width)
        self.shape = put(self.shape, axis - 1, config["outer"]) if "outer" in config else self.shape
        self.counts = [n // t for n, t in zip(loop.shape, self.shape, strict=True)]
        self.counts[0] //= copies
        rows = math.prod(self.counts[: self.kept])
        threads = config.get("threads") or max(128, size if self.along_rows else min(size * 4, 512))
        cluster = config.get("cluster", 1)
        code = GpuCode(op, ceil_div(rows, threads // size) * cluster, threads, cluster=cluster)
        super().__init__(code, size, interleaved=not self.along_rows)  # neighbouring threads read neighbouring memory
        block = div(code.block, cluster) if cluster > 1 else block_for(loop, code.block, code.blocks)
        row = code.let(convert(block, code.index_type) * self.teams + convert(self.slot, code.index_type))
        self.active = rows % self.teams == 0 or code.let(row < rows)
        self.row = self._position(select(self.active, row, 0), range(self.kept))
        self.results: dict[Expr, list[Tir]] = {}
        self.depth, self.stride = math.prod(self.counts[self.kept :]), size * parts * cluster
        self.first = code.let(convert(self.row[0], "int32") * size + self.member) if parts > 1 else self.member
        self.first = code.let(code.cluster_rank * size + self.member) if cluster > 1 else self.first
        self.rounds = ceil_div(self.depth, self.stride)
        self.band = lowest(self.rounds), highest(self.rounds)

    def bands(self, longest: int = UNROLL) -> Iterator[None]:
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
        repeats = math.prod(shape) if self.along_rows else 1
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
        looped = 0 if most <= UNROLL else largest(self.rounds - 1, 0) // 4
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

    def reduce(self, values: list[Expr]) -> None:
        """Works out the reductions in these values, with one sweep for each level."""
        code, emitter, count = self.code, self.emitter, 1 if self.along_rows else self.width
        for nodes in reduction_levels(values):
            partials = {node: code.filled(count, identity(node), node.dtype) for node in nodes}
            for tile, valid in (each for _ in self.bands(4) for each in self.sweep()):
                for node, partial in partials.items():
                    for n, value in enumerate(emitter.values(node.args[0], tile)):
                        value = code.let(select(valid, value, identity(node)))
                        code.store(partial, n % count, emitter.combine(node, partial[n % count], value))
            for node, partial in partials.items():
                self.results[node] = self.all_reduce(node, [code.let(partial[n]) for n in range(count)])
            if code.cluster > 1:
                self._share_results(nodes)

    def _share_results(self, nodes: list[Expr]) -> None:
        """Each lane fetches one block's totals. The caller must end with a barrier, so that no block leaves early."""
        code, places = self.code, {node: self.code.reserve_shared(16) for node in nodes}
        with code.when(equal(code.thread, 0)):
            for node, place in places.items():
                code.shared.store(node.dtype, place // 4, self.results[node][0])
        code.call("sync_cluster")
        peer = code.let(mod(code.lane, code.cluster))
        for node, place in places.items():
            total = code.call_for_four(node.dtype, "load_remote", code.shared_address() + place, peer)[0]
            self.results[node] = [self.emitter.warp_reduce(node, total, code.cluster)]

    def outputs(self, loop: Loop) -> Iterator[tuple[Tile, Tir]]:
        """This thread's tiles of a loop's result, each with the condition under which it stores it."""
        if stores_rows(loop):
            yield from ((tile, every(self.active, valid)) for tile, valid in self.sweep())
            return
        with self.code.when(every(self.active, self.size == 1 or equal(self.member, 0))):
            yield (tile := self.tile([0] * len(loop.reduced))), True
            for number in range(1, self._copies):
                yield replace(tile, position=[number, *tile.position[1:]]), True
