"""Checks an installation. Each check imports what it needs, since that import may be what is broken."""

from __future__ import annotations

import functools
import platform
import tempfile
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from importlib import metadata

from .. import __version__
from ..errors import ToolchainError, fallback_warnings
from ..input_errors import summarize
from ..options import default_cache_dir
from ..toolchain.requirements import require_tvm, require_tvm_cuda

_CALLS = 3  # the second captures a CUDA graph
_TOLERANCE = {"cpu": 1e-4, "cuda": 1e-2}


@dataclass(frozen=True)
class Finding:
    status: str  # "ok", "warning" or "failed"
    subject: str
    detail: str


class _Degraded(Exception):
    """The backend works, but less well."""


def examine() -> Iterator[Finding]:
    yield Finding("ok", "package", f"torch-tvm-backend {__version__}, Python {platform.python_version()}")
    for subject, check in (("PyTorch", _pytorch), ("TVM", _tvm)):
        yield (finding := _find(subject, check))
        if finding.status == "failed":
            return
    yield _find("backend", _backend_name)
    yield _find("C compiler", _c_compiler)
    yield _find("cache", _cache)
    yield _find("CPU kernels", functools.partial(_kernels, "cpu"))
    for subject, check in (("GPU", _gpu), ("NVRTC", _nvrtc), ("GPU kernels", functools.partial(_kernels, "cuda"))):
        yield (finding := _find(subject, check))
        if finding.status != "ok":
            return


def _find(subject: str, check: Callable[[], str]) -> Finding:
    try:
        with fallback_warnings() as ours:
            detail = check()
    except _Degraded as problem:
        return Finding("warning", subject, str(problem))
    except Exception as error:
        cause = getattr(error, "inner_exception", error)  # Dynamo wraps what a backend raises
        return Finding("failed", subject, str(cause) if isinstance(cause, ToolchainError) else summarize(cause))
    return Finding("warning" if ours else "ok", subject, " ".join(ours) or detail)


def _pytorch() -> str:
    import torch

    build = f"CUDA {torch.version.cuda}" if torch.version.cuda else "no CUDA"
    return f"{torch.__version__}, built with {build}, {torch.get_num_threads()} threads"


def _tvm() -> str:
    require_tvm()
    import tvm

    if tvm.get_global_func("target.build.llvm", allow_missing=True) is None:
        raise ToolchainError(
            "TVM's compiler library did not load. Reinstall apache-tvm, and unset TVM_USE_RUNTIME_LIB."
        )
    return ", ".join(f"{name} {metadata.version(name)}" for name in ("apache-tvm", "apache-tvm-ffi"))


def _backend_name() -> str:
    import torch._dynamo

    from ..compat.torch_internals import autoloads_backends
    from ..hook import tvm_backend

    if torch._dynamo.lookup_backend("tvm") is not tvm_backend:
        raise _Degraded('backend="tvm" is another backend. Unset TORCH_TVM_OVERRIDE, or use backend="torch_tvm".')
    installed = any(entry.name == "torch_tvm" for entry in metadata.entry_points(group="torch.backends"))
    if not installed or not autoloads_backends():
        raise _Degraded(
            'backend="tvm" needs `import torch_tvm_backend` first, because the package is not installed '
            "or TORCH_DEVICE_BACKEND_AUTOLOAD is 0."
        )
    return 'backend="tvm" is this backend'


def _c_compiler() -> str:
    from ..kernels.codegen.compile import c_compiler

    compiler = c_compiler()
    if compiler is None:
        raise _Degraded(
            "none on the PATH, so kernels are built one at a time and are not cached. Install gcc or clang."
        )
    return compiler


def _cache() -> str:
    import torch

    from ..toolchain.builds import KernelStore
    from ..toolchain.machine import target_for

    root = default_cache_dir()
    try:
        root.mkdir(mode=0o755, parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=root).close()
    except OSError as error:
        raise _Degraded(f"{root} cannot be written ({error.strerror}). Set TORCH_TVM_CACHE_DIR.") from error
    KernelStore(root, target_for(torch.device("cpu")))  # warns of a folder that it cannot trust
    return str(root)


def _gpu() -> str:
    import torch

    from ..toolchain.machine import target_for

    if not torch.cuda.is_available() or not torch.version.cuda:
        cause = "PyTorch sees no GPU or no driver" if torch.version.cuda else "this PyTorch is built without CUDA"
        raise _Degraded(f"{cause}, so models run on the CPU only.")
    require_tvm_cuda()
    target = target_for(torch.device("cuda", torch.cuda.current_device()))
    return f"{target.name}, {target.arch}, {target.cores} multiprocessors, cuDNN {torch.backends.cudnn.version()}"


def _nvrtc() -> str:
    import torch

    from ..kernels.codegen import nvrtc

    arch = "sm_{}{}".format(*torch.cuda.get_device_capability())
    nvrtc.compile_cubin('extern "C" __global__ void empty() {}', arch)
    return f"{nvrtc.version()}, compiles for {arch} with no toolkit headers"


def _kernels(device: str) -> str:
    """Enough ops to use the build workers, in an empty cache on the real one's disk, which may forbid running code."""
    import torch
    from torch.nn import functional

    from ..compiler import observe
    from ..hook import tvm_backend

    def network(x: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
        for _ in range(4):  # deep enough that some steps are left for a CUDA graph
            x = functional.max_pool2d(functional.conv2d(x, weight, padding=1).relu(), 2)
        return x.flatten(1).log_softmax(1)

    dtype = torch.float16 if device == "cuda" else torch.float32
    generator = torch.Generator().manual_seed(0)
    x, weight = (torch.randn(shape, generator=generator) for shape in ((1, 64, 32, 32), (64, 64, 3, 3)))
    weight /= 24
    start = time.perf_counter()
    with _scratch_folder() as folder, observe() as compilations, torch.no_grad():
        options = {"cache_dir": folder, "tune": "off", "strict": True}
        compiled = torch.compile(network, backend=tvm_backend, options=options, dynamic=False)  # type: ignore[arg-type]
        for _ in range(_CALLS):
            got = compiled(x.to(device, dtype), weight.to(device, dtype))
    want = network(x, weight)
    error = float((got.float().cpu() - want).norm() / want.norm())
    if not compilations:
        raise ToolchainError("nothing was compiled. Unset TORCH_COMPILE_DISABLE and TORCHDYNAMO_DISABLE.")
    if not error < _TOLERANCE[device]:
        raise ToolchainError(f"a small network's relative error is {error:.1e}. This is a bug; please report it.")
    families = sorted({choice.winner.family for choice in compilations[0].choices if choice.winner})
    replayed = ", replayed as a CUDA graph" if compilations[0].program.replays else ""
    return f"built and ran {', '.join(families)} in {time.perf_counter() - start:.0f} s{replayed}; error {error:.1e}"


def _scratch_folder() -> tempfile.TemporaryDirectory[str]:
    try:
        return tempfile.TemporaryDirectory(prefix=".doctor-", dir=default_cache_dir(), ignore_cleanup_errors=True)
    except OSError:
        return tempfile.TemporaryDirectory(ignore_cleanup_errors=True)
