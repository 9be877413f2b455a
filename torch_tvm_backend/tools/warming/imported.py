"""The workloads recovered from old logs, as functions to warm up."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from ...cache.legacy import Workload


def as_call(workload: Workload, device: torch.device, dtype: str | None) -> tuple[Callable[..., Any], tuple[Any, ...]]:
    w, where = workload, {"device": device, "dtype": getattr(torch, dtype or workload.dtype)}
    if not w.is_conv:
        return torch.nn.Linear(w.x[1], w.weight[0], **where), (torch.zeros(w.x, **where),)
    geometry: list[Any] = [w.weight[2:], w.stride, w.padding, w.dilation, w.groups]
    x = torch.zeros(w.x, **where).contiguous(memory_format=torch.channels_last)  # as it is inside a model
    return torch.nn.Conv2d(w.x[1], w.weight[0], *geometry, **where), (x,)
