"""A conv's weight gradient from cuDNN or oneDNN."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch

from ...ir.steps import Call, Step, copy
from ...ir.view import allocate, channels_last
from . import WeightGradient


def conv_weight_gradient(x: torch.Tensor, grad: torch.Tensor, shape: Sequence[int], *geometry: Any) -> torch.Tensor:
    """The weight's values play no part, but PyTorch would copy them into the images' layout."""
    *window, groups = geometry
    weight = torch.empty_permuted(shape, channels_last(len(shape)), dtype=x.dtype, device=x.device)
    wanted = (False, True, False)
    return torch.ops.aten.convolution_backward.default(grad, x, weight, None, *window, False, [0], groups, wanted)[1]


def weight_gradient_steps(step: WeightGradient) -> list[Step]:
    out, result = step.out, allocate(step.x.dtype, step.out.shape, channels_last(step.out.rank))
    arguments = (step.x, step.grad, out.shape, step.stride, step.padding, step.dilation, step.groups)
    call = Call("convolution_weight_gradient", conv_weight_gradient, arguments, (result,))
    if out.can_be_allocated and out.is_laid_out_as(result):
        return [replace(call, results=(replace(out, strides=result.strides),))]
    return [call, copy(result, out)]
