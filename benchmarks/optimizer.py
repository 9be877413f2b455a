"""Times a compiled AdamW step beside eager's fused one, on the GPU if there is one."""

from __future__ import annotations

from collections.abc import Callable
from statistics import median

import torch
from torchvision import models

from torch_tvm_backend.dispatch.turns import alone_on
from torch_tvm_backend.tools.bench.timing import time_calls

_ROUNDS, _CALLS = 7, 10


def _step(device: torch.device, **kind: bool) -> Callable[[], object]:
    weights = list(models.resnet50().to(device).parameters())
    for weight in weights:
        weight.grad = torch.randn_like(weight)
    return torch.optim.AdamW(weights, **kind).step


def main() -> None:
    device = torch.device("cuda:0" if torch.cuda.is_available() else "cpu")
    compiled = torch.compile(_step(device, foreach=True), backend="tvm", options={"strict": True})
    steps = {"eager, fused": _step(device, fused=True), "compiled": compiled}
    for step in steps.values():
        time_calls(step, 4, device)
    with alone_on(device):
        rounds = [[time_calls(step, _CALLS, device)[0] for step in steps.values()] for _ in range(_ROUNDS)]
    for name, times in zip(steps, zip(*rounds, strict=True), strict=True):
        print(f"{median(times):.3f} ms  ResNet-50's weights, {name}")


if __name__ == "__main__":
    main()
