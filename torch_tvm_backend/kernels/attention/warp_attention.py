"""Attention on 16-bit tensor cores, for every GPU from Turing on.

Each warp keeps 16 queries in registers while tiles of keys and values stream through shared memory. Its softmax is
updated tile by tile, so no matrix of scores is ever stored. Tiles that no query of a block sees are skipped.
"""

from __future__ import annotations

import math

from ...ir import expr as E
from ...ir.size import highest, hint
from ...ir.steps import Launch, Loop, Step
from ...ir.target import Feature, Target
from ...ir.view import ALIGNMENT, View, ceil_div, round_up
from ...ops.attention import Attention
from ..codegen.code import GpuCode, Tir, div, every, extern, mod, select
from ..cuda.epilogue import ROWS, Located, WarpTile, epilogue_for, scratch_bytes
from ..cuda.mma_sync import Operand, multiply
from ..family import LAST, TEMPLATE, Config, Family, distinct, even_tile
from ..gemm.implicit import has_tensor_cores
from .block_lists import tiles_fit
from .masking import KeyTiles, MaskedAttention, VisibleKeys, with_key_ranges
from .softmax import Softmax, is_tileable

_SHORT_KEYS = 256  # beyond this the libraries' attention usually wins
_MAX_WIDTH = 128  # of a head; the sums of a wider one would not fit in registers
_VECTOR = ALIGNMENT // 2  # elements


def _pitch(view: View) -> int:
    """In vectors. An odd pitch keeps ldmatrix free of bank conflicts."""
    return round_up(view.shape[3], 16) // _VECTOR + 1


