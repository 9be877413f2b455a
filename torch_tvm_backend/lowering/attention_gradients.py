"""Rules for the backward passes of PyTorch's fused attention and of `flex_attention`."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import fx

from ..ir import expr as E
from ..ir.expr import Expr
from ..ir.size import highest
from ..ir.view import Shape, View, allocate, dense_strides, whole
from ..ops.attention import Attention
from ..ops.attention_gradient import AttentionGradient, BiasGradient
from .attention import attention_step, require_trainable
from .builder import Builder, Results, dtype_name
from .flex_attention import POSITIONS, blocks_of, flex_step
from .registry import lowers, require, rule_name
from .sizes import shape_of
from .subgraphs import Subgraph, inline

_GRAD_SCORE = Expr("grad_score", "float32")  # stands for the joint graph's last scalar, until it is factored out
_ONE = E.const(1, "float32")
MASK = 3  # the place of the mask's gradient among the memory-efficient op's results
_SCALARS = 5  # of a `score_mod`: the score and its position


def _emit(b: Builder, forward: Attention, grad_out: View, wanted: set[int], **fields: Any) -> list[View | None]:
    """The gradients of the query, the key and the value, each laid out like its operand."""
    operands = forward.query, forward.key, forward.value
    grads = [
        allocate(view.dtype, view.shape, (*(d for d in b.order_like([view], view.shape) if d != 3), 3))
        if number in wanted
        else None
        for number, view in enumerate(operands)
    ]
    deterministic = torch.are_deterministic_algorithms_enabled()
    b.emit(AttentionGradient(forward, grad_out, grads[0], grads[1], grads[2], deterministic=deterministic, **fields))
    return grads


def _summed_axes(b: Builder) -> list[int]:
    """Those of a broadcast mask, if autograd's sum over them is all that reads its gradient. The kernel sums with
    atomics, so under deterministic algorithms each score keeps a place of its own."""
    reader, *others = (each for result in b.users if result.args[1] == MASK for each in result.users)
    if others or reader.target is not torch.ops.aten.sum.dim_IntList or torch.are_deterministic_algorithms_enabled():
        return []
    return [axis % 4 for axis in reader.args[1] or ()]


def mask_gradient(scores: Shape, summed: Sequence[int]) -> tuple[View, BiasGradient]:
    """With a view of its sums in the scores' shape."""
    sums = allocate("float32", [1 if axis in summed else size for axis, size in enumerate(scores)])
    place = E.index(sums.expand(scores).strides, dtype="int32" if highest(sums.numel) < 2**31 else "int64")
    return sums.expand(scores), BiasGradient(whole(sums.buffer), place, _ONE)


def sdpa_gradients(b: Builder, forward: Attention, grad_out: View) -> Results:
    """The mask's has the scores' shape. Along a summed axis its first element gets the whole sum and the others 0, in a
    loop that fuses into its reader."""
    if MASK not in b.used:
        return *_emit(b, forward, grad_out, b.used), *[None] * (len(b.meta) - 3)
    sums, bias = mask_gradient(forward.scores, summed := _summed_axes(b))
    grads, value = _emit(b, forward, grad_out, {0, 1, 2}, biases=(bias,)), E.load(sums)
    for axis in summed:
        value = E.where(E.apply("eq", E.position(axis, 4), 0), value, 0)
    return *grads, b.compute(value, dtype=dtype_name(b.meta[MASK].dtype), shape=forward.scores)


def _fused_backward(
    b: Builder,
    grad_out: View,
    operands: Sequence[View],
    log_sums: View,
    mask: View | None,
    dropout_p: float,
    is_causal: bool,
    scale: float | None,
) -> Results:
    query, key, value, out = operands
    require_trainable(b, query, value, dropout_p)
    log_sums = (log_sums.select(3, 0) if log_sums.rank == 4 else log_sums).narrow(2, 0, query.shape[2])
    forward = replace(attention_step(b, query, key, value, mask, out, is_causal, scale), log_sums=log_sums)
    return sdpa_gradients(b, forward, grad_out)


@lowers("_scaled_dot_product_cudnn_attention_backward")
def cudnn_backward(b: Builder, grad_out: View, *args: Any, scale: float | None = None) -> Results:
    *operands, log_sums, _seed, _offset, mask = args[:8]
    return _fused_backward(b, grad_out, operands, log_sums, mask, args[12], args[13], scale)


@lowers("_scaled_dot_product_efficient_attention_backward")
def efficient_backward(b: Builder, grad_out: View, *args: Any, scale: float | None = None) -> Results:
    query, key, value, mask, out, log_sums, _seed, _offset, dropout_p, _wanted, *is_causal = args
    return _fused_backward(b, grad_out, (query, key, value, out), log_sums, mask, dropout_p, any(is_causal), scale)


@lowers("_scaled_dot_product_flash_attention_backward")
def flash_backward(b: Builder, grad_out: View, *args: Any, scale: float | None = None) -> Results:
    (*operands, log_sums), (dropout_p, is_causal) = args[:5], args[9:11]
    require(not is_causal or args[0].shape[2] == args[1].shape[2], "a causal mask that is aligned with the last key")
    return _fused_backward(b, grad_out, operands, log_sums, None, dropout_p, is_causal, scale)


@lowers("_scaled_dot_product_flash_attention_for_cpu_backward")
def cpu_backward(
    b: Builder, grad_out: View, *args: Any, attn_mask: View | None = None, scale: float | None = None
) -> Results:
    *operands, log_sums, dropout_p, is_causal = args
    return _fused_backward(b, grad_out, operands, log_sums, attn_mask, dropout_p, is_causal, scale)


