"""The compiler's result. The runtime needs nothing else but the kernels that it names."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import torch

from ..ir.size import Size, Symbol, highest
from ..ir.view import Layout, Role, Shape, extent

FORMAT = 1  # of a plan's JSON, whose keys are the fields below


@dataclass(frozen=True)
class Slot:
    """A value that lies outside the arena: an argument, a constant, an output or the result of a call."""

    role: Role
    layout: Layout | None  # None for anything but a tensor of known size on the plan's device
    opaque: bool = False  # only calls use it, so it need not have exactly that layout

    @cached_property
    def nbytes(self) -> int:
        """At most."""
        layout = self.layout
        return highest(extent(layout.shape, layout.strides)) * getattr(torch, layout.dtype).itemsize if layout else 0


@dataclass(frozen=True)
class Whole:
    """In a call's arguments or among the outputs: a slot's value as it is."""

    slot: int


@dataclass(frozen=True)
class Window:
    """In the same places: a tensor over a slot's memory, or with no slot, over the arena's."""

    slot: int | None
    dtype: str
    shape: Shape
    strides: Shape
    offset: int  # in elements


@dataclass(frozen=True)
class Named:
    """One of PyTorch's or our own objects, such as a function or a dtype, as `module:attribute`."""

    name: str


@dataclass(frozen=True)
class Foreign:
    """A function that has no name under which another process could find it."""

    function: Callable[..., Any]


@dataclass(frozen=True, kw_only=True)
class Instruction:
    name: str
    writes: tuple[int, ...]  # slots
    stream: int = 0  # inside a CUDA graph
    waits: tuple[int, ...] = ()  # earlier instructions on other streams

    def slots(self) -> Iterator[int]:
        raise NotImplementedError


@dataclass(frozen=True, kw_only=True)
class KernelLaunch(Instruction):
    """`name` is the kernel's."""

    operands: tuple[tuple[int | None, int], ...]  # a slot, or None for the arena, and a byte offset
    numbers: tuple[int, ...] = ()  # further arguments
    symbols: tuple[int, ...] = ()  # and before those, these of the call's sizes

    def slots(self) -> Iterator[int]:
        return (slot for slot, _ in self.operands if slot is not None)


@dataclass(frozen=True, kw_only=True)
class FunctionCall(Instruction):
    function: Named | Foreign
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    results: tuple[int | None, ...]  # a slot for each of the flattened results that is used
    releases: tuple[int, ...]  # results of earlier calls that are done with
    capturable: bool

    def slots(self) -> Iterator[int]:
        yield from slots_in((self.args, self.kwargs))
        yield from self.writes


@dataclass(frozen=True)
class Plan:
    """The first slots are the arguments'. A slot that is no argument, constant or result is allocated for each run."""

    device: str
    arguments: int
    slots: tuple[Slot, ...]
    constants: tuple[tuple[int, Any], ...]
    arena_bytes: int  # at most
    instructions: tuple[Instruction, ...]
    outputs: tuple[Any, ...]
    donated: tuple[int, ...] = ()  # arguments that a run may take out of the caller's list, which alone holds them
    symbols: tuple[Symbol, ...] = ()  # a call passes a value for each; layouts, arguments and outputs may hold Sizes
    # Offsets in the arena, as further symbols that are numbered on from those. Each is the greatest of its sizes, which
    # may name earlier ones. The last is the arena's end.
    places: tuple[tuple[int, ...], ...] = ()

    def varying_offsets(self) -> tuple[int, ...]:
        """Of the kernels' operands, and any of their further arguments that vary."""
        launches = (each for each in self.instructions if isinstance(each, KernelLaunch))
        numbers = (n for each in launches for n in (*(at for _, at in each.operands), *each.numbers))
        return tuple(dict.fromkeys(n for n in numbers if isinstance(n, Size)))

    def calls(self) -> dict[int, FunctionCall]:
        return {n: each for n, each in enumerate(self.instructions) if isinstance(each, FunctionCall)}

    def never_capturing(self, numbers: Collection[int]) -> Plan:
        """With these calls outside every CUDA graph. That only adds order, so the memory plan still holds."""
        changed = {n: replace(call, capturable=False) for n, call in self.calls().items() if n in numbers}
        return replace(self, instructions=tuple(changed.get(n, each) for n, each in enumerate(self.instructions)))


def slots_in(item: Any) -> Iterator[int]:
    if isinstance(item, Whole | Window) and item.slot is not None:
        yield item.slot
    elif isinstance(item, list | tuple | dict):
        for part in item.values() if isinstance(item, dict) else item:
            yield from slots_in(part)
