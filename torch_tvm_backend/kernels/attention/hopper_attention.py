"""Attention on Hopper's tensor cores, with warp specialization.

One thread streams tiles of queries, keys and values through three pipelines with TMA. Each consumer
warpgroup owns 64 queries: it multiplies them with a tile of keys by wgmma, turns the scores into probabilities in its
registers, and multiplies those with the values. One warpgroup's softmax overlaps the others' products, and its own
next one. The grid is persistent, and tiles that no query of a block sees are never loaded.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial

from tvm import tirx

from ...ir.size import highest
from ...ir.steps import Launch, Step
from ...ir.target import Feature, Target
from ...ir.view import HALF_TYPES, View
from ...ops.attention import Attention
from ..codegen.code import GpuCode, Tir, convert, div, equal, every, extern, mod, pack, select, within
from ..cuda.pipeline import Pipeline
from ..cuda.schedulers import TileScheduler, Work
from ..cuda.tma import TensorMap
from ..cuda.warp_specialized import Consumer, Loader, MainLoop, Roles, warp_specialized
from ..cuda.wgmma import descriptors, fence_operand, wgmma_group, wgmma_wait
from ..family import TEMPLATE, Config, Family
from .hopper_tiling import GROUP_ROWS, AttentionTiling, row_bytes, tile_bytes, tilings
from .masking import MaskedAttention, VisibleKeys, with_key_ranges
from .softmax import Softmax, is_tileable

_MAX_WIDTH = 512


@dataclass(frozen=True)
class _Work(Work):
    """One tile of one head's queries. Its corner is (batch, head, query, feature of the values), and a step is a tile
    of keys."""

    visible: VisibleKeys
    first_tile: Tir


class _Scheduler(TileScheduler[_Work]):
    """Tiles are dealt out back and forth across the blocks, which evens out work that shrinks steadily."""

    def __init__(self, code: GpuCode, step: MaskedAttention, tiling: AttentionTiling) -> None:
        self._step, self._tiling, self._backwards = step, tiling, tiling.blocks - 1 - code.block
        rounds, rest = divmod(tiling.tiles, tiling.blocks)
        extra = convert(self._place(code, rounds) < rest, "int32") if rest else 0
        super().__init__(code, rounds + extra)

    def _place(self, code: GpuCode, number: Tir) -> Tir:
        """The block's place in that round."""
        if isinstance(parity := mod(number, 2), int):
            return self._backwards if parity else code.block
        return select(equal(parity, 0), code.block, self._backwards)

    def work(self, number: Tir, first_step: Tir) -> _Work:
        code, tiling = self.code, self._tiling
        place = self._place(code, number)
        section, tile, member, part = code.unravel(number * tiling.blocks + place, tiling.grid)
        batch, head = code.unravel(section * tiling.grid[2] + member, tiling.op.query.shape[:2])
        first_row = code.let((tiling.row_tiles - 1 - tile) * tiling.rows + tiling.first_row, "first_row")
        visible = VisibleKeys(code, self._step, batch, head)
        first_tile, steps = visible.tiles(first_row, tiling.rows, tiling.keys)
        return _Work(number, (batch, head, first_row, part * tiling.width), steps, first_step, visible, first_tile)


