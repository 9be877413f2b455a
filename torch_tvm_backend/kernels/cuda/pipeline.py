"""What Hopper's products are built from: TMA loaders, the ring of stages that they fill, and the wgmma main loop."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from tvm import ir, tirx

from ...ir.dtypes import Mma
from ...ir.view import ALIGNMENT, View
from ..codegen.code import GpuCode, TensorMap, Tir, convert, div, equal, every, mod, select

_SWIZZLE_MODES = {128: 1, 64: 2, 32: 3}  # as a wgmma descriptor numbers them


class BoxLoader:
    """A view that TMA loads in boxes. Axes that never move are left out of its map."""

    def __init__(
        self,
        code: GpuCode,
        view: View,
        box: Sequence[int],
        steps: Sequence[int],
        moving: Sequence[bool],
        *,
        rounds: bool = True,
    ) -> None:
        """If it `rounds`, float32 arrives as the nearest TF32."""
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
                rounds,
            )
        )

    def prefetch_map(self) -> None:
        self._code.call("prefetch_map", self._map)

    def load(self, destination: Tir, barrier: Tir, corner: Sequence[Tir]) -> None:
        self._code.call("load_box", destination, barrier, self._map, *(corner[d] for d in self._axes))

    def multicast(self, destination: Tir, barrier: Tir, corner: Sequence[Tir]) -> None:
        """To every block of the cluster."""
        everyone = 2**self._code.cluster - 1
        self._code.call("multicast_box", everyone, destination, barrier, self._map, *(corner[d] for d in self._axes))


class Ring:
    """Stages at the start of shared memory, each with a barrier that says it is full and one that says it is empty.

    A block counts the steps of all its tiles, and step n goes through stage n % stages. With `sharers` > 1 the blocks
    of a cluster fill each other's stages, so a stage is empty only once all of them have read it.
    """

    def __init__(self, code: GpuCode, stages: int, stage_bytes: int, sharers: int = 1) -> None:
        self._code, self.stages, self.stage_bytes, self._sharers = code, stages, stage_bytes, sharers
        self.base = code.shared_address()
        self.full, self.empty = (self.base + code.reserve_shared(8 * stages) for _ in range(2))

    def initialize(self, fillers: int, reading_warps: int) -> None:
        with self._code.loop(self.stages, "unrolled") as stage:
            self._code.call("init_barrier", self.full + stage * 8, fillers)
            self._code.call("init_barrier", self.empty + stage * 8, reading_warps * self._sharers)

    def locate(self, step: Tir) -> tuple[Tir, Tir]:
        """A step's stage, and the phase of its barriers."""
        step = self._code.let(step)
        return self._code.let(mod(step, self.stages), "slot"), mod(div(step, self.stages), 2)

    def await_empty(self, step: Tir) -> Tir:
        slot, phase = self.locate(step)
        self._code.call("await_phase", self.empty + slot * 8, 1 - phase)
        return slot

    def release(self, step: Tir, wanted: Tir = True) -> None:
        """Each reading warp calls this."""
        code, lane = self._code, mod(self._code.thread, 32)
        with code.when(every(equal(lane, 0) if self._sharers == 1 else lane < self._sharers, wanted)):
            barrier = self.empty + self.locate(step)[0] * 8
            if self._sharers == 1:
                code.call("arrive", barrier)
            else:
                code.call("arrive_at_peer", barrier, lane)


class Turns:
    """Ping-pong scheduling: teams of warps take turns at the main loop, and finish their tiles meanwhile."""

    def __init__(self, code: GpuCode, teams: int) -> None:
        self._code, self._teams, self._offset = code, teams, code.reserve_shared(8 * max(teams, 2))

    def initialize(self, ring: Ring, warps: int) -> None:
        for team in range(self._teams if self._teams > 1 else 0):
            self._code.call("init_barrier", ring.base + self._offset + team * 8, warps)

    def take(self, ring: Ring, team: Tir, tile_number: Tir) -> None:
        if self._teams > 1:
            parity = mod(div(tile_number, self._teams) + select(equal(team, 0), 1, 0), 2)  # the first team starts
            self._code.call("await_phase", ring.base + self._offset + team * 8, parity)

    def hand_over(self, ring: Ring, team: Tir) -> None:
        if self._teams > 1:
            with self._code.when(equal(mod(self._code.thread, 32), 0)):
                self._code.call("arrive", ring.base + self._offset + mod(team + 1, self._teams) * 8)


@dataclass(frozen=True)
class Instruction:
    """One wgmma of a step. The offsets are in bytes, from the warpgroup's operands in the stage."""

    x_offset: int
    weight_offset: int
    columns: int
    first_accumulator: int


@dataclass(frozen=True)
class MainLoop:
    """A warpgroup's way through the stages of one tile. One step's instructions run while the next are issued.

    With a `panel_pitch` both operands are transposed (MN-major): the sum runs over their rows in shared memory, and
    the second one's columns are cut into panels of one row's width, which lie so many bytes apart.
    """

    code: GpuCode
    ring: Ring
    mma: Mma
    row_bytes: int
    instructions: Sequence[Instruction]
    accumulators: Tir
    panel_pitch: int = 0

    def _descriptor(self, address: Tir) -> Tir:
        layout = (
            _SWIZZLE_MODES[self.row_bytes] << 62 | (8 * self.row_bytes >> 4) << 32 | (self.panel_pitch >> 4 or 1) << 16
        )
        return self.code.let(
            convert(convert(div(address & 0x3FFFF, 16), "uint32"), "uint64") | tirx.const(layout, "uint64")
        )

    def pin(self, sums: Tir) -> None:
        with self.code.loop(int(sums.shape[0]), "unrolled") as n:
            self.code.call("pin", tirx.address_of(sums[n]))

    def multiply(self, into: Tir, x: Tir, weight: Tir) -> None:
        """One step's instructions, given the descriptors of its operands."""
        self.code.call("begin_wgmma")
        for each in self.instructions:
            self.code.call(
                f"{'transposed_' if self.panel_pitch else ''}wgmma_{self.mma.name}_{each.columns}",
                tirx.address_of(into[each.first_accumulator]),
                x + tirx.const(each.x_offset // 16, "uint64"),
                weight + tirx.const(each.weight_offset // 16, "uint64"),
            )
        self.code.call("commit_wgmma")

    def issue(self, first_step: Tir, steps: Tir, x_start: Tir, weight_start: Tir, *, release: bool) -> None:
        """The starts are byte offsets into a stage. With `release`, all stages but the last go back to the loader."""
        code, ring = self.code, self.ring
        self.pin(self.accumulators)
        with code.loop(steps) as step:
            slot, phase = ring.locate(first_step + step)
            stage = ring.base + slot * ring.stage_bytes
            x, weight = self._descriptor(stage + x_start), self._descriptor(stage + weight_start)
            code.call("await_phase", ring.full + slot * 8, phase)
            self.multiply(self.accumulators, x, weight)
            if release:
                code.call("finish_wgmma<1>")
                ring.release(first_step + (step - 1), step > 0)

    def finish(self) -> None:
        self.code.call("finish_wgmma<0>")
        self.pin(self.accumulators)