def _most_tiles(op: Attention, keys: int) -> int:
    if op.blocks:
        return sum(highest(each.indices.shape[3]) for each in op.blocks.lists) * (op.blocks.size[1] // keys)
    return ceil_div(highest(op.key.shape[2]), keys)


def _epilogue(op: Attention) -> Loop:
    return Loop(op.out.unsqueeze(0), E.ACCUMULATOR)


def _shared_bytes(op: Attention, warps: int, keys: int, stages: int) -> int:
    operands = ALIGNMENT * (warps * ROWS * _pitch(op.query) + stages * keys * (_pitch(op.key) + _pitch(op.value)))
    return max(operands, warps * scratch_bytes(_epilogue(op), round_up(op.value.shape[3], 16)))


class _Kernel:
    def __init__(self, step: MaskedAttention, config: Config) -> None:
        op = self.op = step.attention
        self.step, self.keys, self.stages = step, config["keys"], config["stages"]
        self.rows, self.width = config["warps"] * ROWS, round_up(op.value.shape[3], 16)
        grid = (*op.query.shape[:2], ceil_div(op.query.shape[2], self.rows))
        code = self.code = GpuCode(step, math.prod(grid), 32 * config["warps"])
        code.reserve_shared(_shared_bytes(op, **config))
        self.batch, self.head, tile = code.unravel(code.block, grid)
        self.key_head = code.let(div(self.head, op.query.shape[1] // op.key.shape[1]))
        self.first_row = code.let((grid[2] - 1 - tile) * self.rows)  # under a causal mask the last rows take longest
        self.warp, self.lane = code.let(code.warp, "warp"), code.let(code.lane, "lane")
        self.warp_row = code.let(self.first_row + self.warp * ROWS)
        self.base, self.most_tiles = code.shared_address(), _most_tiles(op, self.keys)

    def _key_start(self, tile: Tir) -> Tir:
        """In vectors. The values follow the keys."""
        op = self.op
        return self.rows * _pitch(op.query) + mod(tile, self.stages) * (self.keys * (_pitch(op.key) + _pitch(op.value)))

    def _copy(self, view: View, head: Tir, first: Tir, rows: int, start: Tir) -> None:
        code, across = self.code, _pitch(view) - 1
        for iteration in range(0, rows * across, code.threads):
            with code.when(iteration + code.threads <= rows * across or code.thread + iteration < rows * across):
                row, vector = code.unravel(code.thread + iteration, (rows, across))
                whole = view.shape[3] == across * _VECTOR or vector * _VECTOR < view.shape[3]
                wanted = code.let(every(first + row < view.shape[2], whole))
                position = code.position(view, [self.batch, head, first + row, vector * _VECTOR])
                source = code.memory[view.buffer].address("uint16", select(wanted, position, view.offset))
                destination = code.shared.address("uint32x4", start + row * (across + 1) + vector)
                code.call("cp_async_zfill", destination, source, wanted)

    def _fetch(self, tile: Tir, tiles: KeyTiles) -> None:
        code, op = self.code, self.op
        with code.when((isinstance(tile, int) and tile == 0) or tile < tiles.count):
            start, first = code.let(self._key_start(tile)), tiles.first_key(tile)
            self._copy(op.key, self.key_head, first, self.keys, start)
            self._copy(op.value, self.key_head, first, self.keys, start + self.keys * _pitch(op.key))
        code.call("cp_async_commit")

    def _fragment(self, address: Tir, vectors: int, how: str = "ldmatrix") -> Operand:
        words = self.code.call_for_four("uint32", how, address + vectors * ALIGNMENT)
        return Operand(self.code, words, round_to_tf32=False, exact=False)

    def _products(self, tile: Tir, queries: list[Operand]) -> Tir:
        code, pitch, lane = self.code, _pitch(self.op.key), self.lane
        scores = code.filled(self.keys // 2)
        place = self._key_start(tile) + (mod(lane, 8) + div(lane, 16) * 8) * pitch + mod(div(lane, 8), 2)
        address = code.let(self.base + place * ALIGNMENT)
        for depth, query in enumerate(queries):
            for left in range(0, self.keys, 16):
                keys = self._fragment(address, left * pitch + depth * 2)
                multiply(code, self.op.query.dtype, scores, left // 2, query, keys)
        return scores

    def _add_values(self, tile: Tir, probs: Tir, sums: Tir) -> None:
        code, op, pitch = self.code, self.op, _pitch(self.op.value)
        place = self._key_start(tile) + self.keys * _pitch(op.key) + mod(self.lane, 16) * pitch + div(self.lane, 16)
        address = code.let(self.base + place * ALIGNMENT)
        for top in range(0, self.keys, 16):
            pairs = ((probs[n], probs[n + 1]) for n in range(top // 2, top // 2 + 8, 2))
            words = [extern("uint32", f"pair_{op.value.dtype}", *pair) for pair in pairs]
            left = Operand(code, words, round_to_tf32=False, exact=False)
            for column in range(0, self.width, 16):
                values = self._fragment(address, top * pitch + column // _VECTOR, "ldmatrix_trans")
                multiply(code, op.value.dtype, sums, column // 2, left, values)

    def write(self) -> GpuCode:
        code, op = self.code, self.op
        code.grid_dependency_sync()
        self._copy(op.query, self.head, self.first_row, self.rows, 0)
        code.call("cp_async_commit")
        visible = VisibleKeys(code, self.step, self.batch, self.head)
        tiles = visible.tiles(self.first_row, self.rows, self.keys)
        ahead = self.stages - (self.stages < self.most_tiles)
        for tile in range(ahead):
            self._fetch(tile, tiles)
        sums, softmax = code.filled(self.width // 2), Softmax(code, op, visible, tiles, self.warp_row)
        code.call(f"cp_async_wait<{ahead}>")
        code.call("sync_block")
        place = (self.warp * ROWS + mod(self.lane, 16)) * _pitch(op.query) + div(self.lane, 16)
        address = code.let(self.base + place * ALIGNMENT)
        queries = [self._fragment(address, vector) for vector in range(0, _pitch(op.query) - 1, 2)]
        with code.loop(tiles.count) as tile:
            first_key = tiles.first_key(tile)
            if op.mask and not self.step.ranges:
                softmax.mask_values(first_key)
            code.call(f"cp_async_wait<{ahead - 1}>")
            code.call("sync_block")
            if ahead < self.most_tiles:
                self._fetch(tile + ahead, tiles)
            else:
                code.call("cp_async_commit")
            scores = self._products(tile, queries)
            softmax.update(scores, tile, first_key)
            softmax.rescale(sums, self.width)
            self._add_values(tile, scores, sums)
        softmax.normalize(sums, self.width)
        self._finish(sums)
        return code

    def _finish(self, sums: Tir) -> None:
        code, loop = self.code, _epilogue(self.op)
        code.call("sync_block")  # the stages become the epilogue's scratch

        def locate_row(_: int, row: Tir) -> Located:
            return [0, self.batch, self.head, code.let(self.warp_row + row)], self.warp_row + row < loop.shape[3]

        tile = WarpTile(1, self.width, 0, locate_row, scratch=code.let(self.warp * scratch_bytes(loop, self.width)))
        epilogue_for(code, [loop], tile).finish(sums)


def generate(step: MaskedAttention, config: Config, target: Target) -> GpuCode:
    return _Kernel(step, config).write()


def configs(step: Step, target: Target) -> list[Config]:
    if not isinstance(step, Attention) or not has_tensor_cores(step.query.dtype, target):
        return []
    if step.pages or step.dropout or not is_tileable(step, _MAX_WIDTH) or not tiles_fit(step.blocks, ROWS, 16):
        return []
    (batch, heads, queries, _), length = map(hint, step.query.shape), highest(step.key.shape[2])
    sparse = batch * heads * ceil_div(queries, ROWS) <= 4 * target.cores  # no two warps need share a scheduler
    shapes = [(4, 128), (2, 128), (4, 64), (2, 64)] if sparse else [(4, 64), (8, 64), (4, 128), (8, 128), (4, 32)]

    def fitting(warps: int, limit: int) -> list[Config]:
        keys = even_tile(length, limit)
        if step.blocks:
            warps, keys = math.gcd(warps, step.blocks.size[0] // ROWS), math.gcd(limit, step.blocks.size[1])
        config = {"warps": warps, "keys": keys, "stages": min(_most_tiles(step, keys), 4 if sparse else 2)}
        while config["stages"] > 2 and _shared_bytes(step, **config) > target.shared_memory // 2:
            config["stages"] -= 1
        return [config] if _shared_bytes(step, **config) <= target.shared_memory else []

    offered = [config for shape in shapes for config in fitting(*shape)]
    return distinct(offered) or fitting(4, 32)  # for wide heads in Turing's 64 KB


def expand(op: Attention, config: Config, target: Target) -> list[Step]:
    ranging, step = with_key_ranges(op)
    return [*ranging, Launch("attention", generate, step, config)]


def priority(step: Attention, target: Target) -> float:
    skips_more = (
        not step.is_plain or step.band or step.boolean or (step.masked_fill and step.mask)
    )  # than a library, which needs the flag
    is_short = hint(step.key.shape[2]) <= _SHORT_KEYS and not target.has(Feature.TCGEN05)
    return TEMPLATE if is_short or skips_more else LAST


FAMILY = Family("attention", configs, expand, quick=4, priority=priority)
