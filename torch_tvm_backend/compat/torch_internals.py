"""Every private PyTorch function that the runtime relies on. The public ones cost microseconds on each call."""

from __future__ import annotations

import contextlib
import ctypes
import os
import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from operator import attrgetter
from typing import Any

import torch

_version_of = attrgetter("_version")
_this_thread = threading.local()
_CUDA: Any = vars(torch._C)  # a build for the CPU alone lacks these
raw_stream: Callable[[int], int] = _CUDA.get("_cuda_getCurrentRawStream")
current_device: Callable[[], int] = _CUDA.get("_cuda_getDevice")


def is_capturing(stream: int) -> bool:
    """Of the current stream. The default one cannot be captured, but a new thread asks the runtime all the same,
    which gives it the CUDA context that driver calls assume."""
    if not stream and hasattr(_this_thread, "has_context"):
        return False
    _this_thread.has_context = True
    return torch._C._cuda_isCurrentStreamCapturing()


def allocator_serves_captures() -> bool:
    """Only the native caching allocator has private pools. Memory checkers switch it off, and cudaMallocAsync would
    put its allocations into the graph, for every thread."""
    switched_on = getattr(torch._C, "_cuda_cudaCachingAllocator_is_enabled", lambda: True)  # torch 2.11 cannot tell
    native = torch.cuda.get_allocator_backend() == "native"
    return native and os.environ.get("PYTORCH_NO_CUDA_MEMORY_CACHING") != "1" and switched_on()


class PrivatePool:
    """Memory that the caching allocator gives to nobody else for as long as this object lives."""

    def __init__(self, device: int) -> None:
        self._key, self._exists = (device, torch.cuda.graph_pool_handle()), False

    @contextlib.contextmanager
    def serving_current_stream(self) -> Iterator[None]:
        torch._C._cuda_beginAllocateCurrentStreamToPool(*self._key)  # which also counts one more user of the pool
        try:
            yield
        finally:
            torch._C._cuda_endAllocateToPool(*self._key)
            if self._exists:
                torch._C._cuda_releasePool(*self._key)
            else:
                self._exists = True
                weakref.finalize(self, torch._C._cuda_releasePool, *self._key).atexit = False


def tf32_switches() -> tuple[bool, bool]:
    """For convs and for matmuls. Dynamo does not guard on the first."""
    read = torch._C._get_fp32_precision_getter
    return read("cuda", "conv") == "tf32", read("cuda", "matmul") == "tf32"


def allocator(
    shape: tuple[int, ...], strides: tuple[int, ...], dtype: torch.dtype, device: torch.device
) -> Callable[[], torch.Tensor]:
    """It skips the dispatcher, as Inductor does, and so needs a GPU to be the current device."""
    return partial(getattr(torch._C._dynamo.guards, f"_empty_strided_{device.type}"), shape, strides, dtype)


def _version_if_any(tensor: torch.Tensor) -> int | None:
    try:
        return tensor._version
    except RuntimeError:  # tensors made in inference mode have no counter
        return None


def versions(tensors: Sequence[Any]) -> list[int]:
    try:
        return list(map(_version_of, tensors))
    except RuntimeError:
        return [_version_if_any(tensor) or 0 for tensor in tensors]


def counts_writes(tensor: torch.Tensor) -> bool:
    """Whether in-place ops advance its version. A parameter converted in inference mode keeps a counter that stands."""
    return not tensor.is_inference() and _version_if_any(tensor) is not None


def forget_last_cuda_error() -> None:
    """After a failed capture. PyTorch would report it for the next kernel that this thread launches."""
    ctypes.CDLL("libcudart.so.13").cudaGetLastError()


def is_out_of_memory(error: BaseException) -> bool:
    """The allocator has a class for it. The driver, when it loads a kernel or builds a graph, has only a message."""
    return isinstance(error, torch.OutOfMemoryError) or "out of memory" in str(error).lower().replace("_", " ")
