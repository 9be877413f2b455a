"""A second form of a graph whose sizes vary, with our own kernels where a library won the race.

At a new size, each call of a library costs the host tens of microseconds, and a kernel that it has yet to load a
millisecond. So this form serves a size until the faster one has a CUDA graph.
"""

from __future__ import annotations

from collections import Counter
from dataclasses import replace

from ..ir.graph import Graph
from ..ir.steps import Step
from .choose import Choice


def without_libraries(main: Graph, choices: list[Choice]) -> Graph | None:
    """It takes the inputs of `main`, whose work on weights may have been split off. None if it is the same."""
    available = {*main.input_values(), *main.constants, *(value for step in main.steps for value in step.writes())}
    readers, in_main = Counter(value for step in main.steps for value in step.reads()), set(main.steps)
    replaced: dict[Step, tuple[Step, ...]] = {}
    for choice in (each for each in choices if each.stand_in):
        steps = [step for step in choice.steps if step in in_main]
        scratch = {value for step in steps for value in step.writes()}.difference(choice.step.writes())
        own_reads = Counter(value for step in steps for value in step.reads())
        is_shared = any(readers[value] > own_reads[value] for value in scratch)  # as a prepared mask is
        if steps and not is_shared and available.issuperset(choice.step.reads()):
            replaced |= dict.fromkeys(steps, ()) | {steps[-1]: choice.stand_in}
    return (
        replace(main, steps=[new for step in main.steps for new in replaced.get(step, (step,))]) if replaced else None
    )
