"""Rules for fused attention, and what Dynamo's graph needs to keep PyTorch from decomposing it."""

from __future__ import annotations

import math
from dataclasses import replace
from typing import Any

import torch
from torch import fx
from torch.fx.experimental.symbolic_shapes import guard_int, guard_or_false

from ..ir import expr as E
from ..ir.view import FLOAT_TYPES, View, allocate, allocate_strided
from ..ops.attention import Attention
from .builder import Builder, Results
from .registry import lowers, require
from .sizes import shape_of, strides_of

_OPERANDS = ("query", "key", "value")


def attention_step(
    b: Builder, query: View, key: View, value: View, mask: View | None, out: View, is_causal: bool, scale: float | None
) -> Attention:
    scores = (*query.shape[:3], key.shape[2])
    require(out.dtype in FLOAT_TYPES, "attention in another type")
    usual = key.shape[:3] == value.shape[:3] and key.shape[0] == query.shape[0] and not scores[1] % key.shape[1]
    require(usual and not (mask and (is_causal or mask.dtype != out.dtype)), "an unusual form of attention")
    query, key, value = (view if view.strides[3] == 1 else b.dense(view) for view in (query, key, value))
    if mask and mask.strides[-1] != 1:
        mask = b.dense(mask)
    scale = query.shape[3] ** -0.5 if scale is None else scale
    return Attention(query, key, value, mask and mask.expand(scores), out, float(scale), is_causal)


def is_trainable_width(width: int) -> bool:
    return isinstance(width, int) and width % 8 == 0 and width <= 256


def require_trainable(b: Builder, query: View, value: View, dropout_p: float) -> None:
    """Where no kernel of ours could win, the op that PyTorch chose stays."""
    fits = is_trainable_width(query.shape[3]) and is_trainable_width(value.shape[3])
    require(b.settings.trains_attention and query.itemsize == 2 and fits and not dropout_p, "attention in training")


def _log_sums_as_in_pytorch(b: Builder, log_sums: View, *, masked: bool) -> View:
    """cuDNN's have a further axis, and the memory-efficient kernel's are padded with infinity. A query that sees no key
    gets 0, since those kernels' backward passes would subtract -inf from -inf."""
    shape = shape_of(b.meta[1])
    if masked or shape[2] != log_sums.shape[2]:
        value = E.gather(log_sums, shape[:3], {2: E.position(2, 3)}, math.inf)
        log_sums = b.compute(E.where(E.apply("eq", value, -math.inf), 0, value), dtype="float32", shape=shape[:3])
    return b.reshape(log_sums, shape)


@lowers("_scaled_dot_product_efficient_attention", "_scaled_dot_product_cudnn_attention")
def attention(
    b: Builder,
    query: View,
    key: View,
    value: View,
    attn_bias: View | None,
    compute_log_sumexp: bool,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    return_debug_mask: bool = False,
    scale: float | None = None,
) -> Results:
    out = allocate_strided(b.dtype, b.shape, strides_of(b.result))
    require(not dropout_p, "dropout in attention")
    step = attention_step(b, query, key, value, attn_bias, out, is_causal, scale)
    if 1 in b.used:
        require_trainable(b, query, value, dropout_p)
        step = replace(step, log_sums=allocate("float32", query.shape[:3]))
    b.emit(step)
    log_sums = step.log_sums and _log_sums_as_in_pytorch(b, step.log_sums, masked=attn_bias is not None)
    return out, log_sums, *[None] * (len(b.meta) - 2)


@lowers("_scaled_dot_product_flash_attention")
def flash_attention(
    b: Builder,
    query: View,
    key: View,
    value: View,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    return_debug_mask: bool = False,
    scale: float | None = None,
) -> Results:
    require(not is_causal or query.shape[2] == key.shape[2], "a causal mask that is aligned with the last key")
    return attention(b, query, key, value, None, False, dropout_p, is_causal, scale=scale)


@lowers("_scaled_dot_product_flash_attention_for_cpu")
def cpu_attention(
    b: Builder,
    query: View,
    key: View,
    value: View,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    attn_mask: View | None = None,
    scale: float | None = None,
) -> Results:
    return attention(b, query, key, value, attn_mask, False, dropout_p, is_causal, scale=scale)


