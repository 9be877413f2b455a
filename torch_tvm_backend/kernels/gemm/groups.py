"""What the kernels of grouped products share: where a group ends, and the product as a Gemm."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from functools import partial

from ...ir import domain
from ...ir import expr as E
from ...ir.expr import Expr
from ...ir.size import hint, smallest
from ...ir.steps import Loop, Step
from ...ir.view import View, allocate, ceil_div
from ...ops.contraction import Matmul
from ...ops.grouped_matmul import GATE, GroupedMatmul
from ...ops.grouped_matmul.forms import joined_weights, without_gather
from ..codegen.code import GpuCode, Tir, convert, equal, maximum, minimum, select, within
from ..codegen.emitter import Emitter, Tile
from ..codegen.gpu_emitter import GpuEmitter
from ..cuda.schedulers import GroupedScheduler, GroupWork
from .implicit import Gemm, aligned, check_sizes, copied, from_matmul

_SUMS = frozenset({E.ACCUMULATOR, GATE})


def stored_end(emitter: Emitter, ends: View, group: Tir, start: Tir, rows: int) -> Tir:
    """It lies between the group's start and the last row, whatever `ends` holds."""
    (end,) = emitter.values(E.cast(E.load(ends), "int32"), Tile([group], (1,)))
    return minimum(maximum(end, start), convert(rows, "int32"))


def group_end(emitter: Emitter, ends: View, group: Tir, start: Tir, rows: int) -> Tir:
    end = stored_end(emitter, ends, group, start, rows)
    return emitter.code.let(select(equal(group, ends.shape[0] - 1), convert(rows, "int32"), end))


def has_tall_groups(step: GroupedMatmul) -> bool:
    """Whether tiles of 128 rows are likely to pay."""
    return hint(step.x.shape[0]) > 48 * step.groups


def as_gemm(step: GroupedMatmul) -> Gemm:
    """Its weights have each group's along the first axis, where x and the epilogue have all rows at once."""
    check_sizes(step.weight.shape, step.epilogue.out)
    epilogue = domain.reshape(step.epilogue, (1, *step.epilogue.shape))
    assert epilogue is not None
    x = step.x.permute(2, 1) if step.rows else step.x
    gemm, *gates = (from_matmul(Matmul(x.unsqueeze(0), each, epilogue, False)) for each in step.weights.values())
    return replace(gemm, gate=gates[0].weight) if gates else gemm


@dataclass(frozen=True, eq=False)
class GroupedGemm(Gemm):
    ends: View = field(kw_only=True)
    rows: View | None = field(kw_only=True)  # for each of the result's, which of x's it takes
    panels: tuple[View, ...] = field(default=(), kw_only=True)  # the weights as (group, depth, column), if MN-major
    parities: tuple[int, ...] = field(default=(), kw_only=True)  # if one of those has both, in alternate columns

    def most_tiles(self, rows: int, columns: int) -> int:
        """Each group but one may add a ragged tile."""
        down = smallest(ceil_div(self.pixels[2], rows) + self.ends.shape[0] - 1, self.pixels[2])
        return down * ceil_div(self.columns, columns)

    def scheduler(self, code: GpuCode, tile: tuple[int, int], steps: Tir) -> GroupedScheduler:
        end_of = partial(group_end, GpuEmitter(code), self.ends, rows=self.pixels[2])
        return GroupedScheduler(code, self.ends.shape[0], end_of, self.columns, tile, steps)

    def row_of_x(self, code: GpuCode, work: GroupWork, row: Tir) -> tuple[Tir, Tir]:
        """For one of the tile's rows: x's, which is always in range, and whether it counts, or else is zeros."""
        row = code.let(work.corner[0] + row)
        found = GpuEmitter(code).read(self.rows, minimum(row, work.end - 1)) if self.rows else row
        counts = code.let((row < work.end) & within(found, self.x.shape[3]))
        return code.let(select(counts, found, 0)), counts


def _with_plain_lookups(epilogue: Loop, steps: list[Step]) -> Loop:
    """For a bias of each expert. A loop checks its indices beforehand: an assertion is a call, and ptxas makes each
    wgmma of a kernel with calls wait for the one before. A table of alternate columns is copied, for wide loads."""

    def rule(node: Expr) -> Expr:
        if node.op == "checked" and E.varying_axes(node) == {0} and _SUMS.isdisjoint(E.walk(node)):
            rows = allocate(node.dtype, (epilogue.shape[0], 1))
            steps.append(Loop(rows, domain.narrow(Loop(epilogue.out, node), 1, 0, 1).value))
            return E.load(rows.expand(epilogue.shape))
        if node.op == "load" and len(node.args) == 2 and E.point_strides(node) == (0, 2):
            table = copied(node.attr.permute(2, 1), steps)
            return E.gather(table, epilogue.shape, {0: node.args[1]}, node.args[0].attr)
        return node

    return replace(epilogue, value=E.rewrite(epilogue.value, rule))


def as_grouped_gemm(step: GroupedMatmul, copies: list[Step], *, gathers: bool) -> GroupedGemm:
    """x is aligned, and the weights are as they lie."""
    step = step if gathers else without_gather(step, copies)
    gemm = as_gemm(replace(step, epilogue=_with_plain_lookups(step.epilogue, copies)))
    x, joined = aligned(gemm.x, copies), joined_weights(step)
    grouped = GroupedGemm(x, gemm.weight, gemm.epilogue, False, gate=gemm.gate, ends=step.ends, rows=step.rows)
    panels, parities = ((joined[0],), joined[1]) if joined and joined[2] == 2 else (tuple(step.weights.values()), [])
    is_mn_major = gemm.columns % 8 == 0 and all(
        each.rows_are_aligned() and each.distinct == each.numel for each in panels
    )
    return replace(grouped, panels=panels, parities=tuple(parities)) if is_mn_major else grouped