def _factor(value: Expr) -> Expr:
    """What a term of the joint graph multiplies the score's gradient by."""
    if value is _GRAD_SCORE:
        return _ONE
    if value.op == "const" and not value.attr:
        return value
    varies = [_GRAD_SCORE in E.walk(arg) for arg in value.args]
    if value.op == "mul" and varies.count(True) == 1:
        term, other = value.args if varies[0] else value.args[::-1]
        return other if (factor := _factor(term)) is _ONE else factor * other
    linear = {"add": (0, 1), "sub": (0, 1), "neg": (0,), "div": (0,), "where": (1, 2)}.get(value.op, ())
    is_linear = linear and not any(each for number, each in enumerate(varies) if number not in linear)
    require(is_linear, "a function of the score with a custom gradient")
    return Expr(value.op, value.dtype, [_factor(arg) if n in linear else arg for n, arg in enumerate(value.args)])


def _scatters(gradient: fx.Node | None) -> list[fx.Node]:
    """A captured tensor's gradient is a sum with one term for each look-up: zeros but for one element."""
    if gradient is None:
        return []
    if rule_name(gradient.target) == "flex_lib.zeros_and_scatter.default" or not gradient.meta["val"].dim():
        return [gradient]
    is_sum = gradient.target is torch.ops.aten.add.Tensor and not gradient.kwargs
    require(is_sum, "the gradient of a captured tensor that is not indexed down to one element at once")
    return [term for addend in gradient.args for term in _scatters(addend)]  # type: ignore[arg-type]


def _in_scalars(joint: fx.GraphModule) -> tuple[fx.GraphModule, list[int]]:
    """A graph that gives the score's gradient, and then each term's value and indices. Also each term's capture."""
    graph = fx.Graph()
    grads: Any = graph.graph_copy(joint.graph, {})
    terms = [(number, term) for number, grad in enumerate(grads[_SCALARS:]) for term in _scatters(grad)]
    scalars = [[t.args[2], *t.args[1]] if "zeros_and_scatter" in str(t.target) else [t] for _, t in terms]  # type: ignore[misc]
    graph.output([grads[0], *(each for term in scalars for each in term)])
    graph.eliminate_dead_code()
    return fx.GraphModule(joint, graph), [number for number, _ in terms]


def _bias_gradient(shape: Shape, value: Expr, indices: Sequence[Expr]) -> BiasGradient:
    """The forward pass has checked the indices."""
    dtype = "int32" if math.prod(shape) < 2**31 else "int64"
    place = E.const(0, dtype)
    for index, size, stride in zip((E.cast(each, dtype) for each in indices), shape, dense_strides(shape), strict=True):
        place += E.where(index < 0, index + size, index) * stride
    return BiasGradient(allocate("float32", (math.prod(shape),)), place, _factor(value))


def _sum_over_batch(b: Builder, grad: View | None, shape: Shape) -> View | None:
    """For keys and values that the whole batch shares."""
    if grad is None or grad.shape == shape:
        return grad
    return b.reduce(E.reduce("sum", E.load(grad)), grad, [0], grad.dtype)


@lowers("higher_order::flex_attention_backward")
def flex_attention_backward(
    b: Builder,
    query: View,
    key: View,
    value: View,
    out: View,
    log_sums: View,
    grad_out: View | None,
    grad_log_sums: View | None,
    score_mod: Subgraph,
    joint: Subgraph,
    block_mask: Sequence[Any],
    scale: float,
    kernel_options: dict[str, Any],
    score_captures: Sequence[Any] = (),
    mask_captures: Sequence[Any] = (),
) -> tuple[Any, ...]:
    """The log-sums, and so their gradient, are to the base 2."""
    forward = flex_step(b, (query, key, value), out, score_mod, block_mask, scale, score_captures, mask_captures)
    shape, rows = forward.scores, {"dtype": "float32", "shape": log_sums.shape}
    forward = replace(forward, log_sums=b.compute(E.load(log_sums) * math.log(2), **rows))  # type: ignore[arg-type]
    module, owners = _in_scalars(joint.module)
    scalars = [E.ACCUMULATOR, *POSITIONS, _GRAD_SCORE]
    grad_score, *rest = inline(b, replace(joint, module=module), scalars, score_captures, shape)
    biases = []
    for captured in (score_captures[number] for number in owners):
        (term, *indices), rest = rest[: captured.rank + 1], rest[captured.rank + 1 :]
        biases.append(_bias_gradient(captured.shape, term, indices))
    require(not (biases and torch.are_deterministic_algorithms_enabled()), "a bias's gradient must be summed in order")
    grad_query, *others = _emit(
        b,
        forward,
        grad_out or b.compute(E.const(0, "float32"), dtype=out.dtype, shape=out.shape),
        {0, 1, 2},
        grad_log_sums=grad_log_sums and b.compute(E.load(grad_log_sums) / math.log(2), **rows),  # type: ignore[arg-type]
        slope=None if (slope := _factor(grad_score)) is _ONE else slope,
        transposed_blocks=blocks_of(b, block_mask[6:10], block_mask[-2:-4:-1], shape),
        biases=tuple(biases),
    )

    def captured_gradient(number: int, meta: Any) -> View | None:
        if meta is None:
            return None
        sums = (
            b.reshape(bias.out, shape_of(meta)) for bias, owner in zip(biases, owners, strict=True) if owner == number
        )
        return b.compute(
            sum(map(E.load, sums), E.const(0, "float32")), dtype=dtype_name(meta.dtype), shape=shape_of(meta)
        )

    summed = (_sum_over_batch(b, grad, given.shape) for grad, given in zip(others, (key, value), strict=True))
    return grad_query, *summed, tuple(captured_gradient(*each) for each in enumerate(b.meta[3]))
