"""Grouped products on the CPU, with the matmul's micro-kernel.

A task takes some columns of every group, so the threads have equal shares however the rows are dealt.
"""

from __future__ import annotations

from contextlib import nullcontext
from dataclasses import dataclass, field

from ....ir.size import hint, smallest
from ....ir.steps import Launch, Step
from ....ir.target import Target
from ....ir.view import View, ceil_div
from ....ops.grouped_matmul import GroupedMatmul
from ....ops.grouped_matmul.forms import without_gather
from ...codegen.code import Code, Tir, convert, div, equal, minimum
from ...family import VENDOR, Config, Family
from ..groups import as_gemm, group_end
from .microkernel import CACHED_BYTES, MicroKernel, register_tiles
from .packing import PackedGemm, packed


@dataclass(frozen=True, eq=False)
class PackedGroups(PackedGemm):
    """`x` and the epilogue have all rows in one group, and `weight` has each group's."""

    ends: View = field(kw_only=True)


class _Kernel(MicroKernel):
    op: PackedGroups

    def build_groups(self, tasks: int) -> Code:
        op, code, blocks = self.op, self.code, ceil_div(self.panels, self.vectors)
        tasks = smallest(tasks, blocks)
        chunk_rows = max(CACHED_BYTES // (4 * self.rows * hint(op.x.shape[4])), 16) * self.rows
        self._apart = code.outlined if tasks != 1 else nullcontext
        with code.loop(tasks, "parallel") as task:
            first, last = (code.let(div(convert(task + n, "int32") * blocks, tasks)) for n in range(2))
            start = code.filled(1, 0, "int32")
            with code.loop(op.ends.shape[0]) as group:
                top = code.let(start[0])
                code.store(start, 0, end := group_end(self.emitter, op.ends, group, top, self.width))
                with code.loop(code.let(div(end - top + (chunk_rows - 1), chunk_rows))) as chunk:
                    top = code.let(top + chunk * chunk_rows)
                    with code.loop(last - first) as block:
                        self._block(group, top, code.let(minimum(end - top, chunk_rows)), code.let(first + block))
        return code

    def _block(self, group: Tir, top: Tir, height: Tir, block: Tir) -> None:
        code = self.code
        panel = code.let(minimum(block * self.vectors, self.panels - self.vectors))
        with code.loop(code.let(div(height + (self.rows - 1), self.rows))) as tile:
            self.share = tile, hint(ceil_div(self.width, self.rows * self.op.ends.shape[0]))
            row, rows = code.let(top + tile * self.rows), code.let(minimum(height - tile * self.rows, self.rows))
            sums = code.registers("float32", self.rows * self.vectors * self.lanes, "sums")
            for each in range(1, self.rows + 1):
                with code.when(equal(rows, each)), self._apart():
                    self._multiply(sums, [group, 0, 0, row], panel, each)
            self._finish(sums, [0, 0, 0, row], panel, rows, 0, code.let(block * self.vectors - panel))


def generate(op: PackedGroups, config: Config, target: Target) -> Code:
    return _Kernel(op, config).build_groups(target.cores)


def configs(step: Step, target: Target) -> list[Config]:
    if not isinstance(step, GroupedMatmul) or step.gate or target.is_gpu:
        return []
    return register_tiles(as_gemm(without_gather(step, [])), target)


def expand(step: GroupedMatmul, config: Config, target: Target) -> list[Step]:
    steps: list[Step] = []
    step = without_gather(step, steps)
    op = packed(as_gemm(step), target.vector_bytes // 4, steps)
    x = op.x.expand((step.groups, *op.x.shape[1:]))
    grouped = PackedGroups(x, op.weight, op.epilogue, op.stride, op.dilation, op.origin, ends=step.ends)
    return [*steps, Launch("cpu_grouped", generate, grouped, config)]


FAMILY = Family("cpu_grouped", configs, expand, 2, lambda step, target: VENDOR + 0.5)
