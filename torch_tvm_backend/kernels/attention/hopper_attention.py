"""Attention on Hopper's tensor cores, with warp specialization.

One thread streams tiles of queries, keys and values into rings of shared-memory stages with TMA. Each consumer
warpgroup owns 64 queries: it multiplies them with a tile of keys by wgmma, turns the scores into weights in its
registers, and multiplies those with the values. One warpgroup's softmax overlaps the others' products, and its own
next one. The grid is persistent, and tiles that no query of a block sees are never loaded.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from tvm import ir, tirx

from ...ir.steps import Launch, Step
from ...ir.target import Feature, Target
from ...ir.view import ALIGNMENT, HALF_TYPES, View
from ...ops.attention import Attention
from ..codegen.code import GpuCode, TensorMap, Tir, convert, div, equal, every, extern, mod, pack, select, within
from ..cuda.mma_sync import element_position, zeroed_accumulators
from ..family import TEMPLATE, Config, Family
from .hopper_tiling import GROUP_ROWS, Plan, plans, row_bytes, tile_bytes
from .sight import Sight, Surveyed, surveyed
from .softmax import Softmax, is_tileable

_MAX_WIDTH = 512
_SWIZZLE_MODES = {128: 1, 64: 2}  # as a wgmma descriptor numbers them


class _Ring:
    """The stages through which one operand's tiles pass. Tiles are numbered over the block's whole life."""

    def __init__(self, code: GpuCode, view: View, features: int, rows: int, stages: int) -> None:
        self._code, self._rows, self._stages = code, rows, stages
        self._row_bytes, self._bytes = row_bytes(features), tile_bytes(features, rows)
        self._start = code.shared_address() + code.reserve_shared(stages * self._bytes, 1024)
        handle = code.variable("map", ir.PointerType(tirx.TensorMapType()))
        strides = [view.strides[d] * view.itemsize if view.shape[d] > 1 else ALIGNMENT for d in (2, 1, 0)]
        layout = (view.shape[::-1], strides, (self._row_bytes // view.itemsize, rows, 1, 1), (1,) * 4, self._row_bytes)
        code.tensor_maps.append(TensorMap(handle, view.buffer, view.offset * view.itemsize, *layout))
        self._map = tirx.address_of(handle)

    def set_up(self, initializer: Tir, readers: int) -> None:
        code = self._code
        self._full, self._empty = (code.shared_address() + code.reserve_shared(8 * self._stages, 8) for _ in range(2))
        with code.when(initializer):
            code.call("prefetch_map", self._map)
            for stage in range(self._stages):
                code.call("init_barrier", self._full + stage * 8, 1)
                code.call("init_barrier", self._empty + stage * 8, readers)
            code.call("publish_shared_writes")

    def fill(self, number: Tir, row: Tir, head: Tir, batch: Tir, feature: Tir = 0) -> None:
        code, slot = self._code, self._code.let(mod(number, self._stages), "slot")
        code.call("await_phase", self._empty + slot * 8, 1 - mod(div(number, self._stages), 2))
        code.call("arrive_expecting", self._full + slot * 8, self._bytes)
        for offset in range(0, self._bytes, self._rows * self._row_bytes):
            corner = (feature + offset // self._rows // 2, row, head, batch)
            code.call("load_box", self._start + slot * self._bytes + offset, self._full + slot * 8, self._map, *corner)

    def wait(self, number: Tir) -> None:
        self._code.call("await_phase", self._full + mod(number, self._stages) * 8, mod(div(number, self._stages), 2))

    def release(self, number: Tir) -> None:
        with self._code.when(equal(mod(self._code.thread, 32), 0)):
            self._code.call("arrive", self._empty + mod(number, self._stages) * 8)

    def descriptors(self, number: Tir, places: list[tuple[int, int]], first_row: Tir = 0) -> list[Tir]:
        """For wgmma, at each (row, feature) of a tile."""
        block = self._rows * self._row_bytes
        address = self._start + mod(number, self._stages) * self._bytes + first_row * self._row_bytes
        lower = self._code.let(div(address & 0x3FFFF, 16) + (block // 16 << 16))
        upper = tirx.const(_SWIZZLE_MODES[self._row_bytes] << 62 | 8 * self._row_bytes // 16 << 32, "uint64")
        offsets = (
            row * self._row_bytes + at * 2 // self._row_bytes * block + at * 2 % self._row_bytes for row, at in places
        )
        return [convert(convert(lower + offset // 16, "uint32"), "uint64") | upper for offset in offsets]


@dataclass(frozen=True)
class _Item:
    """One tile of one head's queries."""

    number: Tir
    batch: Tir
    head: Tir
    first_row: Tir
    first_feature: Tir  # of the values
    sight: Sight
    first_tile: Tir
    tiles: Tir
    tiles_before: Tir  # that the block loaded for earlier items


