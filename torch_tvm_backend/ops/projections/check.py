"""Fused products of a few rows are checked store by store, each as a plain loop over sums that PyTorch has made."""

from __future__ import annotations

import math
from dataclasses import replace

import torch

from ...ir import expr as E
from ...ir.expr import Expr
from ...ir.steps import Loop, Step
from ...ir.view import FLOAT_TYPES, Buffer
from ..comparison import compare, compare_in_turn
from ..reference import Noise, Tensors, expected, prepare_inputs, with_result
from . import SUMS, Projections, unfused

_DEVIATIONS = {"int8": 74.0, "int32": 4.6}  # of uniformly random bytes and nibbles


@prepare_inputs.register
def _(step: Projections, tensors: Tensors, generator: torch.Generator) -> None:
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


def _stores_over_sums(step: Projections, tensors: Tensors) -> tuple[list[Step], Tensors]:
    """The step's stores as plain loops, and the tensors with the sums that those read.

    A sum is only as exact as the operands' type, which a rounding of it tells whoever sets a loop's tolerance.
    """
    parts, memory = unfused(step, exact_sums=True), tensors
    precision = "float16" if step.tf32 else step.dtype
    for part in parts[: -len(step.stores)]:
        memory = with_result(part, memory, expected(part, memory)[0])

    def imprecise(node: Expr) -> Expr:
        return E.cast(node, precision) if node.op == "load" and node.attr.buffer not in tensors else node

    stores = (part for part in parts[-len(step.stores) :] if isinstance(part, Loop))
    return [replace(store, value=E.rewrite(store.value, imprecise)) for store in stores], memory


@expected.register
def _(step: Projections, tensors: Tensors, noise: Noise = None) -> list[torch.Tensor]:
    stores, tensors = _stores_over_sums(step, tensors)
    return [expected(store, tensors, noise)[0] for store in stores]


@compare.register
def _(step: Projections, tensors: Tensors, results: list[torch.Tensor], wanted: list[torch.Tensor]) -> None:
    compare_in_turn(*_stores_over_sums(step, tensors), results)
