"""From kernel code to a TVM module whose `main` takes a base address and a byte offset for each buffer,
and then the values of its sizes' symbols.

Only TVM's lowering passes run. Its simplifiers are slow on unrolled code, and do not preserve NaN.
"""

from __future__ import annotations

import shutil
import subprocess
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import tvm
from tvm import ir, tirx

from ...compat.tvm_internals import compiling_cuda_with
from ...errors import ToolchainError
from ...ir.target import Feature, Target
from . import nvrtc
from .code import Code, GpuCode, Tir, as_pointer, sequence

_MAX_BLOCKS = 2**31 - 1


def c_compiler() -> str | None:
    return next(filter(None, map(shutil.which, ("cc", "gcc", "clang"))), None)


def link(path: str, sources: Sequence[str], *flags: str, compiler: str | None = None) -> None:
    compiler = compiler or c_compiler()
    if compiler is None:
        raise ToolchainError("no C compiler (cc, gcc or clang) is on the PATH")
    done = subprocess.run([compiler, "-shared", "-fPIC", *flags, "-o", path, *sources], capture_output=True, text=True)
    if done.returncode:
        raise ToolchainError(f"{compiler} failed: {done.stderr[-2000:]}")


def _launch_parameters(code: GpuCode, target: Target) -> dict[str, Tir]:
    parameters: dict[str, Tir] = {"clusterCtaIdx.x": code.cluster} if code.cluster > 1 else {}
    parameters |= {"blockIdx.x": code.blocks, "threadIdx.x": code.threads}
    if target.has(Feature.DEPENDENT_LAUNCH):
        parameters["tirx.use_programtic_dependent_launch"] = None
    return parameters | {"tirx.use_dyn_shared_memory": code.shared_bytes}


def _cuda_target(target: Target) -> Any:
    return tvm.target.Target({"kind": "cuda", "arch": target.arch}, host="llvm")


def device_function(code: GpuCode, name: str, target: Target) -> Any:
    if code.shared_bytes > target.shared_memory:
        raise ToolchainError(f"{name} needs {code.shared_bytes} bytes of shared memory")
    body = code.body()
    blocks = code.blocks if isinstance(code.blocks, int) else _MAX_BLOCKS  # the launch has the real count
    for variable, tag, count in ((code.thread, "threadIdx.x", code.threads), (code.block, "blockIdx.x", blocks)):
        axis = tirx.IterVar(ir.Range(0, count), variable, tirx.IterVar.ThreadIndex, tag)
        body = tirx.AttrStmt(axis, "thread_extent", tirx.const(count, "int32"), body)
    attributes = {
        "calling_conv": int(ir.CallingConv.DEVICE_KERNEL_LAUNCH),
        "global_symbol": name,
        "target": _cuda_target(target),
        "tirx.kernel_launch_params": list(_launch_parameters(code, target)),
    }
    if code.min_blocks:
        attributes["tirx.launch_bounds_min_blocks_per_sm"] = code.min_blocks
    parameters = [memory.data for memory in code.memory.values()] + [each.handle for each in code.tensor_maps]
    return tirx.PrimFunc(parameters + code.size_parameters(), body).with_attr(attributes)


def host_function(code: Code, name: str, target: Target) -> Any:
    parameters = [variable for pair in code.addresses.values() for variable in pair] + list(code.symbols.values())
    addresses = {buffer: base + offset for buffer, (base, offset) in code.addresses.items()}
    body = code.start_host_code()
    if isinstance(code, GpuCode):
        body += [statement for each in code.tensor_maps for statement in each.encode()]
        arguments = [*map(as_pointer, addresses.values()), *(each.handle for each in code.tensor_maps)]
        sizes = [size for size in _launch_parameters(code, target).values() if size is not None]
        body.append(tirx.Evaluate(tirx.call_packed(name, *arguments, *code.size_parameters(), *sizes)))
    else:
        body += [tirx.Bind(memory.data, as_pointer(addresses[buffer])) for buffer, memory in code.memory.items()]
        body.append(code.body())
    return tirx.PrimFunc(parameters, sequence(body)).with_attr("global_symbol", "main")


def device_module(code: GpuCode, name: str, target: Target) -> Any:
    """Without a CUDA driver the module holds source only."""
    module = tvm.IRModule({name: device_function(code, name, target)})
    with compiling_cuda_with(lambda source: nvrtc.compile_cubin(source, target.arch)):
        return tvm.get_global_func("target.build.cuda")(module, _cuda_target(target))


def llvm_options(target: Target) -> dict[str, Any]:
    """For the host code. A CPU's name alone would not do: a virtual machine may mask features that the name implies."""
    host = {"kind": "llvm", "mtriple": target.triple} if target.triple else {"kind": "llvm"}
    return host if target.is_gpu else {**host, "mcpu": target.arch, "mattr": list(target.features)}


def host_module(code: Code, name: str, target: Target, symbol: str = "main") -> Any:
    llvm = tvm.target.Target(llvm_options(target))
    passes = tirx.transform
    function = host_function(code, name, target).with_attr("global_symbol", symbol)
    module = passes.BindTarget(llvm.with_host(llvm))(tvm.IRModule({"main": function}))
    for lower in (passes.MakePackedAPI(), passes.LowerTVMBuiltin(), passes.LowerIntrin()):
        module = lower(module)
    return tvm.get_global_func("target.build.llvm")(module, llvm)


def build_module(code: Code, name: str, target: Target) -> Any:
    module = host_module(code, name, target)
    if isinstance(code, GpuCode):
        module.import_module(device_module(code, name, target))
    return module


def export(module: Any, path: Path) -> None:
    module.export_library(str(path), fcompile=lambda output, objects: link(output, objects, "-lm"))
