"""The least time that an op could take, from the device's measured rates of copying and multiplying."""

from __future__ import annotations

import functools
from collections.abc import Callable

import torch

from ...dispatch.shares import bytes_moved
from ...ir.steps import Call, Step
from ...ir.target import Feature
from ...ops.attention import Attention
from ...ops.attention_gradient import AttentionGradient
from ...ops.contraction import Contraction
from ...ops.float8_attention import Float8Attention
from ...ops.grouped_matmul import GroupedGradient, GroupedMatmul
from ...ops.weight_gradient import WeightGradient
from ...toolchain.machine import target_for
from ..bench.timing import time_calls

_COPY_BYTES = {"cpu": 2**26, "cuda": 2**28}  # well beyond the caches
_MATRIX_SIZES = (256, 512, 1024, 2048, 4096)
_LONG_ENOUGH_S = 0.002


def _rate(step: Contraction, device: torch.device) -> float:
    """Tensor cores run TF32 at half the 16-bit rate, and 8 bits at twice it. Measuring TF32 would flip a switch."""
    has_both = target_for(device).has(Feature.MMA_TF32)
    if has_both and (step.tf32 or step.is_quantized):
        return _flops_per_second(device, "float16") * (0.5 if step.tf32 else 2)
    return _flops_per_second(device, "float16" if step.is_quantized else step.x.dtype)


def roofline_us(step: Step, device: torch.device) -> float | None:
    if isinstance(step, Call):
        return None
    seconds = bytes_moved(step) / _bytes_per_second(device)
    products = [part for part in step.members if isinstance(part, Contraction)]
    seconds = max(seconds, sum(part.flops / _rate(part, device) for part in products))
    if isinstance(step, Attention):
        seconds = max(seconds, step.flops / _flops_per_second(device, step.out.dtype))
    if isinstance(step, AttentionGradient):
        seconds = max(seconds, step.flops / _flops_per_second(device, step.grad_out.dtype))
    if isinstance(step, Float8Attention):
        seconds = max(seconds, step.attention.flops / (2 * _flops_per_second(device, "float16")))
    if isinstance(step, WeightGradient | GroupedMatmul | GroupedGradient):
        seconds = max(seconds, step.flops / _flops_per_second(device, step.x.dtype))
    return seconds * 1e6


def _seconds(work: Callable[[], object], device: torch.device) -> float:
    return min(time_calls(work, 10 if device.type == "cuda" else 1, device)[0] for _ in range(3)) / 1e3


@functools.cache
def _bytes_per_second(device: torch.device) -> float:
    source = torch.ones(_COPY_BYTES[device.type] // 4, dtype=torch.float32, device=device)
    destination = torch.empty_like(source)
    return 2 * source.nbytes / _seconds(functools.partial(destination.copy_, source), device)


@functools.cache
def _flops_per_second(device: torch.device, dtype: str) -> float:
    # Where a CPU has no 16-bit arithmetic, our kernels convert to float32 and may beat the library.
    best = _flops_per_second(device, "float32") if device.type == "cpu" and dtype != "float32" else 0.0
    generator = torch.Generator(device)
    for size in _MATRIX_SIZES:
        matrix = torch.randn(size, size, dtype=getattr(torch, dtype), device=device, generator=generator)
        seconds = _seconds(functools.partial(torch.mm, matrix, matrix.T), device)
        best = max(best, 2 * size**3 / seconds)
        if seconds > _LONG_ENOUGH_S:
            break
    return best
