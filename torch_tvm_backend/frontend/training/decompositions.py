"""Ops of training that have no rule of ours, and that AOTAutograd replaces by ops that have one."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch.utils._pytree import tree_leaves

from ...compat.aot_autograd import get_decompositions

aten = torch.ops.aten
_GRADIENTS = (
    *(aten._fused_rms_norm_backward, aten._prelu_kernel_backward, aten.elu_backward, aten.embedding_dense_backward),
    *(aten.glu_backward, aten.huber_loss_backward, aten.log_sigmoid_backward, aten.mish_backward),
    *(aten.mse_loss_backward, aten.native_group_norm_backward, aten.smooth_l1_loss_backward, aten.softplus_backward),
    aten._unsafe_masked_index_put_accumulate,  # from the decomposition of an embedding's gradient
)
_ALIKE = ("abs", "add", "div", "exp", "lerp", "log", "mul", "neg", "pow", "reciprocal", "rsqrt", "sign", "sqrt", "sub")
_FOREACH: dict[str, Callable[..., torch.Tensor]] = {
    **{name: getattr(torch, name) for name in (*_ALIKE, "clamp_max", "clamp_min")},
    "addcdiv": lambda x, y, z, value=1: torch.addcdiv(x, y, z, value=value),
    "addcmul": lambda x, y, z, value=1: torch.addcmul(x, y, z, value=value),
    "copy": aten.copy.default,
    "maximum": torch.clamp_min,
    "minimum": torch.clamp_max,
    "zero": torch.zeros_like,
}
_FLOATS = (torch.float16, torch.bfloat16, torch.float32)


def is_worth_decomposing(grad: torch.Tensor) -> bool:
    """On the CPU, PyTorch's single kernel beats the several that it decomposes into."""
    return grad.is_cuda and grad.dtype in _FLOATS


def _where_worth_it(decomposition: Callable[..., Any], grad: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
    return decomposition(grad, *args, **kwargs) if is_worth_decomposing(grad) else NotImplemented


def _for_each(function: Callable[..., torch.Tensor], *args: Any, **kwargs: Any) -> Any:
    """The ops on each tensor then fuse. An overload that takes its scalars in one tensor stays as it is."""
    lists = [arg for arg in args if isinstance(arg, list | tuple)]
    tensors = [leaf for leaf in tree_leaves(args) if isinstance(leaf, torch.Tensor)]
    ours = all(t.dtype in _FLOATS and t.device == tensors[0].device for t in tensors)
    if not ours or any(isinstance(arg, torch.Tensor) and (arg.dim() or len(args) > 3) for arg in args):
        return NotImplemented
    each = ([arg[n] if isinstance(arg, list | tuple) else arg for arg in args] for n in range(len(lists[0])))
    return [function(*arguments, **kwargs) for arguments in each]


@functools.cache
def training_decompositions() -> dict[Any, Callable[..., Any]]:
    table: dict[Any, Callable[..., Any]] = {
        op: functools.partial(_where_worth_it, each) for op, each in get_decompositions(_GRADIENTS).items()
    }
    for name, function in _FOREACH.items():
        packet = getattr(aten, f"_foreach_{name}")
        overloads = (getattr(packet, each) for each in packet.overloads() if not each.endswith("out"))
        table |= dict.fromkeys(overloads, functools.partial(_for_each, function))
    return table
