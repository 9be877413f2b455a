"""A plan as CUDA graphs, for one set of weights. A plan for fixed sizes is the case of a single size, `()`.

The VM launches a call that has no graph. A graph is recorded only after that, so the device works meanwhile.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from functools import partial
from operator import call
from typing import Any

import torch

from ..ir.view import round_up
from ..plan.sections import pooled_at_peak
from .executable import Executable
from .frame import Frame
from .lockstep import is_in_lockstep
from .recording import Recorder
from .section_graphs import FIXED_SIZE, IN_LOCKSTEP, ONE_OF_MANY_SIZES, Budget, Key, SectionGraphs
from .workspace import Workspace

# A graph of 20 kernels took 400 KB on an H200: 3 KB for each node, and 128 nodes' worth besides.
_NODE_BYTES, _NODES_OF_A_GRAPH, _LEAST_GRAPHS = 3 * 2**10, 128, 16
_CALL_BYTES_PER_GRAPH_BYTE = 8
_REMEMBERED_SIZES = 256  # of those without a graph; up to twice as many are kept

_address = torch.Tensor.data_ptr


def _most_graphs(sections: int, nodes: int, budget: Budget, call_bytes: int) -> int:
    """For a plan of so many sections and nodes. A training step's graphs are large, but small beside its tensors."""
    affordable = budget.nodes + call_bytes // _CALL_BYTES_PER_GRAPH_BYTE // _NODE_BYTES
    return sections * max(affordable // nodes, _LEAST_GRAPHS)


@dataclass(slots=True)
class _AtSize:
    sized: Executable
    sections: list[SectionGraphs | None]
    only: SectionGraphs | None  # if one graph in the workspace's arena is the whole call
    keeps_arena: bool
    last_use: int = 0


class Replay:
    """`static` are the slots whose addresses the caller guards. `prepared` follow a call's own arguments.

    Unless it `keeps_arena` in the workspace, each call allocates one: the passes of a training step can then use the
    same memory in turn. A call takes the plan's donated arguments out of the caller's list as it is done with them.
    `library_free` computes the same with no calls into PyTorch, and serves the calls that have no graph.
    """

    def __init__(
        self,
        executable: Executable,
        library_free: Executable | None,
        static: Collection[int],
        prepared: list[Any],
        refuse: Callable[[RuntimeError], None],
        workspace: Workspace,
        *,
        keeps_arena: bool,
    ) -> None:
        self._executable, self._library_free, self._prepared = executable, library_free, prepared
        self._workspace, self._keeps_arena, plan = workspace, keeps_arena, executable.plan
        self._budget = ONE_OF_MANY_SIZES if plan.symbols else IN_LOCKSTEP if is_in_lockstep(plan) else FIXED_SIZE
        self._sections = [
            Recorder(executable, number, static, refuse) if section.capturable else None
            for number, section in enumerate(executable.sections)
        ]
        count = sum(map(bool, self._sections))
        self._limit = partial(_most_graphs, count, len(plan.instructions) + count * _NODES_OF_A_GRAPH, self._budget)
        bounded = filter(None, self._sections if plan.symbols else ())  # only a range's graphs share a bound
        self._operands = {slot for each in bounded for slot in (*each.copyable, *each.fresh)}
        self._pooled = pooled_at_peak(plan, executable.sections) if plan.symbols else []
        self.sizes: dict[tuple[int, ...], _AtSize] = {}
        self._most_sizes = 2 * _REMEMBERED_SIZES
        self._streams: set[int] = set()  # those on which the prepared weights have been used
        self._first_stream = torch.cuda.current_stream(executable.device)  # which has waited for them
        self.overflowed = False  # whether a size has had more sets of addresses than it may have graphs
        if not plan.symbols:
            self._add(())

    @property
    def graphs(self) -> list[Any]:
        sections = (each for size in tuple(self.sizes.values()) for each in size.sections if each)
        return [graph for section in sections for graph in section.graphs.values()]

    def __call__(self, args: Sequence[Any], sizes: tuple[int, ...], stream: int) -> list[Any]:
        """A single section on known addresses touches none of the weights, so its cost does not grow with the model."""
        workspace = self._workspace
        with workspace.lock:
            if workspace.busy:  # a custom op has called the graph that is calling it
                return self._executable.at(sizes)([*args, *self._prepared])
            if stream != workspace.raw_stream or stream not in self._streams:
                self._change_stream(stream)
            size = self.sizes.get(sizes) or self._add(sizes)
            size.last_use = workspace.clock = clock = workspace.clock + 1
            only = size.only
            if only is None:
                return self._run_sections(size, args, stream)
            section = only.section
            fresh = list(map(call, only.allocators))
            key = section.key_of(stream, args, fresh)
            if graph := only.graphs.get(key):
                graph.launch()
                graph.last_use = clock
            elif only.replay_staged(key, (*map(args.__getitem__, section.moving), *fresh)):
                if due := only.due(key, was_staged=True):
                    only.record(due, self._frame(size, args, fresh))
            else:
                return self._run_without_graph(size, only, key, args, fresh, sizes)
            return fresh if section.makes_the_outputs else size.sized.results(self._frame(size, args, fresh))

    def _add(self, sizes: tuple[int, ...]) -> _AtSize:
        if len(self.sizes) >= self._most_sizes:
            self._forget_sizes()
        sized, workspace, budget = self._executable.at(sizes), self._workspace, self._budget
        keeps_arena = self._keeps_arena or sized.arena_bytes <= budget.small_arena
        pool_bytes = sum(round_up(sized.nbytes(slot), 512) for slot in self._pooled)
        workspace.reserve(sized.arena_bytes if keeps_arena else 0, pool_bytes, sized.device)
        workspace.call_bytes = max(workspace.call_bytes, sized.arena_bytes + sum(map(sized.nbytes, self._operands)))
        sections = [SectionGraphs(s, sized, workspace, budget, self._limit) if s else None for s in self._sections]
        only = sections[0] if len(sections) == 1 and self._keeps_arena else None
        size = self.sizes[sizes] = _AtSize(sized, sections, only, keeps_arena)
        return size

    def _forget_sizes(self) -> None:
        idle = [key for key, size in self.sizes.items() if not any(each and each.graphs for each in size.sections)]
        for key in sorted(idle, key=lambda key: self.sizes[key].last_use)[:-_REMEMBERED_SIZES]:
            del self.sizes[key]
        self._most_sizes = len(self.sizes) + _REMEMBERED_SIZES

    def _frame(self, size: _AtSize, args: Sequence[Any], fresh: Sequence[torch.Tensor] = ()) -> Frame:
        sized = size.sized
        arena = self._workspace.arena_of(sized) if size.keeps_arena else sized.new_arena()
        frame = Frame(sized.slots([*args, *self._prepared]), arena)
        if size.only:
            frame.fill(size.only.section.fresh, fresh)
        return frame

    def _run_without_graph(
        self,
        size: _AtSize,
        only: SectionGraphs,
        key: Key,
        args: Sequence[Any],
        fresh: list[Any],
        sizes: tuple[int, ...],
    ) -> list[Any]:
        is_new, self.overflowed = only.is_new, only.is_full
        due = None if is_new else only.due(key, was_staged=False)
        if due or not self._library_free:
            self._launch(size, only, frame := self._frame(size, args, fresh), due)
            results = size.sized.results(frame)
        else:
            fresh.clear()  # the other plan's results take their memory
            sized = self._library_free.at(sizes)
            results = sized.run_all(sized.new_frame([*args, *self._prepared], self._workspace.arena_of(sized)))
        if is_new:
            only.due(key, was_staged=False)  # it is counted while the device works
        return results

    def _launch(self, size: _AtSize, graphs: SectionGraphs, frame: Frame, due: Key | None) -> None:
        """While addresses settle, library results go where a graph would put them, for later graphs' keys to recur."""
        before, frame.in_place = Frame(frame.slots.copy(), frame.arena), bool(due or size.sized.plan.symbols)
        size.sized.run(graphs.section.number, frame)
        frame.in_place = False
        if due:
            graphs.record(due, before)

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

    def _run_section(self, size: _AtSize, graphs: SectionGraphs, frame: Frame, prefix: Key) -> None:
        frame.fill(graphs.section.fresh, list(map(call, graphs.allocators)))
        tensors = list(map(frame.slots.__getitem__, graphs.section.places))
        key = (*prefix, *map(_address, tensors))
        if graph := graphs.graphs.get(key):
            graph.launch()
            graph.last_use = self._workspace.clock
        elif not graphs.replay_staged(key, tensors):
            self._launch(size, graphs, frame, graphs.due(key, was_staged=False))
        elif due := graphs.due(key, was_staged=True):
            graphs.record(due, Frame(frame.slots.copy(), frame.arena))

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
