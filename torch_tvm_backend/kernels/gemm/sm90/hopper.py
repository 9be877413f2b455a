"""Convolution and matmul on Hopper's tensor cores.

One thread streams boxes of pixels and of weights into a ring of shared-memory stages with TMA, which fills
whatever lies outside a tensor with zeros: padding and ragged edges cost nothing. Warpgroups multiply the
stages with wgmma. A large product runs on a persistent grid; a small, deep one splits its sum over a cluster.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property

from tvm import tirx

from ....ir.steps import Launch, Step
from ....ir.target import Feature, Target
from ....ir.view import View, ceil_div
from ....ops.contraction import Contraction, Conv
from ...codegen.code import GpuCode, Tir, div, equal, every, extern, mod
from ...cuda.epilogue import WarpEpilogue
from ...cuda.mma_sync import prefetch_weights, zeroed_accumulators
from ...cuda.pipeline import BoxLoader, Instruction, MainLoop, Ring, Turns
from ...family import TEMPLATE, VENDOR, Config, Family
from ..implicit import Gemm, as_gemms, suits_wgmma
from .tiling import Tiling, tilings, useful_taps

_HEAVY_FLOPS = 1.5e11  # above this cuDNN and cuBLAS usually beat this template
MAX_STRIDE = 8  # TMA's limit


@dataclass(frozen=True)
class Work:
    """One of a block's tiles."""

    number: Tir
    corner: list[Tir]  # (group, image, y, x, column)
    taps: list[tuple[Tir, Tir]]  # the first and the count, along y and along x
    steps: Tir
    steps_before: Tir  # that the block ran for earlier tiles


@dataclass(frozen=True)
class WarpRows:
    """Which rows of a tile a warp's accumulators hold."""

    kernel: HopperKernel
    work: Work
    first: Tir

    def in_tile(self, block: int, row: Tir) -> Tir:
        return self.first + block * 64 + row

    def locate(self, block: int, row: Tir) -> tuple[list[Tir], Tir]:
        return self.kernel.locate(self.work, self.in_tile(block, row))


