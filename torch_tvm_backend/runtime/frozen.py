"""Invalidation of whatever was derived from the weights' values, such as constant-folded weights."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Collection, Iterable, Sequence
from typing import Protocol

import torch
from torch._subclasses.fake_tensor import get_plain_tensors
from torch.optim.optimizer import register_optimizer_step_post_hook

from ..compat.torch_internals import has_storage, no_torch_function, storage_id, versions

_MOST_WRAPPERS = 2**16


class WeightCache(Protocol):
    def forget_weights(self, storages: Collection[int] | None = None) -> None:
        """Drop what was derived from the weights with these `storage_id`s, or from any."""


weight_caches: weakref.WeakSet[WeightCache] = weakref.WeakSet()
_wrapper_versions: dict[int, int] = {}  # by id, since a weak reference would keep `Module.to` from swapping a wrapper


def refresh_weights() -> None:
    """Has every compiled model read its weights again at its next call.

    Call this after a write that no version counter shows, as through `.data` or NumPy, to a weight of a model that was
    compiled with `freeze`, or to a quantized weight's zero points.
    """
    for holder in list(weight_caches):
        holder.forget_weights()


def _forget(weights: Iterable[torch.Tensor]) -> None:
    if alive := list(weight_caches):
        plain = (x for weight in weights for x in get_plain_tensors(weight, out=[]) if isinstance(x, torch.Tensor))
        storages = {storage_id(x) for x in plain if has_storage(x)}
        for holder in alive:
            holder.forget_weights(storages)


def follow_wrappers(wrappers: Sequence[torch.Tensor]) -> None:
    """A write to a wrapper subclass, such as a DTensor, advances its own version counter and not its inner tensors'."""
    with no_torch_function():  # a subclass's handler would take microseconds for each counter
        now = versions(wrappers)
    if now != (before := list(map(_wrapper_versions.get, map(id, wrappers)))):
        _forget(each for each, new, old in zip(wrappers, now, before, strict=True) if new != old)
        if len(_wrapper_versions) >= _MOST_WRAPPERS:
            _wrapper_versions.clear()
        _wrapper_versions.update(zip(map(id, wrappers), now, strict=True))


def _after_step(optimizer: torch.optim.Optimizer, *_: object) -> None:
    _forget(p for group in optimizer.param_groups for p in group["params"] if p.requires_grad or p.grad is not None)


@functools.cache
def follow_optimizers() -> None:
    """A fused optimizer advances no version counter, and may change only a few rows of an embedding."""
    register_optimizer_step_post_hook(torch.compiler.disable(_after_step))
