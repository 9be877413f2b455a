"""The ops of backward graphs that are element-wise, or reduce along rows."""

from __future__ import annotations

import math

from ..ir import expr as E
from ..ir.expr import Expr, apply, where
from ..ir.view import View
from .builder import Builder
from .partial_sums import totals
from .pointwise import formula, sigmoid
from .reductions import axes_of, mean
from .registry import lowers, require
from .views import slice_start, wrapped

formula("native_dropout_backward", operands=2)(lambda grad, mask, scale: grad * mask * scale)
formula("hardtanh_backward", operands=2, discontinuous=True)(
    lambda grad, x, min_val, max_val: where((x <= min_val) | (x >= max_val), 0, grad)
)
formula("hardsigmoid_backward", operands=2, discontinuous=True)(
    lambda grad, x: where((x > -3) & (x < 3), grad * (1 / 6), 0)
)
formula("hardswish_backward", operands=2, discontinuous=True)(
    lambda grad, x: where(x <= -3, 0, where(x < 3, grad * (x / 3 + 0.5), grad))
)
formula("leaky_relu_backward", operands=2, discontinuous=True)(
    lambda grad, x, negative_slope, self_is_result: where(x > 0, grad, grad * negative_slope)
)


@formula("silu_backward", operands=2)
def silu_backward(grad: Expr, x: Expr) -> Expr:
    return grad * sigmoid(x) * (1 + x * (1 - sigmoid(x)))


@formula("gelu_backward", operands=2)
def gelu_backward(grad: Expr, x: Expr, approximate: str = "none") -> Expr:
    if approximate == "tanh":
        rate = math.sqrt(2 / math.pi)
        tanh = apply("tanh", (x + x * x * x * 0.044715) * rate)
        return grad * 0.5 * (1 + tanh + x * (1 - tanh * tanh) * (1 + x * x * (3 * 0.044715)) * rate)
    density = apply("exp", x * x * -0.5) * (1 / math.sqrt(2 * math.pi))
    return grad * (0.5 * (1 + apply("erf", x * math.sqrt(0.5))) + x * density)


@lowers("_softmax_backward_data")
def softmax_backward(b: Builder, grad: View, y: View, dim: int, _: object) -> View:
    upstream, probs = E.load(grad), E.load(y)
    return b.reduce(probs * (upstream - E.reduce("sum", upstream * probs)), y, axes_of(y, dim), b.dtype, whole=True)


@lowers("_log_softmax_backward_data")
def log_softmax_backward(b: Builder, grad: View, y: View, dim: int, _: object) -> View:
    value = E.load(grad) - apply("exp", E.load(y)) * E.reduce("sum", E.load(grad))
    return b.reduce(value, y, axes_of(y, dim), b.dtype, whole=True)


@lowers("native_layer_norm_backward")
def layer_norm_backward(
    b: Builder,
    grad: View,
    x: View,
    shape: list[int],
    centre: View,
    scale: View,
    weight: View | None,
    bias: View | None,
    wanted: list[bool],
) -> tuple[View | None, ...]:
    outer, inner = range(x.rank - len(shape)), range(x.rank - len(shape), x.rank)
    factor = b.read(scale, "float32", x.shape)
    x_hat = (E.load(x) - b.read(centre, "float32", x.shape)) * factor
    scaled = E.load(grad) if weight is None else E.load(grad) * b.read(weight, "float32", x.shape)
    value = (scaled - mean(scaled, x, inner) - x_hat * mean(scaled * x_hat, x, inner)) * factor
    sums = totals(b, [E.load(grad) * x_hat, E.load(grad)], x, outer) if any(wanted[1:]) else [None, None]
    parameters = [
        b.dense(b.reshape(total, shape), dtype=like.dtype) if total and like and needed else None
        for total, like, needed in zip(sums, (weight, bias), wanted[1:], strict=True)
    ]
    return b.reduce(value, x, inner, x.dtype, whole=True), *parameters


@lowers("select_backward")
def select_backward(b: Builder, grad: View, _: list[int], dim: int, index: int) -> View:
    axis = dim % len(b.shape)
    here = apply("eq", E.position(axis, len(b.shape)), wrapped(index, b.shape[axis]))
    return b.compute(where(here, b.read(grad.unsqueeze(axis)), 0))


@lowers("slice_backward")
def slice_backward(b: Builder, grad: View, _: list[int], dim: int, start: int, end: int, step: int) -> View:
    axis = dim % len(b.shape)
    require(step == 1 and b.shape[axis] < 2**30, "a strided or very long slice")
    first = slice_start(start, b.shape[axis])
    return b.compute(E.gather(grad, b.shape, {axis: E.position(axis, grad.rank, 1, -first)}), grad)
