"""Inputs that share memory. No guard covers that, so the graph must not depend on the first call's aliasing."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import fx
from torch.fx.experimental.symbolic_shapes import guard_or_false

from ..compat.dynamo import tracing_context
from ..compat.torch_internals import has_storage, storage_id


def _on_own_storage(tensor: torch.Tensor, context: Any) -> torch.Tensor:
    """A fake tensor like the one that AOTAutograd would make, with the same symbols for its sizes."""
    fake, symbols = tensor, context.tensor_to_context.get(tensor)
    if getattr(tensor, "fake_mode", None) is not context.fake_mode:  # DistributedDataParallel's pieces get fake ones
        source = symbols and symbols.tensor_source
        fake = context.fake_mode.from_tensor(tensor, static_shapes=not symbols, symbolic_context=symbols, source=source)
    shape, strides, offset = fake.shape, fake.stride(), fake.storage_offset()
    size = offset + 1 + sum((length - 1) * stride for length, stride in zip(shape, strides, strict=True))
    with context.fake_mode, torch.enable_grad():
        memory = torch.empty(size, dtype=fake.dtype, device=fake.device, requires_grad=tensor.requires_grad)
        apart = memory.clone().as_strided(shape, strides, offset)
        apart = torch._neg_view(apart) if tensor.is_neg() else apart
        apart = apart.conj() if tensor.is_conj() else apart
        return apart.detach().requires_grad_(tensor.requires_grad) if tensor.is_leaf else apart


def without_shared_storage(example_inputs: Sequence[Any]) -> list[Any]:
    """The inputs to trace with. If two shared a storage, AOTAutograd would take one for a fixed view of the other."""
    context, inputs, storages = tracing_context(), list(example_inputs), set()
    for number, x in enumerate(inputs if context else ()):
        plain = type(x) in (torch.Tensor, torch.nn.Parameter, torch._subclasses.FakeTensor)
        if plain and x.layout == torch.strided and has_storage(x) and not x.is_quantized:
            if (storage := storage_id(x)) in storages and not guard_or_false(x.numel() == 0):
                inputs[number] = _on_own_storage(x, context)
            storages.add(storage)
    return inputs


def _has_internal_overlap(example: Any) -> bool:
    """Whether two of a differentiable tensor's elements may share an address, as in the windows of `unfold`."""
    if not isinstance(example, torch.Tensor) or not example.requires_grad or example.layout != torch.strided:
        return False
    axes, reach = list(zip(example.stride(), example.shape, strict=True)), 1
    if not all(isinstance(n, int) for axis in axes for n in axis):
        return False  # AOTAutograd copies no symbolic strides
    for stride, size in sorted(axes):
        if size > 1 and stride < reach:
            return True
        reach += (size - 1) * stride
    return False


def returns_overlapping_view(module: fx.GraphModule) -> bool:
    """In a gradient with such an output's strides, elements would overwrite each other."""
    return any(
        _has_internal_overlap(node.meta.get("example_value")) for node in module.graph.output_node().all_input_nodes
    )
