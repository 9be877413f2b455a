"""The CUDA graphs of one section at one size, and when another is worth recording.

A graph's addresses are fixed, but PyTorch's allocator hands a steady loop the same few blocks again and again. So each
set of addresses that recurs gets a graph, which copies nothing. A staged graph works on copies, and serves the others.
"""

from __future__ import annotations

import functools
import sys
import weakref
from collections.abc import Callable, Iterable, Sequence
from operator import attrgetter
from typing import NamedTuple

import torch

from .capture import CudaGraph
from .executable import Executable
from .frame import Frame
from .recording import Recorder
from .staging import Staging
from .workspace import Workspace

# The stream, the address of an arena that is not the workspace's or else 0, and the address of each moving and each
# fresh tensor. A staged graph's key omits the staged ones.
Key = tuple[int, ...]

_USES_TO_RECORD = 2


class Budget(NamedTuple):
    """What one size may spend on graphs. Recording takes milliseconds, so replacing graphs must stay rare."""

    graphs: int  # of a section
    at_once: int  # of those; later keys have to recur
    uses_to_spare_copies: int  # of a key that a staged graph serves, if another key has a graph of its own
    uses_to_replace: int  # one of this size's graphs. It doubles each time, as the allocator's addresses settle
    uses_to_evict: int  # another size's, and the most that `uses_to_replace` grows to
    counted_keys: int
    staged_bytes: int
    small_arena: int  # bytes; the workspace holds such a one even for training, so that its address cannot vary
    nodes: int  # in all the graphs of a workspace whose calls take little memory
    in_lockstep: bool = False  # the first launch records the only graph, on copies of everything


# fmt: off
FIXED_SIZE = Budget(
    graphs=16, at_once=2, uses_to_spare_copies=2, uses_to_replace=1000, uses_to_evict=1000, counted_keys=256,
    staged_bytes=2**28, small_arena=0, nodes=sys.maxsize,
)
ONE_OF_MANY_SIZES = Budget(
    graphs=4, at_once=0, uses_to_spare_copies=64, uses_to_replace=2, uses_to_evict=16, counted_keys=32,
    staged_bytes=2**26, small_arena=2**24, nodes=40 * 2**10,  # about 125 MB
)
# fmt: on
IN_LOCKSTEP = FIXED_SIZE._replace(staged_bytes=sys.maxsize, in_lockstep=True)


class _Graph:
    def __init__(self, graph: CudaGraph, owner: SectionGraphs, key: Key, workspace: Workspace, is_staged: bool) -> None:
        self.graph, self.launch, self.last_use, self.is_staged = graph, graph.launch, workspace.clock, is_staged
        self._owner, self._key = weakref.ref(owner), key
        workspace.graphs.add(self)

    @property
    def is_superseded(self) -> bool:
        """Whether another graph has served its size since, as happens when the allocator's addresses change."""
        owner = self._owner()
        return owner is None or any(other.last_use > self.last_use for other in owner.graphs.values())

    def drop(self) -> None:
        if (owner := self._owner()) is not None:
            owner.graphs.pop(self._key, None)
            owner.forget_idle_staging()


def _evict(graphs: Iterable[_Graph], idle_since: int) -> bool:
    oldest = min(graphs, key=attrgetter("last_use"), default=None)
    if oldest is None or oldest.last_use > idle_since:
        return False
    oldest.drop()
    return True


