"""The memory that CUDA graphs work in. The programs for the ranges of one graph share it, and a bound on the graphs."""

from __future__ import annotations

import threading
import weakref
from typing import Any

import torch

from ..compat import torch_internals
from .capture import CaptureContext, context_for
from .executable import Executable

_HEADROOM = 2**26  # bytes


class Workspace:
    """Calls take turns, even on different streams: hold `lock`, and call `follow` if the stream is not `raw_stream`.

    Its memory suits the largest call so far, since the top of a range may be many times that. Growing drops the graphs
    that use the old memory, so one that `grows` takes more than it is asked for.
    """

    def __init__(self, *, grows: bool = True) -> None:
        self.lock, self.busy, self._grows = threading.RLock(), False, grows
        self.raw_stream: int | None = None
        self._arena: Any = None
        self.staging: Any = None  # for copies of the tensors whose addresses do not recur
        self.graphs: weakref.WeakSet[Any] = weakref.WeakSet()  # each can `drop` itself
        self.clock = 0  # counts calls
        self.call_bytes = 0  # the arena, operands and results of the largest call
        self._stream: Any = None
        self._arena_bytes = self._pool_bytes = 0
        self._contexts: dict[int | None, CaptureContext] = {}

    def follow(self, device: torch.device) -> None:
        """The current stream takes over."""
        stream = torch.cuda.current_stream(device)
        if self._stream is not None:
            stream.wait_stream(self._stream)
        for memory in (self._arena, self.staging):
            if memory is not None:
                memory.record_stream(stream)
        self._stream, self.raw_stream = stream, stream.cuda_stream

    def _with_headroom(self, nbytes: int) -> int:
        """A multiple of 256 stays one."""
        return nbytes + self._grows * min(nbytes, max(_HEADROOM, nbytes >> 11 << 8))

    def _allocate(self, nbytes: int, device: torch.device) -> torch.Tensor:
        with torch.inference_mode(False):  # it serves calls in either mode
            return torch_internals.allocator((self._with_headroom(nbytes),), (1,), torch.uint8, device)()

    def reserve(self, arena_bytes: int, pool_bytes: int, device: torch.device) -> None:
        """`pool_bytes` is for the results of library calls."""
        if arena_bytes <= self._arena_bytes and pool_bytes <= self._pool_bytes:
            return
        for graph in list(self.graphs):
            graph.drop()
        if pool_bytes > self._pool_bytes:
            self._pool_bytes, self._contexts = self._with_headroom(pool_bytes), {}
        if arena_bytes > self._arena_bytes:
            self._arena, self._arena_bytes = None, 0
            self._arena = self._allocate(arena_bytes, device)
            self._arena_bytes = len(self._arena)

    def arena_of(self, sized: Executable) -> torch.Tensor | None:
        self.reserve(sized.arena_bytes, 0, sized.device)
        return self._arena

    def reserve_staging(self, nbytes: int, device: torch.device) -> None:
        if self.staging is None or nbytes > len(self.staging):
            for graph in [each for each in self.graphs if each.is_staged]:
                graph.drop()
            self.staging = None
            self.staging = self._allocate(nbytes, device)

    def context(self, device: torch.device) -> CaptureContext:
        if not self._pool_bytes:
            return context_for(device.index)
        if self.raw_stream not in self._contexts:
            context = CaptureContext(device.index)
            context.reserve(self._pool_bytes)
            self._contexts[self.raw_stream] = context
        return self._contexts[self.raw_stream]
