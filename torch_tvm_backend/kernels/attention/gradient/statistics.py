"""The small kernels before and after the passes, both bound by memory."""

from __future__ import annotations

import math
from dataclasses import dataclass

from tvm import tirx

from ....ir import expr as E
from ....ir.steps import Step
from ....ir.target import Target
from ....ir.view import Opaque, View, ceil_div
from ...codegen.code import GpuCode, div, equal, lane, minimum, mod, pack, select, within
from ...codegen.emitter import Tile, constant
from ...codegen.gpu_emitter import GpuEmitter
from ...family import Config
from ..operands import store_rows
from ..softmax import HIDDEN, ZERO

_THREADS, _ROW_THREADS = 256, 8


@dataclass(frozen=True, eq=False)
class Preparation(Step):
    """Works out each query's statistics, and clears what the passes add to. See `Pass` for the layouts."""

    out: View
    grad_out: View
    log_sums: View
    grad_log_sums: View | None
    unit: float  # of the stored log-sums
    statistics: View
    counters: View
    query_sums: View | None

    def outputs(self) -> list[View | Opaque]:
        return [self.statistics, self.counters, *([self.query_sums] if self.query_sums else [])]


def prepare(step: Preparation, config: Config, target: Target) -> GpuCode:
    """A query that sees no key, or is padding, gets an infinite log-sum, which makes its probabilities 0."""
    rows, (queries, width) = step.statistics.shape[:3], step.out.shape[2:]
    code = GpuCode(step, math.prod(rows) // (_THREADS // _ROW_THREADS), _THREADS)
    *head, row = code.unravel(code.block * (_THREADS // _ROW_THREADS) + div(code.thread, _ROW_THREADS), rows)
    emitter, part = GpuEmitter(code), code.let(mod(code.thread, _ROW_THREADS))
    query, total = [*head, code.let(minimum(row, queries - 1))], ZERO
    code.grid_dependency_sync()
    for left in range(0, width, 8 * _ROW_THREADS):
        feature = code.let(left + part * 8)
        tile = Tile([*query, code.let(minimum(feature, width - 8))], (1, 1, 1, 8))
        first, *rest = emitter.values(E.load(step.out) * E.load(step.grad_out), tile)
        total = code.let(total + select(feature < width, sum(rest, first), ZERO))
    (log_sum,) = emitter.values(E.load(step.log_sums), Tile(query, (1, 1, 1)))
    delta = emitter.warp_reduce(E.reduce("sum", E.ACCUMULATOR), total, _ROW_THREADS)
    if step.grad_log_sums:
        delta -= emitter.values(E.load(step.grad_log_sums), Tile(query, (1, 1, 1)))[0]
    is_idle = tirx.Or(row >= queries, tirx.EQ(log_sum, HIDDEN))
    log_sum = select(is_idle, constant(math.inf, "float32"), log_sum * constant(step.unit, "float32"))
    with code.when(part < 2):
        place = code.position(step.statistics, [*head, row & -2]) + (row & 1) + part * 2
        value = select(equal(part, 0), log_sum, select(row < queries, delta, ZERO))
        code.memory[step.statistics.buffer].store("float32", place, value)
    if sums := step.query_sums:
        start = code.let(div(code.position(sums, [*head, row]), 4))
        with code.strided(sums.shape[3] // 4, part, _ROW_THREADS) as four:
            code.memory[sums.buffer].store("float32x4", start + four, pack([ZERO] * 4))
    with code.when(tirx.And(equal(code.block, 0), code.thread < step.counters.numel)):
        code.memory[step.counters.buffer].store("int32", code.thread, 0)
    return code


@dataclass(frozen=True, eq=False)
class Rounding(Step):
    """Scales a fused pass's sums of dQ, and stores them in their order and type."""

    query_sums: View
    scale: float
    out: View

    def outputs(self) -> list[View | Opaque]:
        return [self.out]


def round_sums(step: Rounding, config: Config, target: Target) -> GpuCode:
    """A warp takes 16 rows."""
    sums, warps = step.query_sums, _THREADS // 32
    grid = (*step.out.shape[:2], ceil_div(step.out.shape[2], 16))
    code = GpuCode(step, ceil_div(math.prod(grid), warps), _THREADS)
    code.grid_dependency_sync()
    with code.when(within(number := code.let(code.block * warps + code.warp), math.prod(grid))):
        *head, tile = code.unravel(number, grid)
        start = code.let(div(code.position(sums, [*head, tile * 16]), 4) + code.lane)
        values = code.registers("float32", sums.shape[3] // 2)
        for n in range(sums.shape[3] // 8):
            four = code.let(code.memory[sums.buffer].load("float32x4", start + n * 32))
            for k in range(4):
                code.store(values, n * 4 + k, lane(four, k) * constant(step.scale, "float32"))
        store_rows(code, step.out, (*head, tile * 16, 0), values)
    return code
