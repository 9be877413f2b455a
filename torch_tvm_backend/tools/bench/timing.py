"""Clocks: the wall clock for whole calls, and the profiler for the kernels in them."""

import gc
import time
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import torch
from torch.autograd import DeviceType
from torch.profiler import ProfilerActivity, profile

_PROFILED_CALLS = 5
_KERNEL_NAME_LENGTH = 120


def synchronize(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.synchronize(device)


def time_once(call: Callable[[], object], device: torch.device, count: int = 1) -> tuple[float, float]:
    """Milliseconds per call until the device is done, and until the host is."""
    synchronize(device)
    start = time.perf_counter()
    for _ in range(count):
        call()
    enqueued = time.perf_counter()
    synchronize(device)
    return (time.perf_counter() - start) * 1e3 / count, (enqueued - start) * 1e3 / count


def time_calls(call: Callable[[], object], count: int, device: torch.device) -> tuple[float, float]:
    """The same in a steady state."""
    gc.disable()
    try:
        call()  # another contender ran last; this call takes back the caches and the thread pool
        return time_once(call, device, count)
    finally:
        gc.enable()


def profiled(call: Callable[[], object], count: int, device: torch.device) -> list[Any]:
    """The profiler's events in `count` calls: kernels and copies on a GPU, ops on the CPU."""
    on_gpu = device.type == "cuda"
    call()
    synchronize(device)
    with profile(activities=[ProfilerActivity.CUDA if on_gpu else ProfilerActivity.CPU], acc_events=True) as profiler:
        for _ in range(count):
            call()
        synchronize(device)
    events = profiler.events()
    return [e for e in events if e.device_type == DeviceType.CUDA and not e.is_user_annotation] if on_gpu else events


def time_kernels(call: Callable[[], object], device: torch.device) -> dict[str, float]:
    """Microseconds per call in each GPU kernel, or in each op on the CPU, the longest first."""
    totals: dict[str, float] = defaultdict(float)
    for event in profiled(call, _PROFILED_CALLS, device):
        us = event.time_range.elapsed_us() if device.type == "cuda" else event.self_cpu_time_total
        totals[event.name.removeprefix("void ")[:_KERNEL_NAME_LENGTH]] += us
    longest_first = sorted(totals.items(), key=lambda item: -item[1])
    return {name: round(total / _PROFILED_CALLS, 2) for name, total in longest_first if total > 0}
