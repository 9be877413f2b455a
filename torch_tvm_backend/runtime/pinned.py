"""Whole calls as CUDA graphs, one for each recurring set of addresses of the inputs and the outputs.

PyTorch's allocator hands a steady loop the same few blocks again and again. A graph that is recorded on those
very blocks copies nothing, and costs the host a single launch.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable

import torch

from .frame import Frame

_MAX_GRAPHS = 16
_SIGHTINGS = 2  # of one set of addresses, before it is recorded
_SIGHTINGS_TO_EVICT = 1000  # a capture takes milliseconds, so replacing graphs must stay rare
_MAX_COUNTED = 256


class PinnedGraphs:
    def __init__(self, slots: list[int]) -> None:
        self._slots = slots
        self._graphs: dict[tuple[int, ...], torch.cuda.CUDAGraph] = {}
        self._sightings: Counter[tuple[int, ...]] = Counter()

    def __len__(self) -> int:
        return len(self._graphs)

    def find(self, frame: Frame, record: Callable[[Frame], torch.cuda.CUDAGraph]) -> torch.cuda.CUDAGraph | None:
        slots = frame.slots
        key = tuple([slots[slot].data_ptr() for slot in self._slots])
        if (graph := self._graphs.get(key)) is not None:
            return graph
        if len(self._sightings) >= _MAX_COUNTED:
            self._sightings = Counter(dict(self._sightings.most_common(_MAX_GRAPHS)))
        self._sightings[key] += 1
        full = len(self._graphs) >= _MAX_GRAPHS
        if self._sightings[key] < (_SIGHTINGS_TO_EVICT if full else _SIGHTINGS):
            return None
        del self._sightings[key]
        if full:
            del self._graphs[next(iter(self._graphs))]
        graph = self._graphs[key] = record(frame)
        return graph