class HopperKernel:
    """Consumer warpgroups come first, then the producers."""

    arrivals = 1  # that fill a stage, beside its bytes
    widest_instruction = 256  # columns
    main_loop = MainLoop

    def __init__(self, gemm: Gemm, tiling: Tiling, op: Step | None = None) -> None:
        """`op` is the whole step, where the product is only a part of it."""
        self.gemm, self.tiling = gemm, tiling
        producers, self.register_split = self.warp_specialization()
        crowded = tiling.blocks > tiling.target.cores
        threads = tiling.consumers + producers
        code = self.code = GpuCode(op or gemm, tiling.blocks, threads, cluster=tiling.split, min_blocks=1 + crowded)
        ring, scratch = tiling.stages * tiling.stage_bytes, tiling.warp_scratch * tiling.consumers // 32
        code.reserve_shared(ring if tiling.persistent else max(ring, scratch))
        self.scratch = code.reserve_shared(scratch) if tiling.persistent else 0
        self.ring, self.turns = Ring(code, tiling.stages, tiling.stage_bytes), Turns(code, tiling.teams)
        self.depth = tiling.row_bytes // gemm.x.itemsize
        self.reuses_stages = tiling.persistent or tiling.steps > tiling.stages
        self.weight = self.loader(gemm.weight, (1, tiling.columns, 1, 1, self.depth), (1,) * 5, (False,) * 5)

    def loader(self, view: View, box: Sequence[int], steps: Sequence[int], moving: Sequence[bool]) -> BoxLoader:
        return BoxLoader(self.code, view, box, steps, moving)

    def warp_specialization(self) -> tuple[int, tuple[int, int] | None]:
        """The producer threads, and the registers of a producer and of a consumer if they are not to be equal."""
        if self.tiling.consumers > 128 and self.tiling.accumulators > 64:
            return 128, (40, 232)  # nine warps would get only 168 each
        return 32, None

    @cached_property
    def x(self) -> BoxLoader:
        gemm, (images, down, across) = self.gemm, self.tiling.box
        geometry = zip(gemm.taps, gemm.padding, gemm.pixels[1:], strict=True)
        shifted = [taps > 1 or pad != 0 or size > 1 for taps, pad, size in geometry]
        box = (1, images, down + self.tiling.span - 1, across, self.depth)
        return self.loader(gemm.x, box, (1, 1, *gemm.stride, 1), (False, False, *shifted, True))

    def write(self) -> GpuCode:
        code, tiling = self.code, self.tiling
        with code.when(equal(code.thread, tiling.consumers)):
            for operand in (self.weight,) if self.gemm.offsets else (self.x, self.weight):
                operand.prefetch_map()
            self.ring.initialize(self.arrivals, 4 * tiling.groups)
            self.turns.initialize(self.ring, 4 * tiling.groups)
            code.call("publish_shared_writes")
        prefetch_weights(code, self.gemm.weight)
        code.call("sync_block")
        code.follow_predecessors()
        warpgroup = code.let(extern("int32", "warp_uniform", div(code.thread, 128)), "warpgroup")
        with code.when(warpgroup >= tiling.consumers // 128):
            if self.register_split:
                code.call(f"yield_registers<{self.register_split[0]}>")
            self.produce()
            if tiling.split > 1:
                code.call("sync_warp")
                code.call("sync_cluster")
                code.call("sync_cluster")
        with code.otherwise():
            if self.register_split:
                code.call(f"take_registers<{self.register_split[1]}>")
            team = warpgroup if tiling.teams > 1 else 0
            with self.tiles() as work, code.when(tiling.teams == 1 or equal(mod(work.number, 2), team)):
                self._consume(work, warpgroup, team)
        return code

    @contextmanager
    def tiles(self) -> Iterator[Work]:
        code, gemm, tiling = self.code, self.gemm, self.tiling
        count = div(tiling.tiles + tiling.blocks - 1 - code.block, tiling.blocks) if tiling.persistent else 1
        if tiling.trim:
            done = code.registers("int32", 1)
            code.store(done, 0, 0)
        with code.loop(code.let(count)) as number:
            coordinates = code.unravel(div(code.block, tiling.split) + number * tiling.blocks, tiling.grid)
            axes = zip(coordinates, (1, *tiling.pitch, tiling.columns), (0, *tiling.origin, 0), strict=True)
            corner = [code.let(at * pitch + origin if origin else at * pitch) for at, pitch, origin in axes]
            if not tiling.trim:
                taps = [(0, gemm.taps[0] // tiling.span), (0, gemm.taps[1])]
                yield Work(number, corner, taps, tiling.steps, number * tiling.steps)
                return
            ranges = (useful_taps(gemm, d, corner[2 + d], tiling.box[1 + d], tirx.min, tirx.max) for d in range(2))
            taps = [(code.let(first), code.let(length)) for first, length in ranges]
            work = Work(number, corner, taps, code.let(taps[0][1] * taps[1][1] * tiling.chunks), code.let(done[0]))
            yield work
            code.store(done, 0, work.steps_before + work.steps)

    def free_slot(self, work: Work, step: Tir) -> Tir:
        count = work.steps_before + step
        return self.ring.await_empty(count) if self.reuses_stages else self.ring.locate(count)[0]

    def locate(self, work: Work, row: Tir) -> tuple[list[Tir], Tir]:
        """The (group, image, y, x) of a tile's row, and whether the output has that pixel."""
        code, box = self.code, self.tiling.box
        row = code.let(row, "row")
        position = [code.let(a + b) for a, b in zip(work.corner[1:4], code.unravel(row, box), strict=True)]
        ragged = (at < size for at, size, length in zip(position, self.gemm.pixels, box, strict=True) if size % length)
        return [work.corner[0], *position], every(math.prod(box) == self.tiling.rows or row < math.prod(box), *ragged)

    def produce(self) -> None:
        code, gemm, tiling = self.code, self.gemm, self.tiling
        with code.when(equal(code.thread, tiling.consumers)), self.tiles() as work, code.loop(work.steps) as step:
            group, image, y, x, column = work.corner
            (first_y, _), (first_x, across) = work.taps
            slot, number = self.free_slot(work, step), code.let(mod(code.block, tiling.split) * tiling.steps + step)
            tap, channel = code.let(div(number, tiling.chunks)), code.let(mod(number, tiling.chunks) * self.depth)
            tap_row = code.let(div(tap, across) if isinstance(across, int) else tirx.truncdiv(tap, across))
            tap_y, tap_x = code.let(first_y + tap_row), code.let(first_x + tap - tap_row * across)
            full, start = code.let(self.ring.full + slot * 8), code.let(self.ring.base + slot * tiling.stage_bytes)
            code.call("arrive_expecting", full, tiling.loaded_bytes)
            top = y * gemm.stride[0] - gemm.padding[0] + tap_y * gemm.dilation[0]
            left = x * gemm.stride[1] - gemm.padding[1] + tap_x * gemm.dilation[1]
            self.x.load(start, full, (group, image, top, left, channel))
            for row in range(tiling.span):
                destination = start + tiling.x_bytes + row * tiling.columns * tiling.row_bytes
                self.weight.load(destination, full, (group, column, tap_y + row, tap_x, channel))

    def epilogue(self, work: Work, rows: WarpRows, team: Tir) -> WarpEpilogue:
        tiling = self.tiling
        return WarpEpilogue(self.code, self.gemm.epilogue, tiling.slices, tiling.columns, work.corner[4], rows.locate)

    def _consume(self, work: Work, warpgroup: Tir, team: Tir) -> None:
        code, tiling = self.code, self.tiling
        first_row = code.let(mod(warpgroup, tiling.groups) * tiling.slices * 64, "first_row")
        warp = code.let(div(code.thread, 32), "warp")
        epilogue = self.epilogue(work, WarpRows(self, work, first_row + mod(warp, 4) * 16), team)
        epilogue.begin(spare_registers=tiling.blocks <= tiling.target.cores)
        accumulators = zeroed_accumulators(code, tiling.accumulators, self.gemm.mma.accumulator)
        main = self.main_loop(code, self.ring, self.gemm.mma, tiling.row_bytes, self.instructions(), accumulators)
        self.turns.take(self.ring, team, work.number)
        reused = self.reuses_stages and tiling.steps > 1
        main.issue(work.steps_before, work.steps, first_row * tiling.row_bytes, tiling.x_bytes, release=reused)
        self.turns.hand_over(self.ring, team)
        main.finish()
        if tiling.persistent:
            self.ring.release(work.steps_before + (work.steps - 1))
        if tiling.staging and not tiling.persistent:
            code.call("sync_threads", tiling.consumers)  # the stages become the epilogue's scratch
        scratch = code.let(self.scratch + warp * tiling.warp_scratch, "scratch")
        if tiling.split > 1:
            epilogue.finish_split(accumulators, scratch, self.ring.base)
        else:
            epilogue.finish(accumulators, scratch)

    def instructions(self) -> list[Instruction]:
        tiling = self.tiling
        width = tiling.columns // ceil_div(tiling.columns, self.widest_instruction)
        depths = range(0, min(tiling.row_bytes, self.gemm.channel_bytes), 32)  # the rest of a row is zeros
        places = itertools.product(range(tiling.span), depths, range(tiling.slices), range(0, tiling.columns, width))
        return [
            Instruction(
                (tap * tiling.box[2] + block * 64) * tiling.row_bytes + depth,
                (tap * tiling.columns + left) * tiling.row_bytes + depth,
                width,
                (block * tiling.columns + left) // 2,
            )
            for tap, depth, block, left in places
        ]


def generate(gemm: Gemm, config: Config, target: Target) -> GpuCode:
    return HopperKernel(gemm, Tiling(gemm, target, **config)).write()


def configs(step: Step, target: Target) -> list[Config]:
    if not target.has(Feature.WGMMA) or not isinstance(step, Contraction) or not suits_wgmma(step):
        return []
    if isinstance(step, Conv) and step.offsets:
        return []
    _, gemms = as_gemms(step)
    offered = tilings(gemms[0], target) if gemms and max(gemms[0].stride) <= MAX_STRIDE else []
    return [config for config in offered if all(Tiling(gemm, target, **config).is_valid() for gemm in gemms[1:])]


def expand(step: Contraction, config: Config, target: Target) -> list[Step]:
    copies, gemms = as_gemms(step)
    return [*copies, *(Launch("hopper", generate, gemm, config) for gemm in gemms)]


def priority(step: Contraction, target: Target) -> float:
    return VENDOR + 0.5 if step.flops > _HEAVY_FLOPS else TEMPLATE


FAMILY = Family("hopper", configs, expand, quick=4, priority=priority)
