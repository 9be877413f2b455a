"""Dead code."""

from ...ir.graph import Graph, is_pure
from ...ir.steps import Commit
from ...ir.view import Role


def remove_dead_steps(graph: Graph) -> None:
    state = (value for value in graph.input_values() if value.role is Role.STATE)
    needed, kept = {*graph.output_values(), *state}, []
    for step in reversed(graph.steps):
        if not is_pure(step) or isinstance(step, Commit) or needed.intersection(step.writes()):
            needed.update(step.reads())
            kept.append(step)
    graph.steps = kept[::-1]
