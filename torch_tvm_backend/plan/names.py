"""Names for the functions and constants that a plan's calls use."""

from __future__ import annotations

import contextlib
import pkgutil
from typing import Any

import torch

from .plan import Named

# The ops that come with PyTorch, torchvision and our lowering. Another process need not have registered any other.
_NAMESPACES = ("aten", "prims", "mkldnn", "mkl", "quantized", "torchvision", "torch_tvm", "_c10d_functional")
_PACKAGES = ("torch", "builtins", "math", "_operator", __name__.partition(".")[0])


def _likely_name(item: Any) -> str:
    if isinstance(item, torch._ops.OperatorBase | torch._ops.OpOverloadPacket):
        return f"torch:ops.{item}" if str(item).partition(".")[0] in _NAMESPACES else ""
    if isinstance(item, torch.dtype | torch.layout | torch.memory_format):
        return str(item).replace(".", ":")
    module = getattr(item, "__module__", None) or ""
    return f"{module}:{getattr(item, '__name__', '')}" if module.partition(".")[0] in _PACKAGES else ""


def name_of(item: Any) -> Named | None:
    """None for a closure, a custom op or a higher-order op."""
    with contextlib.suppress(ValueError, ImportError, AttributeError):
        if resolve(named := Named(_likely_name(item))) is item:
            return named
    return None


def resolve(named: Named) -> Any:
    return pkgutil.resolve_name(named.name)
