"""The CUDA graphs of one section of a plan.

A graph's addresses are fixed, but PyTorch's allocator hands a steady loop the same few blocks again and again. So a
section has a graph for each set of addresses that recurs, which copies nothing and costs the host a single launch.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Collection, Sequence
from typing import NamedTuple

import torch

from ..compat import torch_internals
from ..ir.view import Role
from ..plan.plan import Whole
from .capture import Branches, CaptureContext, CudaGraph, capture, context_for
from .executable import Executable
from .frame import Frame, flat, is_aligned

_CAPTURED_AT_ONCE = 2  # graphs; later addresses have to recur
_MAX_GRAPHS = 16
_USES_TO_CAPTURE, _USES_TO_EVICT = 2, 1000  # a capture takes milliseconds, so replacing graphs must stay rare
_MAX_COUNTED = 256
_ATTEMPTS = 3  # a capture fails when another thread synchronizes the device, or a library first meets this thread
_MAX_STAGED_BYTES = 2**28
# Beyond that, only tensors of the allocator's small pool are staged. Keeping each step's loss shifts them all.
_SMALL_BYTES = 2**20
_STAGING_LAUNCHES, _BYTES_PER_LAUNCH = 5, 2**21  # what staging's copies cost, in launches by the host

_address = torch.Tensor.data_ptr

Key = tuple[int, ...]  # the stream, then the address of each tensor that moves, of each fresh one, and of a fresh arena


def are_alike(a: torch.Tensor, b: torch.Tensor) -> bool:
    """A tensor that only PyTorch handles need not have the strides that its fake announced."""
    return a.stride() == b.stride() or (a.is_contiguous() and b.is_contiguous())


def copy_all(destinations: list[torch.Tensor], sources: list[torch.Tensor]) -> None:
    """Between tensors of equal strides, which may repeat or overlap elements."""
    into, out_of = ([t if t.is_contiguous() else flat(t) for t in tensors] for tensors in (destinations, sources))
    for dtype in {tensor.dtype for tensor in into}:  # mixed dtypes would take a launch for each tensor
        torch._foreach_copy_([t for t in into if t.dtype is dtype], [t for t in out_of if t.dtype is dtype])


class Staging(NamedTuple):
    """The slots that a staged call copies through tensors of our own."""

    slots: dict[int, int]  # with their bytes
    copied_in: list[int]
    copied_out: list[int]
    copied_bytes: int  # 0 if a plain launch costs less


class SectionCapture:
    """`static` are the slots whose addresses the caller guards. `refuse` is told why capturing was given up."""

    def __init__(
        self, executable: Executable, number: int, static: Collection[int], refuse: Callable[[RuntimeError], None]
    ) -> None:
        self.number, self._refuse, self._failures = number, refuse, 0
        section = self._section = executable.sections[number]
        slots, outputs = executable.plan.slots, executable.plan.outputs
        self.moving = [slot for slot in section.given if slot not in static]
        fresh, returned = [*section.allocated, *section.returned], [o.slot for o in outputs if isinstance(o, Whole)]
        self.makes_the_outputs = len(returned) == len(outputs) and sorted(returned) == sorted(fresh)
        self.fresh = returned if self.makes_the_outputs else fresh
        self.places = {slot: n for n, slot in enumerate((*self.moving, *self.fresh))}
        self._copyable = [slot for slot in self.moving if slots[slot].role is not Role.STATE]
        self._written = [*filter(set(section.rewritten).__contains__, self._copyable), *self.fresh]

    @property
    def has_given_up(self) -> bool:
        return self._failures >= _ATTEMPTS

    def staging_within(self, limit: int, nbytes: Callable[[int], int]) -> Staging:
        sizes = {slot: nbytes(slot) for slot in (*self._copyable, *self.fresh)}
        if sum(map(sizes.__getitem__, (*self._copyable, *self._written))) > limit:
            sizes = {slot: size for slot, size in sizes.items() if size <= _SMALL_BYTES}
        into, out_of = ([slot for slot in slots if slot in sizes] for slots in (self._copyable, self._written))
        copied = sum(map(sizes.__getitem__, (*into, *out_of)))
        saves_launches = len(self._section.numbers) > _STAGING_LAUNCHES + copied // _BYTES_PER_LAUNCH
        return Staging(sizes, into, out_of, copied if copied <= limit and saves_launches else 0)

    def record(
        self, executable: Executable, frame: Frame, context: Callable[[torch.device], CaptureContext]
    ) -> CudaGraph | None:
        """The frame is used up."""
        allocates = self._section.calls_pytorch or not all(is_aligned(frame.slots[n]) for n in self._section.given)
        if allocates and not torch_internals.allocator_serves_captures():
            return None

        def work(branches: Branches) -> None:
            frame.branches, frame.in_place = branches, True
            executable.run(self.number, frame)

        try:
            graph = capture(work, context(executable.device), allocates=allocates)
        except RuntimeError as error:
            self._failures = _ATTEMPTS if torch_internals.is_out_of_memory(error) else self._failures + 1
            if self.has_given_up:
                self._refuse(error)
            return None
        self._failures = 0
        return graph


class SectionGraphs(SectionCapture):
    """At fixed sizes."""

    def __init__(
        self,
        executable: Executable,
        number: int,
        static: Collection[int],
        refuse: Callable[[RuntimeError], None],
        *,
        keeps_arena: bool,
    ) -> None:
        super().__init__(executable, number, static, refuse)
        self._executable, self._arena_moves = executable, not keeps_arena
        self.allocators = [executable.allocator(slot) for slot in self.fresh]
        self.graphs: dict[Key, CudaGraph] = {}
        self._counts: Counter[Key] = Counter()
        staging = self.staging_within(_MAX_STAGED_BYTES, executable.nbytes)
        self._staged, self._staged_in, self._staged_out, self.staged_bytes = staging
        self.staging: dict[int, torch.Tensor] = {}

    @property
    def is_full(self) -> bool:
        return len(self.graphs) >= _MAX_GRAPHS

    def run(self, frame: Frame, fresh: Sequence[torch.Tensor], stream: int) -> None:
        frame.fill(self.fresh, fresh)
        if graph := self._graph(frame, stream):
            graph.launch()
        elif not (self.staged_bytes and self._failures < _ATTEMPTS and self._run_staged(frame, stream)):
            self._executable.run(self.number, frame)

    def _graph(self, frame: Frame, stream: int) -> CudaGraph | None:
        """The graph for the frame's addresses. Addresses without one are counted, and captured once they recur."""
        key = (stream, *map(_address, map(frame.slots.__getitem__, (*self.moving, *self.fresh))))
        if self._arena_moves and frame.arena is not None:
            key = (*key, frame.arena.data_ptr())
        if key in self.graphs or self._failures >= _ATTEMPTS or not self._is_due(key):
            return self.graphs.get(key)
        recording = Frame(frame.slots.copy(), frame.arena)
        graph = self.record(self._executable, recording, lambda device: context_for(device.index))
        if graph is None:
            return None
        if self.is_full:
            del self.graphs[next(iter(self.graphs))]
        self.graphs[key] = graph
        del self._counts[key]
        return graph

    def _is_due(self, key: Key) -> bool:
        if len(self._counts) >= _MAX_COUNTED:
            self._counts = Counter(dict(self._counts.most_common(_MAX_GRAPHS)))
        self._counts[key] += 1
        needed = _USES_TO_EVICT if self.is_full else _USES_TO_CAPTURE
        return len(self.graphs) < _CAPTURED_AT_ONCE or self._counts[key] >= needed

    def _run_staged(self, frame: Frame, stream: int) -> bool:
        """For addresses that do not recur: a graph on tensors of our own, with copies in and out."""
        if not self.staging:
            with torch.inference_mode(False):  # they serve calls in either mode
                self.staging = {slot: self._executable.allocator(slot)() for slot in self._staged}
        slots, own, staged = frame.slots, self.staging, Frame(frame.slots.copy(), frame.arena)
        inputs, stand_ins = [slots[slot] for slot in self._staged_in], [own[slot] for slot in self._staged_in]
        for slot, tensor in own.items():
            staged.slots[slot] = tensor
        if not all(map(are_alike, inputs, stand_ins)) or (graph := self._graph(staged, stream)) is None:
            return False
        copy_all(stand_ins, inputs)
        graph.launch()
        copy_all([slots[slot] for slot in self._staged_out], [own[slot] for slot in self._staged_out])
        return True
