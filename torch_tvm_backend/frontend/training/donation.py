"""Which saved tensors a backward pass may overwrite.

That is decided at each call, by who else holds them: a graph that is retained, a saved-tensor hook, the caller or
another view. A tensor that the user's code has had in hand is never overwritten, even once it has let go: another
stream may still be reading it under `record_stream`, which only PyTorch's allocator knows of.
"""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable, Sequence
from typing import Any

import torch

from ...compat.aot_autograd import boxed
from ...compat.torch_internals import saved_tensor_hooks_active, use_counts
from ..graph_info import is_symbolic

_LEAST_BYTES = 2**20
_HOOKED = "_tvm_hooked"  # an attribute of a storage that a saved-tensor hook has been given


def is_worth_donating(meta: torch.Tensor) -> bool:
    return not is_symbolic(meta) and meta.numel() * meta.element_size() >= _LEAST_BYTES


def marking_hooked(forward: Callable[[list[Any]], Sequence[Any]]) -> Callable[[list[Any]], Sequence[Any]]:
    """Wraps a forward graph to mark the storages that saved-tensor hooks will see, which backward cannot tell."""

    def run(args: list[Any]) -> Sequence[Any]:
        results = forward(args)
        if saved_tensor_hooks_active():
            for result in results:
                if type(result) is torch.Tensor and result.layout == torch.strided:
                    setattr(result.untyped_storage(), _HOOKED, True)
        return results

    return boxed(run)


def _reference_counts(args: Sequence[Any], number: int) -> tuple[int, ...] | None:
    """The counts of references to an argument and its storage. None if its memory is borrowed, or a hook saw it."""
    tensor = args[number]
    if type(tensor) is not torch.Tensor or not (storage := tensor.untyped_storage()).resizable():
        return None
    if hasattr(storage, _HOOKED):
        return None
    return sys.getrefcount(tensor), sys.getrefcount(storage), *use_counts(tensor)


@functools.cache
def _counts_of_a_new_tensor() -> tuple[int, ...] | None:
    return _reference_counts([torch.empty(1, device="cpu")], 0)


def solely_owned(args: Sequence[Any], numbers: Sequence[int]) -> tuple[int, ...]:
    """The indices, among `numbers`, of the arguments that nothing but this list refers to."""
    alone = _counts_of_a_new_tensor()
    return tuple(number for number in numbers if _reference_counts(args, number) == alone)
