"""Merges projections of one input, such as Q, K and V, into one product with the weights side by side.

    q = matmul(x, wq); k = matmul(x, wk)  ->  w = cat(wq, wk); t = matmul(x, w); q, k are slices of t

That copies the weights, so it is for frozen ones. With few rows, `projections.py` merges them without the copy.
"""

from __future__ import annotations

from collections import defaultdict
from dataclasses import replace

from ...ir import domain
from ...ir import expr as E
from ...ir.expr import Expr
from ...ir.graph import Graph
from ...ir.hazards import Uses
from ...ir.size import highest
from ...ir.steps import Loop, Step, copy
from ...ir.view import View, allocate
from ...ops.contraction import Matmul
from ...ops.projections import MAX_ROWS
from ..memory.relocate import read_through_copies, relocated


def _plain_bias(matmul: Matmul) -> list[View] | None:
    """No view or one, if the epilogue does no more than add a constant row."""
    value = matmul.epilogue.value
    if value is E.ACCUMULATOR:
        return []
    if value.op != "add" or value.args[0] is not E.ACCUMULATOR or (bias := value.args[1]).op != "load" or bias.args:
        return None
    return (
        [bias.attr.select(0, 0).select(0, 0)] if bias.attr.buffer.static and bias.attr.strides[:2] == (0, 0) else None
    )


def _merge(uses: Uses, numbers: list[int], before: dict[int, list[Step]]) -> None:
    siblings = [step for number in numbers if isinstance(step := uses.steps[number], Matmul)]
    first, total = siblings[0], sum(step.weight.shape[2] for step in siblings)
    weight = allocate(first.x.dtype, (*first.weight.shape[:2], total), (0, 2, 1))
    out = allocate(first.epilogue.out.dtype, (*first.x.shape[:2], total))
    dtypes = {view.dtype for step in siblings for view in _plain_bias(step) or []}
    biases = [allocate(dtypes.pop() if len(dtypes) == 1 else "float32", (total,))] if dtypes else []
    copies: list[Step] = []
    moves, start = [], 0
    for step in siblings:
        columns = step.weight.shape[2]
        copies.append(copy(step.weight, weight.narrow(2, start, columns)))
        own = next(map(E.load, _plain_bias(step) or []), E.const(0, "float32"))
        copies += [Loop(bias.narrow(0, start, columns), own) for bias in biases]
        moves.append(copy(step.epilogue.out, out.narrow(2, start, columns)))
        start += columns
    if any(relocated(uses, move, number) is None for move, number in zip(moves, numbers, strict=True)):
        return
    for move, number in zip(moves, numbers, strict=True):
        for other, rewritten in (relocated(uses, move, number) or {}).items():
            uses.put(other, rewritten)
        uses.remove(number)
    value = sum((E.load(bias.expand(out.shape)) for bias in biases), E.ACCUMULATOR)
    origins = tuple(origin for step in siblings for origin in step.origins)
    uses.put(numbers[0], replace(first, weight=weight, epilogue=Loop(out, value), origins=origins))
    before[numbers[0]] = [replace(step, origins=origins) for step in copies]


def merge_sibling_matmuls(graph: Graph) -> None:
    uses = Uses(graph)
    families: dict[object, list[int]] = defaultdict(list)
    for number, step in enumerate(graph.steps):
        if isinstance(step, Matmul) and step.weight.buffer.static and (bias := _plain_bias(step)) is not None:
            given = not any(uses.writers[view.buffer] for view in (step.weight, *bias))
            if given and step.x.shape[0] == 1 and highest(step.x.shape[1]) > MAX_ROWS and not step.x.buffer.static:
                families[step.x, step.epilogue.out.dtype, step.tf32].append(number)
    before: dict[int, list[Step]] = {}
    for family in families.values():
        if len(numbers := [n for n in family if uses.may_move(n, family[0])]) > 1:
            _merge(uses, numbers, before)
    uses.commit(before)


def _column_vectors(step: Matmul) -> list[Expr]:
    return [node for node in E.loads(step.epilogue.value) if node.attr.strides[2]]


def _pattern(uses: Uses, step: Step) -> object:
    """What siblings must have in common: all but their weights and their epilogues' scales and biases."""
    if (
        not isinstance(step, Matmul)
        or not step.is_quantized
        or highest(step.x.shape[1]) <= MAX_ROWS
        or step.epilogue.place
    ):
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
        ready = [n for n in siblings if uses.may_move(n, first)]
        if len(ready) > 1:
            replaced |= {n: [] for n in ready} | {ready[0]: _merged([siblings[n] for n in ready])}
    graph.steps = [new for number, step in enumerate(graph.steps) for new in replaced.get(number, [step])]
    if replaced:
        read_through_copies(graph)
