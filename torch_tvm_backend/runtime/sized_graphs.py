"""The CUDA graphs of one section at one of a range's sizes, and when another is worth capturing.

A graph on the caller's own addresses copies nothing. A staged one works on copies in the workspace, and so serves any
addresses of the staged tensors. Each is captured once the addresses that it would need have recurred.
"""

from __future__ import annotations

import itertools
import weakref
from collections.abc import Iterable, Sequence
from operator import attrgetter, itemgetter

import torch

from ..ir.view import round_up
from .capture import CudaGraph, copy_memory
from .executable import Executable
from .frame import Frame, torch_dtype
from .section_graphs import Key, SectionCapture, are_alike, copy_all
from .workspace import Workspace

_MAX_STAGED_BYTES = 2**26
_FEW_COPIES = 4  # for more, one launch of PyTorch's costs less than a driver call for each
_GRAPHS_AT_A_SIZE, _COUNTED_AT_A_SIZE = 4, 32
_USES_TO_CAPTURE, _USES_TO_EVICT = 2, 16
_USES_TO_SPARE_COPIES = 64  # which then have cost about as much as a capture

_Copy = tuple[int, int, int]  # a tensor's place, its stand-in's offset in the workspace, and their bytes


class _Graph:
    def __init__(self, graph: CudaGraph, owner: SizedGraphs, key: Key, workspace: Workspace) -> None:
        self.launch, self.last_use, self.key = graph.launch, workspace.clock, key
        self._owner = weakref.ref(owner)
        workspace.graphs.add(self)

    def drop(self) -> None:
        if (owner := self._owner()) is not None:
            owner.graphs.pop(self.key, None)
            owner.stand_ins = {}  # they would keep the workspace's memory


def _evict(graphs: Iterable[_Graph], idle_since: int) -> bool:
    oldest = min(graphs, key=attrgetter("last_use"), default=None)
    if oldest is None or oldest.last_use > idle_since:
        return False
    oldest.drop()
    return True


