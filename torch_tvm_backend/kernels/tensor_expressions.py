"""Our scalar expressions as TVM's tensor expressions, which its schedules can transform.

A schedule passes through TVM's simplifier, so only operations whose NaN and infinities survive that are translated.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Collection, Sequence
from typing import Any

import tvm
from tvm import te, tirx

from ..ir import expr as E
from ..ir.expr import Expr
from ..ir.steps import Loop
from ..ir.view import ALIGNMENT, View, dense_strides
from .codegen.code import Tir

_ARITHMETIC: dict[str, Callable[..., Tir]] = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "div": operator.truediv,
    "neg": operator.neg,
}
_FUNCTIONS = E.LIBM | {"sqrt", "rsqrt"}
_MAX_TERMS = 4096  # a schedule may add them one by one in float32, which would spoil a longer sum


def is_plain_arithmetic(node: Expr, types: Collection[str]) -> bool:
    constants = [arg.attr for arg in node.args if arg.op == "const"]
    if node.dtype != "float32" or (node.op in ("mul", "div") and 0 in constants):  # TVM folds x * 0 to 0
        return False
    clamps = node.op in ("max", "min") and node.args[1].op == "const" and node.args[1].attr == node.args[1].attr
    return node.op in _ARITHMETIC or clamps or (node.op == "round_to" and node.attr in types)


def operation(node: Expr, args: list[Tir]) -> Tir:
    if node.op == "const":
        return tirx.const(node.attr, node.dtype)
    if node.op == "round_to":
        return args[0].astype(node.attr).astype("float32")
    if node.op in ("max", "min"):  # TVM's own would drop NaN
        return tirx.Select(args[0] < args[1] if node.op == "max" else args[1] < args[0], args[1], args[0])
    if node.op == "rsqrt":
        return 1.0 / tirx.call_pure_extern("float32", "sqrtf", *args)
    if node.op in _FUNCTIONS:
        return tirx.call_pure_extern("float32", f"{node.op}f", *args)
    return _ARITHMETIC[node.op](*args)


def _written_shape(loop: Loop) -> tuple[int, ...]:
    return loop.shape[: loop.out.rank - len(loop.reduced) * (not any(loop.out.strides[d] for d in loop.reduced))]


def is_translatable(loop: Loop, types: Collection[str]) -> bool:
    """The loop is simplified."""
    out, shape = loop.out, _written_shape(loop)
    dense = out.has_strides(dense_strides(shape) + (0,) * (out.rank - len(shape)))
    if not dense or out.offset * out.itemsize % ALIGNMENT or out.dtype not in types:
        return False
    if math.prod(loop.shape[d] for d in loop.reduced) > _MAX_TERMS:
        return False

    def fits(node: Expr) -> bool:
        if node.op == "load":
            return node.attr.dtype in types and all(at.op == "index" and at.dtype == "int32" for at in node.args[1:])
        return node.op in ("const", "index", "sum", *_FUNCTIONS) or is_plain_arithmetic(node, types)

    return all(map(fits, E.walk(loop.value)))


def _affine(point: Sequence[Tir], strides: Sequence[int], offset: int) -> Tir:
    return sum((at * stride for at, stride in zip(point, strides, strict=True)), tirx.const(offset, "int32"))


def loop_module(loop: Loop) -> tuple[Any, list[View]]:
    """A module for a translatable loop, and the view behind each of its parameters. Each sum is a stage of its own."""
    buffers = dict.fromkeys(node.attr.buffer for node in E.loads(loop.value))
    arrays = {b: te.placeholder((b.size,), b.dtype, f"x{n}") for n, b in enumerate(buffers)}
    kept, sums = loop.out.rank - len(loop.reduced), dict[Expr, Any]()

    def read(view: View, point: Sequence[Tir], args: list[Tir]) -> Tir:
        fill, *indices = args or [None]
        value = arrays[view.buffer][_affine([*point, *indices], view.strides, view.offset)].astype("float32")
        inside = [tirx.all(at >= 0, at < size) for at, size in zip(indices, view.shape[len(point) :], strict=True)]
        return tirx.if_then_else(tirx.all(*inside), value, fill) if inside else value

    def evaluate(root: Expr, point: Sequence[Tir]) -> Tir:
        values: dict[Expr, Tir] = {}
        for node in E.walk(root, stop=sums.__contains__):
            if node in sums:
                values[node] = sums[node][(*point[:kept],) or 0]
            elif node.op == "index":
                values[node] = _affine(point, *node.attr)
            elif node.op == "load":
                values[node] = read(node.attr, point, [values[arg] for arg in node.args])
            else:
                values[node] = operation(node, [values[arg] for arg in node.args])
        return values[root]

    def total(term: Expr, name: str) -> Any:
        axes = [te.reduce_axis((0, size), "k") for size in loop.shape[kept:]]
        return te.compute(
            loop.shape[:kept] or (1,), lambda *row: te.sum(evaluate(term, [*row[:kept], *axes]), axis=axes), name=name
        )

    for node in E.walk(loop.value):
        if node.op == "sum":
            sums[node] = total(node.args[0], f"sum{len(sums)}")
    written = len(shape := _written_shape(loop))
    rest = [0] * (loop.out.rank - written)
    out = te.compute(
        shape or (1,), lambda *at: evaluate(loop.value, [*at[:written], *rest]).astype(loop.out.dtype), name="out"
    )
    module = tvm.IRModule({"main": te.create_prim_func([*arrays.values(), out])})
    return module, [*(View(buffer, (buffer.size,), (1,)) for buffer in buffers), loop.out]
