"""CUDA source to a cubin.

TVM's own NVRTC path needs the toolkit's headers, spends most of its time on them, and turns on fast math.
"""

import functools
import re
from pathlib import Path
from typing import Any

from ...errors import ToolchainError
from ...ir.dtypes import MMAS

_MMAS = {mma.name: mma for mma in MMAS.values()}
WGMMA_CALL = re.compile(rf"\bwgmma_({'|'.join(_MMAS)})_(\d+)\(")
WGMMA_FORM_CALL = re.compile(r"\b(starting|register|transposed)_wgmma_(b?float16)_(\d+)\(")


@functools.cache
def _bindings() -> Any:
    try:
        from cuda.bindings import nvrtc

        nvrtc.nvrtcVersion()  # the first call loads the library
    except (ImportError, RuntimeError) as error:
        fix = "Install a CUDA build of PyTorch, or `pip install cuda-bindings nvidia-cuda-nvrtc`."
        raise ToolchainError(f"NVRTC was not found. {fix}") from error
    return nvrtc


def version() -> str:
    _, major, minor = _bindings().nvrtcVersion()
    return f"{major}.{minor}"


def _wgmma(name: str, columns: int) -> str:
    mma, count = _MMAS[name], columns // 2
    integer = mma.accumulator == "int32"
    kind, sums, constraint = ("int", "s32", "r") if integer else ("float", "f32", "f")
    signs_and_transposes = "" if integer else ", 1, 1, 0, 0" if mma.depth == 16 else ", 1, 1"
    slots = ", ".join(f"%{n}" for n in range(count))
    accumulators = ", ".join(f'"+{constraint}"(d[{n}])' for n in range(count))
    return (
        f"HELPER void wgmma_{name}_{columns}({kind}* d, uint64_t a, uint64_t b) {{\n"
        f'  asm volatile("{{.reg .pred add; setp.eq.b32 add, 0, 0; '
        f"wgmma.mma_async.sync.aligned.m64n{columns}k{mma.depth}.{sums}.{mma.operands} "
        f'{{{slots}}}, %{count}, %{count + 1}, add{signs_and_transposes};}}" : {accumulators} : "l"(a), "l"(b));\n}}\n'
    )


def _wgmma_form(form: str, name: str, columns: int) -> str:
    """The "starting" form overwrites its sums. The "register" form takes A from registers, and B transposed. The
    "transposed" form takes both so."""
    count = columns // 2
    slots = ", ".join(f"%{n}" for n in range(count))
    if form == "starting":
        access, parameters, inputs = "=", "uint64_t a", '"l"(a)'
        operands = f"%{count}, %{count + 1}, 0, 1, 1, 0, 0"
    elif form == "transposed":
        access, parameters, inputs = "+", "uint64_t a", '"l"(a)'
        operands = f"%{count}, %{count + 1}, 1, 1, 1, 1, 1"
    else:
        access, parameters, inputs = "+", "const uint* a", '"r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3])'
        operands = f"{{%{count}, %{count + 1}, %{count + 2}, %{count + 3}}}, %{count + 4}, 1, 1, 1, 1"
    accumulators = ", ".join(f'"{access}f"(d[{n}])' for n in range(count))
    return (
        f"HELPER void {form}_wgmma_{name}_{columns}(float* d, {parameters}, uint64_t b) {{\n"
        f'  asm volatile("wgmma.mma_async.sync.aligned.m64n{columns}k16.f32.{_MMAS[name].operands} '
        f'{{{slots}}}, {operands};" : {accumulators} : {inputs}, "l"(b));\n}}\n'
    )


def kernel_text(generated: str) -> str:
    """TVM's output without its preamble."""
    return generated[generated.index('extern "C" __global__') :]


@functools.cache
def _helpers() -> str:
    """device.cuh, then the headers that build on it. scheduled.cuh belongs to TVM's own kernels."""
    first = Path(__file__).parents[1] / "cuda" / "device.cuh"
    others = (path for path in sorted(first.parents[1].glob("*/*.cuh")) if path.stem not in ("device", "scheduled"))
    return "\n".join(path.read_text() for path in (first, *others))


def full_source(generated: str) -> str:
    text = kernel_text(generated)
    wgmmas = [_wgmma(dtype, int(columns)) for dtype, columns in sorted(set(WGMMA_CALL.findall(text)))]
    wgmmas += [_wgmma_form(form, name, int(n)) for form, name, n in sorted(set(WGMMA_FORM_CALL.findall(text)))]
    return "".join([_helpers(), *wgmmas, text])


def compile_cubin(generated: str, arch: str) -> bytes:
    nvrtc = _bindings()
    real_arch = "sm_90a" if arch == "sm_90" else arch  # wgmma exists only in the "a" variant
    options = [f"--gpu-architecture={real_arch}".encode(), b"--std=c++17", b"--disable-warnings"]
    _, program = nvrtc.nvrtcCreateProgram(full_source(generated).encode(), b"kernel.cu", 0, [], [])
    try:
        (status,) = nvrtc.nvrtcCompileProgram(program, len(options), options)
        if status != nvrtc.nvrtcResult.NVRTC_SUCCESS:
            log = bytearray(nvrtc.nvrtcGetProgramLogSize(program)[1])
            nvrtc.nvrtcGetProgramLog(program, log)
            raise ToolchainError(f"NVRTC could not compile a kernel for {arch}: {log[:-1].decode()[:2000]}")
        cubin = bytearray(nvrtc.nvrtcGetCUBINSize(program)[1])
        nvrtc.nvrtcGetCUBIN(program, cubin)
        return bytes(cubin)
    finally:
        nvrtc.nvrtcDestroyProgram(program)
