"""Other forms of a grouped product, for kernels that do not take all of it."""

from __future__ import annotations

from dataclasses import replace

from ...ir import domain
from ...ir import expr as E
from ...ir.size import hint
from ...ir.steps import Loop, Step
from ...ir.view import View, allocate, put
from . import GroupedMatmul


def _x_over(step: GroupedMatmul, shape: tuple[int, ...]) -> E.Expr:
    """Over a domain that starts with the row, and ends with the depth."""
    x = step.x if len(shape) == 2 else step.x.unsqueeze(1)
    rows = step.rows and replace(step.rows, shape=shape, strides=step.rows.strides + (0,) * (len(shape) - 1))
    return E.load(x.expand(shape + step.x.shape[2:]), [E.load(rows)] if rows else [])


def without_gather(step: GroupedMatmul, steps: list[Step]) -> GroupedMatmul:
    if not step.rows:
        return step
    x = allocate(step.x.dtype, step.x.shape[:2])
    steps.append(Loop(x, _x_over(step, x.shape)))
    return replace(step, x=x, rows=None)


def joined_weights(step: GroupedMatmul) -> tuple[View, list[int], int] | None:
    """A weight whose halves, or alternate columns, are the product's two: it, where each starts, and their step."""
    if not step.gate or replace(step.gate, offset=step.weight.offset) != step.weight:
        return None
    first, second = sorted(step.weights.values(), key=lambda weight: hint(weight.offset))
    columns, stride, distance = first.shape[2], first.strides[2], second.offset - first.offset
    if not distance or (distance != columns * stride and 2 * distance != stride):
        return None
    start, gap = (1, 2) if 2 * distance == stride else (columns, 1)
    wide = replace(first, shape=put(first.shape, 2, 2 * columns), strides=put(first.strides, 2, stride // gap))
    return wide, [start * (weight is second) for weight in step.weights.values()], gap


def unfused(step: GroupedMatmul, dtype: str) -> list[Step]:
    """Loops, and products with neither a gather nor a gate. Sums pass between them in this type."""
    steps: list[Step] = []
    if not (step := without_gather(step, steps)).gate:
        return [*steps, step]
    rows, columns = step.epilogue.shape

    def product(weight: View) -> View:
        out = allocate(dtype, (rows, weight.shape[2]))
        steps.append(replace(step, weight=weight, gate=None, epilogue=Loop(out, E.ACCUMULATOR)))
        return out

    if joined := joined_weights(step):
        wide = product(joined[0])
        sums = [wide.narrow(1, start, columns, joined[2]) for start in joined[1]]
    else:
        sums = [*map(product, step.weights.values())]
    value = E.substitute(step.epilogue.value, dict(zip(step.weights, map(E.load, sums), strict=True)))
    return [*steps, replace(step.epilogue, value=value)]


def row_by_row(step: GroupedMatmul, steps: list[Step]) -> Loop:
    """A reduction in which each row reads its group's weight for itself, which suits groups of about one row."""
    rows, shape = step.x.shape[0], (*step.epilogue.shape, step.x.shape[1])
    pairs, numbers = (rows, step.groups), allocate("int32", (rows, 1))
    has_ended = E.cast(E.load(step.ends.expand(pairs)), "int32") <= E.position(0, 2)
    number = E.apply("min", E.reduce("sum", E.cast(has_ended, "int32")), step.groups - 1)
    steps.append(Loop(numbers.expand(pairs), number, (1,)))
    x, group = _x_over(step, shape), {0: E.load(numbers.unsqueeze(2).expand(shape))}
    weights = {sums: E.gather(weight.permute(0, 2, 1), shape, group) for sums, weight in step.weights.items()}
    loop = domain.sums_of_products(step.epilogue, x, weights.pop(E.ACCUMULATOR), shape[2])
    return replace(loop, value=E.substitute(loop.value, {s: E.reduce("sum", x * w) for s, w in weights.items()}))
