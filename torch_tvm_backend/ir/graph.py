"""A program: steps in an order in which they can run."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from .steps import Call, Step, value_of
from .view import Opaque, Value, View, extent, whole

_MAX_ACCESSES = 64  # writes to one buffer that are told apart; the next waits for them all, which bounds the search
Accesses = dict[Value, list[tuple[int, View | Opaque]]]  # for each value, the steps that touch it and where


@dataclass
class Graph:
    inputs: list[View | Opaque | None]  # None for an argument whose value was compiled in
    constants: dict[Value, Any]
    steps: list[Step]
    outputs: list[Any]  # views, opaque values and plain Python values
    training: bool = False  # whether it is a part of a training step
    donated: frozenset[Value] = frozenset()  # inputs whose memory is free for other uses once they have been read

    def input_values(self) -> list[Value]:
        return [value_of(operand) for operand in self.inputs if operand is not None]

    def output_values(self) -> list[Value]:
        return list(dict.fromkeys(value_of(out) for out in self.outputs if isinstance(out, View | Opaque)))


def dependencies(steps: Sequence[Step]) -> list[list[int]]:
    """For each step, the earlier ones that it must follow: read after write, write after read, write after write."""
    writers: Accesses = defaultdict(list)
    readers: Accesses = defaultdict(list)
    last_effect: list[int] = []
    result = []
    for number, step in enumerate(steps):
        reads, writes = step.inputs(), step.outputs()
        needs = _touching(writers, [*reads, *writes]) | _touching(readers, writes)
        if not is_pure(step):
            needs.update(last_effect)
            last_effect = [number]
        for view in (v for v in writes if isinstance(v, View) and len(writers[v.buffer]) >= _MAX_ACCESSES):
            needs.update(n for accesses in (readers, writers) for n, _ in accesses.pop(view.buffer, ()))
            writes = [*writes, whole(view.buffer)]
        result.append(sorted(needs))
        for accesses, operands in ((readers, reads), (writers, writes)):
            for operand in operands:
                accesses[value_of(operand)].append((number, operand))
    return result


def _touching(accesses: Accesses, operands: Sequence[View | Opaque]) -> set[int]:
    return {n for operand in operands for n, other in accesses[value_of(operand)] if not apart(operand, other)}


def is_pure(step: Step) -> bool:
    return not isinstance(step, Call) or step.pure


def _columns(view: View, pitch: int) -> range:
    """The part of each row that a view may touch, with its buffer cut into rows of `pitch` elements."""
    start = view.offset % pitch
    stop = start + extent(view.shape, [stride % pitch for stride in view.strides])
    return range(start, stop) if stop <= pitch else range(pitch)


def apart(a: View | Opaque, b: View | Opaque) -> bool:
    """Whether two views of one buffer, such as slices of a concatenation, surely share no element."""
    if not isinstance(a, View) or not isinstance(b, View):
        return False
    spans = ((_columns(a, pitch), _columns(b, pitch)) for pitch in {b.buffer.size, *b.strides} - {0, 1})
    return any(first.stop <= second.start or second.stop <= first.start for first, second in spans)
