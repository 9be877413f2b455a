"""A plan as CUDA graphs, for one set of weights."""

from __future__ import annotations

import threading
from collections.abc import Callable, Collection, Sequence
from operator import call
from typing import Any

import torch

from .capture import CudaGraph
from .executable import Executable
from .frame import Frame
from .section_graphs import SectionGraphs

_address = torch.Tensor.data_ptr


class Replay:
    """`static` are the slots whose addresses the caller guards. `prepared` follow a call's own arguments.

    There is one arena, so calls take turns, even on different streams. Unless it `keeps_arena`, each call allocates
    it anew: the passes of a training step can then use the same memory in turn. A call takes the plan's donated
    arguments out of the caller's list as it is done with them.
    """

    def __init__(
        self,
        executable: Executable,
        static: Collection[int],
        prepared: list[Any],
        refuse: Callable[[RuntimeError], None],
        *,
        keeps_arena: bool = True,
    ) -> None:
        self._executable, self._prepared, self._lock = executable, prepared, threading.Lock()
        self._keeps_arena = keeps_arena
        self._arena = executable.new_arena() if keeps_arena else None
        self.sections = [
            SectionGraphs(executable, number, static, refuse, keeps_arena=keeps_arena) if section.capturable else None
            for number, section in enumerate(executable.sections)
        ]
        self._only = self.sections[0] if len(self.sections) == 1 and keeps_arena else None
        self.overflowed = False  # whether the calls have had more sets of addresses than there may be graphs
        self._stream = torch.cuda.current_stream(executable.device)
        self._raw_stream = self._stream.cuda_stream

    @property
    def graphs(self) -> list[CudaGraph]:
        return [graph for section in self.sections if section for graph in section.graphs.values()]

    def __call__(self, args: Sequence[Any], stream: int) -> list[Any]:
        """A single section on known addresses touches none of the weights, so its cost does not grow with the model."""
        only = self._only
        if only is None:
            return self._run_sections(args, stream)
        fresh = list(map(call, only.allocators))
        key = (stream, *map(_address, (*map(args.__getitem__, only.moving), *fresh)))
        with self._lock:
            if stream != self._raw_stream:
                self._change_stream()
            graph = only.graphs.get(key)
            if graph is None:
                self.overflowed = only.is_full
                only.run(frame := self._frame(args), fresh, stream)
                return self._executable.results(frame)
            graph.launch()
        if only.makes_the_outputs:
            return fresh
        frame = self._frame(args)
        frame.fill(only.fresh, fresh)
        return self._executable.results(frame)

    def _frame(self, args: Sequence[Any]) -> Frame:
        arena = self._arena if self._keeps_arena else self._executable.new_arena()
        return Frame(self._executable.slots([*args, *self._prepared]), arena)

    def _run_sections(self, args: Sequence[Any], stream: int) -> list[Any]:
        executable, frame = self._executable, self._frame(args)
        with self._lock:
            if stream != self._raw_stream:
                self._change_stream()
            for number, graphs in enumerate(self.sections):
                if graphs:
                    graphs.run(frame, list(map(call, graphs.allocators)), stream)
                else:
                    executable.run(number, frame)
                frame.release(executable.sections[number], args)
        return executable.results(frame)

    def _change_stream(self) -> None:
        stream = torch.cuda.current_stream(self._executable.device)
        stream.wait_stream(self._stream)
        staging = (tensor for section in self.sections if section for tensor in section.staging.values())
        for tensor in (self._arena, *self._prepared, *staging):
            if isinstance(tensor, torch.Tensor):
                tensor.record_stream(stream)
        self._stream, self._raw_stream = stream, stream.cuda_stream
