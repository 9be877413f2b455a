"""Invalidation of whatever was derived from the weights' values, such as constant-folded weights."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Collection
from typing import Protocol

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook

from ..compat.torch_internals import has_storage, storage_id


class WeightCache(Protocol):
    def forget_weights(self, storages: Collection[int] | None = None) -> None:
        """Drop what was derived from the weights with these `storage_id`s, or from any."""


weight_caches: weakref.WeakSet[WeightCache] = weakref.WeakSet()


def refresh_weights() -> None:
    """Has every compiled model read its weights again at its next call.

    Call this after a write that no version counter shows, as through `.data` or NumPy, to a weight of a model that was
    compiled with `freeze`, or to a quantized weight's zero points.
    """
    for holder in list(weight_caches):
        holder.forget_weights()


def _after_step(optimizer: torch.optim.Optimizer, *_: object) -> None:
    if alive := list(weight_caches):
        trained = (
            p for group in optimizer.param_groups for p in group["params"] if p.requires_grad or p.grad is not None
        )
        storages = {storage_id(p) for p in trained if has_storage(p)}
        for holder in alive:
            holder.forget_weights(storages)


@functools.cache
def follow_optimizers() -> None:
    """A fused optimizer advances no version counter, and may change only a few rows of an embedding."""
    register_optimizer_step_post_hook(torch.compiler.disable(_after_step))
