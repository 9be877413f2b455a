"""Our loops as TVM's tensor expressions, which its schedules can transform."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import tvm
from tvm import te, tirx

from ...ir import expr as E
from ...ir.expr import Expr
from ...ir.steps import Loop
from ...ir.view import ALIGNMENT, View, dense_strides
from ..codegen.code import Tir
from . import tensor_arithmetic as arithmetic

_MAX_TERMS = 4096  # a schedule may add them one by one in float32, which would spoil a longer sum
MAX_TREE = 2000  # TVM's time for a schedule grows faster than the expression does


def module_of(tensors: Sequence[Any]) -> Any:
    """A value that is used twice repeats the names inside it, which a schedule does not allow."""
    return tirx.transform.ConvertSSA()(tvm.IRModule({"main": te.create_prim_func(tensors)}))


def _written_axes(loop: Loop) -> list[int]:
    """In the order of the output's memory."""
    out = loop.out
    axes = range(out.rank - len(loop.reduced) * (not any(out.strides[d] for d in loop.reduced)))
    return sorted(axes, key=lambda d: -out.strides[d])


def is_translatable(loop: Loop) -> bool:
    """The loop is simplified."""
    out, axes = loop.out, _written_axes(loop)
    dense = out.has_strides(dense_strides(out.shape[: len(axes)], axes) + (0,) * (out.rank - len(axes)))
    if not dense or out.offset * out.itemsize % ALIGNMENT:
        return False
    terms = math.prod(loop.shape[d] for d in loop.reduced)

    def fits(node: Expr) -> bool:
        if node.op == "load":
            return all(at.op == "index" and at.dtype == "int32" for at in node.args[1:])
        return arithmetic.is_supported(node) and not (node.op in ("sum", "prod") and terms > _MAX_TERMS)

    return all(map(fits, E.walk(loop.value))) and (
        arithmetic.tree_size(arithmetic.with_ranked_extremes(loop.value)) <= MAX_TREE
    )


def _affine(point: Sequence[Tir], strides: Sequence[int], offset: int, dtype: str = "int32") -> Tir:
    terms = (at * tirx.const(stride, dtype) for at, stride in zip(point, strides, strict=True))
    return sum(terms, tirx.const(offset, dtype))


def loop_module(loop: Loop) -> tuple[Any, list[View]]:
    """A module for a translatable loop, and the view behind each of its parameters. A reduction is a stage."""
    buffers = dict.fromkeys(node.attr.buffer for node in E.loads(loop.value))
    arrays = {b: te.placeholder((b.size,), arithmetic.stored_type(b.dtype), f"x{n}") for n, b in enumerate(buffers)}
    whole = arithmetic.with_ranked_extremes(loop.value)
    kept, sums = loop.out.rank - len(loop.reduced), dict[Expr, Any]()

    def read(view: View, point: Sequence[Tir], args: list[Tir]) -> Tir:
        fill, *indices = args or [None]
        stored = arrays[view.buffer][_affine([*point, *indices], view.strides, view.offset)]
        value = arithmetic.from_stored(stored, view.dtype)
        inside = [tirx.all(at >= 0, at < size) for at, size in zip(indices, view.shape[len(point) :], strict=True)]
        return tirx.if_then_else(tirx.all(*inside), value, fill) if inside else value

    def evaluate(root: Expr, point: Sequence[Tir]) -> Tir:
        values: dict[Expr, Tir] = {}
        for node in E.walk(root, stop=sums.__contains__):
            if node in sums:
                values[node] = sums[node][(*point[:kept],) or 0]
            elif node.op == "index":
                values[node] = _affine(point, node.attr[0], node.attr[1], node.dtype)
            elif node.op == "load":
                values[node] = read(node.attr, point, [values[arg] for arg in node.args])
            else:
                values[node] = arithmetic.operation(node, [values[arg] for arg in node.args])
        return values[root]

    def total(node: Expr, name: str) -> Any:
        axes, reducer = [te.reduce_axis((0, size), "k") for size in loop.shape[kept:]], arithmetic.REDUCERS[node.op]
        return te.compute(
            loop.shape[:kept] or (1,), lambda *row: reducer(evaluate(node.args[0], [*row[:kept], *axes]), axes), name
        )

    for node in E.walk(whole):
        if node.op in E.REDUCTIONS:
            sums[node] = total(node, f"sum{len(sums)}")
    written = _written_axes(loop)

    def result(*at: Tir) -> Tir:
        point = [at[written.index(d)] if d in written else 0 for d in range(loop.out.rank)]
        return arithmetic.to_stored(evaluate(whole, point), loop.out.dtype)

    out = te.compute([loop.shape[d] for d in written] or (1,), result, "out")
    module = module_of([*arrays.values(), out])
    return module, [*(View(buffer, (buffer.size,), (1,)) for buffer in buffers), loop.out]
