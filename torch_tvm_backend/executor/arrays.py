"""The callers' arrays, and TVM's tensors."""

from __future__ import annotations

import contextlib
import ctypes
import importlib
import math
import sys
from collections.abc import Sequence
from typing import Any

import numpy as np

from . import cuda
from .tvm_runtime import builtin, ffi

_CUDA = 2  # DLPack's number for the device
_DEFAULT_STREAM, _NO_STREAM = 1, -1  # as `__dlpack__` spells them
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


def _gpu_of(array: Any) -> cuda.Gpu | None:
    if is_torch(array):
        return cuda.gpu(array.get_device()) if array.is_cuda else None
    kind, index = (None, 0) if isinstance(array, np.ndarray) else array.__dlpack_device__()
    return cuda.gpu(index) if kind == _CUDA else None


def on_stream_of(array: Any) -> contextlib.AbstractContextManager[Any]:
    """Makes the current stream of the array's library TVM's too."""
    if (gpu := _gpu_of(array)) is None:
        return contextlib.nullcontext()
    if is_torch(array):
        stream = sys.modules["torch"]._C._cuda_getCurrentRawStream(array.get_device())
    else:
        stream = getattr(array, "__cuda_array_interface__", {}).get("stream")
    return contextlib.nullcontext() if stream is None else ffi.use_raw_stream(gpu.device, stream)


def await_producer(array: Any) -> None:
    """Asks the array's library, as DLPack provides, to make TVM's current stream wait for its values."""
    if gpu := _gpu_of(array):
        array.__dlpack__(stream=gpu.stream or _DEFAULT_STREAM)


def on_device(device: Any) -> contextlib.AbstractContextManager[Any]:
    return cuda.gpu(device.index).entered() if device.type == "cuda" else contextlib.nullcontext()


class Buffer:
    """A tensor of our own. TVM sets the current device both to allocate it and to free it."""

    def __init__(self, shape: Sequence[int], dtype: str, device: Any) -> None:
        self._device = device
        with on_device(device):
            self.whole = builtin("runtime.TVMTensorAllocWithScope")(ffi.Shape(shape), ffi.dtype(dtype), device, None)
        # TVM aborts on freeing after a fork or a device-side fault. This reference outlives a `__del__` that fails.
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(self.whole))
        self.tensor = self.whole  # or a view of its start

    def __del__(self) -> None:
        with contextlib.suppress(Exception), on_device(self._device):
            synchronize(self._device)  # which raises such a fault; freeing would wait too
            ctypes.pythonapi.Py_DecRef(ctypes.py_object(self.whole))
            del self.tensor, self.whole


def buffer_for(shape: Sequence[int], dtype: str, device: Any, old: Buffer | None) -> Buffer:
    """The old one, if it has room: allocating on a GPU is slow, and a CUDA graph is tied to addresses."""
    if old is None or old.whole.dtype != dtype or math.prod(old.whole.shape) < math.prod(shape):
        return Buffer(shape, dtype, device)
    if old.tensor.shape != tuple(shape):
        old.tensor = builtin("runtime.TVMTensorCreateView")(old.whole, ffi.Shape(shape), old.whole.dtype, 0)
    return old


def synchronize(device: Any) -> None:
    if device.type == "cuda":
        cuda.gpu(device.index).synchronize()


def event_on(device: Any) -> cuda.Event | None:
    return cuda.Event(cuda.gpu(device.index)) if device.type == "cuda" else None


def copy_into(destination: Any, source: Any) -> None:
    """Between contiguous tensors on any devices, on the current stream. It returns when the copy is done."""
    from_gpu, to_gpu = _gpu_of(source), _gpu_of(destination)
    if (gpu := from_gpu or to_gpu) is None:
        builtin("runtime.TVMTensorCopyFromTo")(source, destination)
        return
    if not source.is_contiguous():
        raise ValueError("an array on a GPU must be contiguous")
    name = f"cuMemcpy{'D' if from_gpu else 'H'}to{'D' if to_gpu else 'H'}Async_v2"
    nbytes = math.prod(source.shape) * source.dtype.itemsize
    gpu.call(name, destination.data_ptr(), source.data_ptr(), nbytes, gpu.stream)
    gpu.synchronize()


def to_numpy(tensor: Any) -> Any:
    array = np.empty(tensor.shape, numpy_dtype(str(tensor.dtype)))
    copy_into(as_tensor(array), tensor)
    return array


def head(array: Any, axis: int, length: int) -> Any:
    """A view of its start along an axis, before which all have size 1."""
    if not isinstance(array, ffi.Tensor):
        return array[(*[slice(None)] * axis, slice(length))]
    shape = ffi.Shape([length if n == axis else size for n, size in enumerate(array.shape)])
    return builtin("runtime.TVMTensorCreateView")(array, shape, array.dtype, 0)


class Array:
    """A tensor on the model's device. NumPy, PyTorch and CuPy take it with their `from_dlpack`.

    `written` is the end of the work that computes it, if that may still be running. `owner` frees the tensor.
    """

    def __init__(self, tensor: Any, written: cuda.Event | None = None, owner: Buffer | None = None) -> None:
        self.tensor, self.shape, self.dtype, self._written = tensor, tuple(tensor.shape), str(tensor.dtype), written
        self._owner = owner  # after `tensor`, since attributes are released in this order

    def numpy(self) -> Any:
        await_producer(self)
        return to_numpy(self.tensor)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Any:
        if copy is False:
            raise ValueError("NumPy can only have a copy of this array; on the CPU, np.from_dlpack shares its memory")
        return np.asarray(self.numpy(), dtype)

    def __dlpack__(self, *, stream: int | None = None, **settings: Any) -> Any:
        if self._written and stream != _NO_STREAM:
            self._written.precede(stream or _DEFAULT_STREAM)
        return self.tensor.__dlpack__(**settings)

    def __dlpack_device__(self) -> tuple[int, int]:
        return self.tensor.__dlpack_device__()


def like(array: Any, tensors: list[Any]) -> list[Any]:
    """A call's results, as arrays of the same library if that has a `from_dlpack`."""
    if isinstance(array, ffi.Tensor):
        return tensors
    written = cuda.Event(gpu) if (gpu := _gpu_of(array)) else None
    convert = getattr(sys.modules.get(type(array).__module__.partition(".")[0]), "from_dlpack", lambda result: result)
    return [convert(Array(tensor, written)) for tensor in tensors]
