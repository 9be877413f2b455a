"""Stable sort and top-k on the CPU, for an exported module: a bottom-up merge sort of each row's positions.

For top-k, a merge keeps only the first k of its run.
"""

from __future__ import annotations

from dataclasses import dataclass

from tvm import tirx

from ...ir.size import highest
from ...ir.steps import Launch, Step
from ...ir.target import Target
from ...ir.view import FLOAT_TYPES, Opaque, View, allocate
from ...ops.sort import Sort
from ..codegen.code import Code, Tir, convert, select
from ..codegen.cpu_emitter import CpuEmitter
from ..family import LAST, Config, Family
from ..loops.cpu_loop import peak

_PARALLEL_ELEMENTS = 2**12


@dataclass(frozen=True, eq=False)
class MergeSort(Step):
    sort: Sort
    positions: View  # (row, 2, length): each pass reads one half and writes the other

    def outputs(self) -> list[View | Opaque]:
        return [*self.sort.outputs(), self.positions]


def _precedes(emitter: CpuEmitter, sort: Sort, row: Tir, first: Tir, second: Tir) -> Tir:
    """Strictly, by the values at two positions. NaN is the largest."""
    x, order = sort.x, (second, first) if sort.descending else (first, second)
    low, high = (emitter.code.let(emitter.from_storage(emitter.read(x, row, at), x.dtype)) for at in order)
    if x.dtype not in FLOAT_TYPES:
        return tirx.LT(low, high)
    return tirx.And(tirx.EQ(low, low), tirx.Not(tirx.LE(high, low)))


def generate(op: MergeSort, config: Config, target: Target) -> Code:
    code, sort, positions = Code(op), op.sort, op.positions
    emitter, (rows, length), kept = CpuEmitter(code), sort.x.shape, sort.values.shape[1]
    passes = (highest(length) - 1).bit_length()  # one too many merely copies
    with code.loop(rows, "parallel" if peak(sort.x.numel) >= _PARALLEL_ELEMENTS else "serial") as row:
        with code.loop(length) as at:
            emitter.write(positions, at, row, 0, at)
        with code.loop(passes) as level:
            level = convert(level, "int32")
            width, side = code.let(convert(1, "int32") << level), code.let(level & 1)
            with code.loop(code.let((convert(length - 1, "int32") >> level + 1) + 1)) as pair:
                start = code.let(convert(pair * 2 * width, "int32"))
                starts = (start, code.let(tirx.min(start + width, length)))
                ends = [code.let(tirx.min(each + tirx.min(width, kept), length)) for each in starts]
                heads = code.registers("int32", 2)
                for run, each in enumerate(starts):
                    code.store(heads, run, each)
                with code.loop(code.let(tirx.min(ends[0] - starts[0] + ends[1] - starts[1], kept))) as rank:
                    at = [code.let(heads[run]) for run in range(2)]
                    remains = [at[run] < ends[run] for run in range(2)]
                    left, right = (emitter.read(positions, row, side, select(remains[n], at[n], start)) for n in (0, 1))
                    is_ahead = tirx.And(remains[1], _precedes(emitter, sort, row, right, left))
                    from_right = code.let(tirx.Or(at[0] >= ends[0], is_ahead))
                    emitter.write(positions, select(from_right, right, left), row, 1 - side, start + rank)
                    code.store(heads, 0, at[0] + select(from_right, 0, 1))
                    code.store(heads, 1, at[1] + select(from_right, 1, 0))
        with code.loop(kept) as rank:
            source = emitter.read(positions, row, passes % 2, rank)
            emitter.write(sort.values, emitter.read(sort.x, row, source), row, rank)
            emitter.write(sort.indices, source, row, rank)
    return code


def configs(step: Step, target: Target) -> list[Config]:
    return [{}] if isinstance(step, Sort) and not target.is_gpu and highest(step.x.shape[1]) < 2**29 else []


def expand(sort: Sort, config: Config, target: Target) -> list[Step]:
    rows, length = sort.x.shape
    return [Launch("cpu_sort", generate, MergeSort(sort, allocate("int32", (rows, 2, length))), config)]


FAMILY = Family("cpu_sort", configs, expand, quick=1, priority=lambda step, target: LAST, outclassed_by="library")
