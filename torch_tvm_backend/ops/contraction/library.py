"""torchvision's deformable conv, which is both a candidate and the reference."""

from __future__ import annotations

from collections.abc import Sequence

import torch

from . import Conv


def deform_conv2d(
    geometry: Sequence[int], x: torch.Tensor, weight: torch.Tensor, offsets: torch.Tensor, mask: torch.Tensor | None
) -> torch.Tensor:
    settings = (*geometry, offsets.shape[1] // (2 * weight.shape[2] * weight.shape[3]), mask is not None)
    mask = x.new_zeros(x.shape[0], 1) if mask is None else mask
    return torch.ops.torchvision.deform_conv2d(x, weight, offsets, mask, x.new_zeros(weight.shape[0]), *settings)


def geometry_of(conv: Conv) -> tuple[int, ...]:
    return *conv.stride, *conv.padding, *conv.dilation, conv.groups
