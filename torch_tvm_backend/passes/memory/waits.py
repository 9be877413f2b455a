"""Sinks each collective's wait, so that independent steps overlap the communication, as they do in eager.

s = start(x); y = wait(s); t = f(a); z = y + t  ->  s = start(x); t = f(a); y = wait(s); z = y + t
"""

from ...ir.graph import Graph
from ...ir.hazards import conflicts
from ...ir.steps import Step, Wait


def sink_waits(graph: Graph) -> None:
    """A wait passes no other side effect, so at most one is on its way down."""
    steps: list[Step] = []
    for step in graph.steps:
        passes = steps and isinstance(steps[-1], Wait) and not conflicts(steps[-1], step)
        steps.insert(len(steps) - bool(passes), step)
    graph.steps = steps
