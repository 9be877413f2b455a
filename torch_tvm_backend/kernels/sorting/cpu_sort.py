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
from ..codegen.emitter import storage_type
from ..family import LAST, Config, Family
from ..loops.cpu_loop import peak

_PARALLEL_ELEMENTS = 2**12


@dataclass(frozen=True, eq=False)
class MergeSort(Step):
    sort: Sort
    positions: View  # (row, 2, length): each pass reads one half and writes the other

    def outputs(self) -> list[View | Opaque]:
        return [*self.sort.outputs(), self.positions]


class _Row:
    def __init__(self, code: Code, op: MergeSort, row: Tir) -> None:
        self._code, self._op, self._row = code, op, row

    def _place(self, view: View, *at: Tir) -> Tir:
        return self._code.position(view, (self._row, *at))

    def load(self, view: View, *at: Tir) -> Tir:
        return self._code.let(self._code.memory[view.buffer].load(storage_type(view.dtype), self._place(view, *at)))

    def store(self, view: View, value: Tir, *at: Tir) -> None:
        stored_as = storage_type(view.dtype)
        self._code.memory[view.buffer].store(stored_as, self._place(view, *at), convert(value, stored_as))

    def precedes(self, first: Tir, second: Tir) -> Tir:
        """Strictly, by the values at two positions. NaN is the largest."""
        x, emitter = self._op.sort.x, CpuEmitter(self._code)
        order = (second, first) if self._op.sort.descending else (first, second)
        low, high = (self._code.let(emitter.from_storage(self.load(x, at), x.dtype)) for at in order)
        if x.dtype not in FLOAT_TYPES:
            return tirx.LT(low, high)
        return tirx.And(tirx.EQ(low, low), tirx.Not(tirx.LE(high, low)))


def generate(op: MergeSort, config: Config, target: Target) -> Code:
    code, sort, positions = Code(op), op.sort, op.positions
    (rows, length), kept = sort.x.shape, sort.values.shape[1]
    passes = (highest(length) - 1).bit_length()  # one too many merely copies
    with code.loop(rows, "parallel" if peak(sort.x.numel) >= _PARALLEL_ELEMENTS else "serial") as number:
        row = _Row(code, op, number)
        with code.loop(length) as at:
            row.store(positions, at, 0, at)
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
                    left, right = (row.load(positions, side, select(at[n] < ends[n], at[n], start)) for n in range(2))
                    from_right = code.let(
                        tirx.Or(at[0] >= ends[0], tirx.And(at[1] < ends[1], row.precedes(right, left)))
                    )
                    row.store(positions, select(from_right, right, left), 1 - side, start + rank)
                    code.store(heads, 0, at[0] + select(from_right, 0, 1))
                    code.store(heads, 1, at[1] + select(from_right, 1, 0))
        with code.loop(kept) as rank:
            source = row.load(positions, passes % 2, rank)
            row.store(sort.values, row.load(sort.x, source), rank)
            row.store(sort.indices, source, rank)
    return code


def configs(step: Step, target: Target) -> list[Config]:
    return [{}] if isinstance(step, Sort) and not target.is_gpu and highest(step.x.shape[1]) < 2**29 else []


def expand(sort: Sort, config: Config, target: Target) -> list[Step]:
    rows, length = sort.x.shape
    return [Launch("cpu_sort", generate, MergeSort(sort, allocate("int32", (rows, 2, length))), config)]


FAMILY = Family(
    "cpu_sort", configs, expand, quick=1, priority=lambda step, target: LAST, outclassed_by="library", any_size=True
)
