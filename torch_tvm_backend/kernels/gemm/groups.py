"""What the kernels of grouped products share: where a group ends, and the product as a Gemm or a plain reduction."""

from __future__ import annotations

from ...ir import domain
from ...ir import expr as E
from ...ir.steps import Loop, Step
from ...ir.view import View, allocate
from ...ops.contraction import Matmul
from ...ops.grouped_matmul import GroupedMatmul
from ..codegen.code import Tir, convert, equal, maximum, minimum, select
from ..codegen.emitter import Emitter, Tile
from .implicit import Gemm, check_sizes, from_matmul


def group_end(emitter: Emitter, ends: View, group: Tir, start: Tir, rows: int) -> Tir:
    """It lies between the group's start and the last row, whatever `ends` holds."""
    (end,) = emitter.values(E.cast(E.load(ends), "int32"), Tile([group], (1,)))
    last = convert(rows, "int32")
    return emitter.code.let(select(equal(group, ends.shape[0] - 1), last, minimum(maximum(end, start), last)))


def as_gemm(step: GroupedMatmul) -> Gemm:
    """Its weight has each group's along the first axis, where x and the epilogue have all rows at once."""
    check_sizes(step.weight.shape)
    epilogue = domain.reshape(step.epilogue, (1, *step.epilogue.shape))
    assert epilogue is not None
    return from_matmul(Matmul(step.x.unsqueeze(0), step.weight, epilogue, False))


def row_by_row(step: GroupedMatmul, steps: list[Step]) -> Loop:
    """Each row reads its group's weight for itself, which suits groups of about one row."""
    rows, shape = step.x.shape[0], (*step.epilogue.shape, step.x.shape[1])
    pairs, numbers = (rows, step.groups), allocate("int32", (rows, 1))
    has_ended = E.cast(E.load(step.ends.expand(pairs)), "int32") <= E.position(0, 2)
    number = E.apply("min", E.reduce("sum", E.cast(has_ended, "int32")), step.groups - 1)
    steps.append(Loop(numbers.expand(pairs), number, (1,)))
    weight = E.gather(step.weight.permute(0, 2, 1), shape, {0: E.load(numbers.unsqueeze(2).expand(shape))})
    return domain.sums_of_products(step.epilogue, E.load(step.x.unsqueeze(1).expand(shape)), weight, shape[2])
