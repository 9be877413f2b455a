"""A scan's reference is that of its loop."""

from __future__ import annotations

import torch

from ..reference import Noise, Tensors, expected
from . import Scan


@expected.register
def _(step: Scan, tensors: Tensors, noise: Noise = None) -> list[torch.Tensor]:
    return expected(step.loop, tensors, noise)
