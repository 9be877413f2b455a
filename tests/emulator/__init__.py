"""Runs the generated CUDA kernels on the CPU, so that their indexing and synchronization are tested without a GPU.

Each kernel is also compiled to a cubin. Timing, memory fences and the hardware itself are beyond it.
"""

import ctypes
import functools
import re
import struct
import subprocess
import tempfile
from pathlib import Path

import tvm_ffi

from torch_tvm_backend import compiler
from torch_tvm_backend.ir.target import Feature, Target
from torch_tvm_backend.kernels.codegen import nvrtc
from torch_tvm_backend.kernels.codegen.code import type_of
from torch_tvm_backend.kernels.codegen.compile import device_module, host_module
from torch_tvm_backend.toolchain.builds import KernelStore

SHARED_MEMORY = {"sm_75": 65536, "sm_80": 166912, "sm_86": 101376, "sm_89": 101376, "sm_90": 232448}
SHARED_MEMORY |= {"sm_100": 232448, "sm_120": 101376}
_NUMBER_TYPES = {
    "int32": ("int32_t", ctypes.c_int32),
    "int64": ("int64_t", ctypes.c_int64),
    "float32": ("float", ctypes.c_float),
}
_BUFFER_USE = re.compile(r"(?P<address_of>\(&[\w(*) ]*?)?\bp\d+\b")
_HEADERS = dict.fromkeys(["device.h", "cluster.h", *sorted(path.name for path in Path(__file__).parent.glob("*.h"))])
_INCLUDES = "".join(f'#include "{name}"\n' for name in _HEADERS)
_GXX = ["g++", "-std=c++17", "-O0", "-w", "-pipe", "-fPIC", f"-I{Path(__file__).parent}"]
_GXX += ["-fsanitize=alignment", "-fsanitize-undefined-trap-on-error"]


def small_gpu(arch="sm_90", cores=4):
    """Few multiprocessors, so that small tensors already need a persistent grid."""
    return Target("cuda", f"emulated {arch} x{cores}", arch, cores, SHARED_MEMORY[arch])


def _encode_tensor_map(handle, dtype, rank, data, *rest):
    shape, strides = rest[:rank], rest[rank : 2 * rank - 1]
    box, steps = rest[2 * rank - 1 : 3 * rank - 1], rest[3 * rank - 1 : 4 * rank - 1]
    itemsize, row_bytes = {"float32": 4, "uint8": 1}.get(str(dtype), 2), 16 << rest[4 * rank]
    assert data.value % 16 == 0 and all(stride % 16 == 0 and stride > 0 for stride in strides)
    assert max(box) <= 256 and max(steps) <= 8 and box[0] * itemsize == row_bytes

    def five(values):
        return [*values, *[0] * (5 - len(values))]

    fields = [data.value, *five([itemsize, *strides]), rank, itemsize, row_bytes, rest[4 * rank + 3 :] == (11,)]
    packed = struct.pack("6q19i", *fields, *five(shape), *five(box), *five(steps))
    ctypes.memmove(handle, packed, len(packed))


def cuda_source(job):
    code = job.code()
    return code, device_module(code, job.name, job.target).inspect_source()


@functools.cache
def _precompiled_header():
    """The folder of emulator.h. Parsing the headers would take longer than compiling most kernels."""
    folder = tempfile.TemporaryDirectory()
    Path(folder.name, "emulator.h").write_text(_INCLUDES)
    subprocess.run([*_GXX, "-x", "c++-header", f"{folder.name}/emulator.h"], check=True)
    return folder


@functools.cache
def _library(source):
    with tempfile.TemporaryDirectory() as folder:
        command = [*_GXX, "-include", f"{_precompiled_header().name}/emulator.h", "-shared", "-nostdlib", "-x", "c++"]
        subprocess.run([*command, "-", "-lgcc", "-o", f"{folder}/kernel.so"], input=source, text=True, check=True)
        library = ctypes.CDLL(f"{folder}/kernel.so")
    library.launch.restype = ctypes.c_char_p
    return library


class Fault(RuntimeError):
    """A kernel did what a GPU does not allow, or would hang."""


def _for_the_cpu(source):
    head, body = nvrtc.kernel_text(source).split("{", 1)
    body = _BUFFER_USE.sub(lambda use: use[0] if use["address_of"] else f"accessed({use[0]})", body)
    body = nvrtc.WGMMA_CALL.sub(r"wgmma<\1, \2>(", body)
    body = nvrtc.WGMMA_FORM_CALL.sub(r"\1_wgmma<\2, \3>(", body)
    return head + "{" + re.sub(r"extern __shared__ .* (\w+)\[\];", r"uchar* \1 = block->shared;", body)


class Kernel:
    """A kernel's CUDA source, built for the CPU. It is called as TVM's host code calls the real one."""

    def __init__(self, job, code, source):
        self.job, self.code, self.source = job, code, source
        self._numbers = [_NUMBER_TYPES[type_of(variable)] for variable in code.size_parameters()]
        kinds = ["(uchar*)"] * len(code.memory) + ["*(CUtensorMap*)"] * len(code.tensor_maps)
        kinds += [f"*({name}*)" for name, _ in self._numbers]
        call = ", ".join(f"{kind}arguments[{n}]" for n, kind in enumerate(kinds))
        self.library = _library(f"{_for_the_cpu(source)}\nstatic void call_kernel() {{ {job.name}({call}); }}\n")

    def spans(self, buffers, args):
        """The address and the bytes of each of these buffers, in a call with `args`."""
        addresses = dict(zip(self.code.memory, args, strict=False))
        return [(addresses[each].value, each.nbytes) for each in buffers if each.size]

    def _early_buffers(self):
        """Those that the kernel may read before its wait for earlier kernels."""
        op = self.job.launch.op
        sources = op.sources if getattr(op, "early_weights", False) else ()
        return [view.buffer for source in sources for view in (source.weight, source.scales) if view]

    def __call__(self, *args):
        code, addresses = self.code, len(self.code.memory) + len(self.code.tensor_maps)
        values = [kind(value) for (_, kind), value in zip(self._numbers, args[addresses:], strict=False)]
        pointers = (ctypes.c_void_p * (addresses + len(values)))(*args[:addresses], *map(ctypes.addressof, values))
        bounds = [at for start, size in self.spans(self._early_buffers(), args) for at in (start, start + size)]
        may_start_early = self.job.target.has(Feature.DEPENDENT_LAUNCH)
        early = (ctypes.c_void_p * (len(bounds) + 1))(*bounds) if may_start_early else None
        blocks = args[len(pointers) + (code.cluster > 1)]
        assert blocks > 0, "CUDA refuses an empty grid"
        if fault := self.library.launch(pointers, early, blocks, code.threads, code.cluster, code.shared_bytes):
            raise Fault(f"{self.job.name}: {fault.decode()}")


def _emulated_module(_, job):
    code, source = cuda_source(job)
    nvrtc.compile_cubin(source, job.target.arch)
    tvm_ffi.register_global_func(job.name, Kernel(job, code, source), override=True)
    return host_module(code, job.name, job.target)


def emulate(monkeypatch, target):
    """Compile CPU tensors' graphs as if for `target`."""
    tvm_ffi.register_global_func("runtime.cuTensorMapEncodeTiled", _encode_tensor_map, override=True)
    monkeypatch.setattr(compiler, "target_for", lambda device: target)
    monkeypatch.setattr(KernelStore, "request", lambda *args, **kwargs: None)
    monkeypatch.setattr(KernelStore, "_module", _emulated_module)
