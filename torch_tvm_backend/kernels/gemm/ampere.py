"""Large convolutions and matmuls with mma.sync and cp.async, for Ampere, Ada and other cards without wgmma.

Each step of the sum stays within one tap, so a copy's address is its row's plus an offset that the block shares. Stages
are swizzled and need no padding, and each warp loads its fragments one instruction's depth ahead, across the barrier
too. A small, deep product splits its sum over several blocks, and a loop adds up their parts.
"""

from __future__ import annotations

import functools
import math
import operator
from dataclasses import replace

from tvm import tirx

from ...ir import expr as E
from ...ir.steps import Contraction, Conv, Launch, Loop, Step
from ...ir.target import Target
from ...ir.view import ALIGNMENT, View, allocate, ceil_div, round_up
from ..codegen.code import GpuCode, Tir, convert, div, equal, every, mod, select, within
from ..family import TEMPLATE, VENDOR, Config, Family, distinct
from .epilogue import WarpEpilogue, staging_for
from .implicit import Gemm, as_gemms, has_mma_sync, may_round
from .warp_mma import Fragment, element_position, multiply, prefetch_weights, zeroed_accumulators

_MAX_TAPS = 31  # one bit of a register for each
_MAX_STAGES = 4
_MIN_STEPS = 6  # of one block, in a split sum
_HEAVY_FLOPS = 1e10  # above this the libraries usually win
# (rows, columns, a warp's rows, a warp's columns): the time of a product relative to the best tile's
_TILES = {
    (128, 256, 64, 64): 1.0,
    (128, 128, 64, 64): 1.05,
    (256, 64, 64, 64): 1.15,
    (128, 64, 64, 32): 1.3,
    (64, 64, 32, 32): 1.7,
    (128, 32, 32, 32): 1.9,
}


def _chunks(gemm: Gemm, vectors: int) -> int:
    return ceil_div(gemm.channel_bytes, vectors * ALIGNMENT)


