"""Finds matmuls that are spelled as a broadcast product and a sum, as in the chunks of state-space layers.

Before: (a[:, :, None, :] * b[:, None, :, :]).sum(-1)
After:  matmul(a, b.mT)
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import replace

from ...ir import domain
from ...ir import expr as E
from ...ir.graph import Graph
from ...ir.size import hint
from ...ir.steps import Loop, Step, copy
from ...ir.view import FLOAT_TYPES, View, allocate
from ...ops.contraction import Matmul
from .definitions import Definitions

_MIN_SIDE = 16  # of the rows, the columns and the sum. Below it a reduction is limited by memory as it is.


def _as_matrices(view: View, axes: Sequence[Sequence[int]], dtype: str, steps: list[Step]) -> View:
    """With each run of `axes` as one."""
    view = view.permute(*(axis for run in axes for axis in run))
    sizes = iter(view.shape)
    shape = [math.prod(next(sizes) for _ in run) for run in axes]
    if view.dtype == dtype and (matrices := view.reshape(shape)) and 1 in matrices.strides[1:]:
        return matrices
    steps.append(copy(view, dense := allocate(dtype, view.shape)))
    matrices = dense.reshape(shape)
    assert matrices is not None
    return matrices


def _factors(definitions: Definitions, loop: Loop) -> tuple[E.Expr, View, View] | None:
    """The loop's one sum, if its result depends on the reduced axes through nothing else, and what that multiplies."""
    totals = E.reductions(loop.value)
    if len(totals) != 1 or totals[0].op != "sum" or loop.place:
        return None
    rest = E.substitute(loop.value, {totals[0]: E.const(0, totals[0].dtype)})
    if E.varying_axes(rest).intersection(loop.reduced) or any(loop.out.strides[axis] for axis in loop.reduced):
        return None
    product = definitions.of(definitions.source(totals[0].args[0]))
    if product is None or product.op != "mul":
        return None
    left, right = (arg.plain_view for arg in product.args)
    is_float = left and right and left.dtype in FLOAT_TYPES and right.dtype in FLOAT_TYPES
    return (totals[0], left, right) if is_float and left and right else None


def _as_matmul(loop: Loop, total: E.Expr, left: View, right: View) -> list[Step] | None:
    def axes(*wanted: bool) -> list[int]:
        varying = zip(map(bool, left.strides), map(bool, right.strides), strict=True)
        return [axis for axis, found in enumerate(varying) if found == wanted and loop.shape[axis] != 1]

    depth = [axis for axis in loop.reduced if loop.shape[axis] != 1]
    shared, rows, columns = axes(True, True), axes(True, False), axes(False, True)
    sides = [hint(math.prod(loop.shape[axis] for axis in run)) for run in (rows, columns, depth)]
    if axes(False, False) or not set(depth) <= set(shared) or min(sides) < _MIN_SIDE:
        return None
    if rows[-1] > columns[-1]:  # the result's last axis stays contiguous
        left, right, rows, columns = right, left, columns, rows
    batch, steps = [axis for axis in shared if axis not in depth], list[Step]()
    dtype = left.dtype if left.dtype == right.dtype else "float32"
    x = _as_matrices(left, (batch, rows, depth), dtype, steps)
    weight = _as_matrices(right, (batch, columns, depth), dtype, steps)
    sums, kept = allocate("float32", (*x.shape[:2], weight.shape[1])), [*batch, *rows, *columns]
    steps.append(Matmul(x, weight.permute(0, 2, 1), Loop(sums, E.ACCUMULATOR), False, exact=True))
    finish = domain.permute(replace(loop, value=E.substitute(loop.value, {total: E.ACCUMULATOR})), *kept)
    result = sums.reshape(finish.shape)
    assert result is not None
    return [*steps, replace(finish, value=E.substitute(finish.value, {E.ACCUMULATOR: E.load(result)}))]


def multiply_summed_products(graph: Graph, has_kernel: Callable[[Step], bool]) -> None:
    definitions, steps = Definitions(graph), list[Step]()
    for step in graph.steps:
        factors = isinstance(step, Loop) and step.reduced and _factors(definitions, step)
        parts = _as_matmul(step, *factors) if factors and isinstance(step, Loop) else None
        is_matmul = parts and has_kernel(parts[-2])
        steps += [replace(part, origins=step.origins) for part in parts] if parts and is_matmul else [step]
    graph.steps = steps
