"""A stand-in for CUDA's streams, captures and caching allocator, on which the real runtime runs plans on the CPU.

Work on a stream that is being captured is recorded and not run, and a graph knows addresses only. So a graph that is
replayed for other tensors than it was captured on gives a wrong result, as it would on a GPU.
"""

import contextlib
import ctypes
import itertools
import weakref
from collections import defaultdict
from dataclasses import dataclass, field
from unittest import mock

import torch
from cuda.bindings import driver
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

from torch_tvm_backend.compat import torch_internals
from torch_tvm_backend.ir.view import extent
from torch_tvm_backend.runtime import capture

_SUCCESS = driver.CUresult.CUDA_SUCCESS
_INVALIDATED = driver.CUresult.CUDA_ERROR_STREAM_CAPTURE_INVALIDATED
_CAPTURE_STREAM = 1000  # the private stream on which the runtime captures
_foreach_copy = torch._foreach_copy_


def at_address(address, count, dtype=torch.float32):
    """A tensor that does not keep its memory."""
    return torch.frombuffer((ctypes.c_char * (count * dtype.itemsize)).from_address(address), dtype=dtype)


class Allocator:
    """Like PyTorch's, it hands out a free block of the right size before it makes one. Free blocks hold NaN."""

    def __init__(self):
        self._free, self._blocks = defaultdict(list), {}

    def empty(self, shape, strides, dtype):
        size = extent(shape, strides) * dtype.itemsize
        if not self._free[size]:
            block = torch.frombuffer(bytearray(size), dtype=torch.uint8)
            self._blocks[block.data_ptr()] = block
            self._release(block.data_ptr(), size)
        address = min(self._free[size])
        self._free[size].remove(address)
        memory = (ctypes.c_char * size).from_address(address)
        weakref.finalize(memory, self._release, address, size).atexit = False
        return torch.frombuffer(memory, dtype=dtype).as_strided(shape, strides)

    @property
    def in_use(self):
        """Bytes."""
        return sum(map(len, self._blocks.values())) - sum(size * len(free) for size, free in self._free.items())

    def _release(self, address, size):
        ctypes.memset(address, 0xFF, size)
        self._free[size].append(address)

    def unowned(self, tensor):
        """The same memory, which may be handed out again. What a capture itself allocates stays with its graph."""
        block = self._blocks.get(tensor.untyped_storage().data_ptr())
        if block is None:
            return tensor
        return block.view(tensor.dtype).as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())


@dataclass
class Stream:
    cuda_stream: int
    awaited: list = field(default_factory=list)

    def wait_stream(self, other):
        self.awaited.append(other)

    def synchronize(self):
        pass


class Capture(TorchDispatchMode):
    """Records kernels, and PyTorch's own ops, on one stream."""

    def __init__(self, gpu, stream, status):
        super().__init__()
        self._gpu, self.stream, self.status, self.nodes = gpu, stream, status, []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if op.is_view or self._gpu.stream.cuda_stream != self.stream:
            return op(*args, **kwargs)
        if op is torch.ops.aten._local_scalar_dense.default:
            self.status = _INVALIDATED
            raise RuntimeError("CUDA error: operation not permitted when stream is capturing")
        operands = tree_map_only(torch.Tensor, self._gpu.allocator.unowned, args)
        if op._schema.is_mutable:
            self.nodes.append(lambda: op(*operands, **kwargs))
            return args[0]
        result = op(*args, **kwargs).fill_(torch.nan)
        self.nodes.append(lambda: result.copy_(op(*operands, **kwargs)))
        return result


class FakeGpu:
    """It is also the driver. `events` has a "launch", "capture", "replay" or "copy" for each that the host issues."""

    CUstream, CUstreamCaptureMode = int, driver.CUstreamCaptureMode

    def __init__(self, monkeypatch):
        self.allocator, self.stream, self.capture = Allocator(), Stream(0), None
        self.events, self.copied = [], set()  # the latter has the addresses of both sides
        self.graphs, self.last_replayed = {}, None
        self.capture_failures = []  # the statuses with which the next captures end
        self._handles = itertools.count(1)
        self._install(monkeypatch)

    def _install(self, monkeypatch):
        replacements = {
            capture: {
                "driver": self,
                "_private_stream": lambda device, purpose: _CAPTURE_STREAM,
                "_contexts": weakref.WeakValueDictionary(),
            },
            capture.CaptureContext: {"entered": lambda context, allocates: self.on(Stream(context.stream))},
            capture.Branches: {"mark": lambda branches, name: None},  # plans here have one stream
            torch_internals: {
                "allocator": lambda *layout: lambda: self.allocator.empty(*layout[:3]),
                "allocator_serves_captures": lambda: True,
                "current_device": lambda: 0,
                "forget_last_cuda_error": lambda: None,
                "is_capturing": lambda stream: self.capture is not None and self.capture.stream == stream,
                "PrivatePool": mock.Mock(),
                "raw_stream": lambda device: self.stream.cuda_stream,
            },
            torch.cuda: {"current_stream": lambda device=None: self.stream, "default_stream": lambda: Stream(0)},
            torch.Tensor: {"is_cuda": True, "record_stream": lambda tensor, stream: None},
            torch: {"_foreach_copy_": self._copy},
        }
        for owner, attributes in replacements.items():
            for name, value in attributes.items():
                monkeypatch.setattr(owner, name, value)

    @contextlib.contextmanager
    def on(self, stream):
        previous, self.stream = self.stream, stream
        try:
            yield
        finally:
            self.stream = previous

    def issued(self):
        """The events since the last time, with launches in a row counted as one."""
        runs = [" ".join([name] if name == "launch" else run) for name, run in itertools.groupby(self.events)]
        self.events.clear()
        return " ".join(runs)

    def launch(self, work):
        if self.capture and self.capture.stream == self.stream.cuda_stream:
            self.capture.nodes.append(work)
        else:
            self.events.append("launch")
            work()

    def _copy(self, destinations, sources):
        self.events.append("copy")
        self.copied.update(tensor.data_ptr() for tensor in (*destinations, *sources))
        _foreach_copy(destinations, sources)

    def cuMemcpyDtoDAsync(self, destination, source, nbytes, stream):
        assert stream == self.stream.cuda_stream and self.capture is None
        self.events.append("copy")
        self.copied.update((destination, source))
        ctypes.memmove(destination, source, nbytes)
        return (_SUCCESS,)

    def cuStreamBeginCapture(self, stream, mode):
        assert self.capture is None
        self.events.append("capture")
        self.capture = Capture(self, stream, self.capture_failures.pop(0) if self.capture_failures else _SUCCESS)
        self.capture.__enter__()
        return (_SUCCESS,)

    def cuStreamEndCapture(self, stream):
        ended, self.capture = self.capture, None
        ended.__exit__(None, None, None)
        return ended.status, ended.nodes

    def cuGraphInstantiate(self, nodes, flags):
        self.graphs[handle := next(self._handles)] = list(nodes)
        return _SUCCESS, handle

    def cuGraphDestroy(self, nodes):
        nodes.clear()

    def cuGraphExecDestroy(self, handle):
        del self.graphs[handle]

    def cuGraphLaunch(self, handle, stream):
        assert stream == self.stream.cuda_stream, "a graph was launched on another stream than the caller's"
        self.events.append("replay")
        self.last_replayed = handle
        for node in self.graphs[handle]:
            node()
        return (_SUCCESS,)
