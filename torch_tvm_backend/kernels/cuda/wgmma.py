"""Hopper's warpgroup MMA: matrix descriptors, and the main loop of a product whose operands come through a pipeline."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace

from tvm import tirx

from ...ir.dtypes import Mma
from ..codegen.code import GpuCode, Tir, convert, div
from .pipeline import OrderBarrier, Pipeline
from .schedulers import Work
from .warp_specialized import Consumer, MainLoop

_SWIZZLES = {128: 1, 64: 2, 32: 3}  # a descriptor's mode, by the bytes in a row

Descriptors = Callable[[int], Tir]


def descriptors(
    code: GpuCode, address: Tir, row_bytes: int, panel_pitch: int = 0, *, uniform: bool = True
) -> Descriptors:
    """For an operand that TMA has swizzled: the descriptor at any byte offset from `address`.

    `panel_pitch` is the distance between the panels, each `row_bytes` wide, of an MN-major operand. Uniform registers
    have a 64-bit addition. If ptxas may be unable to prove the address `uniform`, offsets go into the low word alone.
    """
    start, low = div(address & 0x3FFFF, 16), (panel_pitch >> 4 or 1) << 16
    high = _SWIZZLES[row_bytes] << 62 | (8 * row_bytes >> 4) << 32

    def widened(word: Tir, bits: int) -> Tir:
        return convert(convert(word, "uint32"), "uint64") | tirx.const(bits, "uint64")

    first = code.let(widened(start, high | low) if uniform else start + low)
    return lambda at: first + tirx.const(at >> 4, "uint64") if uniform else widened(first + (at >> 4), high)


def fence_operand(code: GpuCode, registers: Tir) -> None:
    """Keeps the compiler from moving a use of them across this point, into the flight of a wgmma."""
    with code.loop(int(registers.shape[0]), "unrolled") as n:
        code.call("fence_operand", tirx.address_of(registers[n]))


@contextmanager
def wgmma_group(code: GpuCode) -> Iterator[None]:
    code.call("wgmma_fence")
    yield
    code.call("wgmma_commit")


def wgmma_wait(code: GpuCode, results: Tir, pending: int = 0) -> None:
    code.call(f"wgmma_wait<{pending}>")
    fence_operand(code, results)


@dataclass(frozen=True)
class Instruction:
    """One wgmma of a step. The offsets are in bytes, from the warpgroup's operands in the stage."""

    x_offset: int
    weight_offset: int
    columns: int
    first_accumulator: int

    def moved(self, x_bytes: int, weight_bytes: int) -> Instruction:
        return replace(self, x_offset=self.x_offset + x_bytes, weight_offset=self.weight_offset + weight_bytes)

    def in_panels(self, x_too: bool) -> Instruction:
        """For an MN-major weight, in panels of 64 by 64 elements, where each term of the sum has a row of 128 bytes."""
        further = self.weight_offset % 128 * 63
        return self.moved(further * x_too, further)


def k_major_instructions(row_bytes: int, depth_bytes: int, slices: int, columns: int, width: int) -> list[Instruction]:
    """For `slices` times 64 rows by `columns`, `width` columns at a time, over the first `depth_bytes` of each row."""
    places = itertools.product(range(0, depth_bytes, 32), range(slices), range(0, columns, width))
    return [
        Instruction(block * 64 * row_bytes + at, left * row_bytes + at, width, (block * columns + left) // 2)
        for at, block, left in places
    ]


@dataclass
class WgmmaMainLoop(MainLoop[Work]):
    """One step's instructions run while the next are issued. A stage holds each warpgroup's x, then the weight."""

    pipeline: Pipeline
    mma: Mma
    row_bytes: int
    instructions: Sequence[Instruction]
    group_rows: int  # of x, for each warpgroup
    weight_start: int
    persistent: bool  # whether another tile may need the last stage
    order: OrderBarrier | None = None
    panel_pitch: int = 0  # if set, both operands are MN-major, and the weight's panels lie so many bytes apart
    x_is_k_major: bool = False  # even so

    def initialize(self) -> None:
        if self.order:
            self.order.initialize()

    def multiply(self, accumulators: Tir, x: Descriptors, weight: Descriptors) -> None:
        """One step."""
        code, transposed = self.pipeline.code, "transposed_b" if self.x_is_k_major else "transposed"
        form = f"{transposed}_wgmma" if self.panel_pitch else "wgmma"
        with wgmma_group(code):
            for each in self.instructions:
                into = tirx.address_of(accumulators[each.first_accumulator])
                code.call(f"{form}_{self.mma.name}_{each.columns}", into, x(each.x_offset), weight(each.weight_offset))

    def run(self, work: Work, consumer: Consumer) -> Tir:
        code, pipeline = self.pipeline.code, self.pipeline
        count = max(each.first_accumulator + each.columns // 2 for each in self.instructions)
        first_row, x_pitch = code.let(consumer.group * self.group_rows), 0 if self.x_is_k_major else self.panel_pitch
        accumulators = code.filled(count, 0, self.mma.accumulator)
        if self.order:
            self.order.wait(consumer.team, work.number)
        fence_operand(code, accumulators)
        with code.loop(work.steps) as step:
            stage = pipeline.stage(number := code.let(work.first_step + step))
            x, weight = (
                descriptors(code, stage.address + start, self.row_bytes, pitch)
                for start, pitch in ((first_row * self.row_bytes, x_pitch), (self.weight_start, self.panel_pitch))
            )
            pipeline.consumer_wait(number)
            self.multiply(accumulators, x, weight)
            if pipeline.wraps and not isinstance(step, int):
                code.call("wgmma_wait<1>")
                pipeline.consumer_release(work.first_step + (step - 1), step > 0)
        if self.order:
            self.order.arrive(consumer.team)
        wgmma_wait(code, accumulators)
        if self.persistent:
            pipeline.consumer_release(work.first_step + (work.steps - 1))
        return accumulators
