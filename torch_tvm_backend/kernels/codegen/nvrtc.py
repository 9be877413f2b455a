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
WGMMA_FORM_CALL = re.compile(
    r"\b(starting|register|starting_register|transposed|transposed_b)_wgmma_(b?float16|float8_e4m3fn)_(\d+)\("
)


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


def _wgmma(form: str, name: str, columns: int) -> str:
    """The plain form adds to its sums, and "starting" overwrites them. The "register" forms take A from registers and
    a 16-bit B MN-major, "transposed" takes both MN-major, and "transposed_b" only B."""
    mma, count = _MMAS[name], columns // 2
    kind, sums, constraint = ("int", "s32", "r") if mma.accumulator == "int32" else ("float", "f32", "f")
    parameter, a, inputs = "uint64_t a", f"%{count}, %{count + 1}", '"l"(a)'
    if form.endswith("register"):
        parameter, inputs = "const uint* a", ", ".join(f'"r"(a[{n}])' for n in range(4))
        a = f"{{%{count}, %{count + 1}, %{count + 2}, %{count + 3}}}, %{count + 4}"
    majors = {"register": ", 1", "transposed": ", 1, 1", "transposed_b": ", 0, 1"}
    transposes = majors.get(form, ", 0, 0") if mma.depth == 16 else ""
    starts = form.startswith("starting")
    flags = f"{int(not starts) if form else 'add'}{'' if kind == 'int' else ', 1, 1'}{transposes}"
    slots = ", ".join(f"%{n}" for n in range(count))
    text = f"wgmma.mma_async.sync.aligned.m64n{columns}k{mma.depth}.{sums}.{mma.operands} {{{slots}}}, {a}, {flags};"
    # NVRTC counts an asm's statements when it decides how far to unroll, and the records were timed with this one.
    text = text if form else f"{{.reg .pred add; setp.eq.b32 add, 0, 0; {text}}}"
    accumulators = ", ".join(f'"{"=" if starts else "+"}{constraint}"(d[{n}])' for n in range(count))
    signature = f"HELPER void {form}{'_' * bool(form)}wgmma_{name}_{columns}({kind}* d, {parameter}, uint64_t b)"
    return f'{signature} {{\n  asm volatile("{text}" : {accumulators} : {inputs}, "l"(b));\n}}\n'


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
    calls = {("", *call) for call in WGMMA_CALL.findall(text)} | set(WGMMA_FORM_CALL.findall(text))
    wgmmas = (_wgmma(form, name, int(columns)) for form, name, columns in sorted(calls))
    return "".join([_helpers(), *wgmmas, text])


def compile_cubin(generated: str, arch: str) -> bytes:
    return compile_cuda(generated, arch)[0]


def compile_cuda(generated: str, arch: str) -> tuple[bytes, bytes]:
    """The cubin, and the PTX that it was assembled from."""
    nvrtc = _bindings()
    real_arch = "sm_90a" if arch == "sm_90" else arch  # wgmma exists only in the "a" variant
    options = [f"--gpu-architecture={real_arch}".encode(), b"--std=c++17", b"--disable-warnings"]
    if nvrtc.nvrtcVersion()[1:] >= (12, 9):  # its cache initializes the driver, which is slow and can crash a fork
        options += [b"--no-cache", b"--minimal"]
    _, program = nvrtc.nvrtcCreateProgram(full_source(generated).encode(), b"kernel.cu", 0, [], [])
    try:
        (status,) = nvrtc.nvrtcCompileProgram(program, len(options), options)
        if status != nvrtc.nvrtcResult.NVRTC_SUCCESS:
            log = bytearray(nvrtc.nvrtcGetProgramLogSize(program)[1])
            nvrtc.nvrtcGetProgramLog(program, log)
            raise ToolchainError(f"NVRTC could not compile a kernel for {arch}: {log[:-1].decode()[:2000]}")
        cubin = bytearray(nvrtc.nvrtcGetCUBINSize(program)[1])
        nvrtc.nvrtcGetCUBIN(program, cubin)
        ptx = bytearray(nvrtc.nvrtcGetPTXSize(program)[1])
        nvrtc.nvrtcGetPTX(program, ptx)
        return bytes(cubin), bytes(ptx)
    finally:
        nvrtc.nvrtcDestroyProgram(program)