class _Operand(Pipeline):
    """The tiles of Q, K or V. In a stage, a tile's features are cut into panels of one swizzled row's width."""

    def __init__(self, code: GpuCode, view: View, start: int, shape: Sequence[int], stages: int, warps: int) -> None:
        self._rows, self._row_bytes = shape[0], row_bytes(shape[1])
        super().__init__(code, start, stages, tile_bytes(*shape), warps)
        self.map = TensorMap(code, view, (1, 1, self._rows, self._row_bytes // view.itemsize), (True,) * 4)

    def load(self, step: Tir, batch: Tir, head: Tir, row: Tir, feature: Tir = 0) -> None:
        self.producer_expect(stage := self.producer_acquire(step), self.stage_bytes)
        for offset in range(0, self.stage_bytes, self._rows * self._row_bytes):
            self.map.load(stage.address + offset, stage.full, (batch, head, row, feature + offset // self._rows // 2))

    def descriptors(self, step: Tir, places: list[tuple[int, int]], first_row: Tir = 0) -> list[Tir]:
        """At each (row, feature) of a tile."""
        size, panel = self._row_bytes, self._rows * self._row_bytes
        at = descriptors(self.code, self.stage(step).address + first_row * size, size, panel, uniform=False)
        return [at(row * size + feature * 2 // size * panel + feature * 2 % size) for row, feature in places]


class _Loader(Loader[_Work]):
    threads = 32  # the scheduler needs a whole warp to read the ranges of keys

    def __init__(self, code: GpuCode, tiling: AttentionTiling) -> None:
        self._code, self._tiling, op, warps = code, tiling, tiling.op, 4 * tiling.groups
        shapes = (tiling.rows, op.query.shape[3]), (tiling.keys, op.key.shape[3]), (tiling.keys, tiling.width)
        rings = list(zip(shapes, (tiling.query_stages, tiling.stages, tiling.stages), strict=True))
        starts = [code.reserve_shared(stages * tile_bytes(*shape), 1024) for shape, stages in rings]
        each = zip((op.query, op.key, op.value), starts, rings, strict=True)
        self.pipelines = self.operands = [_Operand(code, view, start, *ring, warps) for view, start, ring in each]
        self.maps = [operand.map for operand in self.operands]

    def load(self, work: _Work) -> None:
        code, op, (queries, keys, values) = self._code, self._tiling.op, self.operands
        batch, head, first_row, first_feature = work.corner
        with code.when(equal(code.lane, 0)):
            queries.load(work.number, batch, head, first_row)
            key_head = code.let(div(head, op.query.shape[1] // op.key.shape[1]))
            with code.loop(work.steps) as step:
                first_key = code.let((work.first_tile + step) * self._tiling.keys)
                keys.load(work.first_step + step, batch, key_head, first_key)
                values.load(work.first_step + step, batch, key_head, first_key, first_feature)
        code.call("sync_warp")


class _MainLoop(MainLoop[_Work]):
    """FlashAttention-3's. Named barriers make the warpgroups start their products in turn (ping-pong)."""

    def __init__(self, code: GpuCode, tiling: AttentionTiling, operands: Sequence[_Operand]) -> None:
        self.code, self.tiling, self.op, (self.queries, self.keys, self.values) = code, tiling, tiling.op, operands

    def enter(self, consumer: Consumer) -> None:
        if self.tiling.groups > 1:
            with self.code.when(equal(consumer.group, self.tiling.groups - 1)):
                self.code.call("pingpong_arrive", 0)

    def leave(self, consumer: Consumer) -> None:
        if self.tiling.groups > 1:
            with self.code.when(equal(consumer.group, 0)):
                self.code.call("pingpong_wait", 0)

    @contextmanager
    def _turn(self, group: Tir) -> Iterator[None]:
        if self.tiling.groups > 1:
            self.code.call("pingpong_wait", group)
        yield
        if self.tiling.groups > 1:
            self.code.call("pingpong_arrive", mod(group + 1, self.tiling.groups))

    def _start_scores(self, work: _Work, group: Tir, step: Tir, scores: Tir) -> None:
        code, places = self.code, [(0, feature) for feature in range(0, self.op.query.shape[3], 16)]
        queries = self.queries.descriptors(work.number, places, group * GROUP_ROWS)
        keys = self.keys.descriptors(step, places)
        with wgmma_group(code):
            for depth, operands in enumerate(zip(queries, keys, strict=True)):
                form = "wgmma" if depth else "starting_wgmma"
                code.call(f"{form}_{self.op.query.dtype}_{self.tiling.keys}", tirx.address_of(scores[0]), *operands)

    def _start_sums(self, step: Tir, probs: Tir, sums: Tir) -> None:
        code, name = self.code, f"register_wgmma_{self.op.value.dtype}_{self.tiling.width}"
        values = self.values.descriptors(step, [(key, 0) for key in range(0, self.tiling.keys, 16)])
        fence_operand(code, probs)
        fence_operand(code, sums)
        with wgmma_group(code):
            for depth, operand in enumerate(values):
                code.call(name, tirx.address_of(sums[0]), tirx.address_of(probs[depth * 4]), operand)

    def _finish(self, results: Tir, operand: _Operand, step: Tir, pending: int = 0) -> None:
        wgmma_wait(self.code, results, pending)
        operand.consumer_release(step)

    def run(self, work: _Work, consumer: Consumer) -> Tir:
        code, tiling, group, first, steps = self.code, self.tiling, consumer.group, work.first_step, work.steps
        group_row = code.let(work.corner[2] + group * GROUP_ROWS)
        if self.op.is_banded and tiling.groups > 1:  # the upper warpgroups may not see the block's last tiles
            end = group_row + (GROUP_ROWS + self.op.diagonals[1])
            steps = code.let(tirx.min(work.visible.count(work.first_tile, end, tiling.keys), steps))
        softmax = Softmax(code, self.op, work.visible, group_row + mod(code.warp, 4) * 16, tiling.keys)
        scores, probs = code.registers("float32", tiling.keys // 2), code.registers("uint32", tiling.keys // 4)
        sums = code.filled(tiling.width // 2)

        def round_probabilities() -> None:
            with code.loop(tiling.keys // 4, "unrolled") as n:
                code.store(probs, n, extern("uint32", f"pair_{self.op.key.dtype}", scores[n * 2], scores[n * 2 + 1]))

        self.queries.consumer_wait(work.number)
        self.keys.consumer_wait(first)
        self._start_scores(work, group, first, scores)
        self._finish(scores, self.keys, first)
        softmax.update(scores, code.let(work.first_tile * tiling.keys))
        round_probabilities()
        self.values.consumer_wait(first)
        for _ in range(highest(self.op.key.shape[2]) > tiling.keys):
            with code.loop(code.let(steps - 1)) as previous:
                step = code.let(first + previous + 1)
                self.keys.consumer_wait(step)
                with self._turn(group):
                    if not tiling.overlap:
                        self._start_sums(step - 1, probs, sums)
                        self._finish(sums, self.values, step - 1)
                    self._start_scores(work, group, step, scores)
                    if tiling.overlap:
                        self._start_sums(step - 1, probs, sums)
                self._finish(scores, self.keys, step, pending=int(tiling.overlap))
                softmax.update(scores, code.let((work.first_tile + previous + 1) * tiling.keys))
                fence_operand(code, scores)
                self.values.consumer_wait(
                    step
                )  # its branch also keeps ptxas from moving the next wait above the softmax
                if tiling.overlap:
                    self._finish(sums, self.values, step - 1)
                    fence_operand(code, scores)
                softmax.rescale(sums, tiling.width)
                round_probabilities()
        self.queries.consumer_release(work.number)
        last = code.let(first + steps - 1)
        self._start_sums(last, probs, sums)
        self._finish(sums, self.values, last)
        if steps is not work.steps:
            with code.loop(code.let(work.steps - steps)) as unseen:
                with self._turn(group):
                    pass
                for operand in (self.keys, self.values):
                    operand.consumer_wait(last + 1 + unseen)
                    operand.consumer_release(last + 1 + unseen, sync_warp=True)
        softmax.normalize(sums, tiling.width)
        return sums


@dataclass(frozen=True)
class _Epilogue:
    """Neighbouring threads swap a pair of features, so that each row's four threads write one whole sector."""

    code: GpuCode
    tiling: AttentionTiling
    work: _Work
    consumer: Consumer

    def begin(self) -> None:
        """It loads nothing."""

    def finish(self, accumulators: Tir) -> None:
        code, out, width, (batch, head, top, feature) = (
            self.code,
            self.tiling.op.out,
            self.tiling.width,
            self.work.corner,
        )
        odd, last_slice = code.let(equal(mod(code.thread, 2), 1)), (self.tiling.slices - 1) * width
        column = code.let(feature + mod(code.thread, 2) * 8 + (code.thread & 2) * 2)
        for half in range(2):
            row = code.let(
                top + self.consumer.group * GROUP_ROWS + mod(code.warp, 4) * 16 + div(code.lane, 4) + 8 * half
            )
            start = code.let(div(code.position(out, [batch, head, row, column]), 4))
            for left in range(0, width, 16):
                first, second = (
                    code.let(extern("uint32", f"pair_{out.dtype}", accumulators[n], accumulators[n + 1]))
                    for n in (left // 2 + half * 2, left // 2 + half * 2 + 4)
                )
                other = code.let(extern("uint32", "shuffle_xor", select(odd, first, second), 1))
                inside = last_slice + left + 16 <= out.shape[3] or column < out.shape[3] - left
                with code.when(every(within(row, out.shape[2]), inside)):
                    words = pack([select(odd, other, first), select(odd, second, other)])
                    code.memory[out.buffer].store("uint32x2", start + left // 4, words)


def generate(step: MaskedAttention, config: Config, target: Target) -> GpuCode:
    tiling = AttentionTiling(step.attention, target, **config)
    roles = Roles(tiling.groups, registers=tiling.registers)
    code = GpuCode(step, tiling.blocks, roles.threads, min_blocks=1)
    scheduler, loader = _Scheduler(code, step, tiling), _Loader(code, tiling)
    main_loop = _MainLoop(code, tiling, loader.operands)
    return warp_specialized(code, roles, scheduler, loader, main_loop, partial(_Epilogue, code, tiling))


def configs(step: Step, target: Target) -> list[Config]:
    if not target.has(Feature.WGMMA) or not isinstance(step, Attention) or step.query.dtype not in HALF_TYPES:
        return []
    repeats = any(view.distinct != view.numel for view in (step.query, step.key, step.value))  # TMA has no stride 0
    if repeats or not is_tileable(step, _MAX_WIDTH) or not step.out.rows_are_aligned():
        return []
    return tilings(step, target)


def expand(op: Attention, config: Config, target: Target) -> list[Step]:
    ranging, step = with_key_ranges(op)
    return [*ranging, Launch("hopper_attention", generate, step, config)]


def priority(step: Attention, target: Target) -> float:
    return TEMPLATE - 0.5


FAMILY = Family("hopper_attention", configs, expand, quick=4, priority=priority)
