"""Convolution and matmul on Hopper's tensor cores.

One thread streams boxes of pixels and of weights into a ring of shared-memory stages with TMA, which fills
whatever lies outside a tensor with zeros: padding and ragged edges cost nothing. Warpgroups multiply the
stages with wgmma. A large product runs on a persistent grid; a small, deep one splits its sum over a cluster.
"""

from __future__ import annotations

from collections.abc import Sequence

from tvm import ir, tirx

from ..ir.steps import Contraction, Conv, Launch, Step
from ..ir.target import Target
from ..ir.view import ALIGNMENT, View
from .codegen.code import GpuCode, TensorMap, Tir, convert, div, equal, every, extern, mod
from .epilogue import WarpEpilogue
from .family import Config, Family
from .gemm import Gemm, as_gemms, may_round
from .hopper_tiling import Tiling, tilings
from .warp_mma import prefetch_weights, zeroed_accumulators

_MAX_STRIDE = 8  # TMA's limit
_SWIZZLE_MODES = {128: 1, 64: 2, 32: 3}  # as a wgmma descriptor numbers them


class _Operand:
    """A view that TMA loads in boxes. Axes that never move are left out of its map."""

    def __init__(
        self, code: GpuCode, view: View, box: Sequence[int], steps: Sequence[int], moving: Sequence[bool]
    ) -> None:
        self._code = code
        self._axes = [d for d in reversed(range(view.rank)) if view.shape[d] > 1 or box[d] > 1 or moving[d]]
        if len(self._axes) == 1:
            self._axes.append(0)
        handle = code.variable("map", ir.PointerType(tirx.TensorMapType()))
        self._map = tirx.address_of(handle)
        strides = [view.strides[d] * view.itemsize if view.shape[d] > 1 else ALIGNMENT for d in self._axes[1:]]
        code.tensor_maps.append(
            TensorMap(
                handle,
                view.buffer,
                view.offset * view.itemsize,
                [view.shape[d] for d in self._axes],
                strides,
                [(box[d] - 1) * steps[d] + 1 for d in self._axes],
                [steps[d] for d in self._axes],
                box[-1] * view.itemsize,
            )
        )

    def prefetch_map(self) -> None:
        self._code.call("prefetch_map", self._map)

    def load(self, destination: Tir, barrier: Tir, corner: Sequence[Tir]) -> None:
        self._code.call("load_box", destination, barrier, self._map, *(corner[d] for d in self._axes))


