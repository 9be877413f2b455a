"""Recording work into a CUDA graph, on several streams."""

from __future__ import annotations

import ctypes
import functools
import gc
import threading
from collections.abc import Callable, Sequence
from typing import Any

import torch

from ..plan.relax_program import set_stream
from . import torch_internals

_START = -1  # in place of a step
_lock = threading.Lock()  # the streams below are shared


@functools.cache
def _stream(device: torch.device, number: int) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)


@functools.cache
def _driver() -> ctypes.CDLL:
    return ctypes.CDLL("libcuda.so.1")


class Recording:
    """A CUDA graph that draws no random numbers.

    It is launched through the driver: in a model's call, where little of it is in the CPU's caches, PyTorch's `replay`
    takes up to twice as long.
    """

    def __init__(self, graph: torch.cuda.CUDAGraph) -> None:
        self.graph, self._handle = graph, ctypes.c_void_p(graph.raw_cuda_graph_exec())
        self._launch = _driver().cuGraphLaunch

    def replay(self, current_stream: int) -> None:
        if self._launch(self._handle, ctypes.c_void_p(current_stream) if current_stream else None):
            self.graph.replay()  # which raises PyTorch's own error


class Branches:
    """The streams of one capture. Stream 0 is the one on which it began."""

    def __init__(self, device: torch.device) -> None:
        self._device, self._started = device, {0}
        self._events: dict[int, torch.cuda.Event] = {}

    def switch(self, number: int, waits: Sequence[int]) -> None:
        stream = _stream(self._device, number)
        if not self._events:  # no earlier, since the copies that align operands must precede every branch
            self.record(_START)
        if number not in self._started and not waits:
            stream.wait_event(self._events[_START])
        self._started.add(number)
        for step in waits:
            stream.wait_event(self._events[step])
        torch.cuda.set_stream(stream)
        set_stream(self._device.index, stream.cuda_stream)

    def record(self, step: int) -> None:
        self._events[step] = torch.cuda.current_stream(self._device).record_event()

    def join(self) -> None:
        first = _stream(self._device, 0)
        torch.cuda.set_stream(first)
        for number in self._started - {0}:
            first.wait_stream(_stream(self._device, number))
        self._started = {0}


def capture(
    work: Callable[[Branches], None], device: torch.device, *, calls_pytorch: bool, pool: Any = None
) -> torch.cuda.CUDAGraph:
    """Unlike `torch.cuda.graph`, this neither collects garbage nor empties the allocator's cache first."""
    graph, collecting = torch.cuda.CUDAGraph(), gc.isenabled()
    with _lock, torch.cuda.stream(_stream(device, 0)):
        gc.disable()  # freeing another graph is illegal during a capture
        try:
            if calls_pytorch:
                torch_internals.forget_cublas_workspaces()
            graph.capture_begin(pool, capture_error_mode="thread_local")
            try:
                branches = Branches(device)
                try:
                    work(branches)
                finally:
                    branches.join()
            finally:
                graph.capture_end()
        finally:
            if calls_pytorch:
                torch_internals.forget_cublas_workspaces()
            if collecting:
                gc.enable()
    return graph
