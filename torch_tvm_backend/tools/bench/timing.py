"""Clocks: the wall clock for whole calls, and the profiler for the kernels in them."""

import gc
import time
from collections import defaultdict
from collections.abc import Callable

import torch
from torch.autograd import DeviceType
from torch.profiler import ProfilerActivity, profile

_PROFILED_CALLS = 5
_KERNEL_NAME_LENGTH = 120


def synchronize(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.synchronize(device)


def time_calls(call: Callable[[], object], count: int, device: torch.device) -> tuple[float, float]:
    """Milliseconds per call until the device is done, and until the host is."""
    gc.disable()
    try:
        # Another contender ran last; this call takes back the caches and the thread pool.
        call()
        synchronize(device)
        start = time.perf_counter()
        for _ in range(count):
            call()
        enqueued = time.perf_counter()
        synchronize(device)
        done = time.perf_counter()
    finally:
        gc.enable()
    return (done - start) * 1e3 / count, (enqueued - start) * 1e3 / count


def time_kernels(call: Callable[[], object], device: torch.device) -> dict[str, float]:
    """Microseconds per call in each GPU kernel, or in each op on the CPU, the longest first."""
    on_gpu = device.type == "cuda"
    call()
    synchronize(device)
    with profile(activities=[ProfilerActivity.CUDA if on_gpu else ProfilerActivity.CPU], acc_events=True) as profiler:
        for _ in range(_PROFILED_CALLS):
            call()
        synchronize(device)
    totals: dict[str, float] = defaultdict(float)
    for event in profiler.events():
        name = event.name.removeprefix("void ")[:_KERNEL_NAME_LENGTH]
        if not on_gpu:
            totals[name] += event.self_cpu_time_total
        elif event.device_type == DeviceType.CUDA and not event.is_user_annotation:
            totals[name] += event.time_range.elapsed_us()
    longest_first = sorted(totals.items(), key=lambda item: -item[1])
    return {name: round(total / _PROFILED_CALLS, 2) for name, total in longest_first if total > 0}
