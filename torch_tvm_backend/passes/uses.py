"""Who reads and writes each value, kept up to date while a pass edits steps in place."""

from __future__ import annotations

from collections import defaultdict

from ..ir.graph import Graph
from ..ir.steps import Step
from ..ir.view import Value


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
        return next(iter(self.writers[value])) if len(self.writers[value]) == 1 else None

    def is_private_to(self, value: Value, reader: int) -> bool:
        return self.readers[value] == {reader} and value not in self.outputs

    def commit(self) -> None:
        self._graph.steps = [self.steps[number] for number in sorted(self.steps)]