class _Kernel:
    """With a split sum, the epilogue's first axis runs over the parts."""

    def __init__(self, gemm: Gemm, config: Config) -> None:
        self.gemm, self.vectors, self.stages = gemm, config["vectors"], config["stages"]
        self.rows, self.columns, self.warp_rows, self.warp_columns = config["tile"]
        self.steps = math.prod(gemm.taps) * _chunks(gemm, self.vectors) // config["split"]
        self.pixels, self.stage_vectors = math.prod(gemm.pixels), (self.rows + self.columns) * self.vectors
        grid = (gemm.groups, ceil_div(self.pixels, self.rows), ceil_div(gemm.columns, self.columns), config["split"])
        warps = (self.rows // self.warp_rows, self.columns // self.warp_columns)
        code = self.code = GpuCode(gemm, math.prod(grid), 32 * math.prod(warps), min_blocks=1)
        staging = staging_for(gemm.epilogue, self.warp_columns)
        self.warp_scratch = staging.piece_bytes if staging else 0
        code.reserve_shared(max(self.stages * self.stage_vectors * ALIGNMENT, self.warp_scratch * math.prod(warps)))
        self.group, row_tile, column_tile, self.part = code.unravel(code.block, grid)
        self.first_row, self.first_column = code.let(row_tile * self.rows), code.let(column_tile * self.columns)
        self.warp = code.let(div(code.thread, 32), "warp")
        warp_row, warp_column = code.unravel(self.warp, warps)
        self.warp_row, self.warp_column = code.let(warp_row * self.warp_rows), code.let(warp_column * self.warp_columns)
        row, self.vector = code.unravel(code.thread, (code.threads // self.vectors, self.vectors))
        self.destination, self.base = code.let(self._swizzled(row, self.vector)), code.shared_address()
        tops = range(0, self.rows + self.columns, code.threads // self.vectors)
        self.copies = [self._x_row(row + top) if top < self.rows else self._weight_row(row + top) for top in tops]

    def _swizzled(self, row: Tir, vector: Tir) -> Tir:
        """In vectors from the start of a stage. Any eight neighbouring rows put a vector in eight different banks."""
        return row * self.vectors + (vector ^ mod(div(row, 8 // self.vectors), self.vectors))

    def _pixel(self, row: Tir) -> tuple[list[Tir], Tir]:
        flat = self.code.let(self.first_row + row)
        valid = self.pixels % self.rows == 0 or self.code.let(flat < self.pixels)
        return self.code.unravel(select(valid, flat, 0), self.gemm.pixels), valid

    def _x_row(self, row: Tir) -> tuple[View, Tir, Tir | None]:
        """The operand, the position of the thread's first vector, and a bit for each tap that meets the image."""
        code, gemm, (image, *pixel) = self.code, self.gemm, self._pixel(row)[0]
        y, x = (code.let(at * step - pad) for at, step, pad in zip(pixel, gemm.stride, gemm.padding, strict=True))
        channel = self.vector * (ALIGNMENT // gemm.x.itemsize)
        position = code.let(element_position(code, gemm.x, [self.group, image, y, x, channel]))
        if gemm.taps == (1, 1) and not any(gemm.padding) and min(gemm.dilation) > 0:
            return gemm.x, position, None
        down, across = (
            sum(select(within(convert(at + tap * gap, "int32"), size), 1 << tap * shift, 0) for tap in range(taps))
            for at, gap, size, taps, shift in zip(
                (y, x), gemm.dilation, gemm.x.shape[2:4], gemm.taps, (gemm.taps[1], 1), strict=True
            )
        )
        return gemm.x, position, code.let(down * across)

    def _weight_row(self, row: Tir) -> tuple[View, Tir, Tir | None]:
        weight, column = self.gemm.weight, tirx.min(self.first_column + row - self.rows, self.gemm.columns - 1)
        first = [self.group, column, 0, 0, self.vector * (ALIGNMENT // weight.itemsize)]
        return weight, self.code.let(element_position(self.code, weight, first)), None

    def _fetch(self, step: Tir, numbers: range) -> None:
        """Start some of the copies that fill a step's stage."""
        code, gemm, chunks = self.code, self.gemm, _chunks(self.gemm, self.vectors)
        tap_y, tap_x, chunk = code.unravel(self.part * self.steps + step, (*gemm.taps, chunks))
        channel = chunk * (self.vectors * ALIGNMENT // gemm.x.itemsize)
        whole = gemm.channel_bytes == chunks * self.vectors * ALIGNMENT
        exists = every(
            convert(step, "int32") < self.steps,
            whole or chunk * self.vectors + self.vector < gemm.channel_bytes // ALIGNMENT,
        )
        start, tap = (
            code.let(mod(step, self.stages) * self.stage_vectors + self.destination),
            tap_y * gemm.taps[1] + tap_x,
        )
        for number in numbers:
            view, position, meets = self.copies[number]
            gaps = gemm.dilation if number * code.threads < self.rows * self.vectors else (1, 1)
            terms = zip((tap_y * gaps[0], tap_x * gaps[1], channel), view.strides[2:], strict=True)
            position = position + sum(convert(at, code.index_type) * stride for at, stride in terms)
            wanted = every(exists, meets is None or equal(mod(convert(meets, "int32") >> tap, 2), 1))
            source = code.memory[view.buffer].address(f"uint{view.itemsize * 8}", position)
            code.call("copy_or_zero", code.shared.address("uint32x4", start + number * code.threads), source, wanted)

    def _load(self, words: Tir, step: Tir, depth: int) -> None:
        """The warp's fragments of x and then of the weight, for 32 bytes of the sum."""
        code, lane = self.code, mod(self.code.thread, 32)
        start = code.let(self.base + mod(step, self.stages) * (self.stage_vectors * ALIGNMENT))
        x = self._swizzled(self.warp_row + mod(lane, 16), depth * 2 + div(lane, 16))
        weight_row = self.rows + self.warp_column + mod(lane, 8) + div(lane, 16) * 8
        weight = self._swizzled(weight_row, depth * 2 + mod(div(lane, 8), 2))
        places = [(x, top) for top in range(0, self.warp_rows, 16)]
        places += [(weight, top) for top in range(0, self.warp_columns, 16)]
        for number, (place, top) in enumerate(places):
            address = start + place * ALIGNMENT + top * self.vectors * ALIGNMENT
            code.call("load_matrices", tirx.address_of(words[number * 4]), address)

    def _multiply(self, words: Tir, accumulators: Tir) -> None:
        code, slices, rounds = self.code, self.warp_rows // 16, self.gemm.x.dtype == "float32"
        fragments = [
            Fragment(code, [words[first + n] for n in range(4)], round_to_tf32=rounds, exact=False)
            for first in range(0, int(words.shape[0]), 4)
        ]
        for column, right in enumerate(fragments[slices:]):
            for block, left in enumerate(fragments[:slices]):
                first = (block * self.warp_columns + column * 16) // 2
                multiply(code, self.gemm.mma.name, accumulators, first, left, right)

    def _await_stage(self) -> None:
        self.code.call(f"finish_copies<{self.stages - 2}>")
        self.code.call("sync_block")

    def write(self) -> GpuCode:
        code, gemm, slices, depths = self.code, self.gemm, self.warp_rows // 16, self.vectors // 2
        prefetch_weights(code, gemm.weight)
        code.follow_predecessors()
        for step in range(self.stages - 1):
            self._fetch(step, range(len(self.copies)))
            code.call("close_copy_group")
        accumulators = zeroed_accumulators(code, slices * self.warp_columns // 2, gemm.mma.accumulator)
        words = [code.registers("uint32", (self.warp_rows + self.warp_columns) // 4) for _ in range(2)]
        self._await_stage()
        self._load(words[0], 0, 0)
        with code.loop(self.steps) as step:
            for depth in range(depths):
                if depth < depths - 1:
                    self._load(words[1 - depth % 2], step, depth + 1)
                    self._fetch(step + self.stages - 1, range(depth, len(self.copies), depths - 1))
                else:
                    code.call("close_copy_group")
                    self._await_stage()
                    self._load(words[0], step + 1, 0)
                self._multiply(words[depth % 2], accumulators)
        code.call("finish_copies<0>")
        code.call("sync_block")

        def locate_row(block: int, row: Tir) -> tuple[list[Tir], Tir]:
            pixel, valid = self._pixel(self.warp_row + block * 16 + row)
            return [self.group + self.part, *pixel], valid

        first_column = code.let(self.first_column + self.warp_column)
        epilogue = WarpEpilogue(code, gemm.epilogue, slices, self.warp_columns, first_column, locate_row, self.columns)
        epilogue.finish(accumulators, code.let(self.warp * self.warp_scratch))
        return code


def generate(gemm: Gemm, config: Config, target: Target) -> GpuCode:
    return _Kernel(gemm, config).write()


def _estimate(gemm: Gemm, tile: tuple[int, int, int, int], split: int, target: Target) -> float:
    """Cycles at 1,024 products a cycle on each multiprocessor. It only has to rank the configs for a race."""
    rows, columns = math.prod(gemm.pixels), gemm.columns
    blocks = gemm.groups * ceil_div(rows, tile[0]) * ceil_div(columns, tile[1]) * split
    depth = math.prod(gemm.taps) * gemm.channel_bytes / 2 / split + 100  # the epilogue, as so much more depth
    merging = 3000 + rows * columns * split / 200 if split > 1 else 0
    return ceil_div(blocks, target.cores) * tile[0] * tile[1] * depth * _TILES[tile] / 1024 + merging


def configs(step: Step, target: Target) -> list[Config]:
    if not isinstance(step, Contraction) or target.capability < 80 or not has_mma_sync(step, target):
        return []
    if not (may_round(step) or step.is_quantized) or (isinstance(step, Conv) and step.offsets):
        return []
    _, gemms = as_gemms(step)
    if not gemms or gemms[0].channel_bytes < 64 or any(math.prod(gemm.taps) > _MAX_TAPS for gemm in gemms):
        return []
    gemm, ranked = gemms[0], []
    may_split = len(gemms) == 1 and gemm.groups == 1 and not gemm.epilogue.place
    for tile in (tile for tile in _TILES if tile[1] < 2 * round_up(gemm.columns, 32)):
        for vectors in (8, 4) if _chunks(gemm, 8) * 2 == _chunks(gemm, 4) else (4,):
            stages = min(target.shared_memory // ((tile[0] + tile[1]) * vectors * ALIGNMENT), _MAX_STAGES)
            stages = min(stages, 3) if vectors == 8 else stages  # leaves room for another block
            steps = math.prod(gemm.taps) * _chunks(gemm, vectors)
            splits = [n for n in range(2, 17) if may_split and steps % n == 0 and steps >= n * _MIN_STEPS]
            split = min([1, *splits], key=functools.partial(_estimate, gemm, tile, target=target))
            if stages >= 3:
                config: Config = {"tile": list(tile), "vectors": vectors, "stages": stages, "split": split}
                ranked.append((_estimate(gemm, tile, split, target) * (1.0 if vectors == 8 else 1.12), config))
    return distinct([config for _, config in sorted(ranked, key=lambda entry: entry[0])])


def expand(step: Contraction, config: Config, target: Target) -> list[Step]:
    copies, gemms = as_gemms(step)
    if config["split"] == 1:
        return [*copies, *(Launch("ampere", generate, gemm, config) for gemm in gemms)]
    (gemm,), parts = gemms, range(config["split"])
    sums = allocate(step.accumulator.dtype, (len(parts), *gemm.epilogue.shape[1:]))
    total = functools.reduce(operator.add, (E.load(sums.narrow(0, part, 1)) for part in parts))
    launch = Launch("ampere", generate, replace(gemm, epilogue=Loop(sums, step.accumulator)), config)
    return [*copies, launch, replace(gemm.epilogue, value=E.substitute(gemm.epilogue.value, {step.accumulator: total}))]


def priority(step: Contraction, target: Target) -> float:
    return TEMPLATE + 0.2 if step.flops < _HEAVY_FLOPS or step.is_quantized else VENDOR + 0.55


FAMILY = Family("ampere", configs, expand, quick=4, priority=priority, outclassed_by="hopper")
