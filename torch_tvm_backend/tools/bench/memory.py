"""GPU memory that one contender needs, in a process that holds several."""

import gc
from collections.abc import Callable

import torch

_DEFAULT_POOL = (0, 0)


class MemoryMeter:
    """Counts what PyTorch's allocator hands out from now on."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._measurable = device.type == "cuda" and torch.cuda.get_allocator_backend() == "native"
        self._held_before = self._held_ranges() if self._measurable else set()
        self._allocated_before = self._restart_peak() if self._measurable else 0

    def peak_since_start(self) -> int | None:
        """Valid until `peak_bytes` is called, or another meter starts."""
        return torch.cuda.max_memory_allocated(self._device) - self._allocated_before if self._measurable else None

    def peak_bytes(self, call: Callable[[], object]) -> int | None:
        """What has been kept since the meter started, plus the most that `call` takes on top of that."""
        if not self._measurable:
            return None
        kept = sum(size for _, size in self._held_ranges() - self._held_before)
        at_rest = self._restart_peak()
        call()
        torch.cuda.synchronize(self._device)
        return kept + torch.cuda.max_memory_allocated(self._device) - at_rest

    def _restart_peak(self) -> int:
        torch.cuda.reset_peak_memory_stats(self._device)
        return torch.cuda.memory_allocated(self._device)

    def _held_ranges(self) -> set[tuple[int, int]]:
        """Addresses and sizes, not a total: a contender may free what another left, such as cuBLAS's workspace."""
        release_unused_memory(self._device)
        ranges = set()
        for segment in torch.cuda.memory_snapshot():
            if segment["device"] != self._device.index:
                continue
            address = segment["address"]
            if tuple(segment["segment_pool_id"]) != _DEFAULT_POOL:
                # A CUDA graph's pool looks free between replays, but nothing else can use it.
                ranges.add((address, segment["total_size"]))
                continue
            for block in segment["blocks"]:
                if block["state"] == "active_allocated":
                    ranges.add((address, block["size"]))
                address += block["size"]
        return ranges


def release_unused_memory(device: torch.device) -> None:
    if device.type == "cuda":
        gc.collect()
        torch.cuda.synchronize(device)
        torch.cuda.empty_cache()
