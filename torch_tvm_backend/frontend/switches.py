"""PyTorch's global flags (TF32, cuDNN, oneDNN) that change what a graph compiles to, and that Dynamo does not guard."""

from __future__ import annotations

import operator
from collections.abc import Callable, Hashable

import torch
from torch import fx

from ..compat.torch_internals import cudnn_enabled, mkldnn_enabled, tf32_switches

Reader = Callable[[], Hashable]
_LIBRARY_OPS = ("conv", "mm", "mv", "dot")  # parts of the names of those that oneDNN may run


def _ops(module: fx.GraphModule) -> list[fx.Node]:
    return [node for node in module.graph.nodes if node.op == "call_function" and node.target is not operator.getitem]


def _may_use_tf32(node: fx.Node) -> bool:
    """A custom op may do anything inside. An ATen op would need a float32 matrix."""
    operands = [source.meta.get("val") for source in node.all_input_nodes]
    types = {meta.dtype for meta in operands if isinstance(meta, torch.Tensor) and meta.dim() > 1}
    unknown = getattr(node.target, "namespace", None) != "aten" or any(meta is None for meta in operands)
    return unknown or bool(types & {torch.float32, torch.complex64})


def _tf32_and_cudnn() -> Hashable:
    return tf32_switches(), cudnn_enabled()


def switch_reader(module: fx.GraphModule, device: torch.device | None) -> Reader:
    """A function that reads only the flags that matter to this graph, because it runs in every call."""
    ops = _ops(module)
    names = {str(node.target) for node in ops}
    if device is not None and device.type == "cuda":
        tf32, cudnn = any(map(_may_use_tf32, ops)), any("conv" in name or "cudnn" in name for name in names)
        if cudnn:
            return _tf32_and_cudnn if tf32 else cudnn_enabled
        return tf32_switches if tf32 else tuple
    return mkldnn_enabled if any(part in name for name in names for part in _LIBRARY_OPS) else tuple
