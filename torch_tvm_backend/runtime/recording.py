"""Turns one section of a plan into CUDA graphs, at any sizes and addresses."""

from __future__ import annotations

from collections.abc import Callable, Collection

from ..compat import torch_internals
from ..ir.view import Role
from ..plan.plan import Whole
from .capture import Branches, CudaGraph, build, capture
from .executable import Executable
from .frame import Frame, is_aligned
from .workspace import Workspace

_ATTEMPTS = 3  # a capture fails when another thread synchronizes the device, or a library first meets this thread


class Recorder:
    """`static` are the slots whose addresses the caller guards. `refuse` is told why recording was given up.

    A graph depends on the addresses of the section's other operands, which are `moving`, and of its `fresh` results.
    `places` numbers those in that order.
    """

    def __init__(
        self, executable: Executable, number: int, static: Collection[int], refuse: Callable[[RuntimeError], None]
    ) -> None:
        self.number, self._refuse, self._failures = number, refuse, 0
        self._needs_no_capture = executable.needs_no_capture
        section = self._section = executable.sections[number]
        slots, outputs = executable.plan.slots, executable.plan.outputs
        self.launches, self.moving = len(section.numbers), [slot for slot in section.given if slot not in static]
        fresh, returned = [*section.allocated, *section.returned], [o.slot for o in outputs if isinstance(o, Whole)]
        self.makes_the_outputs = len(returned) == len(outputs) and sorted(returned) == sorted(fresh)
        self.fresh = returned if self.makes_the_outputs else fresh
        self.places = {slot: n for n, slot in enumerate((*self.moving, *self.fresh))}
        # For a plan of one section. It is generated, because iterating would take a fifth of a small graph's call.
        tensors = (*(f"args[{slot}]" for slot in self.moving), *(f"fresh[{n}]" for n in range(len(self.fresh))))
        self.key_of = eval(f"lambda stream, args, fresh: (stream, 0, {''.join(f'{t}.data_ptr(), ' for t in tensors)})")
        self.copyable = [slot for slot in self.moving if slots[slot].role is not Role.STATE]
        self.written = [*filter(set(section.rewritten).__contains__, self.copyable), *self.fresh]

    @property
    def has_given_up(self) -> bool:
        return self._failures >= _ATTEMPTS

    def record(self, sized: Executable, frame: Frame, workspace: Workspace) -> CudaGraph | None:
        """The frame is used up."""
        allocates = self._section.calls_pytorch or not all(is_aligned(frame.slots[n]) for n in self._section.given)
        if allocates and not torch_internals.allocator_serves_captures():
            return None

        def work(branches: Branches) -> None:
            frame.branches, frame.in_place = branches, True
            sized.run(self.number, frame)

        try:
            if allocates or not self._needs_no_capture:
                graph = capture(work, workspace.context(sized.device), allocates=allocates)
            else:
                graph = build(work, sized.device.index, len(sized.plan.instructions))
        except RuntimeError as error:
            self._failures = _ATTEMPTS if torch_internals.is_out_of_memory(error) else self._failures + 1
            if self.has_given_up:
                self._refuse(error)
            return None
        self._failures = 0
        return graph
