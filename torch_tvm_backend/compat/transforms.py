"""Forward-mode AD and batched gradients, which need to see each op, so that PyTorch has to run the graph."""

from __future__ import annotations

from typing import Any

import torch
from torch._dynamo.guards import GuardBuilder, install_guard
from torch._dynamo.source import GlobalStateSource
from torch.autograd import forward_ad


def forward_mode_is_on() -> bool:
    """A dual tensor looks like any other, but exists only inside `forward_ad.dual_level()`."""
    return forward_ad._current_level >= 0


def recompile_when_forward_mode_changes() -> None:
    """Dynamo has a guard for it, in C++, but adds it only to code that opens a dual level itself."""
    if torch._guards.TracingContext.try_get():
        install_guard(GlobalStateSource().make_guard(GuardBuilder.DUAL_LEVEL))


def is_plain(arg: Any) -> bool:
    """False for a tensor that stands for a whole batch, as the gradients of a vectorized Jacobian do."""
    return not isinstance(arg, torch.Tensor) or torch._C._has_storage(arg) or arg.layout != torch.strided
