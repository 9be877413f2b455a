"""CUDA graphs, made so that the rest of the process does not notice.

One of our own kernels alone is built node by node. Calls into PyTorch need a stream capture.
`torch.cuda.CUDAGraph` takes its stream from a pool that other threads are dealt too, puts the random generator in a
mode in which their draws raise, and leaves it so after a failure. So captures go through the driver, on streams that
are ours alone.
"""

from __future__ import annotations

import contextlib
import functools
import threading
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch
from cuda.bindings import driver

from .. import launcher
from ..compat import torch_internals
from ..compat.tvm_internals import set_stream

_lock = threading.RLock()  # the streams below are shared


def checked(result: tuple[Any, ...]) -> Any:
    """The value that a driver call returns after its status."""
    if result[0]:
        raise RuntimeError(f"CUDA error: {result[0].name}")
    return result[-1]


@functools.cache
def _private_stream(device: int, purpose: object) -> int:
    return int(checked(driver.cuStreamCreate(driver.CUstream_flags.CU_STREAM_NON_BLOCKING)))


@functools.cache
def _workspace_pool(device: int) -> torch_internals.PrivatePool:
    return torch_internals.PrivatePool(device)


def ignore_other_captures() -> None:
    """For the current thread. By default its allocations and waits would invalidate a capture in any other."""
    checked(driver.cuThreadExchangeStreamCaptureMode(driver.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED))


class CaptureContext:
    """Where work is captured: a stream, and a private memory pool for what PyTorch allocates meanwhile.

    Graphs of one context share that memory, and all contexts made under the same stream share a cuBLAS workspace.
    That is safe because their graphs are all launched on that stream, one after the other.
    """

    def __init__(self, device: int) -> None:
        self.device, self.stream = device, _private_stream(device, ("capture", torch_internals.raw_stream(device)))
        self._pool = torch_internals.PrivatePool(device)

    @contextlib.contextmanager
    def entered(self, *, allocates: bool) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            stack.enter_context(torch.cuda.stream(torch.cuda.ExternalStream(self.stream, self.device)))
            if allocates:
                # Anyone may clear cuBLAS's workspaces. Made in a pool of their own, they then go to no other tensor.
                with _workspace_pool(self.device).serving_current_stream():
                    operand = torch.empty(16, 16, dtype=torch.float16, device=self.device)
                    torch.addmm(operand[0], operand @ operand, operand)
                stack.enter_context(self._pool.serving_current_stream())
            yield

    def reserve(self, nbytes: int) -> None:
        """One block for later allocations to split. Otherwise captures at ever larger sizes would each add blocks."""
        if nbytes and torch_internals.allocator_serves_captures():
            with _lock, self.entered(allocates=True):
                torch_internals.allocator((nbytes,), (1,), torch.uint8, torch.device("cuda", self.device))()


_contexts: weakref.WeakValueDictionary[tuple[int, int], CaptureContext] = weakref.WeakValueDictionary()


def context_for(device: int) -> CaptureContext:
    """The context of all graphs that are launched on the current stream. Its memory is given back with the last."""
    stream = torch_internals.raw_stream(device)
    with _lock:
        context = _contexts[device, stream] = _contexts.get((device, stream)) or CaptureContext(device)
        return context


class Branches:
    """The streams of one capture. Stream 0 is the one on which it began, and takes all calls into PyTorch."""

    def __init__(self, device: int, first: int) -> None:
        self._device, self._first, self._current = device, first, first
        self._started: set[int] = set()
        self._events: dict[object, Any] = {}

    def fork(self) -> None:
        """Branches begin after what has been captured so far."""
        self.mark("fork")

    def switch(self, number: int) -> None:
        self._current = _private_stream(self._device, number) if number else self._first
        set_stream(self._device, self._current)
        if number and self._current not in self._started:
            self._started.add(self._current)
            self.wait_for("fork")

    def mark(self, name: object) -> None:
        if name not in self._events:
            self._events[name] = checked(driver.cuEventCreate(driver.CUevent_flags.CU_EVENT_DISABLE_TIMING))
        checked(driver.cuEventRecord(self._events[name], self._current))

    def wait_for(self, name: object) -> None:
        checked(driver.cuStreamWaitEvent(self._current, self._events[name], 0))

    def join(self) -> None:
        while self._started:
            self._current = self._started.pop()
            self.mark("join")
            self._current = self._first
            self.wait_for("join")
        self._current = self._first

    def close(self) -> None:
        for event in self._events.values():
            driver.cuEventDestroy(event)


class CudaGraph:
    """An instantiated graph, the stream on which it is launched, and the context whose memory it uses."""

    def __init__(self, executable: Any, stream: int, context: CaptureContext | None = None) -> None:
        self._executable, self._stream, self._context = executable, driver.CUstream(stream), context
        weakref.finalize(self, driver.cuGraphExecDestroy, self._executable).atexit = False

    def launch(self) -> None:
        if (result := driver.cuGraphLaunch(self._executable, self._stream))[0]:
            checked(result)


def copy_memory(destination: int, source: int, nbytes: int, stream: int) -> None:
    if nbytes and (result := driver.cuMemcpyDtoDAsync(destination, source, nbytes, stream))[0]:
        checked(result)


def build(work: Callable[[Any], object], device: int, instructions: int) -> CudaGraph:
    """A graph of `work`, for the current stream, which must only launch kernels that the launcher has adopted."""
    return CudaGraph(driver.CUgraphExec(launcher.build_graph(work, instructions)), torch_internals.raw_stream(device))


def capture(work: Callable[[Branches], object], context: CaptureContext, *, allocates: bool) -> CudaGraph:
    """A graph of `work`, for the current stream. Nothing runs. Only if it `allocates` may it call PyTorch."""
    stream = torch_internals.raw_stream(context.device)
    branches = Branches(context.device, context.stream)
    with _lock, context.entered(allocates=allocates), contextlib.closing(branches):
        checked(driver.cuStreamBeginCapture(context.stream, driver.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED))
        try:
            work(branches)
        except BaseException:
            status, graph = driver.cuStreamEndCapture(context.stream)
            if not status:
                driver.cuGraphDestroy(graph)
            torch_internals.forget_last_cuda_error()
            raise
        graph = checked(driver.cuStreamEndCapture(context.stream))
    try:
        return CudaGraph(checked(driver.cuGraphInstantiate(graph, 0)), stream, context)
    finally:
        driver.cuGraphDestroy(graph)
