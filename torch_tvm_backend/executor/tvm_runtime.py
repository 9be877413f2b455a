"""TVM's runtime alone. `import tvm` would load the compiler too, which takes over a second."""

from __future__ import annotations

import ctypes
import functools
import importlib
import importlib.util
import sys
import threading
from pathlib import Path
from typing import Any


class _HidingExtras:
    """An import hook. tvm_ffi imports some packages wherever they are installed, which takes up to seconds."""

    def __init__(self) -> None:
        self._thread = threading.get_ident()

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> None:
        if name in ("torch", "ml_dtypes", "cuda") and threading.get_ident() == self._thread:
            raise ModuleNotFoundError(f"{name} is hidden from tvm_ffi", name=name)


def _import_ffi() -> Any:
    sys.meta_path.insert(0, hook := _HidingExtras())
    try:
        return importlib.import_module("tvm_ffi")
    finally:
        sys.meta_path.remove(hook)


ffi = _import_ffi()
builtin = functools.cache(ffi.get_global_func)


@functools.cache
def load_runtime(device: str) -> None:
    package = importlib.util.find_spec("tvm")
    if package is None or package.origin is None:
        raise ImportError("an exported model needs TVM's runtime. Run: pip install apache-tvm")
    folder = Path(package.origin).with_name("lib")
    ctypes.CDLL(str(folder / "libtvm_runtime.so"), ctypes.RTLD_GLOBAL)
    if device == "cuda":
        from ..toolchain.requirements import load_cuda_runtime

        load_cuda_runtime()
        try:
            ctypes.CDLL(str(folder / "libtvm_runtime_cuda.so"))
        except OSError as error:
            raise RuntimeError(f"this model needs an NVIDIA GPU, its driver and CUDA 13's runtime: {error}") from None
