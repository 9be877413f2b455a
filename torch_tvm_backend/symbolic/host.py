"""What a symbolic program calls at run time, besides kernels and ops."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from ..compat import torch_internals
from ..compat.torch_internals import is_zero_tensor
from ..compat.tvm_internals import set_stream
from ..ir.view import Shape
from ..runtime.frame import copy_with_strides

_aten = torch.ops.aten
# The same ops by ways that cost microseconds less than torch.ops.
SHORTCUTS: dict[Any, Callable[..., Any]] = {
    _aten.mm.default: torch.mm,
    _aten.addmm.default: torch.addmm,
    _aten.bmm.default: torch.bmm,
    _aten.convolution.default: torch.convolution,
    _aten.cat.default: torch.cat,
    torch.ops.prims.convert_element_type.default: partial(torch.Tensor.to, copy=True),
}


def tracked_view(tensor: torch.Tensor, shape: Shape, strides: Shape, offset: int) -> torch.Tensor:
    """For results: it shares the version counter, by which autograd notices a change to a saved tensor."""
    return tensor.as_strided(shape, strides, tensor.storage_offset() + offset)


def conforming(tensor: torch.Tensor, shape: Shape, strides: Shape, dtype: torch.dtype, name: str) -> torch.Tensor:
    """Libraries do not always use the strides that they announce, and no guard covers a backward graph's inputs."""
    if tensor.shape != shape or tensor.dtype is not dtype:
        raise RuntimeError(
            f"{name} returned {tensor.dtype}{list(tensor.shape)}, but its fake implementation promised "
            f"{dtype}{list(shape)}"
        )
    real = tensor.stride()
    same = real == strides or all(n == 1 or a == b for n, a, b in zip(shape, real, strides, strict=True))
    return tensor if same and not (tensor.is_neg() or is_zero_tensor(tensor)) else copy_with_strides(tensor, strides)


def on_current_stream(function: Callable[..., Any], device: torch.device) -> Callable[..., Any]:
    """Kernels that are given plain addresses run on TVM's stream, so that is set to PyTorch's meanwhile."""
    if device.type != "cuda":
        return function
    gpu = device.index

    def run(*args: Any) -> Any:
        if torch_internals.current_device() != gpu:
            with torch.cuda.device(gpu):
                return run(*args)
        stream = torch_internals.raw_stream(gpu)
        torch_internals.is_capturing(stream)  # gives a new thread its CUDA context
        previous = set_stream(gpu, stream)
        try:
            return function(*args)
        finally:
            set_stream(gpu, previous)

    return run
