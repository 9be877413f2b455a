"""Horizontal fusion of small loops: a decoding step's lookups and masks, a training step's casts and counters.

a = table[ids]; t = matmul(x, w); m = arange(n) <= position  ->  a, m = bundle(both); t = matmul(x, w)
"""

from __future__ import annotations

from collections import defaultdict
from dataclasses import replace
from typing import Any

from ...ir import domain
from ...ir import expr as E
from ...ir.graph import Graph
from ...ir.hazards import dependencies, write_alike
from ...ir.size import hint
from ...ir.steps import Loop, Step
from ...ops.contraction import Matmul
from ...ops.group.bundle import bundled, is_small
from ..memory.weights import is_weight_step

_FEW_LAUNCHES = 3  # a bundle would save the host little
_BATCH_POINTS = 2**24  # what follows the first loop of a batch has to wait for all of them


def _outer_product_as_loop(step: Step) -> Step:
    """transformers makes its rotary angles with a product of depth 1."""
    if not isinstance(step, Matmul) or step.depth != 1 or step.is_quantized:
        return step
    product = E.load(step.x.expand(step.epilogue.shape)) * E.load(step.weight.expand(step.epilogue.shape))
    value = E.substitute(step.epilogue.value, {E.ACCUMULATOR: product})
    return replace(step.epilogue, value=value, origins=step.origins)


def _may_join(step: Step, needed: list[Step]) -> bool:
    return isinstance(step, Loop) and is_small(step) and not any(write_alike(step, other) for other in needed)


def bundle_small_loops(graph: Graph) -> None:
    """Each small loop moves up to just behind the last larger step that it depends on."""
    graph.steps = list(map(_outer_product_as_loop, graph.steps))
    all_needs = dependencies(graph.steps)
    small = [
        _may_join(step, [graph.steps[n] for n in needs]) for step, needs in zip(graph.steps, all_needs, strict=True)
    ]
    # Work on weights joins only if it feeds such loops alone. The rest stays where `freeze` can take it out.
    others = (n for n, step in enumerate(graph.steps) if not small[n] or is_weight_step(step))
    for_others = {need for number in others for need in all_needs[number]}
    anchors: list[int] = []
    behind: dict[int, list[Loop]] = defaultdict(list)
    for number, (step, needs) in enumerate(zip(graph.steps, all_needs, strict=True)):
        prepares_weight = is_weight_step(step) and number in for_others
        if isinstance(step, Loop) and small[number] and not prepares_weight:
            anchors.append(max((anchors[need] for need in needs), default=-1))
            behind[anchors[-1]].append(step)
        else:
            anchors.append(number)
    larger = (number for number, anchor in enumerate(anchors) if anchor == number)
    graph.steps = bundled(behind[-1]) + [step for n in larger for step in (graph.steps[n], *bundled(behind[n]))]


def bundle_lone_loops(graph: Graph) -> None:
    """A graph of nothing else, as between Dynamo's graph breaks, is bound by its launches at a size that is new."""
    if graph.symbols and len(graph.steps) > _FEW_LAUNCHES and all(isinstance(step, Loop) for step in graph.steps):
        bundle_small_loops(graph)


def batch_loose_loops(graph: Graph) -> None:
    """Loops with no dependencies, such as autocast's casts of weights, move up to the first of their batch. Small
    ones with no dependents, such as the stores of running statistics, move to the end."""
    all_needs = dependencies(graph.steps)
    awaited = {need for needs in all_needs for need in needs}
    places: list[list[Any]] = []
    early: list[Loop] = []
    late: list[Loop] = []
    for number, (step, needs) in enumerate(zip(graph.steps, all_needs, strict=True)):
        if not isinstance(step, Loop) or not step.is_elementwise or domain.simplify(step).out.rank != 1:
            places.append([step])
        elif number not in awaited and is_small(step):
            late.append(step)
        elif needs:
            places.append([step])
        elif early and sum(hint(each.out.numel) for each in (*early, step)) <= _BATCH_POINTS:
            early.append(step)
        else:
            places.append(early := [step])
    graph.steps = [step for together in (*places, late) for step in bundled(together)]
