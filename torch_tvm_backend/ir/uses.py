"""Who reads and writes each value, kept up to date while a pass edits steps in place."""

from __future__ import annotations

from collections import defaultdict

from ..ir.graph import Graph
from ..ir.steps import Inherit, Step
from ..ir.view import Role, Value


class Uses:
    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self.steps: dict[int, Step] = {}
        self.readers: dict[Value, set[int]] = defaultdict(set)
        self.writers: dict[Value, set[int]] = defaultdict(set)
        self.outputs = set(graph.output_values())
        for number, step in enumerate(graph.steps):
            self.put(number, step)

    def remove(self, number: int) -> None:
        step = self.steps.pop(number, None)
        for table, values in ((self.readers, step.reads()), (self.writers, step.writes())) if step else ():
            for value in values:
                table[value].discard(number)

    def put(self, number: int, step: Step) -> None:
        self.remove(number)
        self.steps[number] = step
        for table, values in ((self.readers, step.reads()), (self.writers, step.writes())):
            for value in values:
                table[value].add(number)

    def sole_writer(self, value: Value) -> int | None:
        """The step that makes the whole value. State has none: it holds a value before any step writes it."""
        writers = self.writers[value]
        return next(iter(writers)) if len(writers) == 1 and value.role is not Role.STATE else None

    def is_private_to(self, value: Value, reader: int) -> bool:
        return self.readers[value] == {reader} and value not in self.outputs

    def is_versioned(self, value: Value) -> bool:
        """Whether it is, or is inherited by, a version of a buffer that is meant to be written in place."""
        return any(isinstance(self.steps[number], Inherit) for number in self.readers[value] | self.writers[value])

    def may_delay(self, number: int, until: int) -> bool:
        """Whether what a step reads is neither overwritten, nor due to be overwritten in place, before step `until`."""
        for value in self.steps[number].reads():
            heirs = (other for other in self.readers[value] if isinstance(self.steps[other], Inherit))
            if any(number < other < until for other in (*heirs, *self.writers[value])):
                return False
        return True

    def commit(self) -> None:
        self._graph.steps = [self.steps[number] for number in sorted(self.steps)]
