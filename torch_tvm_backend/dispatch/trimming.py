"""Checks and races allocate large tensors of many sizes, and PyTorch's allocator would keep all their blocks."""

from __future__ import annotations

import contextlib
from collections import Counter
from collections.abc import Iterator

import torch

from .background import background

_TOLERATED = 2**28  # bytes; for less, it is not worth dropping the blocks that the user's own tensors have left
_grown: Counter[torch.device] = Counter()


@contextlib.contextmanager
def giving_memory_back(device: torch.device) -> Iterator[None]:
    """Freeing waits for the device and holds up requests, so of several compilations in a row only the last does."""
    before = torch.cuda.memory_reserved(device) if device.type == "cuda" else None
    yield
    if before is not None:
        _grown[device] += torch.cuda.memory_reserved(device) - before
        if _grown[device] > _TOLERATED and len(background.jobs) <= 1:
            del _grown[device]
            torch.cuda.empty_cache()  # which leaves everything as it is while any thread captures through PyTorch
