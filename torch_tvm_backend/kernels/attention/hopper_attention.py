"""Attention on Hopper's tensor cores, with warp specialization.

One thread streams tiles of queries, keys and values through three pipelines with TMA. Each consumer
warpgroup owns 64 queries: it multiplies them with a tile of keys by wgmma, turns the scores into probabilities in its
registers, and multiplies those with the values. One warpgroup's softmax overlaps the others' products, and its own
next one. The grid is persistent, and tiles that no query of a block sees are never loaded.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial

from tvm import tirx

from ...ir.size import highest, hint
from ...ir.steps import Launch, Step
from ...ir.target import Feature, Target
from ...ir.view import HALF_TYPES
from ...ops.attention import Attention
from ..codegen.code import GpuCode, Tir, convert, div, equal, extern, mod, select
from ..cuda.schedulers import TileScheduler, Work
from ..cuda.warp_specialized import Consumer, Loader, MainLoop, Roles, warp_specialized
from ..cuda.wgmma import fence_operand, wgmma_group, wgmma_wait
from ..family import TEMPLATE, Config, Family
from .block_lists import longest_first
from .dropout import KeptScores
from .hopper_tiling import GROUP_ROWS, AttentionTiling, tile_bytes, tilings
from .masking import KeyTiles, MaskedAttention, VisibleKeys, with_key_ranges
from .operands import Operand, store_rows
from .softmax import Softmax, is_tileable

_MAX_WIDTH = 512


@dataclass(frozen=True)
class QueryTile(Work):
    """One tile of one head's queries. Its corner is (batch, head, query, feature of the values), and a step is a tile
    of keys."""

    visible: VisibleKeys
    tiles: KeyTiles


class _Scheduler(TileScheduler[QueryTile]):
    """Tiles are dealt out back and forth across the blocks, which evens out work that shrinks steadily.

    Where it starts anew with each section, a block takes a section's n-th longest tile and its n-th shortest together.
    """

    def __init__(self, code: GpuCode, step: MaskedAttention, tiling: AttentionTiling) -> None:
        self._step, self._tiling, self._backwards = step, tiling, tiling.blocks - 1 - code.block
        rounds, rest = divmod(tiling.tiles // tiling.dealt_together, tiling.blocks)
        extra = convert(self._place(code, rounds) < rest, "int32") if rest else 0
        super().__init__(code, (rounds + extra) * tiling.dealt_together)

    def _place(self, code: GpuCode, number: Tir) -> Tir:
        """The block's place in that round."""
        if isinstance(parity := mod(number, 2), int):
            return self._backwards if parity else code.block
        return select(equal(parity, 0), code.block, self._backwards)

    def _flat_tile(self, number: Tir) -> Tir:
        code, tiling = self.code, self._tiling
        turn = div(number, tiling.dealt_together)
        dealt = turn * tiling.blocks + self._place(code, turn)
        if tiling.dealt_together == 1:
            return dealt
        length = math.prod(tiling.grid[1:])
        section, rank = code.unravel(dealt, (tiling.grid[0], length // 2))
        return section * length + select(equal(mod(number, 2), 0), rank, length - 1 - rank)

    def _first_row(self, batch: Tir, head: Tir, turn: Tir) -> Tir:
        code, tiling, order = self.code, self._tiling, self._step.order
        if order is None or tiling.op.blocks is None:
            return (tiling.row_tiles - 1 - turn) * tiling.rows + tiling.first_row
        rows = tiling.op.blocks.size[0]
        place = code.position(order, [batch, head, div(turn, rows // tiling.rows)])
        return code.memory[order.buffer].load("int32", place) * rows + mod(turn, rows // tiling.rows) * tiling.rows

    def work(self, number: Tir, first_step: Tir) -> QueryTile:
        code, tiling = self.code, self._tiling
        section, tile, member, part = code.unravel(self._flat_tile(number), tiling.grid)
        batch, head = code.unravel(section * tiling.grid[2] + member, tiling.op.query.shape[:2])
        first_row = code.let(self._first_row(batch, head, tile), "first_row")
        visible = VisibleKeys(code, self._step, batch, head)
        tiles = visible.tiles(first_row, tiling.rows, tiling.keys)
        return QueryTile(number, (batch, head, first_row, part * tiling.width), tiles.count, first_step, visible, tiles)


class _Loader(Loader[QueryTile]):
    threads = 32  # the scheduler needs a whole warp to read the ranges of keys

    def __init__(self, code: GpuCode, tiling: AttentionTiling) -> None:
        self._code, self._tiling, op, warps = code, tiling, tiling.op, 4 * tiling.groups
        rings = list(zip(tiling.shapes, (tiling.query_stages, tiling.stages, tiling.stages), strict=True))
        starts = [code.reserve_shared(stages * tile_bytes(*shape, op.query.itemsize), 1024) for shape, stages in rings]
        value = op.value.permute(0, 1, 3, 2) if tiling.is_float8 else op.value
        each = zip((op.query, op.key, value), starts, rings, strict=True)
        self.pipelines = self.operands = [Operand(code, view, start, *ring, warps) for view, start, ring in each]
        self.maps = [operand.map for operand in self.operands]

    def load(self, work: QueryTile) -> None:
        code, op, (queries, keys, values) = self._code, self._tiling.op, self.operands
        batch, head, first_row, first_feature = work.corner
        with code.when(equal(code.lane, 0)):
            queries.load(work.number, batch, head, first_row)
            key_head = code.let(div(head, op.query.shape[1] // op.key.shape[1]))
            # Unrolled, the loop would spill from the few registers that float8's consumers leave.
            steps = code.let(extern("int32", "opaque", work.steps)) if self._tiling.is_float8 else work.steps
            lead = int(self._tiling.is_shallow)  # the keys' stage is free sooner, so they go a step ahead
            if lead:
                keys.load(work.first_step, batch, key_head, work.tiles.first_key(0))
            with code.loop(steps) as step:
                first_key = work.tiles.first_key(step)
                with code.when(not lead or convert(step + 1, "int32") < steps):
                    row = work.tiles.first_key(step + 1) if lead else first_key
                    keys.load(work.first_step + step + lead, batch, key_head, row)
                corner = (first_feature, first_key) if self._tiling.is_float8 else (first_key, first_feature)
                values.load(work.first_step + step, batch, key_head, *corner)
        code.call("sync_warp")


class AttentionMainLoop(MainLoop[QueryTile]):
    """FlashAttention-3's. Named barriers make the warpgroups start their products in turn (ping-pong)."""

    def __init__(self, code: GpuCode, step: Step, tiling: AttentionTiling, operands: Sequence[Operand]) -> None:
        self.step = step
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

    def _start_scores(self, work: QueryTile, group: Tir, step: Tir, scores: Tir) -> None:
        code, query = self.code, self.op.query
        places = [(0, feature) for feature in range(0, query.shape[3], 32 // query.itemsize)]
        queries = self.queries.descriptors(work.number, places, group * GROUP_ROWS)
        keys = self.keys.descriptors(step, places)
        with wgmma_group(code):
            for depth, operands in enumerate(zip(queries, keys, strict=True)):
                form = "wgmma" if depth else "starting_wgmma"
                code.call(f"{form}_{query.dtype}_{self.tiling.keys}", tirx.address_of(scores[0]), *operands)

    def start_softmax(self, work: QueryTile, first_row: Tir) -> Softmax:
        return Softmax(self.code, self.op, work.visible, work.tiles, first_row)

    def _draw(self, work: QueryTile, softmax: Softmax, first_key: Tir) -> KeptScores | None:
        dropout, place = self.op.dropout, (*work.corner[:2], softmax.rows[0], first_key)
        return KeptScores(self.code, dropout, place, self.tiling.keys, over_keys=False) if dropout else None

    def _drop(self, scores: Tir, kept: KeptScores | None) -> None:
        """After the rows' sums have been taken."""
        if kept:
            for n in range(self.tiling.keys // 2):
                self.code.store(scores, n, kept(n, scores[n]))

    def round_probabilities(self, scores: Tir, probs: Tir) -> None:
        with self.code.loop(self.tiling.keys // 4, "unrolled") as n:
            self.code.store(probs, n, extern("uint32", f"pair_{self.op.key.dtype}", scores[n * 2], scores[n * 2 + 1]))

    def start_sums(self, step: Tir, probs: Tir, sums: Tir) -> None:
        code, name = self.code, f"register_wgmma_{self.op.value.dtype}_{self.tiling.width}"
        values = self.values.descriptors(step, [(key, 0) for key in range(0, self.tiling.keys, 16)])
        fence_operand(code, probs)
        fence_operand(code, sums)
        with wgmma_group(code):
            for depth, operand in enumerate(values):
                code.call(name, tirx.address_of(sums[0]), tirx.address_of(probs[depth * 4]), operand)

    def finish_sums(self, step: Tir, sums: Tir) -> None:
        self._finish(sums, self.values, step)

    def rescale(self, softmax: Softmax, sums: Tir) -> None:
        softmax.rescale(sums, self.tiling.width)

    def _finish(self, results: Tir, operand: Operand, step: Tir, pending: int = 0) -> None:
        wgmma_wait(self.code, results, pending)
        operand.consumer_release(step)

    def run(self, work: QueryTile, consumer: Consumer) -> Tir:
        code, tiling, group, first, steps = self.code, self.tiling, consumer.group, work.first_step, work.steps
        group_row = code.let(work.corner[2] + group * GROUP_ROWS)
        if (
            self.op.is_banded and not self.op.blocks and tiling.groups > 1
        ):  # the upper warpgroups may not see the block's last tiles
            end = group_row + (GROUP_ROWS + self.op.diagonals[1])
            steps = code.let(tirx.min(work.visible.count(work.tiles.first, end, tiling.keys), steps))
        softmax = self.start_softmax(work, group_row + mod(code.warp, 4) * 16)
        scores = code.registers("float32", tiling.keys // 2)
        probs, sums = code.registers("uint32", tiling.keys * self.op.key.itemsize // 8), code.filled(tiling.width // 2)
        self.queries.consumer_wait(work.number)
        self.keys.consumer_wait(first)
        self._start_scores(work, group, first, scores)
        first_key = work.tiles.first_key(0)  # a list's load is hidden behind the product
        kept = self._draw(work, softmax, first_key)
        self._finish(scores, self.keys, first)
        softmax.update(scores, 0, first_key)
        self._drop(scores, kept)
        self.round_probabilities(scores, probs)
        if not tiling.is_shallow:
            self.values.consumer_wait(first)
        for _ in range(bool(self.op.blocks) or highest(self.op.key.shape[2]) > tiling.keys):
            with code.loop(code.let(steps - 1)) as previous:
                step = code.let(first + previous + 1)
                self.keys.consumer_wait(step)
                if tiling.is_shallow:
                    self.values.consumer_wait(step - 1)
                with self._turn(group):
                    if not tiling.overlap:
                        self.start_sums(step - 1, probs, sums)
                        self.finish_sums(step - 1, sums)
                    self._start_scores(work, group, step, scores)
                    if tiling.overlap:
                        self.start_sums(step - 1, probs, sums)
                first_key = work.tiles.first_key(previous + 1)
                kept = self._draw(work, softmax, first_key)
                self._finish(scores, self.keys, step, pending=int(tiling.overlap))
                softmax.update(scores, previous + 1, first_key)
                self._drop(scores, kept)
                fence_operand(code, scores)
                # A wait's branch keeps ptxas from moving the next one above the softmax. That for Q passes at once.
                operand, number = (self.queries, work.number) if tiling.is_shallow else (self.values, step)
                operand.consumer_wait(number)
                if tiling.overlap:
                    self.finish_sums(step - 1, sums)
                    fence_operand(code, scores)
                self.rescale(softmax, sums)
                self.round_probabilities(scores, probs)
        self.queries.consumer_release(work.number)
        last = code.let(first + steps - 1)
        if tiling.is_shallow:
            self.values.consumer_wait(last)
        self.start_sums(last, probs, sums)
        self.finish_sums(last, sums)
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
    code: GpuCode
    tiling: AttentionTiling
    work: QueryTile
    consumer: Consumer

    def begin(self) -> None:
        """It loads nothing."""

    def finish(self, accumulators: Tir) -> None:
        (*head, top, feature), tiling = self.work.corner, self.tiling
        top += self.consumer.group * GROUP_ROWS + mod(self.code.warp, 4) * 16
        store_rows(self.code, tiling.op.out, (*head, top, feature), accumulators, (tiling.slices - 1) * tiling.width)


def attention_kernel(
    launched: Step, step: MaskedAttention, config: Config, target: Target, kind: type[AttentionMainLoop]
) -> GpuCode:
    tiling = AttentionTiling(step.attention, target, **config)
    roles = Roles(tiling.groups, registers=tiling.registers)
    code = GpuCode(launched, tiling.blocks, roles.threads, min_blocks=1)
    scheduler, loader = _Scheduler(code, step, tiling), _Loader(code, tiling)
    main_loop = kind(code, launched, tiling, loader.operands)
    return warp_specialized(code, roles, scheduler, loader, main_loop, partial(_Epilogue, code, tiling))


def generate(step: MaskedAttention, config: Config, target: Target) -> GpuCode:
    return attention_kernel(step, step, config, target, AttentionMainLoop)


def configs(step: Step, target: Target) -> list[Config]:
    if not target.has(Feature.WGMMA) or not isinstance(step, Attention) or step.query.dtype not in HALF_TYPES:
        return []
    repeats = any(view.distinct != view.numel for view in (step.query, step.key, step.value))  # TMA has no stride 0
    if repeats or step.pages or not is_tileable(step, _MAX_WIDTH) or not step.out.rows_are_aligned():
        return []
    return tilings(step, target)


def expand(op: Attention, config: Config, target: Target) -> list[Step]:
    ranging, step = with_key_ranges(op)
    if op.blocks and hint(AttentionTiling(op, target, **config).tiles) > target.cores:
        ordering, order = longest_first(op.blocks, op.scores)
        ranging, step = [*ranging, *ordering], replace(step, order=order)
    return [*ranging, Launch("hopper_attention", generate, step, config)]


def priority(step: Attention, target: Target) -> float:
    return TEMPLATE - 0.5


FAMILY = Family("hopper_attention", configs, expand, quick=4, priority=priority)
