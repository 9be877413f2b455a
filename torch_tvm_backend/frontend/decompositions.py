"""Gradients without a rule of ours, for which PyTorch's own decompositions give ops that have one."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch._decomp import get_decompositions

aten = torch.ops.aten
_GRADIENTS = (
    *(aten._fused_rms_norm_backward, aten._prelu_kernel_backward, aten.elu_backward, aten.embedding_dense_backward),
    *(aten.glu_backward, aten.huber_loss_backward, aten.log_sigmoid_backward, aten.mish_backward),
    *(aten.mse_loss_backward, aten.native_group_norm_backward, aten.smooth_l1_loss_backward, aten.softplus_backward),
    aten._unsafe_masked_index_put_accumulate,  # which that of an embedding gives
)


def is_worth_decomposing(grad: torch.Tensor) -> bool:
    """On the CPU, and at rare shapes, PyTorch's single kernel beats the several that it decomposes into."""
    return grad.is_cuda and grad.dtype != torch.float64 and all(isinstance(n, int) for n in grad.shape)


def _where_worth_it(decomposition: Callable[..., Any], grad: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
    return decomposition(grad, *args, **kwargs) if is_worth_decomposing(grad) else NotImplemented


@functools.cache
def gradient_decompositions() -> dict[Any, Callable[..., Any]]:
    table = get_decompositions(_GRADIENTS)
    return {op: functools.partial(_where_worth_it, decomposition) for op, decomposition in table.items()}