class _Kernel:
    def __init__(self, gemm: Gemm, tiling: Tiling) -> None:
        self.gemm, self.tiling = gemm, tiling
        # Nine warps get 168 registers each. For more, the producer is a whole warpgroup that gives its own away.
        self.trades_registers = tiling.consumers > 128 and tiling.accumulators > 64
        threads = tiling.consumers + (128 if self.trades_registers else 32)
        crowded = tiling.blocks > tiling.target.cores
        code = self.code = GpuCode(gemm, tiling.blocks, threads, cluster=tiling.split, min_blocks=2 if crowded else 1)
        ring, scratch = tiling.stages * tiling.stage_bytes, tiling.warp_scratch * tiling.consumers // 32
        code.reserve_shared(ring if tiling.persistent else max(ring, scratch))
        self.scratch = code.reserve_shared(scratch) if tiling.persistent else 0
        self.base = code.shared_address()
        self.full, self.empty = (self.base + code.reserve_shared(8 * tiling.stages) for _ in range(2))
        self.turns = self.base + code.reserve_shared(16)
        self.depth = tiling.row_bytes // gemm.x.itemsize
        images, down, across = tiling.box
        shifted = [
            taps > 1 or pad != 0 or size > 1
            for taps, pad, size in zip(gemm.taps, gemm.padding, gemm.pixels[1:], strict=True)
        ]
        x_box = (1, images, down + tiling.span - 1, across, self.depth)
        self.x = _Operand(code, gemm.x, x_box, (1, 1, *gemm.stride, 1), (False, False, *shifted, True))
        self.weight = _Operand(code, gemm.weight, (1, tiling.columns, 1, 1, self.depth), (1,) * 5, (False,) * 5)

    def write(self) -> GpuCode:
        code, tiling = self.code, self.tiling
        with code.when(equal(code.thread, tiling.consumers)):
            self.x.prefetch_map()
            self.weight.prefetch_map()
            with code.loop(tiling.stages, "unrolled") as stage:
                code.call("init_barrier", self.full + stage * 8, 1)
                code.call("init_barrier", self.empty + stage * 8, 4 * tiling.groups)
            for team in range(2 * (tiling.teams - 1)):
                code.call("init_barrier", self.turns + team * 8, 4 * tiling.groups)
            code.call("publish_barriers")
        prefetch_weights(code, self.gemm.weight)
        code.call("sync_block")
        code.follow_predecessors()
        warpgroup = code.let(extern("int32", "warp_uniform", div(code.thread, 128)), "warpgroup")
        with code.when(warpgroup >= tiling.consumers // 128):
            if self.trades_registers:
                code.call("yield_registers<40>")
            with code.when(equal(code.thread, tiling.consumers)):
                self._produce()
            if tiling.split > 1:
                code.call("sync_warp")
                code.call("sync_cluster")
                code.call("sync_cluster")
        with code.otherwise():
            if self.trades_registers:
                code.call("take_registers<232>")
            self._consume(warpgroup)
        return code

    def _tile_count(self) -> Tir:
        tiling = self.tiling
        return (
            self.code.let(div(tiling.tiles + tiling.blocks - 1 - self.code.block, tiling.blocks))
            if tiling.persistent
            else 1
        )

    def _corner(self, number: Tir) -> list[Tir]:
        """(group, image, y, x, column) of this block's tile."""
        code, tiling = self.code, self.tiling
        coordinates = code.unravel(div(code.block, tiling.split) + number * tiling.blocks, tiling.grid)
        return [code.let(at * size) for at, size in zip(coordinates, (1, *tiling.box, tiling.columns), strict=True)]

    def _stage(self, count: Tir) -> tuple[Tir, Tir]:
        """The slot and the phase of the block's `count`th step."""
        count = self.code.let(count)
        return self.code.let(mod(count, self.tiling.stages), "slot"), mod(div(count, self.tiling.stages), 2)

    def _produce(self) -> None:
        code, gemm, tiling = self.code, self.gemm, self.tiling
        with code.loop(self._tile_count()) as number:
            group, image, y, x, column = self._corner(number)
            with code.loop(tiling.steps) as step:
                slot, phase = self._stage(number * tiling.steps + step)
                if tiling.persistent or tiling.steps > tiling.stages:
                    code.call("await_phase", self.empty + slot * 8, 1 - phase)
                tap_y, tap_x, chunk = code.unravel(
                    mod(code.block, tiling.split) * tiling.steps + step,
                    (gemm.taps[0] // tiling.span, gemm.taps[1], tiling.chunks),
                )
                full, start = code.let(self.full + slot * 8), code.let(self.base + slot * tiling.stage_bytes)
                code.call("arrive_expecting", full, tiling.loaded_bytes)
                top = y * gemm.stride[0] - gemm.padding[0] + tap_y * gemm.dilation[0]
                left = x * gemm.stride[1] - gemm.padding[1] + tap_x * gemm.dilation[1]
                self.x.load(start, full, (group, image, top, left, chunk * self.depth))
                for row in range(tiling.span):
                    destination = start + tiling.x_bytes + row * tiling.columns * tiling.row_bytes
                    self.weight.load(destination, full, (group, column, tap_y + row, tap_x, chunk * self.depth))

    def _consume(self, warpgroup: Tir) -> None:
        code, gemm, tiling = self.code, self.gemm, self.tiling
        team = warpgroup if tiling.teams > 1 else 0
        first_row = code.let(mod(warpgroup, tiling.groups) * tiling.slices * 64, "first_row")
        warp = code.let(div(code.thread, 32), "warp")
        with code.loop(div(self._tile_count() - team + tiling.teams - 1, tiling.teams)) as turn:
            number = code.let(turn * tiling.teams + team, "number")
            group, *corner, column = self._corner(number)

            def locate_row(block: int, row: Tir) -> tuple[list[Tir], Tir]:
                row = code.let(first_row + block * 64 + mod(warp, 4) * 16 + row, "row")
                position = [code.let(a + b) for a, b in zip(corner, code.unravel(row, tiling.box), strict=True)]
                ragged = (
                    at < size for at, size, box in zip(position, gemm.pixels, tiling.box, strict=True) if size % box
                )
                filled = tiling.box[0] * tiling.box[1] * tiling.box[2]
                return [group, *position], every(filled == tiling.rows or row < filled, *ragged)

            epilogue = WarpEpilogue(code, gemm.epilogue, tiling.slices, tiling.columns, column, locate_row)
            epilogue.begin()
            accumulators = zeroed_accumulators(code, tiling.accumulators)
            if tiling.teams > 1:
                code.call("await_phase", self.turns + team * 8, mod(turn + 1 - team, 2))
            self._multiply(accumulators, number, first_row, team)
            if tiling.staging and not tiling.persistent:
                code.call("sync_threads", tiling.consumers)  # the stages become the epilogue's scratch
            scratch = code.let(self.scratch + warp * tiling.warp_scratch, "scratch")
            if tiling.split > 1:
                epilogue.finish_split(accumulators, scratch, self.base)
            else:
                epilogue.finish(accumulators, scratch)

    def _descriptor(self, address: Tir) -> Tir:
        row_bytes = self.tiling.row_bytes
        layout = _SWIZZLE_MODES[row_bytes] << 62 | (8 * row_bytes >> 4) << 32 | 1 << 16
        return self.code.let(
            convert(convert(div(address & 0x3FFFF, 16), "uint32"), "uint64") | tirx.const(layout, "uint64")
        )

    def _multiply(self, accumulators: Tir, number: Tir, first_row: Tir, team: Tir) -> None:
        code, tiling = self.code, self.tiling
        leader = equal(mod(code.thread, 32), 0)
        reuses_stages = tiling.persistent or tiling.steps > tiling.stages

        def pin() -> None:
            with code.loop(tiling.accumulators, "unrolled") as n:
                code.call("pin", tirx.address_of(accumulators[n]))

        def release(step: Tir, wanted: Tir) -> None:
            with code.when(every(leader, wanted)):
                code.call("arrive", self.empty + self._stage(number * tiling.steps + step)[0] * 8)

        pin()
        with code.loop(tiling.steps) as step:
            slot, phase = self._stage(number * tiling.steps + step)
            start = self.base + slot * tiling.stage_bytes
            x, weight = self._descriptor(start + first_row * tiling.row_bytes), self._descriptor(start + tiling.x_bytes)
            code.call("await_phase", self.full + slot * 8, phase)
            code.call("begin_wgmma")
            for tap in range(tiling.span):
                for depth in range(0, tiling.row_bytes, 32):
                    for block in range(tiling.slices):
                        x_offset = (tap * tiling.box[2] + block * 64) * tiling.row_bytes + depth
                        weight_offset = tap * tiling.columns * tiling.row_bytes + depth
                        code.call(
                            f"wgmma_{self.gemm.x.dtype}_{tiling.columns}",
                            tirx.address_of(accumulators[block * tiling.columns // 2]),
                            x + tirx.const(x_offset // 16, "uint64"),
                            weight + tirx.const(weight_offset // 16, "uint64"),
                        )
            code.call("commit_wgmma")
            if reuses_stages and tiling.steps > 1:
                code.call("finish_wgmma<1>")
                release(step - 1, step > 0)
        if tiling.teams > 1:
            with code.when(leader):
                code.call("arrive", self.turns + (1 - team) * 8)
        code.call("finish_wgmma<0>")
        pin()
        if tiling.persistent:
            release(tiling.steps - 1, True)


def generate(gemm: Gemm, config: Config, target: Target) -> GpuCode:
    return _Kernel(gemm, Tiling(gemm, target, **config)).write()


def configs(step: Step, target: Target) -> list[Config]:
    if target.capability != 90 or not isinstance(step, Contraction) or not may_round(step):
        return []
    if isinstance(step, Conv) and (step.offsets or max(step.stride) > _MAX_STRIDE or step.x.shape[1] <= 4):
        return []
    _, gemms = as_gemms(step)
    offered = tilings(gemms[0], target) if gemms else []
    return [config for config in offered if all(Tiling(gemm, target, **config).is_valid() for gemm in gemms[1:])]


def expand(step: Contraction, config: Config, target: Target) -> list[Step]:
    copies, gemms = as_gemms(step)
    return [*copies, *(Launch("hopper", generate, gemm, config) for gemm in gemms)]


FAMILY = Family("hopper", configs, expand, quick=4)
