"""Finds the work that depends on weights alone, and splits it off."""

from __future__ import annotations

from ..ir.graph import Graph, is_pure
from ..ir.steps import Step
from ..ir.view import Buffer, Opaque, Role, View, whole


def mark_static(graph: Graph) -> None:
    given = {*graph.input_values(), *graph.output_values()}
    uses = [(step, step.reads(), step.writes()) for step in graph.steps]
    for _, _, writes in uses:
        for value in writes:
            if value not in given:
                value.role = Role.WEIGHT
    changed = True
    while changed:  # a buffer with several writers can turn out variable after it was first read
        changed = False
        for step, reads, writes in uses:
            if not (is_pure(step) and all(value.static for value in (*reads, *writes))):
                for value in (value for value in writes if value.static):
                    value.role, changed = Role.TEMPORARY, True


def is_weight_step(step: Step) -> bool:
    writes = step.writes()
    return bool(writes) and all(value.static for value in writes)


def split_off_weights(graph: Graph) -> tuple[Graph, Graph]:
    """A graph that prepares the weights, and one that takes its results as further inputs."""
    early = [step for step in graph.steps if is_weight_step(step)]
    late = [step for step in graph.steps if not is_weight_step(step)]
    made = {value for step in early for value in step.writes()}
    handed = dict.fromkeys(value for step in late for value in step.reads() if value in made)
    results: list[View | Opaque] = [whole(value) if isinstance(value, Buffer) else value for value in handed]
    return Graph(graph.inputs, graph.constants, early, results), Graph(
        [*graph.inputs, *results], graph.constants, late, graph.outputs
    )
