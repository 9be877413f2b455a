"""An executable's body as a CUDA graph, for one set of weights."""

from __future__ import annotations

import threading
from collections.abc import Callable, Sequence
from functools import partial
from operator import call
from typing import Any

import torch

from ..ir.steps import Call
from ..ir.view import Buffer, View
from .capture import Branches, Recording, capture
from .executable import Executable
from .frame import Frame, flat
from .pinned import Addresses, PinnedGraphs

Copier = Callable[[torch.Tensor, torch.Tensor], object]
_address = torch.Tensor.data_ptr


class ReplayMismatch(RuntimeError):
    pass


def _agree(a: torch.Tensor, b: torch.Tensor) -> bool:
    if not a.is_floating_point():
        return torch.equal(a, b)
    a, b = a.float(), b.float()  # library kernels that sum with atomics vary a little from run to run
    return torch.allclose(a, b, rtol=0.02, atol=0.02 * float(b.nan_to_num(0, 0, 0).abs().mean()), equal_nan=True)


def _copy_flat(destination: torch.Tensor, source: torch.Tensor) -> None:
    flat(destination).copy_(flat(source))


class Replay:
    """A graph's addresses are fixed, so the head and the tail are launched around it, and what the body touches of the
    caller's tensors is copied. A call on addresses that recur gets a pinned graph of all of that instead."""

    def __init__(
        self, executable: Executable, args: Sequence[Any], prepared: list[Any], refuse: Callable[[RuntimeError], None]
    ) -> None:
        self._executable, self._prepared, self._refuse = executable, prepared, refuse
        self._lock, given, args = threading.Lock(), len(args), [*args, *prepared]
        graph, schedule, slot_of = executable.graph, executable.schedule, executable.slot_of
        body, tail = schedule.steps[schedule.body.start : schedule.body.stop], schedule.steps[schedule.body.stop :]
        read = {value for step in body for value in step.reads()}
        written = {value for step in body for value in step.writes()}
        early = {value for step in schedule.steps[: schedule.body.start] for value in step.writes()}
        variable = [value for value in graph.input_values() if not value.static]
        if not all(isinstance(value, Buffer) for value in variable if value in read):
            raise ReplayMismatch("it reads an input that is not a plain tensor")
        outputs = set(graph.output_values())
        later = outputs.union(value for step in tail for value in step.reads())
        pieces = (view for step in body for view in step.outputs())  # the tail may write the rest of their buffers
        self._products = [executable.fetch(view) for view in pieces if isinstance(view, View) and view.buffer in later]
        copied = [value for value in outputs & (written | early) if isinstance(value, Buffer)]
        self._copied_out = [(slot_of[value], self._copier(value)) for value in copied]
        self._passed_on = [slot_of[value] for value in (written | early) - outputs if value in slot_of]
        allocators = executable.allocators | {slot_of[value]: executable.allocator(value) for value in copied}
        whole: list[Any] = [executable.slot_holding(output) for output in graph.outputs]
        self._returns_what_it_allocates = len(whole) == len(allocators) and set(whole) == allocators.keys()
        self._allocated: list[int] = whole if self._returns_what_it_allocates else list(allocators)
        self._allocators = [allocators[slot] for slot in self._allocated]
        self._own = executable.new_frame(args)
        self._staged = [
            (slot_of[value], executable.allocator(value)(), self._copier(value))
            for value in variable
            if value in read and isinstance(value, Buffer)
        ]
        self._stream = torch.cuda.current_stream(executable.device)
        self._raw_stream = self._stream.cuda_stream
        self._calls_pytorch = any(isinstance(step, Call) for step in body)
        self._body = self._capture(args) if body else None
        keep = {*dict(self._copied_out), *self._passed_on}  # in particular not the weights, which belong to the model
        self._own.slots = [value if slot in keep else None for slot, value in enumerate(self._own.slots)]
        self._moving = [slot_of[value] for value in variable if isinstance(value, Buffer)]
        self._returned_inputs = [slot_of[value] for value in outputs if slot_of[value] < given]
        self._returned_constants = {
            slot_of[value]: graph.constants[value] for value in outputs & graph.constants.keys()
        }
        self.pinned = None if any(isinstance(step, Call) for step in tail) else PinnedGraphs()

    def _copier(self, buffer: Buffer) -> Copier:
        """An expanded or overlapping tensor cannot be written element by element."""
        view = self._executable.stored[buffer]
        dense = isinstance(view, View) and view.covers_buffer and view.distinct == view.numel
        return torch.Tensor.copy_ if dense else _copy_flat

    def _begin(self, args: Sequence[Any]) -> Frame:
        frame = Frame(self._executable.slots(args), self._own.arena)
        for slot, _ in self._copied_out:
            frame.slots[slot] = self._own.slots[slot]
        self._executable.run("head", frame)
        for slot, staged, copy in self._staged:
            copy(staged, args[slot])
        return frame

    def _capture(self, args: Sequence[Any]) -> Recording:
        """A kernel that escapes the capture runs once, on the poison, so the replay will not match a plain run."""
        executable, own = self._executable, self._own
        for slot, staged, _ in self._staged:
            own.slots[slot] = staged
        self._begin(args)
        executable.run("body", own)
        expected = [fetch(own).clone() for fetch in self._products]
        outputs = [own.slots[slot] for slot, _ in self._copied_out]
        for tensor in (own.arena, *(staged for _, staged, _ in self._staged), *outputs):
            if tensor is not None:
                flat(tensor).view(torch.uint8).fill_(255)

        def work(branches: Branches) -> None:
            own.branches = branches
            executable.run("branched_body", own)

        own.kept.clear()
        body = Recording(capture(work, executable.device, calls_pytorch=self._calls_pytorch))
        own.branches = None
        self._begin(args)
        body.replay(self._raw_stream)
        if not all(_agree(fetch(own), want) for fetch, want in zip(self._products, expected, strict=True)):
            raise ReplayMismatch("its replay gave other results than a plain run")
        return body

    def _capture_whole(self, given: Frame) -> Recording:
        """The body has been checked, and the head and the tail are our own kernels, so this needs no second check."""
        executable, frame = self._executable, Frame(given.slots.copy(), given.arena)

        def work(branches: Branches) -> None:
            frame.branches = branches
            executable.run("head", frame)
            executable.run("branched_body", frame)
            branches.join()
            executable.run("tail", frame)
            for slot, copy in self._copied_out:
                if frame.slots[slot] is not given.slots[slot]:  # a library allocated it
                    copy(given.slots[slot], frame.slots[slot])

        # Calls take turns, so all of their graphs can share one pool.
        pool = self._body.graph.pool() if self._body else None
        return Recording(capture(work, executable.device, calls_pytorch=self._calls_pytorch, pool=pool))

    def _run_in_parts(self, args: Sequence[Any], frame: Frame) -> None:
        own, slots = self._own.slots, frame.slots
        self._begin(args)
        if self._body:
            self._body.replay(self._raw_stream)
        for slot, copy in self._copied_out:
            copy(slots[slot], own[slot])
        for slot in self._passed_on:
            slots[slot] = own[slot]
        self._executable.run("tail", frame)

    def _run_unpinned(self, args: Sequence[Any], fresh: list[torch.Tensor], key: Addresses) -> list[Any]:
        args, whole = [*args, *self._prepared], None
        frame = Frame(self._executable.slots(args), self._own.arena)
        for slot, tensor in zip(self._allocated, fresh, strict=True):
            frame.slots[slot] = tensor
        try:
            whole = self.pinned.sight(key, partial(self._capture_whole, frame)) if self.pinned else None
        except RuntimeError as error:
            self.pinned = None
            self._refuse(error)
        if whole is None:
            self._run_in_parts(args, frame)
        else:
            whole.replay(self._raw_stream)
        return self._executable.results(frame)

    def __call__(self, args: Sequence[Any], stream: int) -> list[Any]:
        """On a pinned graph this touches none of the weights, so its cost does not grow with the model."""
        fresh = list(map(call, self._allocators))
        key = tuple(map(_address, (*map(args.__getitem__, self._moving), *fresh)))
        with self._lock:
            if stream != self._raw_stream:
                self._change_stream()
            whole = self.pinned.graphs.get(key) if self.pinned else None
            if whole is None:
                return self._run_unpinned(args, fresh, key)
            whole.replay(stream)
        if self._returns_what_it_allocates:
            return fresh
        slots = dict(zip(self._allocated, fresh, strict=True)) | {slot: args[slot] for slot in self._returned_inputs}
        return self._executable.results(Frame(slots | self._returned_constants, None))

    def _change_stream(self) -> None:
        """There is one arena, so calls take turns even on different streams."""
        stream = torch.cuda.current_stream(self._executable.device)
        stream.wait_stream(self._stream)
        for tensor in (self._own.arena, *self._own.slots, *(staged for _, staged, _ in self._staged)):
            if isinstance(tensor, torch.Tensor):
                tensor.record_stream(stream)
        self._stream, self._raw_stream = stream, stream.cuda_stream
