"""Quantized projections of one input, such as Q, K and V, as one product with the weights side by side."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import replace

from ...ir import domain
from ...ir import expr as E
from ...ir.expr import Expr
from ...ir.graph import Graph
from ...ir.steps import Loop, Step, copy
from ...ir.uses import Uses
from ...ir.view import View, allocate
from ...ops.contraction import Matmul

_FEWEST_ROWS = 33  # with fewer, time goes to reading the weights, and a second copy of them would buy little


def _column_vectors(step: Matmul) -> list[Expr]:
    return [node for node in E.loads(step.epilogue.value) if node.attr.strides[2]]


def _pattern(uses: Uses, step: Step) -> object:
    """What siblings must have in common: all but their weights and their epilogues' scales and biases."""
    if not isinstance(step, Matmul) or not step.is_quantized or step.x.shape[1] < _FEWEST_ROWS or step.epilogue.place:
        return None
    vectors, value = _column_vectors(step), step.epilogue.value
    given = [step.weight, *(node.attr for node in vectors)]
    if step.x.buffer.static or not all(view.buffer.static for view in given):
        return None
    if any(node.attr.strides[1] for node in vectors) or len(uses.writers[step.epilogue.out.buffer]) > 1:
        return None
    if any(node.op == "index" or (node.op == "load" and node.args) for node in E.walk(value)):
        return None
    holes = {node: Expr("vector", node.dtype, (), (n, node.attr.dtype)) for n, node in enumerate(vectors)}
    value = domain.narrow(replace(step.epilogue, value=E.substitute(value, holes)), 2, 0, 1).value
    return step.x, step.weight.dtype, step.epilogue.out.dtype, step.fast_sums, value


def _merged(siblings: list[Matmul]) -> list[Step]:
    first, total = siblings[0], sum(step.columns for step in siblings)
    weight = allocate(first.weight.dtype, (*first.weight.shape[:2], total), (0, 2, 1))
    out = allocate(first.epilogue.out.dtype, (*first.x.shape[:2], total))
    vectors: list[View] = [allocate(node.attr.dtype, (1, 1, total)) for node in _column_vectors(first)]
    before: list[Step] = []
    after: list[Step] = []
    start = 0
    for step in siblings:
        sources = [step.weight, *(node.attr.narrow(1, 0, 1) for node in _column_vectors(step))]
        before += [copy(a, b.narrow(2, start, step.columns)) for a, b in zip(sources, (weight, *vectors), strict=True)]
        after.append(copy(out.narrow(2, start, step.columns), step.epilogue.out))
        start += step.columns
    value = domain.narrow(first.epilogue, 2, 0, total).value
    wider = _column_vectors(replace(first, epilogue=Loop(out, value)))
    value = E.substitute(value, {old: E.load(new.expand(out.shape)) for old, new in zip(wider, vectors, strict=True)})
    origins = tuple(origin for step in siblings for origin in step.origins)
    product = replace(first, weight=weight, epilogue=Loop(out, value))
    return [replace(step, origins=origins) for step in (*before, product, *after)]


def merge_quantized_siblings(graph: Graph) -> None:
    """Each result is copied out of the wide one, for `read_through_copies` to undo."""
    uses = Uses(graph)
    families: dict[object, dict[int, Matmul]] = defaultdict(dict)
    for number, step in enumerate(graph.steps):
        if isinstance(step, Matmul) and (pattern := _pattern(uses, step)):
            families[pattern][number] = step
    replaced: dict[int, list[Step]] = {}
    for siblings in families.values():
        first = min(siblings)
        ready = [n for n, step in siblings.items() if all(w < first for v in step.reads() for w in uses.writers[v])]
        if len(ready) > 1:
            replaced |= {n: [] for n in ready} | {ready[0]: _merged([siblings[n] for n in ready])}
    graph.steps = [new for number, step in enumerate(graph.steps) for new in replaced.get(number, [step])]
