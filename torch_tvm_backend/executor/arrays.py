"""The callers' arrays, and TVM's tensors."""

from __future__ import annotations

import importlib
import sys
from collections.abc import Sequence
from typing import Any

import numpy as np

from .tvm_runtime import builtin, ffi

_NOT_IN_NUMPY = ("bfloat16", "float8_e4m3fn", "float8_e5m2")  # ml_dtypes has them, but NumPy's DLPack does not


def is_torch(array: Any) -> bool:
    return isinstance(array, getattr(sys.modules.get("torch"), "Tensor", ()))


def numpy_dtype(name: str) -> Any:
    return np.dtype(getattr(importlib.import_module("ml_dtypes"), name) if name in _NOT_IN_NUMPY else name)


def dense(array: Any, name: str) -> Any:
    """The array, or a copy if that is needed to make it contiguous."""
    if is_torch(array):
        return (array.detach() if array.requires_grad else array).resolve_neg().contiguous()
    if isinstance(array, np.ndarray | np.generic):
        return np.require(np.asarray(array), array.dtype.newbyteorder("="), ["C", "A", "W"])
    if not hasattr(array, "__dlpack__"):
        raise TypeError(f"{name} must be an array with DLPack, such as NumPy's, and is a {type(array).__name__}")
    return array if getattr(getattr(array, "flags", None), "c_contiguous", True) else array.copy("C")


def as_tensor(array: Any) -> Any:
    """It shares the array's memory."""
    if isinstance(array, np.ndarray) and array.dtype.kind in "Vf" and array.dtype.name in _NOT_IN_NUMPY:
        bits = ffi.from_dlpack(array.view(f"u{array.itemsize}"))
        return builtin("runtime.TVMTensorCreateView")(bits, ffi.Shape(array.shape), ffi.dtype(array.dtype.name), 0)
    return array.tensor if isinstance(array, Array) else ffi.from_dlpack(array)


def stream_of(array: Any) -> int | None:
    """The current stream of the library that owns an array on a GPU."""
    if is_torch(array):
        return sys.modules["torch"]._C._cuda_getCurrentRawStream(array.device.index) if array.is_cuda else None
    return getattr(array, "__cuda_array_interface__", {}).get("stream")


def empty(shape: Sequence[int], dtype: str, device: Any) -> Any:
    return builtin("runtime.TVMTensorAllocWithScope")(ffi.Shape(shape), ffi.dtype(dtype), device, None)


def synchronize(device: Any) -> None:
    builtin("runtime.Device_StreamSync")(device, 0 if device.type == "cpu" else ffi.get_raw_stream(device))


def copy_into(destination: Any, source: Any) -> Any:
    """Between tensors, on any devices. It returns when the source may be reused."""
    builtin("runtime.TVMTensorCopyFromTo")(source, destination)
    synchronize(destination.device if source.device.type == "cpu" else source.device)
    return destination


def to_numpy(tensor: Any) -> Any:
    array = np.empty(tensor.shape, numpy_dtype(str(tensor.dtype)))
    copy_into(as_tensor(array), tensor)
    return array


class Array:
    """A tensor on the model's device. NumPy, PyTorch and CuPy take it with their `from_dlpack`."""

    def __init__(self, tensor: Any) -> None:
        self.tensor, self.shape, self.dtype = tensor, tuple(tensor.shape), str(tensor.dtype)

    def numpy(self) -> Any:
        return to_numpy(self.tensor)

    def __dlpack__(self, **settings: Any) -> Any:
        return self.tensor.__dlpack__(**settings)

    def __dlpack_device__(self) -> tuple[int, int]:
        return self.tensor.__dlpack_device__()


def like(array: Any, tensor: Any) -> Any:
    """The tensor as an array of the same library, if that has a `from_dlpack`."""
    library = None if isinstance(array, ffi.Tensor) else sys.modules.get(type(array).__module__.partition(".")[0])
    if hasattr(library, "from_dlpack"):
        return library.from_dlpack(tensor)  # type: ignore[union-attr]
    return tensor if isinstance(array, ffi.Tensor) else Array(tensor)
