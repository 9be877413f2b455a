"""Layers that no tensor-core template takes: a model on which to watch MetaSchedule.

torch-tvm warmup benchmarks/odd_layers.py:build --options freeze=true --budget 90s
"""

import torch
from torch import nn


def build() -> tuple[nn.Module, torch.Tensor]:
    large_depthwise, narrow_groups = nn.Conv2d(80, 80, 13, padding=6, groups=80), nn.Conv2d(80, 80, 3, 1, 1, groups=8)
    return nn.Sequential(large_depthwise, nn.ReLU(), narrow_groups, nn.ReLU()), torch.randn(1, 80, 28, 28)
