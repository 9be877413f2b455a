"""The consumer warps of the streaming template. Weights are mma.sync's 16-row operand, and x its 8-column one."""

from __future__ import annotations

from tvm import tirx

from ...ir.view import ALIGNMENT
from ..codegen.code import GpuCode, Tir, convert, div, lane, minimum, mod
from ..cuda.mma_sync import Operand, products, shared_words
from ..cuda.pipeline import Pipeline
from .prologue import Prologue
from .tiling import SUMS_PITCH, StreamingTiling

_WORKING_REGISTERS = 24  # the rest may hold sums and x
_CHAINS = 2  # independent sums, which hide the instruction's latency


class MainLoop:
    def __init__(self, code: GpuCode, tiling: StreamingTiling, warp: Tir) -> None:
        self._code, self._tiling, self._warp = code, tiling, warp
        self._lane = code.let(code.lane)
        self._chunk_words, self._count = tiling.row_blocks * tiling.layout.x_words, tiling.steps * tiling.warp_chunks
        # Registers hold this many chunks of x: all of the warp's, or else those that come next from global memory.
        room = (tiling.registers - _WORKING_REGISTERS - 4 * tiling.row_blocks) // self._chunk_words
        fits = room >= self._count * (2 if tiling.x_bytes else 1)
        self._lookahead = self._count if fits else 0 if tiling.x_bytes else max(room // 2, 1)
        self._held = code.registers("uint32", max(self._lookahead, 1) * self._chunk_words, "x")
        self._chains = _CHAINS if tiling.row_blocks == 1 else 1
        self._x_start = code.reserve_shared(tiling.x_bytes, 128)

    def _chunk(self, step: Tir, number: Tir) -> tuple[Tir, Tir, Tir]:
        """This warp's chunk of that number: its place in the stage and along the depth, and whether it exists."""
        tiling = self._tiling
        local = self._code.let(self._warp + number * tiling.warps)
        chunk = self._code.let(step * tiling.stage_chunks + local)
        if tiling.stage_chunks % tiling.warps == 0 and tiling.chunks % tiling.stage_chunks == 0:
            return local, chunk, True
        return local, minimum(chunk, tiling.chunks - 1), chunk < tiling.chunks

    def _x_words(self, chunk: Tir, block: int) -> list[Tir]:
        """This lane's part of 8 rows of a chunk. Past the last row, that row is read again."""
        code, tiling, lane_id = self._code, self._tiling, self._lane
        count, run = tiling.layout.x_words, tiling.layout.x_run
        by_matrix = bool(tiling.x_bytes) and run == 1
        row = minimum(block * 8 + (mod(lane_id, 8) if by_matrix else div(lane_id, 4)), tiling.op.rows - 1)
        start = chunk * count * 16 + (div(lane_id, 8) * ALIGNMENT if by_matrix else mod(lane_id, 4) * run * 4)
        if tiling.x_bytes:
            start = code.let(self._x_start + row * tiling.x_pitch + start)
            if by_matrix:
                rows = (code.shared_address() + start + n * 64 for n in range(count // 4))
                return [word for at in rows for word in code.call_for_four("uint32", "ldmatrix", at)]
            return [
                word for n in range(count // 4) for word in shared_words(code, div(start + n * ALIGNMENT, ALIGNMENT))
            ]
        x = tiling.op.x.attr
        start = code.let((convert(row, code.index_type) * x.strides[0] + x.offset) * x.itemsize + start)
        if run == 1:
            return [code.memory[x.buffer].load("uint32", div(start, 4) + 4 * n) for n in range(count)]
        places = (div(start, ALIGNMENT) + n for n in range(count // 4))
        vectors = [code.let(code.memory[x.buffer].load("uint32x4", at)) for at in places]
        return [lane(vector, n) for vector in vectors for n in range(4)]

    def _fetch_x(self, number: Tir) -> None:
        """Into the registers that are free for this warp's chunk of that number."""
        tiling = self._tiling
        chunk = self._chunk(div(number, tiling.warp_chunks), mod(number, tiling.warp_chunks))[1]
        words = (word for block in range(tiling.row_blocks) for word in self._x_words(chunk, block))
        for n, word in enumerate(words):
            self._code.store(self._held, mod(number, self._lookahead) * self._chunk_words + n, word)

    def _x(self, number: Tir, chunk: Tir) -> list[list[Tir]]:
        words, blocks = self._tiling.layout.x_words, range(self._tiling.row_blocks)
        if not self._lookahead:
            return [self._x_words(chunk, block) for block in blocks]
        first = mod(number, self._lookahead) * self._chunk_words
        return [[self._held[first + block * words + n] for n in range(words)] for block in blocks]

    def _multiply_chunk(self, sums: Tir, weights: list[list[Tir]], x: list[list[Tir]]) -> None:
        code, op = self._code, self._tiling.op
        floats = op.dtype == "float32"
        split = floats and not op.tf32
        # Tensor cores truncate their sums, and over a long one that bias would undo the gain of splitting.
        into = code.filled(4 * len(x)) if split else sums
        for pair in range(0, len(x[0]), 2):
            words = [unit[pair + half] for half in range(2) for unit in weights]
            a = Operand(code, words, round_to_tf32=floats, exact=split)
            for block, rows in enumerate(x):
                b = Operand(code, rows[pair : pair + 2], round_to_tf32=floats, exact=split)
                at = 4 * (block if split else block + pair // 2 % self._chains)
                for left, right in products(a, b):
                    code.call(f"mma_{op.dtype}", tirx.address_of(into[at]), *left, *right)
        for n in range(4 * len(x)) if split else ():
            code.store(sums, n, sums[n] + into[n])

    def _send_sums(self, sums: Tir, pipeline: Pipeline, index: Tir) -> None:
        code, rows = self._code, self._tiling.most_rows
        stage = pipeline.producer_acquire(index)
        start = code.let(div(code.let(stage.offset), 4) + self._warp * rows * SUMS_PITCH + div(self._lane, 4))
        for block in range(self._tiling.row_blocks):
            for odd in range(min(2, rows - block * 8)):
                row = code.let(block * 8 + mod(self._lane, 4) * 2 + odd)
                with code.when(block * 8 + 8 <= rows or row < rows):
                    for unit in range(2):
                        head, *rest = (sums[4 * (block + n) + unit * 2 + odd] for n in range(self._chains))
                        code.shared.store("float32", start + row * SUMS_PITCH + unit * 8, sum(rest, head))
        pipeline.producer_commit(stage)

    def _multiply_stage(self, stage: Tir, step: Tir, sums: Tir) -> None:
        code, tiling = self._code, self._tiling
        for within in range(tiling.warp_chunks):
            (local, chunk, exists), number = self._chunk(step, within), step * tiling.warp_chunks + within
            with code.when(exists):
                fragments = tiling.layout.fragments(code, stage, local, self._lane)
                self._multiply_chunk(sums, fragments, self._x(number, chunk))
            if 0 < self._lookahead < self._count:
                with code.when(convert(number + self._lookahead, "int32") < self._count):
                    self._fetch_x(number + self._lookahead)

    def run(self, weights: Pipeline, results: Pipeline, tiles: Tir) -> None:
        code, tiling = self._code, self._tiling
        if tiling.x_bytes:
            Prologue(code, tiling).run(self._x_start)
        resident = self._lookahead == self._count
        for number in range(self._lookahead if resident else 0):
            self._fetch_x(number)
        with code.loop(tiles) as tile:
            sums = code.filled(4 * tiling.row_blocks * self._chains)
            for number in range(0 if resident else self._lookahead):
                self._fetch_x(number)
            with code.loop(tiling.steps, "unrolled" if self._lookahead else "serial") as step:
                index = code.let(tile * tiling.steps + step)
                self._multiply_stage(code.let(weights.consumer_wait(index).offset), step, sums)
                if tiling.bulk:  # an arrival can overtake loads, whose data the next bulk copy would overwrite
                    with code.when(convert(index + weights.stages, "int32") < tiles * tiling.steps):
                        code.call("fence_proxy_async")
                weights.consumer_release(index, sync_warp=True)
            self._send_sums(sums, results, tile)
