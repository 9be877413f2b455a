"""The device and the toolchain, on which measurements depend."""

from __future__ import annotations

import contextlib
import functools
from pathlib import Path

import torch
import tvm

from .. import __version__
from ..ir.target import Target
from ..kernels.codegen import nvrtc


def _processor_name(default: str) -> str:
    with contextlib.suppress(OSError):
        for line in Path("/proc/cpuinfo").read_text().splitlines():
            if line.startswith("model name"):
                return line.partition(":")[2].strip()
    return default


@functools.cache
def _cpu_target(threads: int) -> Target:
    arch = str(tvm.get_global_func("target.llvm_get_system_cpu")())
    vector_bytes = {"AVX512": 64, "AVX2": 32}.get(torch.backends.cpu.get_cpu_capability(), 16)
    return Target(
        "cpu", f"{_processor_name(arch)} ({arch}, {threads} threads)", arch, threads, vector_bytes=vector_bytes
    )


def target_for(device: torch.device) -> Target:
    if device.type == "cpu":
        return _cpu_target(torch.get_num_threads())
    card = torch.cuda.get_device_properties(device)
    return Target(
        "cuda",
        card.name,
        f"sm_{card.major}{card.minor}",
        card.multi_processor_count,
        card.shared_memory_per_block_optin,  # type: ignore[attr-defined]
    )


@functools.cache
def toolchain(target: Target) -> str:
    common = f"torch-tvm {__version__}, tvm {tvm.__version__}, torch {torch.__version__}"
    return f"{common}, nvrtc {nvrtc.version()}, cudnn {torch.backends.cudnn.version()}" if target.is_gpu else common
