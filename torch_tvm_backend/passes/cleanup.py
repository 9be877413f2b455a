"""Dead code."""

from ..ir.graph import Graph, is_pure
from ..ir.steps import Commit


def remove_dead_steps(graph: Graph) -> None:
    needed, kept = set(graph.output_values()), []
    for step in reversed(graph.steps):
        if not is_pure(step) or isinstance(step, Commit) or needed.intersection(step.writes()):
            needed.update(step.reads())
            kept.append(step)
    graph.steps = kept[::-1]
