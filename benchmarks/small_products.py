"""Small float32 products with epilogues, which get no tensor cores: a model on which to watch MetaSchedule.

torch-tvm warmup benchmarks/small_products.py:build --options freeze=true --budget 90s
"""

import torch
from torch import nn


class WindowMixer(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.project, self.bias = nn.Linear(32, 32), nn.Parameter(torch.randn(16, 16))

    def forward(self, windows: torch.Tensor) -> torch.Tensor:
        features = (self.project(windows) + windows).relu()
        return features @ windows.mT * 0.2 + self.bias


def build() -> tuple[nn.Module, torch.Tensor]:
    return WindowMixer(), torch.randn(256, 16, 32)