class SectionGraphs:
    """`limit` gives the number of graphs that the workspace may hold, from its `call_bytes`."""

    def __init__(
        self, section: Recorder, sized: Executable, workspace: Workspace, budget: Budget, limit: Callable[[int], int]
    ) -> None:
        self.section, self._sized, self._workspace, self._budget, self._limit = section, sized, workspace, budget, limit
        self.allocators = [sized.allocator(slot) for slot in section.fresh]
        self.graphs: dict[Key, _Graph] = {}
        self._counts: dict[int, tuple[int, int]] = {}  # by a key's hash: the next use's number, the first's clock
        self._uses_to_replace = budget.uses_to_replace

    @functools.cached_property
    def staging(self) -> Staging:
        return Staging(self.section, self._sized, self._budget.staged_bytes, always=self._budget.in_lockstep)

    def forget_idle_staging(self) -> None:
        """Its stand-ins would keep the workspace's memory after that has been replaced."""
        if not any(graph.is_staged for graph in self.graphs.values()):
            vars(self).pop("staging", None)

    @property
    def _most_graphs(self) -> int:
        return self._limit(self._workspace.call_bytes)

    @property
    def is_full(self) -> bool:
        return len(self.graphs) >= self._budget.graphs

    @property
    def is_new(self) -> bool:
        """If so, its next call cannot be due for a graph."""
        return not (self._counts or self.graphs or self._budget.at_once)

    def replay_staged(self, key: Key, tensors: Sequence[torch.Tensor]) -> bool:
        """Whether a staged graph could serve the call, which has no graph of its own."""
        graph = self.graphs and self.graphs.get(self.staging.key(key))
        if not graph or not self.staging.replay(graph.graph, tensors, key[0]):
            return False
        graph.last_use = self._workspace.clock
        return True

    def due(self, key: Key, *, was_staged: bool) -> Key | None:
        """Counts a call that had no graph of its own, and gives the key to record now, if any."""
        if self.section.has_given_up:
            return None
        if self._budget.in_lockstep:
            return None if self.graphs else self.staging.key(key)
        if was_staged:
            has_own = not all(graph.is_staged for graph in self.graphs.values())
            has_room = 2 * len(self._workspace.graphs) < self._most_graphs  # other sizes may have no graph at all
            needed = self._budget.uses_to_spare_copies if has_own else _USES_TO_RECORD
            return key if has_room and self._is_due(key, needed) else None
        if len(self.graphs) < self._budget.at_once or self._is_due(key, _USES_TO_RECORD):
            return key
        staged, nbytes = self.staging.key(key), self.staging.nbytes
        if nbytes and self._sized.plan.symbols:  # growing later would drop the graphs that other sizes have by then
            self._workspace.reserve_staging(nbytes, self._sized.device)
        return staged if staged != key and staged not in self.graphs and self._is_due(staged, _USES_TO_RECORD) else None

    def _is_due(self, key: Key, needed: int) -> bool:
        """Where there is no room, a graph gives way only if it was idle while this key was being counted."""
        workspace, budget, counts, name = self._workspace, self._budget, self._counts, hash(key)
        uses, since = counts.pop(name, (1, workspace.clock))
        if uses >= needed and not self.is_full and len(workspace.graphs) < self._most_graphs:
            return True
        if uses >= max(needed, self._uses_to_replace) and _evict(self.graphs.values(), since):
            self._uses_to_replace = min(2 * self._uses_to_replace, budget.uses_to_evict)
            return True
        if uses >= needed and not self.graphs and _evict((g for g in workspace.graphs if g.is_superseded), since):
            return True
        if uses >= max(needed, budget.uses_to_evict):
            return not self.is_full and _evict(workspace.graphs, since)
        counts[name] = uses + 1, since
        if len(counts) > budget.counted_keys:
            del counts[next(iter(counts))]
        return False

    def record(self, key: Key, frame: Frame) -> None:
        """`frame` is as it was before the section ran, and is used up."""
        workspace, is_staged = self._workspace, len(key) < 2 + len(self.section.places)
        try:
            if is_staged:
                workspace.reserve_staging(self.staging.nbytes, self._sized.device)
                self.staging.place_in(workspace.staging)
                frame.fill(self.staging.stand_ins.keys(), self.staging.stand_ins.values())
            if graph := self.section.record(self._sized, frame, workspace):
                self.graphs[key] = _Graph(graph, self, key, workspace, is_staged)
        finally:
            self.forget_idle_staging()
