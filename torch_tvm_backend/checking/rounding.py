"""Keeps TF32 from making a model less accurate than it is in eager.

PyTorch's switches only allow TF32, and for small or odd shapes cuDNN and cuBLAS pass it up. Independent rounding
errors add in squares, so rounding in up to three times as many layers as eager does stays within twice its error.
"""

from __future__ import annotations

from dataclasses import replace
from functools import partial

import torch

from ..ir.graph import Graph
from ..ir.instances import typical
from ..ir.size import hint
from ..ir.view import View
from ..ops.contraction import Contraction, Conv

_ALLOWANCE = 3  # layers that may round, for each that eager rounds
_LOST_IN_TF32 = 2**-12


def _ones(view: View, device: torch.device) -> torch.Tensor:
    return torch.empty_permuted(view.shape, view.order(), dtype=torch.float32, device=device).fill_(1)


def eager_rounds(step: Contraction, device: torch.device) -> bool:
    """Whether the library loses the low bits of its operands."""
    weight = _ones(step.weight, device)
    if isinstance(step, Conv):
        x = torch.ones(step.x.shape, dtype=torch.float32, device=device)  # ours has been made channels-last
        run = partial(torch.convolution, x, weight, None, *step.geometry)
    else:
        x = _ones(step.x, device)
        run = partial(torch.bmm, x, weight)
    plain = float(run().amax())
    x += _LOST_IN_TF32
    return float(run().amax()) < plain * (1 + _LOST_IN_TF32 / 2)


def _may_use_tf32(step: Contraction) -> bool:
    """A depthwise conv has no use for tensor cores, and torchvision's deformable one is a large cuBLAS product."""
    return step.tf32 and not (isinstance(step, Conv) and (step.offsets or step.groups > 1 == step.weight.shape[1]))


def follow_eager(graph: Graph, device: torch.device) -> None:
    """Takes TF32 from the lightest layers that eager runs without it, until the rest are within the allowance."""
    layers = [step for step in graph.steps if isinstance(step, Contraction) and _may_use_tf32(step)]
    verdicts: dict[object, bool] = {}
    allowed, exact = 0, []
    for step in sorted(layers, key=lambda step: -hint(step.flops)):
        if allowed >= len(layers):
            return
        kind = (step.x.shape, step.weight.shape, step.epilogue.shape)
        if kind not in verdicts:
            verdicts[kind] = eager_rounds(typical(step), device)
        allowed += _ALLOWANCE * verdicts[kind]
        exact += [] if verdicts[kind] else [step]
    changed = {step: replace(step, tf32=False) for step in exact[allowed - allowed // _ALLOWANCE :]}
    graph.steps = [changed.get(step, step) for step in graph.steps]  # type: ignore[call-overload]
