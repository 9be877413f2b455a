"""The device and the toolchain, on which measurements depend."""

from __future__ import annotations

import functools
import os
import platform
from dataclasses import replace

import torch
import tvm

from .. import __version__
from ..ir.target import Target
from ..kernels.codegen import nvrtc
from .x86 import cpu_info

# By compute capability: a typical card's multiprocessors, and the bytes of shared memory for one block.
GPUS = {75: (36, 65536), 80: (108, 166912), 86: (46, 101376), 87: (16, 166912), 89: (58, 101376), 90: (132, 232448)}
GPUS |= {100: (148, 232448), 103: (148, 232448), 110: (20, 232448), 120: (70, 101376), 121: (48, 101376)}


def _host_features() -> tuple[str, ...]:
    """LLVM's feature flags. Missing features come last, so that no feature that implies one can bring it back."""
    present = tvm.get_global_func("tvm.codegen.llvm.GetHostCPUFeatures")()
    if "asimddp" in cpu_info("Features").split():  # Arm's dot products, which LLVM does not always report
        present = {**present, "dotprod": True}
    return tuple(sorted(f"{'+' if int(has) else '-'}{name}" for name, has in present.items()))


@functools.cache
def _cpu_target(threads: int) -> Target:
    arch = str(tvm.get_global_func("target.llvm_get_system_cpu")())
    vector_bytes = {"AVX512": 64, "AVX2": 32}.get(torch.backends.cpu.get_cpu_capability(), 16)
    name = f"{cpu_info('model name', arch)} ({arch}, {threads} threads)"
    return Target("cpu", name, arch, threads, vector_bytes=vector_bytes, features=_host_features())


def _held_to(target: Target, arch: str) -> Target:
    """Kernels are chosen as for the older architecture, and still built for the card that is there."""
    older = {f"sm_{capability}": capability for capability in GPUS if capability <= min(target.capability, 89)}
    if arch not in older:
        raise ValueError(f"TORCH_TVM_CUDA_ARCH is {arch!r}, but for {target.name} it must be one of {', '.join(older)}")
    if arch == target.arch:
        return target
    shared_memory = min(target.shared_memory, GPUS[older[arch]][1])
    return replace(target, name=f"{target.name} as {arch}", shared_memory=shared_memory, limit=older[arch])


def target_for(device: torch.device) -> Target:
    if device.type == "cpu":
        return _cpu_target(torch.get_num_threads())
    card = torch.cuda.get_device_properties(device)
    target = Target(
        "cuda",
        card.name,
        f"sm_{card.major}{card.minor}",
        card.multi_processor_count,
        card.shared_memory_per_block_optin,  # type: ignore[attr-defined]
    )
    return _held_to(target, arch) if (arch := os.environ.get("TORCH_TVM_CUDA_ARCH")) else target


@functools.cache
def host_platform() -> str:
    """What a built library needs of its host. A GPU kernel's library has host code too."""
    return " ".join((platform.machine(), *platform.libc_ver()))


@functools.cache
def versions(target: Target) -> str:
    common = f"torch-tvm {__version__}, tvm {tvm.__version__}, torch {torch.__version__}"
    return f"{common}, nvrtc {nvrtc.version()}, cudnn {torch.backends.cudnn.version()}" if target.is_gpu else common


def toolchain(target: Target) -> str:
    """Part of a record's key. x86-64 goes unnamed, as in the records of release 0.1.0."""
    machine = platform.machine()
    return versions(target) if machine == "x86_64" else f"{versions(target)}, {machine}"