def _example(given: object) -> Any:
    return getattr(given, "meta", {}).get("example_value")


def _mask_of(node: fx.Node) -> Any:
    return node.args[3] if len(node.args) > 3 else node.kwargs.get("attn_mask")


def repeat_heads(x: torch.Tensor, repeats: int) -> torch.Tensor:
    return x.unsqueeze(2).expand(-1, -1, repeats, -1, -1).flatten(1, 2)


def _materialize_mask(node: fx.Node) -> bool:
    """The fused kernels refuse a mask whose keys are not adjacent: one that is broadcast, or T5's permuted bias."""
    mask = _mask_of(node)
    example = _example(mask)
    if example is None or not example.dim() or not isinstance(example.stride(-1), int) or example.stride(-1) == 1:
        return False
    node.replace_input_with(mask, node.graph.call_method("contiguous", (mask,)))
    return True


def _repeat_shared_heads(node: fx.Node) -> bool:
    """Only cuDNN takes `enable_gqa` with a mask, and not on every card. `simplify_attention` drops the copies."""
    if not node.kwargs.get("enable_gqa") or len(node.args) < 3:
        return False
    query, key, value = map(_example, node.args[:3])
    if any(each.dim() != 4 or not isinstance(each.shape[1], int) for each in (query, key, value)):
        return False
    if query.dtype == torch.float32 or not query.shape[1] != key.shape[1] == value.shape[1]:
        return False
    if _example(node).requires_grad or _mask_of(node) is None:
        return False
    if node.args[4] if len(node.args) > 4 else node.kwargs.get("dropout_p"):  # a checkpoint's two runs need one kernel
        return False
    for number in (1, 2):
        arguments = (node.args[number], query.shape[1] // key.shape[1])
        node.update_arg(number, node.graph.call_function(repeat_heads, arguments))
    node.update_kwarg("enable_gqa", False)
    return True


def _equate(*pairs: tuple[Any, Any]) -> None:
    for a, b in pairs:
        if isinstance(a, torch.SymInt) and isinstance(b, torch.SymInt):
            guard_or_false(a == b)


def equate_attention_sizes(module: fx.GraphModule) -> None:
    """Guards that keys and values agree in size, as they must. PyTorch's tracing does not, so in a growing cache each
    tensor's length would be a symbol of its own."""
    for node in module.graph.find_nodes(op="call_function", target=torch.nn.functional.scaled_dot_product_attention):
        query, key, value = map(_example, (*node.args, *map(node.kwargs.get, _OPERANDS[len(node.args) :]))[:3])
        if all(each is not None and each.dim() == 4 for each in (query, key, value)):
            _equate(*zip(key.shape[:3], value.shape, strict=False), (query.shape[0], key.shape[0]))
    for node in module.graph.find_nodes(op="call_function", target=torch.ops.higher_order.flex_attention):
        query, key, value = map(_example, node.args[:3])
        for size in map(_example, node.args[4][-3:-1]):  # of a block, which decides the kernels' tiles
            if isinstance(size, torch.SymInt):
                guard_int(size)
        lists = (each for each in map(_example, node.args[4][2:10]) if each is not None)
        _equate(
            *zip(key.shape[:3], value.shape, strict=False), *((query.shape[0], each.shape[0]) for each in (key, *lists))
        )


def unblock_fused_attention(module: fx.GraphModule) -> None:
    """In Dynamo's graph, before AOTAutograd picks the kernel: what no fused kernel takes becomes float32 matmuls."""
    graph, changed = module.graph, False
    for node in graph.find_nodes(op="call_function", target=torch.nn.functional.scaled_dot_product_attention):
        result = _example(node)
        if result is None or not result.is_cuda or not result.is_contiguous():
            continue
        with graph.inserting_before(node):
            if not any([_repeat_shared_heads(node), _materialize_mask(node)]):
                continue
        with graph.inserting_after(node):  # later views were traced on the contiguous result
            dense = graph.call_method("contiguous")
        node.replace_all_uses_with(dense)
        dense.args = (node,)
        changed = True
    if changed:
        module.recompile()
