"""Removes the pure steps that no output, state or side effect depends on."""

from ...ir.graph import Graph
from ...ir.steps import Commit, is_pure
from ...ir.view import Role


def remove_dead_steps(graph: Graph) -> None:
    state = (value for value in graph.input_values() if value.role is Role.STATE)
    needed, kept = {*graph.output_values(), *state}, []
    for step in reversed(graph.steps):
        if not is_pure(step) or isinstance(step, Commit) or needed.intersection(step.writes()):
            needed.update(step.reads())
            kept.append(step)
    graph.steps = kept[::-1]
