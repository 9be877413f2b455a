"""Fused ops with schedules that MetaSchedule found. A config holds the schedule's trace, as data."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from tvm import te, tirx

from ...ir import domain
from ...ir import expr as E
from ...ir.dtypes import FP8_TYPES
from ...ir.expr import Expr
from ...ir.steps import Launch, Loop, Step
from ...ir.target import Target
from ...ir.view import ALIGNMENT, FLOAT_TYPES, View, allocate, channels_last, dense_strides
from ...ops.contraction import Contraction, Conv
from ..codegen.code import Tir
from ..codegen.scheduled import Scheduled
from ..family import Config, Family, SearchSpace
from ..gemm.implicit import copied
from . import traces
from .tensor_arithmetic import from_stored, is_plain_arithmetic, operation, stored_type, to_stored, tree_size
from .tensor_expressions import MAX_TREE, is_translatable, loop_module, module_of

NAME = "metaschedule"
_MAX_ELEMENTS = 2**30


def _has_float8(step: Step) -> bool:
    loop = step.epilogue if isinstance(step, Contraction) else step
    roundings = [node.attr for node in E.walk(loop.value) if node.op == "round_to"] if isinstance(loop, Loop) else []
    stored = [view.dtype for view in step.operands() if isinstance(view, View)]
    return any(dtype in FP8_TYPES for dtype in (*roundings, *stored))


def accepts(step: Step) -> bool:
    if not all(max(view.numel, view.end) < _MAX_ELEMENTS for view in step.operands() if isinstance(view, View)):
        return False
    if _has_float8(step) or not set(step.writes()).isdisjoint(step.reads()):  # TVM takes parameters for distinct
        return False
    if isinstance(step, Loop):
        return is_translatable(domain.simplify(step))
    if not isinstance(step, Contraction) or (isinstance(step, Conv) and (step.offsets or step.is_3d)):
        return False
    return step.x.dtype in FLOAT_TYPES


def is_valid(config: Config) -> bool:
    return config.keys() == {"trace"} and traces.is_safe(config["trace"])


def _orders(step: Contraction) -> tuple[Sequence[int], Sequence[int]]:
    """The memory order of the input and the output, and that of the weight. Columns are innermost."""
    return (channels_last(4), (2, 3, 1, 0)) if isinstance(step, Conv) else (range(3), range(3))


def _is_aligned(view: View) -> bool:
    return view.offset * view.itemsize % ALIGNMENT == 0


def _is_dense(view: View, order: Sequence[int]) -> bool:
    return view.has_strides(dense_strides(view.shape, order)) and _is_aligned(view)


def _inlined(epilogue: Loop, steps: list[Step]) -> Expr | None:
    """The epilogue with all that does not depend on the sum worked out beforehand. None if it is not plain."""
    spine = {E.ACCUMULATOR: None}
    for node in E.walk(epilogue.value):
        if any(arg in spine for arg in node.args):
            if not is_plain_arithmetic(node):
                return None
            spine[node] = None
    if epilogue.value not in spine or tree_size(epilogue.value) > MAX_TREE:
        return None
    done: dict[Expr, Expr] = {}
    for node in E.walk(epilogue.value, stop=lambda node: node not in spine):
        plain = node.op == "load" and not node.args and node.attr.dtype in FLOAT_TYPES and _is_aligned(node.attr)
        if node in spine:
            done[node] = Expr(node.op, node.dtype, [done[arg] for arg in node.args], node.attr)
        elif plain or node.op == "const":
            done[node] = node
        else:
            varying, rank = E.varying_axes(node), epilogue.out.rank
            shape = tuple(size if d in varying else 1 for d, size in enumerate(epilogue.shape))
            mapping = domain.Mapping(shape, tuple((d, 1) if d in varying else None for d in range(rank)), (0,) * rank)
            side = allocate("float32", shape, channels_last(4) if rank == 4 else None)
            steps.append(Loop(side, domain.remap_value(node, mapping)))
            done[node] = E.load(side.expand(epilogue.shape))
    return done[epilogue.value]


def split(step: Contraction | Loop) -> tuple[list[Step], Contraction | Loop, list[Step]]:
    """The op in the form that is scheduled, between the loops that it needs."""
    if isinstance(step, Loop):
        return [], domain.simplify(step), []
    before: list[Step] = []
    order, weight_order = _orders(step)
    x, weight = (
        view if _is_dense(view, axes) else copied(view, before, axes)
        for view, axes in ((step.x, order), (step.weight, weight_order))
    )
    out = step.epilogue.out
    value = _inlined(step.epilogue, before) if _is_dense(out, order) and out.dtype in FLOAT_TYPES else None
    if value is not None:
        return before, replace(step, x=x, weight=weight, epilogue=Loop(out, value)), []
    sums = allocate("float32", out.shape, order)
    finish = Loop(out, E.substitute(step.epilogue.value, {E.ACCUMULATOR: E.load(sums)}))
    return before, replace(step, x=x, weight=weight, epilogue=Loop(sums, E.ACCUMULATOR)), [finish]


def _product(op: Contraction, x: Tir, weight: Tir) -> Tir:
    return from_stored(x, op.x.dtype) * from_stored(weight, op.weight.dtype)


def _conv_sums(conv: Conv, x: Any, weight: Any, shape: Sequence[int]) -> Any:
    """A transposed conv is an ordinary one with its taps reversed, over an image whose pixels are spread apart."""
    (images, channels, *sizes), taps = conv.x.shape, conv.weight.shape[2:]
    reach = [(count - 1) * gap for count, gap in zip(taps, conv.dilation, strict=True)]
    spread: Sequence[int]
    pads, stride, spread = conv.padding, conv.stride, (1, 1)
    outer = [size + 2 * pad for size, pad in zip(sizes, pads, strict=True)]
    if conv.transposed:
        pads, stride, spread = (reach[0] - pads[0], reach[1] - pads[1]), (1, 1), conv.stride
        outer = [shape[1] + reach[0], shape[2] + reach[1]]
    source = x

    def padded(n: Tir, row: Tir, col: Tir, c: Tir) -> Tir:
        inside, at = [], []
        for position, pad, size, step in zip((row, col), pads, sizes, spread, strict=True):
            inside += [position >= pad, position < (size - 1) * step + 1 + pad]
            inside += [tirx.EQ((position - pad) % step, tirx.const(0, "int32"))] if step > 1 else []
            at.append((position - pad) // step if step > 1 else position - pad)
        return tirx.if_then_else(tirx.all(*inside), x[n, at[0], at[1], c], tirx.const(0, stored_type(conv.x.dtype)))

    if any(pads) or conv.transposed:
        source = te.compute((images, *outer, channels), padded, name="padded")
    depth, width = channels // conv.groups, shape[3] // conv.groups
    ty, tx, k = (te.reduce_axis((0, size), name) for size, name in ((taps[0], "ty"), (taps[1], "tx"), (depth, "k")))

    def total(n: Tir, row: Tir, col: Tir, column: Tir) -> Tir:
        channel = k if conv.groups == 1 else column // width * depth + k
        at_y, at_x = row * stride[0] + ty * conv.dilation[0], col * stride[1] + tx * conv.dilation[1]
        if conv.transposed:
            factor = weight[taps[0] - 1 - ty, taps[1] - 1 - tx, column % width, channel]
        else:
            factor = weight[ty, tx, k, column]
        return te.sum(_product(conv, source[n, at_y, at_x, channel], factor), axis=[ty, tx, k])

    return te.compute(shape, total, name="sums")


def _matmul_sums(matmul: Contraction, x: Any, weight: Any, shape: Sequence[int]) -> Any:
    k = te.reduce_axis((0, matmul.depth), "k")
    return te.compute(shape, lambda b, i, j: te.sum(_product(matmul, x[b, i, k], weight[b, k, j]), axis=k), name="sums")


def unscheduled(op: Contraction | Loop) -> tuple[Any, list[View]]:
    """A module for an op that `split` gave, and the view behind each of its parameters."""
    if isinstance(op, Loop):
        return loop_module(op)
    (order, weight_order), epilogue = _orders(op), op.epilogue
    x = te.placeholder([op.x.shape[d] for d in order], stored_type(op.x.dtype), "x")
    weight = te.placeholder([op.weight.shape[d] for d in weight_order], stored_type(op.weight.dtype), "weight")
    shape = [epilogue.shape[d] for d in order]
    sums = _conv_sums(op, x, weight, shape) if isinstance(op, Conv) else _matmul_sums(op, x, weight, shape)
    extras = {
        node: te.placeholder((node.attr.end - node.attr.offset,), stored_type(node.attr.dtype), f"extra{n}")
        for n, node in enumerate(E.loads(epilogue.value))
    }

    def finish(*point: Tir) -> Tir:
        values = {E.ACCUMULATOR: sums[point]}
        for node in E.walk(epilogue.value):
            if node in extras:
                terms = (at * node.attr.strides[d] for at, d in zip(point, order, strict=True))
                values[node] = from_stored(extras[node][sum(terms, tirx.const(0, "int32"))], node.attr.dtype)
            elif node not in values:
                values[node] = operation(node, [values[arg] for arg in node.args])
        return to_stored(values[epilogue.value], epilogue.out.dtype)

    bare = epilogue.value is E.ACCUMULATOR and epilogue.out.dtype == "float32"
    out = sums if bare else te.compute(shape, finish, name="out")
    module = module_of([x, weight, *extras.values(), out])
    return module, [op.x, op.weight, *(node.attr for node in extras), epilogue.out]


def generate(op: Contraction | Loop, config: Config, target: Target) -> Scheduled:
    module, views = unscheduled(op)
    return Scheduled(op, traces.replay(config["trace"], module).mod["main"], views)


def expand(step: Contraction | Loop, config: Config, target: Target) -> list[Step]:
    before, op, after = split(step)
    return [*before, Launch(NAME, generate, op, config), *after]


FAMILY = Family(
    NAME, lambda step, target: [], expand, quick=0, may_fail=True, search_space=SearchSpace(accepts, is_valid)
)
