"""What the programs for the ranges of one graph share: memory for their CUDA graphs, and a bound on those."""

from __future__ import annotations

import threading
import weakref
from typing import Any

import torch

from ..compat import torch_internals
from .capture import CaptureContext

_HEADROOM = 2**26  # bytes


def _with_headroom(nbytes: int) -> int:
    return nbytes + min(nbytes, max(_HEADROOM, nbytes >> 11 << 8))


class Workspace:
    """Calls take turns, even on different streams: hold `lock`, and call `follow` if the stream is not `raw_stream`.

    Its memory suits the largest call so far, since the top of a range may be many times that. Growing drops all graphs.
    """

    def __init__(self) -> None:
        self.lock, self.busy = threading.RLock(), False
        self.raw_stream: int | None = None
        self.memory: torch.Tensor | None = None  # the arena, and behind it the staged tensors
        self.graphs: weakref.WeakSet[Any] = weakref.WeakSet()  # each can `drop` itself
        self.clock = 0  # counts calls
        self._stream: Any = None
        self._bytes = self._pool_bytes = 0
        self._contexts: dict[int | None, CaptureContext] = {}

    def follow(self, device: torch.device) -> None:
        """The current stream takes over."""
        stream = torch.cuda.current_stream(device)
        if self._stream is not None:
            stream.wait_stream(self._stream)
        if self.memory is not None:
            self.memory.record_stream(stream)
        self._stream, self.raw_stream = stream, stream.cuda_stream

    def reserve(self, nbytes: int, pool_bytes: int, device: torch.device) -> None:
        """`pool_bytes` is for the results of library calls. Sizes are multiples of 256."""
        if nbytes <= self._bytes and pool_bytes <= self._pool_bytes:
            return
        for graph in list(self.graphs):
            graph.drop()
        if pool_bytes > self._pool_bytes:
            self._pool_bytes, self._contexts = _with_headroom(pool_bytes), {}
        if nbytes > self._bytes:
            self.memory, self._bytes = None, 0
            with torch.inference_mode(False):  # it serves calls in either mode
                self.memory = torch_internals.allocator((_with_headroom(nbytes),), (1,), torch.uint8, device)()
            self._bytes = len(self.memory)

    def context(self, device: torch.device) -> CaptureContext:
        if self.raw_stream not in self._contexts:
            context = CaptureContext(device.index)
            context.reserve(self._pool_bytes)
            self._contexts[self.raw_stream] = context
        return self._contexts[self.raw_stream]
