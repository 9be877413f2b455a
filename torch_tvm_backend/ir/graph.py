"""A program: steps in an order in which they can run."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from .steps import Call, Step, value_of
from .view import Opaque, Value, View


@dataclass
class Graph:
    inputs: list[View | Opaque | None]  # None for an argument whose value was compiled in
    constants: dict[Value, Any]
    steps: list[Step]
    outputs: list[Any]  # views, opaque values and plain Python values

    def input_values(self) -> list[Value]:
        return [value_of(operand) for operand in self.inputs if operand is not None]

    def output_values(self) -> list[Value]:
        return list(dict.fromkeys(value_of(out) for out in self.outputs if isinstance(out, View | Opaque)))


def dependencies(steps: Sequence[Step]) -> list[list[int]]:
    """For each step, the earlier steps that it must follow."""
    writers: dict[Value, list[int]] = defaultdict(list)
    last_effect: list[int] = []
    result = []
    for number, step in enumerate(steps):
        needs = {writer for value in step.reads() for writer in writers[value]}
        if not is_pure(step):
            needs.update(last_effect)
            last_effect = [number]
        result.append(sorted(needs))
        for value in step.writes():
            writers[value].append(number)
    return result


def is_pure(step: Step) -> bool:
    return not isinstance(step, Call) or step.pure
