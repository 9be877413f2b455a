"""Where C code finds a tensor's address and version counter, by experiment on a probe tensor.

PyTorch's `_tensors_data_ptrs_at_indices_equal` compares no versions, and is too slow for every call of a small model.
"""

import contextlib
import ctypes
import functools

import torch
from torch._subclasses.fake_tensor import unset_fake_temporarily

_WORD = 8
_TENSOR_BYTES = 22 * _WORD  # no TensorImpl is smaller


def impl_address(tensor: torch.Tensor) -> int:
    return tensor._cdata


def _word(address: int) -> int:
    return ctypes.c_int64.from_address(address).value


def _place_of(value: int, start: int, size: int) -> int:
    return next(place for place in range(0, size, _WORD) if _word(start + place) == value)


@torch.inference_mode(False)
def _fields() -> list[int]:
    """Byte offsets, in the order of weight_guard.c's `struct fields`. Raises StopIteration if one is not found."""
    offset, version = 1234, 7
    probe = torch.zeros(offset + 2, device="cpu")[offset:]
    for _ in range(version):
        probe.add_(1)
    storage, same_counter, own_counter = probe.untyped_storage(), probe.detach(), probe.data

    def is_counter(place: int) -> bool:
        ours, shared, other = (_word(each._cdata + place) for each in (probe, same_counter, own_counter))
        return ours == shared != other and ours > 2**16 and ours % _WORD == 0

    counter = next(filter(is_counter, range(0, _TENSOR_BYTES, _WORD)))
    numbers = (ctypes.c_uint32 * 6).from_address(_word(probe._cdata + counter))
    arguments = (probe,)
    return [
        _place_of(id(probe), id(arguments), arguments.__sizeof__()),
        _place_of(probe._cdata, id(probe), torch._C.TensorBase.__basicsize__),
        _place_of(storage._cdata, probe._cdata, _TENSOR_BYTES),
        _place_of(storage.data_ptr(), storage._cdata, 6 * _WORD),
        _place_of(offset, probe._cdata, _TENSOR_BYTES),
        counter,
        next(4 * n for n in range(len(numbers)) if numbers[n] == version),
    ]


@functools.cache
def field_offsets() -> list[int] | None:
    """None if this PyTorch lays its tensors out otherwise."""
    with contextlib.suppress(StopIteration), torch._C.DisableTorchFunction(), unset_fake_temporarily():
        return _fields()
    return None
