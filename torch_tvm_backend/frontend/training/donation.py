"""Which saved tensors a backward pass may overwrite.

That is decided at each call, by who else holds them: a graph that is retained, a custom op or
another view. A tensor that the user's code has had in hand is never overwritten, even once it has let go: another
stream may still be reading it under `record_stream`, which only PyTorch's allocator knows of.
"""

from __future__ import annotations

import functools
import sys
from collections.abc import Sequence
from typing import Any

import torch

from ...compat.shape_env import expression
from ...compat.torch_internals import use_counts

PRIVATE = "tvm_private"  # in a backward placeholder's meta: neither the caller nor a saved-tensor hook has seen it
_LEAST_BYTES = 2**20
_LARGE_SIZE = 1024  # stands for any size that varies


def is_worth_donating(meta: torch.Tensor) -> bool:
    nbytes = expression(meta.numel() * meta.element_size())
    return bool(nbytes.subs(dict.fromkeys(nbytes.free_symbols, _LARGE_SIZE)) >= _LEAST_BYTES)


def _reference_counts(args: Sequence[Any], number: int) -> tuple[int, ...] | None:
    """The counts of references to an argument and its storage. None if its memory is borrowed."""
    tensor = args[number]
    if type(tensor) is not torch.Tensor or not (storage := tensor.untyped_storage()).resizable():
        return None
    return sys.getrefcount(tensor), sys.getrefcount(storage), *use_counts(tensor)


@functools.cache
def _counts_of_a_new_tensor() -> tuple[int, ...] | None:
    return _reference_counts([torch.empty(1, device="cpu")], 0)


def solely_owned(args: Sequence[Any], numbers: Sequence[int]) -> tuple[int, ...]:
    """The indices, among `numbers`, of the arguments that nothing but this list refers to."""
    alone = _counts_of_a_new_tensor()
    return tuple(number for number in numbers if _reference_counts(args, number) == alone)
