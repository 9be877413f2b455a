"""PyTorch's fused attention in training: without a mask that a flag can express, and fit for a CUDA graph.

Before: attention(q, k, v, mask=ones(n, n).tril())
After:  attention(q, k, v, is_causal=True), and the same in its gradient
"""

from __future__ import annotations

import operator

import torch
from torch import fx

from ....lowering.fallback import is_attention
from ....lowering.nodes import UNREAD
from .constant_masks import causal_flag
from .editing import InsertBefore, argument, calls, fake, set_argument
from .shared_heads import share_heads

aten = torch.ops.aten
_MASKS, _SEEDS = ("attn_bias", "attn_mask"), ("philox_seed", "philox_offset")
# The memory-efficient kernel's seeds are on the CPU, whatever their fakes say.
_SEEDS_ON_GPU = (aten._scaled_dot_product_cudnn_attention.default, aten._scaled_dot_product_flash_attention.default)


def gradients_of(forward: fx.Node) -> list[fx.Node]:
    users = dict.fromkeys(user for result in forward.users for user in result.users)
    gradients = (user for user in users if str(user.target).replace("_backward", "") == str(forward.target))
    return [user for user in gradients if getattr(argument(user, "out"), "args", [None])[0] is forward]


def _drop_constant_mask(joint: fx.GraphModule, forward: fx.Node, gradients: list[fx.Node]) -> None:
    name = next((name for name in _MASKS if argument(forward, name) is not None), None)
    if name is None or argument(forward, "is_causal"):
        return
    query, key = (fake(argument(forward, each)) for each in ("query", "key"))
    scale = argument(forward, "scale")
    if isinstance(scale, fx.Node) or (scale is not None and scale <= 0):  # the kernels scale the flag's -inf too
        return
    if (flag := causal_flag(joint, argument(forward, name), query.shape[-2], key.shape[-2])) is not None:
        for node in (forward, *gradients):
            set_argument(node, name, None)
            set_argument(node, "is_causal", flag)


def _place_seeds(forward: fx.Node, gradient: fx.Node) -> None:
    """A CUDA graph can hold a call only if all of its operands are on the GPU."""
    device = fake(argument(forward, "query")).device
    for name in _SEEDS:
        if not calls(seed := argument(gradient, name), operator.getitem):
            continue
        add = InsertBefore(gradient)
        zeros = add(aten.zeros.default, list(fake(seed).shape), dtype=fake(seed).dtype, device=device)
        if not argument(forward, "dropout_p"):
            zeros.meta[UNREAD] = True
            set_argument(gradient, name, zeros)
        elif forward.target in _SEEDS_ON_GPU:
            results = list(fake(forward))
            seed.meta["val"] = results[seed.args[1]] = fake(zeros)
            forward.meta["val"] = tuple(results)


def simplify_attention(joint: fx.GraphModule) -> None:
    for forward in [node for node in joint.graph.nodes if is_attention(node)]:
        gradients = gradients_of(forward)
        if gradients:
            _drop_constant_mask(joint, forward, gradients)
        if len(gradients) == 1:
            share_heads(forward, gradients[0])
        for gradient in gradients:
            _place_seeds(forward, gradient)
