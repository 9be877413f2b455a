"""An executable's body as a CUDA graph, for one set of weights."""

from __future__ import annotations

import threading
from collections.abc import Sequence
from typing import Any

import torch

from ..ir.steps import Call
from ..ir.view import Buffer, View
from . import torch_internals
from .capture import Branches, capture
from .executable import Executable
from .frame import Frame, flat


class ReplayMismatch(RuntimeError):
    pass


def _agree(a: torch.Tensor, b: torch.Tensor) -> bool:
    if not a.is_floating_point():
        return torch.equal(a, b)
    a, b = a.float(), b.float()  # library kernels that sum with atomics vary a little from run to run
    return torch.allclose(a, b, rtol=0.02, atol=0.02 * float(b.nan_to_num(0, 0, 0).abs().mean()), equal_nan=True)


class Replay:
    def __init__(self, executable: Executable, args: Sequence[Any]) -> None:
        self._executable, self._lock = executable, threading.Lock()
        graph, schedule, slot_of = executable.graph, executable.schedule, executable.slot_of
        body, tail = schedule.steps[schedule.body.start : schedule.body.stop], schedule.steps[schedule.body.stop :]
        read = {value for step in body for value in step.reads()}
        written = {value for step in body for value in step.writes()}
        early = {value for step in schedule.steps[: schedule.body.start] for value in step.writes()}
        variable = [value for value in graph.input_values() if value in read and not value.static]
        if not all(isinstance(value, Buffer) for value in variable):
            raise ReplayMismatch("it reads an input that is not a plain tensor")
        later = [operand for step in tail for operand in step.inputs()] + graph.outputs
        self._products = [executable.fetch(view) for view in later if isinstance(view, View) and view.buffer in written]
        outputs = set(graph.output_values())
        self._copied_out = [slot_of[value] for value in outputs & (written | early)]
        self._passed_on = [slot_of[value] for value in (written | early) - outputs if value in slot_of]
        self._fresh = [(slot, make) for slot, make in executable.allocators.items() if slot not in self._copied_out]
        self._own = executable.new_frame(args)
        self._staged = [
            (slot_of[value], executable.allocator(value)()) for value in variable if isinstance(value, Buffer)
        ]
        self._stream = torch.cuda.current_stream(executable.device)
        self._raw_stream = self._stream.cuda_stream
        self._graph = self._capture(args, any(isinstance(step, Call) for step in body))
        keep = {*self._copied_out, *self._passed_on}  # in particular not the weights, which belong to the model
        self._own.slots = [value if slot in keep else None for slot, value in enumerate(self._own.slots)]

    def _begin(self, args: Sequence[Any]) -> Frame:
        frame = Frame(self._executable.slots(args), self._own.arena)
        for slot in self._copied_out:
            frame.slots[slot] = self._own.slots[slot]
        self._executable.run("head", frame)
        for slot, staged in self._staged:
            try:
                staged.copy_(args[slot])
            except RuntimeError:  # an expanded tensor cannot be written element by element
                flat(staged).copy_(flat(args[slot]))
        return frame

    def _capture(self, args: Sequence[Any], calls_pytorch: bool) -> torch.cuda.CUDAGraph:
        """A kernel that escapes the capture runs once, on the poison, so the replay will not match a plain run."""
        executable, own = self._executable, self._own
        for slot, staged in self._staged:
            own.slots[slot] = staged
        self._begin(args)
        executable.run("body", own)
        expected = [fetch(own).clone() for fetch in self._products]
        outputs = [own.slots[slot] for slot in self._copied_out]
        for tensor in (own.arena, *(staged for _, staged in self._staged), *outputs):
            if tensor is not None:
                flat(tensor).view(torch.uint8).fill_(255)

        def work(branches: Branches) -> None:
            own.branches = branches
            executable.run("branched_body", own)

        own.kept.clear()
        graph = capture(work, executable.device, calls_pytorch=calls_pytorch)
        own.branches = None
        self._begin(args)
        graph.replay()
        if not all(_agree(fetch(own), want) for fetch, want in zip(self._products, expected, strict=True)):
            raise ReplayMismatch("its replay gave other results than a plain run")
        return graph

    def __call__(self, args: Sequence[Any]) -> list[Any]:
        executable, own = self._executable, self._own.slots
        with self._lock:
            if torch_internals.raw_stream(executable.device.index) != self._raw_stream:
                self._change_stream()
            frame = self._begin(args)
            self._graph.replay()
            slots = frame.slots
            for slot in self._copied_out:
                slots[slot] = _clone(own[slot])
            for slot in self._passed_on:
                slots[slot] = own[slot]
            for slot, allocate in self._fresh:
                slots[slot] = allocate()
            executable.run("tail", frame)
        return executable.results(frame)

    def _change_stream(self) -> None:
        """There is one arena, so calls take turns even on different streams."""
        stream = torch.cuda.current_stream(self._executable.device)
        stream.wait_stream(self._stream)
        for tensor in (self._own.arena, *self._own.slots, *(staged for _, staged in self._staged)):
            if isinstance(tensor, torch.Tensor):
                tensor.record_stream(stream)
        self._stream, self._raw_stream = stream, stream.cuda_stream


def _clone(tensor: torch.Tensor) -> torch.Tensor:
    copy = tensor.clone()
    return copy if copy.stride() == tensor.stride() else flat(tensor).clone().as_strided(tensor.shape, tensor.stride())