class _Kernel:
    """Consumer warpgroups come first, then the producer."""

    def __init__(self, step: Surveyed, plan: Plan) -> None:
        self.step, self.op, self.plan = step, step.attention, plan
        code = self.code = GpuCode(step, plan.blocks, 128 * (plan.groups + 1), min_blocks=1)
        self.queries = _Ring(code, self.op.query, self.op.query.shape[3], plan.rows, plan.query_stages)
        self.keys = _Ring(code, self.op.key, self.op.key.shape[3], plan.keys, plan.stages)
        self.values = _Ring(code, self.op.value, plan.width, plan.keys, plan.stages)
        self.group = code.let(extern("int32", "warp_uniform", div(code.thread, 128)), "group")

    def write(self) -> GpuCode:
        code, plan = self.code, self.plan
        for warp, ring in enumerate((self.queries, self.keys, self.values)):
            ring.set_up(equal(code.thread, warp * 32), readers=4 * plan.groups)
        code.call("sync_block")
        code.follow_predecessors()
        with code.when(equal(self.group, plan.groups)):
            if plan.registers:
                code.call(f"yield_registers<{plan.registers[0]}>")
            with code.when(code.thread < 128 * plan.groups + 32), self._items() as item:
                self._produce(item)
        with code.otherwise():
            if plan.registers:
                code.call(f"take_registers<{plan.registers[1]}>")
            if plan.groups > 1:
                with code.when(equal(self.group, plan.groups - 1)):
                    code.call("give_turn", 0)
            with self._items() as item:
                self._consume(item)
            if plan.groups > 1:
                with code.when(equal(self.group, 0)):
                    code.call("await_turn", 0)
        return code

    @contextmanager
    def _items(self) -> Iterator[_Item]:
        """Items are dealt out back and forth across the blocks, which evens out work that shrinks steadily."""
        code, plan = self.code, self.plan
        rounds, rest = divmod(plan.items, plan.blocks)
        backwards = plan.blocks - 1 - code.block
        count = rounds + convert((backwards if rounds % 2 else code.block) < rest, "int32") if rest else rounds
        done = code.registers("int32", 1)
        code.store(done, 0, 0)
        with code.loop(code.let(count)) as number:
            place = code.block if isinstance(number, int) else select(equal(mod(number, 2), 0), code.block, backwards)
            section, tile, member, part = code.unravel(number * plan.blocks + place, plan.grid)
            batch, head = code.unravel(section * plan.grid[2] + member, self.op.query.shape[:2])
            first_row = code.let((plan.row_tiles - 1 - tile) * plan.rows + plan.first_row, "first_row")
            sight = Sight(code, self.step, batch, head)
            tiles = sight.tiles(first_row, plan.rows, plan.keys)
            item = _Item(number, batch, head, first_row, part * plan.width, sight, *tiles, code.let(done[0]))
            yield item
            code.store(done, 0, item.tiles_before + item.tiles)

    def _produce(self, item: _Item) -> None:
        code, op = self.code, self.op
        with code.when(equal(mod(code.thread, 32), 0)):
            self.queries.fill(item.number, item.first_row, item.head, item.batch)
            key_head = code.let(div(item.head, op.query.shape[1] // op.key.shape[1]))
            with code.loop(item.tiles) as tile:
                first_key = code.let((item.first_tile + tile) * self.plan.keys)
                for ring, feature in ((self.keys, 0), (self.values, item.first_feature)):
                    ring.fill(item.tiles_before + tile, first_key, key_head, item.batch, feature)
        code.call("sync_warp")

    def _pin(self, registers: Tir) -> None:
        with self.code.loop(int(registers.shape[0]), "unrolled") as n:
            self.code.call("pin", tirx.address_of(registers[n]))

    def _start_scores(self, item: _Item, number: Tir, scores: Tir) -> None:
        code, places = self.code, [(0, feature) for feature in range(0, self.op.query.shape[3], 16)]
        queries = self.queries.descriptors(item.number, places, self.group * GROUP_ROWS)
        keys = self.keys.descriptors(number, places)
        code.call("begin_wgmma")
        for depth, operands in enumerate(zip(queries, keys, strict=True)):
            form = "wgmma" if depth else "starting_wgmma"
            code.call(f"{form}_{self.op.query.dtype}_{self.plan.keys}", tirx.address_of(scores[0]), *operands)
        code.call("commit_wgmma")

    def _start_sums(self, number: Tir, weights: Tir, sums: Tir) -> None:
        code, name = self.code, f"register_wgmma_{self.op.value.dtype}_{self.plan.width}"
        values = self.values.descriptors(number, [(key, 0) for key in range(0, self.plan.keys, 16)])
        self._pin(weights)
        self._pin(sums)
        code.call("begin_wgmma")
        for depth, operand in enumerate(values):
            code.call(name, tirx.address_of(sums[0]), tirx.address_of(weights[depth * 4]), operand)
        code.call("commit_wgmma")

    def _finish(self, pending: int, results: Tir, ring: _Ring, number: Tir) -> None:
        self.code.call(f"finish_wgmma<{pending}>")
        self._pin(results)
        ring.release(number)

    @contextmanager
    def _turn(self) -> Iterator[None]:
        """Ping-pong scheduling: the warpgroups start their products in turn."""
        if self.plan.groups > 1:
            self.code.call("await_turn", self.group)
        yield
        if self.plan.groups > 1:
            self.code.call("give_turn", mod(self.group + 1, self.plan.groups))

    def _consume(self, item: _Item) -> None:
        code, plan = self.code, self.plan
        group_row, tiles = code.let(item.first_row + self.group * GROUP_ROWS), item.tiles
        if self.op.is_banded and plan.groups > 1:  # the upper warpgroups may not see the block's last tiles
            end = group_row + (GROUP_ROWS + self.op.diagonals[1])
            tiles = code.let(tirx.min(item.sight.count(item.first_tile, end, plan.keys), tiles))
        softmax = Softmax(code, self.op, item.sight, group_row + mod(div(code.thread, 32), 4) * 16, plan.keys)
        scores, weights = code.registers("float32", plan.keys // 2, "scores"), code.registers("uint32", plan.keys // 4)
        sums = zeroed_accumulators(code, plan.width // 2)

        def round_weights() -> None:
            with code.loop(plan.keys // 4, "unrolled") as n:
                code.store(
                    weights, n, extern("uint32", f"pair_{self.op.value.dtype}", scores[n * 2], scores[n * 2 + 1])
                )

        self.queries.wait(item.number)
        self.keys.wait(item.tiles_before)
        self._start_scores(item, item.tiles_before, scores)
        self._finish(0, scores, self.keys, item.tiles_before)
        softmax.update(scores, code.let(item.first_tile * plan.keys))
        round_weights()
        self.values.wait(item.tiles_before)
        for _ in range(self.op.key.shape[2] > plan.keys):
            with code.loop(code.let(tiles - 1)) as previous:
                number = code.let(item.tiles_before + previous + 1)
                self.keys.wait(number)
                with self._turn():
                    if not plan.overlap:
                        self._start_sums(number - 1, weights, sums)
                        self._finish(0, sums, self.values, number - 1)
                    self._start_scores(item, number, scores)
                    if plan.overlap:
                        self._start_sums(number - 1, weights, sums)
                self._finish(int(plan.overlap), scores, self.keys, number)
                softmax.update(scores, code.let((item.first_tile + previous + 1) * plan.keys))
                self._pin(scores)
                self.values.wait(number)  # its branch also keeps ptxas from moving the next wait above the softmax
                if plan.overlap:
                    self._finish(0, sums, self.values, number - 1)
                    self._pin(scores)
                softmax.rescale(sums, plan.width)
                round_weights()
        self.queries.release(item.number)
        last = code.let(item.tiles_before + tiles - 1)
        self._start_sums(last, weights, sums)
        self._finish(0, sums, self.values, last)
        if tiles is not item.tiles:
            with code.loop(code.let(item.tiles - tiles)) as unseen:
                with self._turn():
                    pass
                for ring in (self.keys, self.values):
                    ring.wait(last + 1 + unseen)
                    code.call("sync_warp")
                    ring.release(last + 1 + unseen)
        softmax.normalize(sums, plan.width)
        self._store(item, softmax.rows, sums)

    def _store(self, item: _Item, rows: list[Tir], sums: Tir) -> None:
        """Neighbouring threads swap a pair of features, so that each row's four threads write one whole sector."""
        code, out, last_slice = self.code, self.op.out, (self.plan.slices - 1) * self.plan.width
        odd = code.let(equal(mod(code.thread, 2), 1))
        column = code.let(item.first_feature + mod(code.thread, 2) * 8 + (code.thread & 2) * 2)
        for half, row in enumerate(rows):
            start = code.let(div(element_position(code, out, [item.batch, item.head, row, column]), 4))
            for left in range(0, self.plan.width, 16):
                first, second = (
                    code.let(extern("uint32", f"pair_{out.dtype}", sums[n], sums[n + 1]))
                    for n in (left // 2 + half * 2, left // 2 + half * 2 + 4)
                )
                other = code.let(extern("uint32", "exchange", select(odd, first, second), 1))
                inside = last_slice + left + 16 <= out.shape[3] or column < out.shape[3] - left
                with code.when(every(within(row, out.shape[2]), inside)):
                    words = pack([select(odd, other, first), select(odd, second, other)])
                    code.memory[out.buffer].store("uint32x2", start + left // 4, words)


def generate(step: Surveyed, config: Config, target: Target) -> GpuCode:
    return _Kernel(step, Plan(step.attention, target, **config)).write()


def configs(step: Step, target: Target) -> list[Config]:
    if not target.has(Feature.WGMMA) or not isinstance(step, Attention) or step.query.dtype not in HALF_TYPES:
        return []
    repeats = any(view.distinct < view.numel for view in (step.query, step.key, step.value))  # TMA has no stride 0
    if repeats or not is_tileable(step, _MAX_WIDTH) or not step.out.rows_are_aligned():
        return []
    return plans(step, target)


def expand(op: Attention, config: Config, target: Target) -> list[Step]:
    survey, step = surveyed(op)
    return [*survey, Launch("hopper_attention", generate, step, config)]


def priority(step: Attention, target: Target) -> float:
    return TEMPLATE - 0.5


FAMILY = Family("hopper_attention", configs, expand, quick=4, priority=priority)
