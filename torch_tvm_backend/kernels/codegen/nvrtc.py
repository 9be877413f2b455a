"""CUDA source to a cubin.

TVM's own NVRTC path needs the toolkit's headers, spends most of its time on them, and turns on fast math.
"""

import ctypes
import functools
import re
import sys
from collections.abc import Iterator
from pathlib import Path

from ...errors import ToolchainError

WGMMA_CALL = re.compile(r"\bwgmma_(float16|bfloat16|float32)_(\d+)\(")
_WGMMA_FORMS = {
    "float16": ("k16.f32.f16.f16", ", 0, 0"),
    "bfloat16": ("k16.f32.bf16.bf16", ", 0, 0"),
    "float32": ("k8.f32.tf32.tf32", ""),
}


def _library_paths() -> Iterator[str]:
    for root in sys.path:
        for folder in ("cu13", "cuda_nvrtc"):
            yield from map(str, sorted(Path(root, "nvidia", folder, "lib").glob("libnvrtc.so.*")))
    yield from ("libnvrtc.so.13", "libnvrtc.so.12", "libnvrtc.so")


@functools.cache
def _library() -> ctypes.CDLL:
    for path in _library_paths():
        try:
            for builtins in Path(path).parent.glob("libnvrtc-builtins.so.*"):
                ctypes.CDLL(str(builtins))  # NVRTC opens it by name alone
            return ctypes.CDLL(path)
        except OSError:
            continue
    raise ToolchainError("NVRTC was not found. Install a CUDA build of PyTorch, or `pip install nvidia-cuda-nvrtc`.")


def version() -> str:
    major, minor = ctypes.c_int(), ctypes.c_int()
    _library().nvrtcVersion(ctypes.byref(major), ctypes.byref(minor))
    return f"{major.value}.{minor.value}"


def _wgmma(dtype: str, columns: int) -> str:
    form, transposes = _WGMMA_FORMS[dtype]
    count = columns // 2
    slots = ", ".join(f"%{n}" for n in range(count))
    accumulators = ", ".join(f'"+f"(d[{n}])' for n in range(count))
    return (
        f"HELPER void wgmma_{dtype}_{columns}(float* d, uint64_t a, uint64_t b) {{\n"
        f'  asm volatile("{{.reg .pred add; setp.eq.b32 add, 0, 0; wgmma.mma_async.sync.aligned.m64n{columns}{form} '
        f'{{{slots}}}, %{count}, %{count + 1}, add, 1, 1{transposes};}}" : {accumulators} : "l"(a), "l"(b));\n}}\n'
    )


def kernel_text(generated: str) -> str:
    """TVM's output without its preamble."""
    return generated[generated.index('extern "C" __global__') :]


def full_source(generated: str) -> str:
    text = kernel_text(generated)
    wgmmas = [_wgmma(dtype, int(columns)) for dtype, columns in sorted(set(WGMMA_CALL.findall(text)))]
    return "".join([Path(__file__).with_name("device.cuh").read_text(), *wgmmas, text])


def compile_cubin(generated: str, arch: str) -> bytes:
    nvrtc, program, size = _library(), ctypes.c_void_p(), ctypes.c_size_t()
    real_arch = "sm_90a" if arch == "sm_90" else arch  # wgmma exists only in the "a" variant
    options = [f"--gpu-architecture={real_arch}".encode(), b"--std=c++17", b"--disable-warnings"]
    nvrtc.nvrtcCreateProgram(ctypes.byref(program), full_source(generated).encode(), b"kernel.cu", 0, None, None)
    try:
        failed = nvrtc.nvrtcCompileProgram(program, len(options), (ctypes.c_char_p * len(options))(*options))
        measure, fetch = (
            (nvrtc.nvrtcGetProgramLogSize, nvrtc.nvrtcGetProgramLog)
            if failed
            else (nvrtc.nvrtcGetCUBINSize, nvrtc.nvrtcGetCUBIN)
        )
        measure(program, ctypes.byref(size))
        result = ctypes.create_string_buffer(size.value)
        fetch(program, result)
    finally:
        nvrtc.nvrtcDestroyProgram(ctypes.byref(program))
    if failed:
        raise ToolchainError(f"NVRTC could not compile a kernel for {arch}: {result.value.decode()[:2000]}")
    return result.raw
