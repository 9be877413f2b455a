"""Large matmuls and pointwise convs on Hopper, alone, gated, or with a rotary embedding.

A persistent, warp-specialized kernel. Clusters of two blocks share one operand by TMA multicast, tiles are visited in
bands of rows that stay in L2, and the epilogue stores straight from the registers.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

from tvm import tirx

from ....ir import domain
from ....ir import expr as E
from ....ir.dtypes import DTYPES, MMAS
from ....ir.steps import Launch, Loop, Step
from ....ir.target import Feature, Target
from ....ir.view import FLOAT_TYPES
from ....ops.contraction import Contraction, Conv
from ....ops.group import Group
from ....ops.group.gated import Gated
from ....ops.group.rotary import Rotary
from ...codegen.code import GpuCode, Tir, div, equal, extern, mod
from ...cuda.mma_sync import zeroed_accumulators
from ...cuda.pipeline import BoxLoader, Instruction, MainLoop, Ring, Turns
from ...cuda.register_epilogue import ColumnVectors, RegisterEpilogue, SectionEpilogue, in_runs
from ...family import TEMPLATE, Config, Family
from ..implicit import as_gemms, suits_wgmma
from .large_tiling import ROW_BYTES, LargeTiling, Product, large_tilings, sums_of

_SMALLEST_SHARE = 0.6  # of the multiprocessors that tiles of 128 by 128 must fill


class _Kernel:
    """Consumer warpgroups come first, then the producer's."""

    def __init__(self, tiling: LargeTiling) -> None:
        product, self.tiling = tiling.product, tiling
        blocks = tiling.clusters * tiling.cluster
        code = self.code = GpuCode(product, blocks, tiling.consumers + 128, cluster=tiling.cluster, min_blocks=1)
        code.reserve_shared(tiling.stages * tiling.stage_bytes)
        self.ring, self.turns = Ring(code, tiling.stages, tiling.stage_bytes, tiling.cluster), Turns(code, tiling.teams)
        self.vectors = ColumnVectors(code, tiling)
        self.rank = code.let(mod(code.block, tiling.cluster), "rank")
        self.depth = ROW_BYTES // product.x.itemsize
        self.x = BoxLoader(code, product.x, (tiling.rows // tiling.cluster_shape[1], self.depth), (1, 1), (True, True))
        box = (tiling.columns // tiling.weight_boxes // (4 * product.run), product.run // 2, 4, 2, self.depth)
        self.weights = [BoxLoader(code, in_runs(w, product.run), box, (1,) * 5, (True,) * 5) for w in product.weights]
        tiles = tiling.grid[0] * tiling.grid[1]
        self.tile_count = code.let(div(tiles + tiling.clusters - 1 - div(code.block, tiling.cluster), tiling.clusters))

    def write(self) -> GpuCode:
        code, tiling = self.code, self.tiling
        with code.when(equal(code.thread, tiling.consumers)):
            for loader in (self.x, *self.weights):
                loader.prefetch_map()
            self.ring.initialize(1, 4 * tiling.groups)
            self.turns.initialize(self.ring, 4 * tiling.groups)
            code.call("publish_barriers" if tiling.cluster > 1 else "publish_shared_writes")
        code.call("sync_cluster" if tiling.cluster > 1 else "sync_block")
        code.follow_predecessors()
        warpgroup = code.let(extern("int32", "warp_uniform", div(code.thread, 128)), "warpgroup")
        with code.when(warpgroup >= tiling.consumers // 128):
            code.call(f"yield_registers<{tiling.register_split[0]}>")
            with code.when(equal(code.thread, tiling.consumers)):
                self._produce()
        with code.otherwise():
            code.call(f"take_registers<{tiling.register_split[1]}>")
            team = warpgroup if tiling.teams > 1 else 0
            with self._tiles(team, tiling.teams) as (number, row, column):
                self._consume(number, row, column, mod(warpgroup, tiling.groups), team)
        return code

    @contextmanager
    def _tiles(self, first: Tir, stride: int) -> Iterator[tuple[Tir, Tir, Tir]]:
        """This block's tiles: the number, the first row and the first column of each."""
        code, tiling = self.code, self.tiling
        down, across = tiling.grid
        with code.loop(code.let(div(self.tile_count + (stride - 1) - first, stride))) as turn:
            number = code.let(first + turn * stride, "number")
            flat = code.let(div(code.block, tiling.cluster) + number * tiling.clusters)
            top = code.let(div(flat, tiling.band * across) * tiling.band)
            height = tiling.band if down % tiling.band == 0 else code.let(tirx.min(down - top, tiling.band))
            within_band = code.let(flat - top * across)
            left = code.let(div(within_band, height) if isinstance(height, int) else tirx.truncdiv(within_band, height))
            row = (top + within_band - left * height) * tiling.cluster_tile[0]
            column = left * tiling.cluster_tile[1]
            row += self.rank * tiling.rows * (tiling.cluster_shape[0] - 1)
            column += self.rank * tiling.out_columns * (tiling.cluster_shape[1] - 1)
            yield number, code.let(row, "row"), code.let(column, "column")

    def _produce(self) -> None:
        code, tiling, ring = self.code, self.tiling, self.ring
        with self._tiles(0, 1) as (number, row, column), code.loop(tiling.steps) as step:
            slot, at = ring.await_empty(number * tiling.steps + step), code.let(step * self.depth)
            full, stage = code.let(ring.full + slot * 8), code.let(ring.base + slot * tiling.stage_bytes)
            code.call("arrive_expecting", full, tiling.stage_bytes)
            if tiling.multicast == "x":
                half = code.let(self.rank * (tiling.rows // 2))
                self.x.multicast(stage + half * ROW_BYTES, full, (row + half, at))
            else:
                self.x.load(stage, full, (row, at))
            self._load_weights(stage + tiling.rows * ROW_BYTES, full, column, at)
        if tiling.cluster > 1:  # a block must outlive its peer's last arrivals at its barriers
            with code.loop(tiling.stages) as step:
                ring.await_empty(self.tile_count * tiling.steps + step)

    def _load_weights(self, destination: Tir, full: Tir, column: Tir, at: Tir) -> None:
        code, tiling = self.code, self.tiling
        each = tiling.columns // tiling.weight_boxes
        for number in range(tiling.weight_boxes):
            loader, left = (self.weights[number], 0) if len(self.weights) > 1 else (self.weights[0], number * each)
            corner = (div(column + left, 4 * tiling.product.run), 0, 0, 0, at)
            if tiling.multicast == "weight":
                with code.when(equal(self.rank, number)):
                    loader.multicast(destination + number * each * ROW_BYTES, full, corner)
            else:
                loader.load(destination + number * each * ROW_BYTES, full, corner)

    def _consume(self, number: Tir, row: Tir, column: Tir, group: Tir, team: Tir) -> None:
        code, tiling, product = self.code, self.tiling, self.tiling.product
        mma, top = MMAS[product.x.dtype, product.weights[0].dtype], code.let(group * tiling.slices * 64)
        kind = SectionEpilogue if product.sections else RegisterEpilogue
        epilogue = kind(code, tiling, self.vectors, team, row + top + mod(div(code.thread, 32), 4) * 16, column)
        epilogue.begin()
        accumulators = zeroed_accumulators(code, tiling.accumulators, mma.accumulator)
        # ptxas wants each instruction to fit the 128 registers that a thread of so large a block starts with.
        width = tiling.columns // 2 if tiling.consumers > 256 and tiling.columns > 192 else tiling.columns
        places = itertools.product(range(0, ROW_BYTES, 32), range(tiling.slices), range(0, tiling.columns, width))
        instructions = [
            Instruction(block * 64 * ROW_BYTES + at, left * ROW_BYTES + at, width, (block * tiling.columns + left) // 2)
            for at, block, left in places
        ]
        main = MainLoop(code, self.ring, mma, ROW_BYTES, instructions, accumulators)
        first_step = code.let(number * tiling.steps)
        self.turns.take(self.ring, team, number)
        main.issue(first_step, tiling.steps, top * ROW_BYTES, tiling.rows * ROW_BYTES, release=tiling.steps > 1)
        self.turns.hand_over(self.ring, team)
        main.finish()
        self.ring.release(first_step + (tiling.steps - 1))
        epilogue.finish(accumulators)


def generate(product: Product, config: Config, target: Target) -> GpuCode:
    return _Kernel(LargeTiling(product, target, **config)).write()


def as_matrices(step: Step, copies: list[Step]) -> Product | None:
    """A matmul, or a conv that is one."""
    if not isinstance(step, Contraction) or not suits_wgmma(step) or step.epilogue.place:
        return None
    needed, gemms = as_gemms(step)
    if len(gemms) != 1 or (gemm := gemms[0]).offsets or gemm.epilogue.out.rank > 5 or any(gemm.padding):
        return None
    if {*gemm.x.shape[:3], *gemm.taps, *gemm.stride} != {1} or gemm.pixels != gemm.x.shape[1:4]:
        return None
    copies += needed
    return Product(gemm.x.permute(3, 4), (gemm.weight.permute(1, 4),), domain.permute(gemm.epilogue, 3, 4))


def _as_product(step: Step, copies: list[Step]) -> Product | None:
    if not isinstance(step, Group):
        return as_matrices(step, copies)
    if isinstance(step.pattern, Rotary):
        sections = step.pattern.sections
        product = as_matrices(step.parts[0], copies)
        return replace(product, sections=sections) if product and product.epilogue.out.dtype in FLOAT_TYPES else None
    if not isinstance(step.pattern, Gated):
        return None
    gate, main = (as_matrices(part, copies) for part in step.parts)
    if gate is None or main is None:
        return None
    dtype = DTYPES[gate.x.dtype].accumulator
    gate_value = E.substitute(gate.epilogue.value, {sums_of(0, dtype): sums_of(1, dtype)})
    value = E.substitute(main.epilogue.value, {E.load(gate.epilogue.out): gate_value})
    copies[:] = [each for each in copies if gate.x.buffer not in each.writes()]  # one aligned copy of x is enough
    return Product(main.x, main.weights + gate.weights, Loop(main.epilogue.out, value))


def tilings_for(product: Product | None, target: Target) -> list[Config]:
    if product is None or product.epilogue.out.strides[1] != 1:
        return []
    rows, columns = product.epilogue.shape
    is_large = rows >= 128 and rows * columns * len(product.weights) >= _SMALLEST_SHARE * target.cores * 128 * 128
    return large_tilings(product, target) if is_large else []


def configs(step: Step, target: Target) -> list[Config]:
    return tilings_for(_as_product(step, []), target) if target.has(Feature.WGMMA) else []


def expand(step: Step, config: Config, target: Target) -> list[Step]:
    copies: list[Step] = []
    product = _as_product(step, copies)
    assert product is not None
    return [*copies, Launch("large", generate, product, config)]


def priority(step: Step, target: Target) -> float:
    return TEMPLATE + 0.1 if isinstance(step, Conv) and not step.is_quantized else TEMPLATE - 0.1


FAMILY = Family("hopper_large", configs, expand, quick=4, priority=priority)
