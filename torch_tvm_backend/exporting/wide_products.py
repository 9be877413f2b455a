"""Eager's 16-bit products on the CPU as a GPU computes them: summed in float32, and rounded once.

On most CPUs PyTorch's own are scalar loops, in which one call of a UNet takes minutes.
"""

from __future__ import annotations

import re
from typing import Any

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves, tree_map_only

_PRODUCTS = re.compile(
    r"(deform_)?conv(_transpose)?[123]d|convolution|linear|matmul|__matmul__|(add|b|baddb)?mm|einsum"
    r"|scaled_dot_product_attention|multi_head_attention_forward"
)
_PLAIN = (torch.Tensor, torch.nn.Parameter)  # a quantized weight has kernels of its own


class WideProducts(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, getattr(func, "__name__", "").partition(".")[0]
        if not _PRODUCTS.fullmatch(name) or "out" in kwargs or torch.is_autocast_enabled("cpu"):
            return func(*args, **kwargs)
        floats = [x for x in tree_leaves((args, kwargs)) if torch.is_tensor(x) and x.is_floating_point()]
        if not floats or not all(type(x) in _PLAIN and x.dtype == floats[0].dtype and x.itemsize == 2 for x in floats):
            return func(*args, **kwargs)
        args, kwargs = tree_map_only(torch.Tensor, lambda x: x.float() if x.is_floating_point() else x, (args, kwargs))
        return tree_map_only(torch.Tensor, lambda x: x.to(floats[0].dtype), func(*args, **kwargs))
