"""One copy of each prepared weight on the CPU, however many shapes' programs prepare it.

They are matched by their bytes, so a stale one can never stand in for a fresh one. Nothing writes to them afterwards.
On a GPU a kernel does, when it refreshes them, so there they are matched by their recipe, in shared_groups.py.
"""

from __future__ import annotations

import ctypes
import weakref
from collections.abc import Collection
from typing import Any

import torch

_MIN_BYTES, _SAMPLE_BYTES = 2**12, 256
_copies: weakref.WeakValueDictionary[tuple[Any, ...], torch.Tensor] = weakref.WeakValueDictionary()
_memcmp = ctypes.CDLL(None).memcmp
_memcmp.argtypes = ctypes.c_void_p, ctypes.c_void_p, ctypes.c_size_t


def _memory(tensor: torch.Tensor) -> tuple[int, int, object]:
    """Its address, its size in bytes, and its layout."""
    if tensor.is_mkldnn:
        ops = torch.ops.mkldnn
        return ops.data_ptr(tensor), ops._nbytes(tensor), ops._get_mkldnn_serialized_md(tensor).numpy().tobytes()
    return tensor.data_ptr(), tensor.nbytes if tensor.is_contiguous() else 0, None


def shared(prepared: Any, weights: Collection[int]) -> Any:
    """An equal tensor that some program holds already, else this one. `weights` are storages' addresses."""
    if (
        type(prepared) is not torch.Tensor
        or not prepared.is_cpu
        or not (prepared.is_mkldnn or prepared.layout == torch.strided)
    ):
        return prepared
    if not prepared.is_mkldnn and prepared.untyped_storage().data_ptr() in weights:
        return prepared  # a view of a weight changes with it
    address, size, layout = _memory(prepared)
    if size < _MIN_BYTES:
        return prepared
    samples = (ctypes.string_at(address + size * n // 4, _SAMPLE_BYTES) for n in (1, 2, 3))
    other = _copies.setdefault((prepared.dtype, prepared.shape, size, layout, *samples), prepared)
    return other if other is prepared or _memcmp(_memory(other)[0], address, size) == 0 else prepared
