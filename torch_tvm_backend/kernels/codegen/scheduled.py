"""Builds a function that TVM scheduled, with the calling convention of our own kernels."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import tvm
from tvm import s_tir, tirx
from tvm.tirx.build import split_host_device_mods, tir_to_runtime

from ...compat.tvm_internals import compiling_cuda_with
from ...errors import ToolchainError
from ...ir.steps import Step
from ...ir.target import Target
from ...ir.view import View
from . import nvrtc
from .code import address_parameters, pointer
from .compile import llvm_options

_REINTERPRET = re.compile(r"\*\((int|uint|float) \*\)\(&\(")  # TVM takes the operand's address, even of a constant


@dataclass(frozen=True)
class Scheduled:
    op: Step
    function: Any
    views: Sequence[View]  # one for each parameter


def tvm_target(target: Target) -> Any:
    if not target.is_gpu:
        return tvm.target.Target({**llvm_options(target), "num-cores": max(target.cores, 1)})
    limits = {"max_threads_per_block": 1024, "max_shared_memory_per_block": 48 * 1024, "thread_warp_size": 32}
    return tvm.target.Target({"kind": "cuda", "arch": target.arch, **limits}, host=llvm_options(target))


def cuda_source(generated: str) -> str:
    """With our small prelude in place of the CUDA toolkit's headers, which a pip install lacks."""
    prelude = Path(__file__).with_name("scheduled.cuh").read_text()
    start = 'extern "C" __global__ void start_of_kernel_text();'
    text = _REINTERPRET.sub(r"bits_as<\1>((", nvrtc.kernel_text(generated))
    return f"{start}\nnamespace scheduled {{\n{prelude}\n{text}\n}}\n"


def has_global_temporary(function: Any) -> bool:
    """On a GPU, TVM would put a small one on the host's stack, and allocating a large one would break a CUDA graph."""
    return any(buffer.scope() == "global" for buffer in function.body.block.alloc_buffers)


def _without_blocks(function: Any) -> Any:
    """These passes tell a parameter from a temporary, so they must run while the parameters are still buffers."""
    passes = s_tir.transform
    return tvm.ir.transform.Sequential(
        [
            passes.CanonicalizeLoop(),
            passes.LowerCrossThreadReduction(),
            passes.LowerInitBlock(),
            passes.PlanAndUpdateBufferAllocationLocation(),
            passes.ConvertBlocksToOpaque(),
            passes.LiftThreadBinding(),
            passes.ManifestSharedMemoryLocalStage(),
            passes.CompactBufferAllocation(),
            passes.LowerAutoCopy(),
            passes.UnifyThreadBinding(),
            passes.LowerMatchBuffer(),
            passes.StmtSimplify(),
            passes.InjectSoftwarePipeline(),
            passes.LowerOpaqueBlock(),
        ]
    )(tvm.IRModule({"main": function}))["main"]


def _taking_addresses(code: Scheduled) -> Any:
    function, pairs, body = _without_blocks(code.function), address_parameters(code.op), []
    for array, view in zip(function.params, code.views, strict=True):
        base, offset = pairs[view.buffer]
        data = tirx.Var(f"{array.name}_data", pointer(view.dtype))
        address = tirx.Cast("uint64", base + offset + view.offset * view.itemsize)
        body += [tirx.Bind(data, tirx.reinterpret(pointer(view.dtype), address)), tirx.DeclBuffer(array, data=data)]
    parameters = [variable for pair in pairs.values() for variable in pair]
    return tirx.PrimFunc(parameters, tirx.SeqStmt([*body, function.body]), attrs=function.attrs)


def _on_the_cpu(module: Any) -> Any:
    """Temporaries need to know their device."""
    body = module["main"].body
    for key, value in (("device_type", 1), ("device_id", 0)):
        body = tirx.AttrStmt("default", key, tirx.const(value, "int32"), body)
    return tvm.IRModule({"main": module["main"].with_body(body)})


def build_scheduled(code: Scheduled, name: str, target: Target, symbol: str = "main") -> Any:
    if target.is_gpu and has_global_temporary(code.function):
        raise ToolchainError("a searched schedule for a GPU cannot keep a temporary in global memory")
    where = tvm_target(target)
    host = where.host or where
    lower, finish_host, finish_device = tirx.get_tir_pipeline("s_tir")
    # That pass lets float32 sums reuse float16 shared memory, which TVM's tensor-core calls then reject.
    context = tvm.transform.PassContext(config={"tirx.disable_storage_rewrite": code.views[0].dtype == "float16"})
    compiler = compiling_cuda_with(lambda generated: nvrtc.compile_cubin(cuda_source(generated), target.arch))
    try:
        with where, context, compiler:
            named = _taking_addresses(code).with_attr("global_symbol", name)  # the device's kernel takes it up
            module = tirx.transform.BindTarget(where.with_host(host))(tvm.IRModule({"main": named}))
            on_host, on_devices = split_host_device_mods(lower(module))
            on_host = tvm.IRModule({"main": on_host["main"].with_attr("global_symbol", f"__tvm_ffi_{symbol}")})
            on_host = finish_host()(on_host if target.is_gpu else _on_the_cpu(on_host))
            return tir_to_runtime(on_host, {kind: finish_device()(each) for kind, each in on_devices.items()}, host)
    except Exception as error:
        raise ToolchainError(f"TVM could not build a searched schedule: {error}") from error
