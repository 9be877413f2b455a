"""Private functions of tensors, the dispatcher and CUDA. The public ones are missing, or cost microseconds a call."""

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
from torch.utils._python_dispatch import _disable_current_modes

_version_of = attrgetter("_version")
_this_thread = threading.local()
_CUDA: Any = vars(torch._C)  # a build for the CPU alone lacks these
raw_stream: Callable[[int], int] = _CUDA.get("_cuda_getCurrentRawStream")
current_device: Callable[[], int] = _CUDA.get("_cuda_getDevice")
cudnn_enabled, mkldnn_enabled = torch._C._get_cudnn_enabled, torch._C._get_mkldnn_enabled
# What Inductor's generated code calls. They skip the dispatcher, so a GPU has to be the current device.
_guards: Any = torch._C._dynamo.guards
empty_strided = {"cpu": _guards._empty_strided_cpu, "cuda": _guards._empty_strided_cuda}
# These have no public form.
has_storage, is_zero_tensor = torch._C._has_storage, torch.Tensor._is_zerotensor
any_autocast_enabled, no_autocast = torch._C._is_any_autocast_enabled, torch._C._DisableAutocast
no_torch_function, no_dispatch_modes = torch._C.DisableTorchFunction, _disable_current_modes
fills_empty_tensors = torch._C._get_deterministic_fill_uninitialized_memory
attention_priorities, autoloads_backends = torch._C._get_sdp_priority_order, torch._is_device_backend_autoload_enabled


def storage_id(tensor: torch.Tensor) -> int:
    """Equal for views of one storage. Unlike an address, it tells fake and empty storages apart."""
    return tensor.untyped_storage()._cdata


def use_counts(tensor: torch.Tensor) -> tuple[int, int]:
    """The references in C++ to the tensor and to its storage, which Python's counts do not include."""
    return tensor._use_count(), torch._C._storage_Use_Count(storage_id(tensor))  # type: ignore[attr-defined]


def saved_tensor_hooks_active() -> bool:
    return bool(torch._C._autograd._top_saved_tensors_default_hooks(True))


def is_in_backward_pass() -> bool:
    return torch._C._current_graph_task_id() != -1


def forward_mode_is_on() -> bool:
    """A dual tensor looks like any other, but exists only inside `forward_ad.dual_level()`."""
    return torch.autograd.forward_ad._current_level >= 0


def uncompiled(model: Any) -> Any:
    """The module inside the wrapper that `torch.compile` returns."""
    return getattr(model, "_orig_mod", model)


def launch_marker_kernel() -> None:
    """The shortest kernel that PyTorch has. A profile shows it as "spin_kernel"."""
    torch.cuda._sleep(1)


def is_capturing(stream: int) -> bool:
    """Whether the current stream is being captured. The default stream never is, but a new thread asks the runtime
    all the same, which gives it the CUDA context that driver calls assume."""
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
    """Whether convs, and matmuls, may use TF32. Dynamo does not guard on the first."""
    read = torch._C._get_fp32_precision_getter
    return read("cuda", "conv") == "tf32", read("cuda", "matmul") == "tf32"


def allocator(
    shape: tuple[int, ...], strides: tuple[int, ...], dtype: torch.dtype, device: torch.device
) -> Callable[[], torch.Tensor]:
    return partial(empty_strided[device.type], shape, strides, dtype)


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
    """Whether in-place ops advance its version. A parameter converted in inference mode keeps a stale counter."""
    return not tensor.is_inference() and _version_if_any(tensor) is not None


def keep_gpu_busy(seconds: float) -> None:
    """Delays the current stream. No public call does, and this one counts the cycles of a clock of about 2 GHz."""
    torch.cuda._sleep(int(seconds * 2e9))


def forget_last_cuda_error() -> None:
    """After a failed capture. PyTorch would report it for the next kernel that this thread launches."""
    ctypes.CDLL("libcudart.so.13").cudaGetLastError()


def is_out_of_memory(error: BaseException) -> bool:
    """The allocator has a class for it. The driver, when it loads a kernel or builds a graph, has only a message."""
    return isinstance(error, torch.OutOfMemoryError) or "out of memory" in str(error).lower().replace("_", " ")
