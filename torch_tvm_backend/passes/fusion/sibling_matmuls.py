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
from ...ir.steps import Loop, Step, copy, origins_of
from ...ir.view import allocate
from ...ops.contraction import Matmul
from ...ops.projections import MAX_ROWS
from ..memory.relocate import read_through_copies, relocated
from ..memory.weights import is_weight_step


def _column_vectors(step: Matmul) -> list[Expr]:
    """The scales and biases of its epilogue, which are concatenated as the weights are."""
    return [node for node in E.loads(step.epilogue.value) if node.attr.strides[2] or not step.is_quantized]


def _template(step: Matmul, columns: int) -> tuple[Expr, list[Expr]]:
    """Its epilogue over so many columns, with a placeholder for each column vector, and those placeholders."""
    holes = {node: Expr("vector", node.dtype, (), (n, node.attr.dtype)) for n, node in enumerate(_column_vectors(step))}
    epilogue = replace(step.epilogue, value=E.substitute(step.epilogue.value, holes))
    return domain.narrow(epilogue, 2, 0, columns).value, list(holes.values())


def _sibling_key(uses: Uses, step: Matmul) -> object:
    """What siblings have in common, or None. Float products may add a bias, and quantized ones share any epilogue."""
    value, out, vectors = step.epilogue.value, step.epilogue.out, _column_vectors(step)
    constants = [step.weight.buffer, *(node.attr.buffer for node in vectors)]
    if highest(step.x.shape[1]) <= MAX_ROWS or step.x.buffer.static or not all(each.static for each in constants):
        return None
    if any(node.op == "index" or (node.op == "load" and node.args) for node in E.walk(value)):
        return None
    if any(any(node.attr.strides[:2]) for node in vectors):
        return None
    if step.is_quantized:
        key = step.x, step.weight.dtype, out.dtype, step.fast_sums, _template(step, 1)[0]
        return key if len(uses.writers[out.buffer]) == 1 else None
    is_plain = value is sum(vectors[:1], E.ACCUMULATOR) and not any(uses.writers[each] for each in constants)
    return (step.x, out.dtype, step.tf32, step.exact) if is_plain and step.x.shape[0] == 1 else None


def _merged(siblings: list[Matmul]) -> tuple[list[Step], list[Loop]]:
    """The concatenations and the wide product, then the copies that give each sibling its result."""
    model, total = max(siblings, key=lambda step: len(_column_vectors(step))), sum(step.columns for step in siblings)
    weight = allocate(model.weight.dtype, (*model.weight.shape[:2], total), (0, 2, 1))
    out = allocate(model.epilogue.out.dtype, (*model.x.shape[:2], total))
    value, holes = _template(model, total)
    dtypes = (
        {node.attr.dtype for node in nodes} for nodes in zip(*filter(None, map(_column_vectors, siblings)), strict=True)
    )
    vectors = [allocate(each.pop() if len(each) == 1 else "float32", (1, 1, total)) for each in dtypes]
    steps: list[Step] = []
    results, start = [], 0
    for step in siblings:
        steps.append(copy(step.weight, weight.narrow(2, start, step.columns)))
        own = [E.load(node.attr.narrow(1, 0, 1)) for node in _column_vectors(step)] or [E.const(0, "float32")]
        for vector, source in zip(vectors, own, strict=False):
            part = Loop(vector.narrow(2, start, step.columns), source)
            steps.append(part if step.is_quantized else domain.permute(part, 2))  # the ranks in stored records' keys
        results.append(copy(out.narrow(2, start, step.columns), step.epilogue.out))
        start += step.columns
    loads = {hole: E.load(vector.expand(out.shape)) for hole, vector in zip(holes, vectors, strict=True)}
    return [*steps, replace(model, weight=weight, epilogue=Loop(out, E.substitute(value, loads)))], results


def merge_sibling_matmuls(graph: Graph) -> None:
    """Each result is copied out of the wide one, for `read_through_copies` to undo.

    Float products are merged only if it will undo all those copies.
    """
    if any(isinstance(step, Matmul) and step.is_quantized for step in graph.steps):
        graph.steps.sort(key=lambda step: not is_weight_step(step))  # so that no sibling waits for its quantized weight
    uses, found = Uses(graph), defaultdict[object, dict[int, Matmul]](dict)
    for number, step in enumerate(graph.steps):
        if isinstance(step, Matmul) and (key := _sibling_key(uses, step)):
            found[key][number] = step
    replaced: dict[int, list[Step]] = {}
    for siblings in found.values():
        ready = {n: step for n, step in siblings.items() if uses.may_move(n, min(siblings))}
        if len(ready) < 2:
            continue
        (steps, results), first = _merged(list(ready.values())), min(ready)
        moves = (relocated(uses, copy(each.out, each.value.attr), n) for each, n in zip(results, ready, strict=True))
        if ready[first].is_quantized or None not in moves:
            merged = [replace(step, origins=origins_of(ready.values())) for step in (*steps, *results)]
            replaced |= {n: merged if n == first else [] for n in ready}
    if replaced:
        graph.steps = [new for number, step in enumerate(graph.steps) for new in replaced.get(number, [step])]
        read_through_copies(graph)
