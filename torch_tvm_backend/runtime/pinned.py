"""Whole calls as CUDA graphs, one for each recurring set of addresses of the inputs and the outputs.

PyTorch's allocator hands a steady loop the same few blocks again and again. A graph that is recorded on those
very blocks copies nothing, and costs the host a single launch.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable

from .capture import Recording

_MAX_GRAPHS = 16
_SIGHTINGS = 2  # of one set of addresses, before it is recorded
_SIGHTINGS_TO_EVICT = 1000  # a capture takes milliseconds, so replacing graphs must stay rare
_MAX_COUNTED = 256

Addresses = tuple[int, ...]


class PinnedGraphs:
    def __init__(self) -> None:
        self.graphs: dict[Addresses, Recording] = {}
        self._sightings: Counter[Addresses] = Counter()

    def sight(self, key: Addresses, record: Callable[[], Recording]) -> Recording | None:
        """Counts addresses that have no graph, and records one once they have recurred."""
        if len(self._sightings) >= _MAX_COUNTED:
            self._sightings = Counter(dict(self._sightings.most_common(_MAX_GRAPHS)))
        self._sightings[key] += 1
        full = len(self.graphs) >= _MAX_GRAPHS
        if self._sightings[key] < (_SIGHTINGS_TO_EVICT if full else _SIGHTINGS):
            return None
        del self._sightings[key]
        if full:
            del self.graphs[next(iter(self.graphs))]
        graph = self.graphs[key] = record()
        return graph
