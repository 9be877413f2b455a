"""Fused products of a few rows are checked store by store, each as a plain loop over sums that PyTorch has made."""

from __future__ import annotations

import math

import torch

from ...ir import expr as E
from ...ir.view import FLOAT_TYPES, Buffer
from . import SUMS, Projections

_DEVIATIONS = {"int8": 74.0, "int32": 4.6}  # of uniformly random bytes and nibbles


def shape_projections(step: Projections, tensors: dict[Buffer, torch.Tensor], generator: torch.Generator) -> None:
    """Quantized weights take all their values, and weights or their scales are such that sums are near 1."""
    factors: dict[Buffer, float] = {}
    for branch in step.branches:
        nodes = E.walk(store.value for store in branch.stores)
        for leaf, source in zip(SUMS, branch.sources, strict=False):
            weight = source.weight.buffer
            if weight.dtype in _DEVIATIONS:
                tensors[weight].view(torch.uint8).random_(generator=generator)
            elif weight.dtype in FLOAT_TYPES:
                tensors[weight].normal_(generator=generator)
            terms = (node.args[1] for node in nodes if node.op == "mul" and node.args[0] is leaf)
            scales = [source.scales] if source.scales else [load.attr for term in terms for load in E.loads(term)][:1]
            for view in [source.weight] if weight.dtype in FLOAT_TYPES else scales:
                factors[view.buffer] = _DEVIATIONS.get(weight.dtype, 1) * math.sqrt(step.depth)
    for buffer, factor in factors.items():
        if buffer.dtype in FLOAT_TYPES:
            tensors[buffer].div_(factor)
