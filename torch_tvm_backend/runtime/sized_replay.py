"""A plan with symbols as CUDA graphs, for one set of weights.

The VM launches a size that is new. A graph is captured only after the call's own kernels have been launched, so the
device works meanwhile.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from operator import call
from typing import Any

import torch

from ..ir.view import round_up
from ..plan.sections import pooled_at_peak
from .executable import Executable
from .frame import Frame
from .section_graphs import Key, SectionCapture
from .sized_graphs import SizedGraphs
from .workspace import Workspace

# A graph of 20 kernels took 400 KB on an H200. At 3 KB for each node, and 128 nodes' worth besides, this is 250 MB.
_MAX_NODES, _NODES_OF_A_GRAPH, _LEAST_GRAPHS = 80 * 2**10, 128, 16
_REMEMBERED_SIZES = 256  # of those without a graph; up to twice as many are kept
_SMALL_ARENA = 2**24  # bytes; the workspace holds such a one even for training, so that its address cannot vary

_address = torch.Tensor.data_ptr


class _AtSize:
    __slots__ = ("keeps_arena", "last_use", "nbytes", "only", "pool_bytes", "sections", "sized")

    def __init__(
        self, sized: Executable, sections: list[SizedGraphs | None], pool_bytes: int, keeps_arena: bool
    ) -> None:
        self.keeps_arena = keeps_arena
        self.sized, self.sections, self.pool_bytes, self.last_use = sized, sections, pool_bytes, 0
        self.nbytes = max(each.end for each in sections if each)
        self.only: SizedGraphs | None = None


class SizedReplay:
    """The arguments are those of `Replay`. If it `keeps_arena`, that is the workspace's."""

    def __init__(
        self,
        executable: Executable,
        static: Collection[int],
        prepared: list[Any],
        refuse: Callable[[RuntimeError], None],
        workspace: Workspace,
        *,
        keeps_arena: bool,
    ) -> None:
        self._executable, self._prepared, self._workspace = executable, prepared, workspace
        self._keeps_arena, plan = keeps_arena, executable.plan
        self._sections = [
            SectionCapture(executable, number, static, refuse) if section.capturable else None
            for number, section in enumerate(executable.sections)
        ]
        count = sum(map(bool, self._sections))
        self._limit = count * max(_MAX_NODES // (len(plan.instructions) + count * _NODES_OF_A_GRAPH), _LEAST_GRAPHS)
        self._pooled = pooled_at_peak(plan, executable.sections)
        self._sizes: dict[tuple[int, ...], _AtSize] = {}
        self._most_sizes = 2 * _REMEMBERED_SIZES
        self._streams: set[int] = set()  # those on which the prepared weights have been used
        self._first_stream = torch.cuda.current_stream(executable.device)  # which has waited for them

    @property
    def graphs(self) -> list[Any]:
        sections = (each for size in tuple(self._sizes.values()) for each in size.sections if each)
        return [graph for section in sections for graph in section.graphs.values()]

    def __call__(self, args: Sequence[Any], sizes: tuple[int, ...], stream: int) -> list[Any]:
        workspace = self._workspace
        with workspace.lock:
            if workspace.busy:  # a custom op has called the graph that is calling it
                return self._executable.at(sizes)([*args, *self._prepared])
            if stream != workspace.raw_stream or stream not in self._streams:
                self._change_stream(stream)
            size = self._sizes.get(sizes) or self._add(sizes)
            size.last_use = workspace.clock = workspace.clock + 1
            only = size.only
            if only is None:
                return self._run_sections(size, args, stream)
            section = only.section
            fresh = list(map(call, only.allocators))
            tensors = (*map(args.__getitem__, section.moving), *fresh)
            key = (stream, 0, *map(_address, tensors))
            if graph := only.graphs.get(key):
                graph.launch()
                graph.last_use = workspace.clock
            elif not only.replay(key, tensors):
                self._launch(size, only, key, frame := self._frame(size, args, fresh))
                return size.sized.results(frame)
            elif due := only.due(key, was_staged=True):
                only.capture(due, self._frame(size, args, fresh))
            return fresh if section.makes_the_outputs else size.sized.results(self._frame(size, args, fresh))

    def _add(self, sizes: tuple[int, ...]) -> _AtSize:
        if len(self._sizes) >= self._most_sizes:
            self._forget_sizes()
        sized, workspace = self._executable.at(sizes), self._workspace
        keeps_arena = self._keeps_arena or sized.arena_bytes <= _SMALL_ARENA
        start = sized.arena_bytes if keeps_arena else 0
        sections = [SizedGraphs(s, sized, workspace, start, self._limit) if s else None for s in self._sections]
        pool_bytes = sum(round_up(sized.nbytes(slot), 512) for slot in self._pooled)
        size = self._sizes[sizes] = _AtSize(sized, sections, pool_bytes, keeps_arena)
        size.only = sections[0] if len(sections) == 1 and self._keeps_arena else None
        return size

    def _forget_sizes(self) -> None:
        idle = [key for key, size in self._sizes.items() if not any(each and each.graphs for each in size.sections)]
        for key in sorted(idle, key=lambda key: self._sizes[key].last_use)[:-_REMEMBERED_SIZES]:
            del self._sizes[key]
        self._most_sizes = len(self._sizes) + _REMEMBERED_SIZES

    def _frame(self, size: _AtSize, args: Sequence[Any], fresh: Sequence[torch.Tensor] = ()) -> Frame:
        self._workspace.reserve(size.nbytes, size.pool_bytes, size.sized.device)
        arena = self._workspace.memory if size.keeps_arena else size.sized.new_arena()
        frame = Frame(size.sized.slots([*args, *self._prepared]), arena)
        if size.only:
            frame.fill(size.only.section.fresh, fresh)
        return frame

    def _launch(self, size: _AtSize, graphs: SizedGraphs, key: Key, frame: Frame) -> None:
        """Library results go where a graph would put them, so that later sections see the addresses that will recur."""
        before, frame.in_place = Frame(frame.slots.copy(), frame.arena), size.only is None
        size.sized.run(graphs.section.number, frame)
        frame.in_place = False
        if due := graphs.due(key, was_staged=False):
            graphs.capture(due, before)

    def _run_sections(self, size: _AtSize, args: Sequence[Any], stream: int) -> list[Any]:
        sized, frame, workspace = size.sized, self._frame(size, args), self._workspace
        arena = 0 if size.keeps_arena or frame.arena is None else frame.arena.data_ptr()
        workspace.busy = True
        try:
            for number, graphs in enumerate(size.sections):
                if graphs:
                    self._run_section(size, graphs, frame, (stream, arena))
                else:
                    sized.run(number, frame)
                frame.release(sized.sections[number], args)
        finally:
            workspace.busy = False
        return sized.results(frame)

    def _run_section(self, size: _AtSize, graphs: SizedGraphs, frame: Frame, prefix: Key) -> None:
        frame.fill(graphs.section.fresh, list(map(call, graphs.allocators)))
        tensors = list(map(frame.slots.__getitem__, graphs.section.places))
        key = (*prefix, *map(_address, tensors))
        if graph := graphs.graphs.get(key):
            graph.launch()
            graph.last_use = self._workspace.clock
        elif not graphs.replay(key, tensors):
            self._launch(size, graphs, key, frame)
        elif due := graphs.due(key, was_staged=True):
            graphs.capture(due, Frame(frame.slots.copy(), frame.arena))

    def _change_stream(self, stream: int) -> None:
        device = self._executable.device
        if stream != self._workspace.raw_stream:
            self._workspace.follow(device)
        if stream not in self._streams:
            self._streams.add(stream)
            current = torch.cuda.current_stream(device)
            if self._prepared and stream != self._first_stream.cuda_stream:
                current.wait_stream(self._first_stream)
            for tensor in self._prepared:
                if isinstance(tensor, torch.Tensor) and tensor.is_cuda:
                    tensor.record_stream(current)
