"""Attention over a static cache on the CPU, where PyTorch's kernel would read the whole cache once for each head."""

from __future__ import annotations

import math
from dataclasses import replace
from typing import Any

import torch

from ..ir.graph import Graph
from ..ir.steps import Attention, Call, Step
from ..ir.view import View
from .attention_operands import without_repeated_keys
from .definitions import Definitions

_ATTENTION = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu.default


def attend_to_visible(
    query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, *args: Any, attn_mask: torch.Tensor, **kwargs: Any
) -> Any:
    """Leaves out the keys after the last one that any query sees."""
    visible = (attn_mask != -math.inf).flatten(0, -2).any(0).nonzero()
    end = int(visible[-1]) + 1 if len(visible) else 1
    return _ATTENTION(query, key[:, :, :end], value[:, :, :end], *args, attn_mask=attn_mask[..., :end], **kwargs)


def _trimmed(step: Step, definitions: Definitions) -> Step:
    if not isinstance(step, Call) or step.function is not _ATTENTION or not step.pure or any(step.results[1:]):
        return step
    query, key, value, mask = *step.args[:3], step.kwargs.get("attn_mask")
    if not isinstance(mask, View) or not all(isinstance(each, View) for each in step.args[:3]) or any(step.args[3:]):
        return step
    if key.shape[2] <= query.shape[2] or mask.shape[-1] != key.shape[2]:
        return step
    shared = without_repeated_keys(definitions, Attention(query, key, value, None, query, 1.0, False))
    return replace(step, function=attend_to_visible, args=(query, shared.key, shared.value, *step.args[3:]))


def trim_cpu_attention(graph: Graph) -> None:
    if any(isinstance(step, Call) and step.function is _ATTENTION for step in graph.steps):
        definitions = Definitions(graph)
        graph.steps = [_trimmed(step, definitions) for step in graph.steps]