class SizedGraphs:
    """`tensors` are the section's moving ones and then its fresh ones. A key is the stream, the address of an arena
    that is not the workspace's or else 0, and the address of each tensor. A staged graph's key omits the staged ones.

    Staged tensors lie in the workspace from byte `start` to `end`. It may hold `limit` graphs.
    """

    def __init__(self, section: SectionCapture, sized: Executable, workspace: Workspace, start: int, limit: int):
        self.section, self._sized, self._workspace, self._limit = section, sized, workspace, limit
        self.allocators = [sized.allocator(slot) for slot in section.fresh]
        self.graphs: dict[Key, _Graph] = {}
        self.stand_ins: dict[int, torch.Tensor] = {}  # by place among the tensors
        self._counts: dict[int, tuple[int, int]] = {}  # by a key's hash: the next use's number, the first's clock
        self._uses_to_replace = _USES_TO_CAPTURE
        staging = section.staging_within(_MAX_STAGED_BYTES, sized.nbytes)
        staged = staging.slots if staging.copied_bytes else {}
        *offsets, self.end = itertools.accumulate((round_up(nbytes, 256) for nbytes in staged.values()), initial=start)
        self._staging, self._offsets = staging, dict(zip(staged, offsets, strict=True))
        self._staged_key = itemgetter(0, 1, *(2 + n for slot, n in section.places.items() if slot not in staged))
        self._into: list[_Copy] = []
        self._out_of: list[_Copy] = []
        self._opaque: list[int] = []  # the places of inputs that may have other strides than their stand-ins

    def replay(self, key: Key, tensors: Sequence[torch.Tensor]) -> bool:
        """Whether a staged graph could serve the call, which has no graph of its own."""
        graph = self.graphs.get(self._staged_key(key))
        if graph is None:
            return False
        own = self.stand_ins or self._make_stand_ins()
        if self._opaque and not all(are_alike(tensors[n], own[n]) for n in self._opaque):
            return False
        stream, memory = key[0], self._workspace.memory.data_ptr()  # type: ignore[union-attr]
        if len(self._into) > _FEW_COPIES:
            copy_all([own[n] for n, _, _ in self._into], [tensors[n] for n, _, _ in self._into])
        else:
            for n, offset, nbytes in self._into:
                copy_memory(memory + offset, key[2 + n], nbytes, stream)
        graph.launch()
        if len(self._out_of) > _FEW_COPIES:
            copy_all([tensors[n] for n, _, _ in self._out_of], [own[n] for n, _, _ in self._out_of])
        else:
            for n, offset, nbytes in self._out_of:
                copy_memory(key[2 + n], memory + offset, nbytes, stream)
        graph.last_use = self._workspace.clock
        return True

    def _plan_copies(self) -> None:
        staging, places, slots = self._staging, self.section.places, self._sized.plan.slots
        self._into, self._out_of = (
            [(places[slot], self._offsets[slot], staging.slots[slot]) for slot in copied]
            for copied in (staging.copied_in, staging.copied_out)
        )
        self._opaque = [places[slot] for slot in staging.copied_in if slots[slot].opaque]

    def _make_stand_ins(self) -> dict[int, torch.Tensor]:
        memory, own = self._workspace.memory, {}
        assert memory is not None
        with torch.inference_mode(False):  # they serve calls in either mode
            for slot, offset in self._offsets.items():
                layout = self._sized.layout(slot)
                typed = memory[offset:].view(torch_dtype(layout.dtype))
                own[self.section.places[slot]] = typed.as_strided(layout.shape, layout.strides)
        self.stand_ins = own
        return own

    def due(self, key: Key, *, was_staged: bool) -> Key | None:
        """Counts a call that had no graph of its own, and gives the key to capture now, if any."""
        if self.section.has_given_up:
            return None
        if was_staged:
            has_own = any(len(each) == len(key) for each in self.graphs)
            has_room = 2 * len(self._workspace.graphs) < self._limit  # other sizes may have no graph at all
            needed = _USES_TO_SPARE_COPIES if has_own else _USES_TO_CAPTURE
            return key if has_room and self._is_due(key, needed) else None
        keys = (key, self._staged_key(key)) if self._offsets else (key,)
        return next((each for each in keys if each not in self.graphs and self._is_due(each, _USES_TO_CAPTURE)), None)

    def _is_due(self, key: Key, needed: int) -> bool:
        """Where there is no room, a graph gives way only if it was idle while this key was being counted."""
        workspace, counts, name = self._workspace, self._counts, hash(key)
        uses, since = counts.pop(name, (1, workspace.clock))
        is_crowded = len(self.graphs) >= _GRAPHS_AT_A_SIZE
        if uses >= needed and not is_crowded and len(workspace.graphs) < self._limit:
            return True
        # The allocator takes a few epochs to settle, so this size's own graphs give way soon at first.
        if uses >= max(needed, self._uses_to_replace) and _evict(self.graphs.values(), since):
            self._uses_to_replace = min(2 * self._uses_to_replace, _USES_TO_EVICT)
            return True
        if uses >= max(needed, _USES_TO_EVICT):
            return not is_crowded and _evict(workspace.graphs, since)
        counts[name] = uses + 1, since
        if len(counts) > _COUNTED_AT_A_SIZE:
            del counts[next(iter(counts))]
        return False

    def capture(self, key: Key, frame: Frame) -> None:
        """`frame` is as it was before the section ran, and is used up."""
        if len(key) < 2 + len(self.section.places):
            self._plan_copies()
            own = self._make_stand_ins()
            for slot in self._offsets:
                frame.slots[slot] = own[self.section.places[slot]]
        if graph := self.section.record(self._sized, frame, self._workspace.context):
            self.graphs[key] = _Graph(graph, self, key, self._workspace)
        if not self.graphs:
            self.stand_ins = {}
