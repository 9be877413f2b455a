"""What TVM needs. The wrong version crashes instead of raising, and without CUDA's runtime it says nothing."""

import contextlib
import ctypes
import functools
import importlib.util
import os
import signal
import sys
import threading
from collections.abc import Iterator
from importlib import metadata
from pathlib import Path

from ..errors import ToolchainError

_PINS = {"apache-tvm": "0.27.0.post1", "apache-tvm-ffi": "0.1.14.post1"}
_CUDA_RUNTIME = "libcudart.so.13"


@functools.cache
def require_tvm() -> None:
    fix = "pip install " + " ".join(f"{name}=={version}" for name, version in _PINS.items())
    for name, wanted in _PINS.items():
        try:
            found = metadata.version(name)
        except metadata.PackageNotFoundError:
            raise ToolchainError(f"torch-tvm-backend needs {name}, which is not installed. Run: {fix}") from None
        if found.split(".")[:3] != wanted.split(".")[:3]:
            raise ToolchainError(f"torch-tvm-backend needs {name} {wanted}, but {found} is installed. Run: {fix}")
    load_cuda_runtime()
    start_reading_symbols()


@functools.cache
def start_reading_symbols() -> None:
    if "tvm" not in sys.modules:
        thread = threading.Thread(target=_prepare_backtraces, name="torch-tvm-import")
        thread.start()
        os.register_at_fork(before=thread.join)  # a child would inherit the lock that it holds


@contextlib.contextmanager
def _ctrl_c_deferred() -> Iterator[None]:
    if threading.current_thread() is not threading.main_thread() or not callable(signal.getsignal(signal.SIGINT)):
        yield  # no KeyboardInterrupt can arrive
        return
    pressed: list[int] = []
    handler = signal.signal(signal.SIGINT, lambda number, _: pressed.append(number))
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, handler)
        if pressed:
            signal.raise_signal(signal.SIGINT)


def import_tvm() -> None:
    """Call this before importing a module that imports TVM.

    TVM registers types and functions while it is imported, and refuses to do so twice. An import that is interrupted
    could therefore never be repeated, so Ctrl-C waits for its end.
    """
    require_tvm()
    with _ctrl_c_deferred():
        for name in ("tvm", "tvm.relax", "tvm.s_tir", "tvm.te"):
            importlib.import_module(name)


def _prepare_backtraces() -> None:
    """Importing TVM raises and catches C++ errors, and the first of them reads the symbols of every loaded library.

    With PyTorch's that takes over a second, which can pass while the graph is being traced.
    """
    spec = importlib.util.find_spec("tvm_ffi")
    if spec and spec.origin:
        with contextlib.suppress(OSError, AttributeError):
            ctypes.CDLL(str(Path(spec.origin).parent / "lib" / "libtvm_ffi.so")).TVMFFIBacktrace(None, 0, None, 0)


def load_cuda_runtime() -> None:
    """Call this before importing TVM, which looks for the library only on the system's path, not among pip's."""
    for root in sys.path:
        with contextlib.suppress(OSError):
            ctypes.CDLL(str(Path(root, "nvidia", "cu13", "lib", _CUDA_RUNTIME).absolute()))
            return


def forgo_gpus() -> None:
    """For a process that only builds, once CUDA's runtime is loaded, and before it forks.

    TVM's CUDA modules select a device when they are freed. In each fork that would start the driver, which is
    slow and holds up the other forks. The runtime remembers a start that found no GPU.
    """
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    with contextlib.suppress(OSError):
        ctypes.CDLL(_CUDA_RUNTIME).cudaGetDevice(ctypes.byref(ctypes.c_int()))


def require_tvm_cuda() -> None:
    import tvm

    if tvm.get_global_func("device_api.cuda", allow_missing=True) is None:
        raise ToolchainError(
            f"TVM's CUDA support did not load; it needs {_CUDA_RUNTIME} and an NVIDIA driver of version 580 or later. "
            "Install a CUDA 13 build of PyTorch."
        )
