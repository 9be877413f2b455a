"""The few calls into NVIDIA's driver that TVM's runtime lacks: its copies ignore streams, and it changes the device."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import os
from collections.abc import Iterator
from typing import Any

from .tvm_runtime import ffi

_DISABLE_TIMING = 2


@functools.cache
def _driver() -> tuple[ctypes.CDLL, int]:
    """With the process that started it. A fork's hooks come too late: the child first frees other threads' tensors."""
    return ctypes.CDLL("libcuda.so.1"), os.getpid()


def _call(name: str, *arguments: Any) -> None:
    """Integers are passed as 64-bit words."""
    driver, owner = _driver()
    if owner != os.getpid():
        raise RuntimeError("CUDA does not survive fork: load the model after forking, or start processes with spawn")
    words = (ctypes.c_uint64(each) if isinstance(each, int) else each for each in arguments)
    if status := getattr(driver, name)(*words):
        driver.cuGetErrorString(status, ctypes.byref(reason := ctypes.c_char_p()))
        raise RuntimeError(f"CUDA error in {name}: {(reason.value or b'unknown error').decode()}")


def _result(name: str, *arguments: Any) -> int:
    _call(name, ctypes.byref(result := ctypes.c_uint64()), *arguments)
    return result.value


class Gpu:
    def __init__(self, index: int) -> None:
        _call("cuInit", 0)
        self.device, self._context = (
            ffi.device("cuda", index),
            _result("cuDevicePrimaryCtxRetain", _result("cuDeviceGet", index)),
        )

    @contextlib.contextmanager
    def entered(self) -> Iterator[None]:
        """Whatever sets the device meanwhile, as TVM does to allocate or free, the caller gets its own back."""
        _call("cuCtxPushCurrent_v2", self._context)
        try:
            yield
        finally:
            _result("cuCtxPopCurrent_v2")

    @property
    def stream(self) -> int:
        """The one that TVM has for this thread."""
        return ffi.get_raw_stream(self.device)

    def call(self, name: str, *arguments: Any) -> None:
        with self.entered():
            _call(name, *arguments)

    def synchronize(self) -> None:
        self.call("cuStreamSynchronize", self.stream)


gpu = functools.cache(Gpu)


class Event:
    """The end of the work that is now on a GPU's current stream."""

    _handle = 0

    def __init__(self, on: Gpu) -> None:
        self._gpu = on
        with on.entered():
            self._handle = _result("cuEventCreate", _DISABLE_TIMING)
            _call("cuEventRecord", self._handle, on.stream)

    def precede(self, stream: int) -> None:
        self._gpu.call("cuStreamWaitEvent", stream, self._handle, 0)

    def __del__(self) -> None:
        with contextlib.suppress(Exception):  # after a fork, or at exit
            self._gpu.call("cuEventDestroy_v2", self._handle)
