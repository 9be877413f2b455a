"""One pool of CPU threads.

TVM's own pool pins and spins its workers, as PyTorch's does, and the two starve each other. Kernels therefore use
PyTorch's, which also makes them follow `torch.set_num_threads`. That overwrites a private symbol in each library.
"""

import contextlib
import ctypes
from pathlib import Path

import torch

SOURCE = Path(__file__).with_name("threads.c")


def pytorch_uses_openmp() -> bool:
    return torch.backends.openmp.is_available() and hasattr(ctypes.CDLL(None), "GOMP_parallel")


def share_pytorch_threads(kernel: Path, launcher: Path) -> None:
    """Redirect a loaded kernel's parallel loop to the library built from SOURCE."""
    with contextlib.suppress(ValueError):  # a kernel without one lacks the symbol
        hook = ctypes.c_void_p.in_dll(ctypes.CDLL(str(kernel)), "__TVMBackendParallelLaunch")
        hook.value = ctypes.cast(ctypes.CDLL(str(launcher)).launch_on_openmp, ctypes.c_void_p).value
