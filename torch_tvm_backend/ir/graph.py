"""A program: steps in an order in which they can run."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from .size import Symbol
from .steps import Step, value_of
from .view import Opaque, Value, View


@dataclass
class Graph:
    inputs: list[View | Opaque | None]  # None for an argument whose value was compiled in
    constants: dict[Value, Any]
    steps: list[Step]
    outputs: list[Any]  # views, opaque values and plain Python values
    training: bool = False  # whether it is a part of a training step
    donated: frozenset[Value] = frozenset()  # inputs whose memory is free for other uses once they have been read
    # For `passes/memory/slabs.py`. Of a forward graph: the outputs that may share a slab, each with a number that those
    # of one slab share, and its index among the backward graph's inputs. Of a backward graph: each slab's inputs.
    activations: dict[int, tuple[int, int]] = field(default_factory=dict)
    input_slabs: tuple[tuple[int, ...], ...] = ()
    symbols: tuple[Symbol, ...] = ()  # by number
    validate: Callable[[Graph], None] = lambda graph: None  # holds a later form of it to the lowered one

    def input_values(self) -> list[Value]:
        return [value_of(operand) for operand in self.inputs if operand is not None]

    def output_values(self) -> list[Value]:
        return list(dict.fromkeys(value_of(out) for out in self.outputs if isinstance(out, View | Opaque)))
