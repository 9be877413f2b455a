"""Constant folding: finds the work that depends on weights alone, and splits it off.

w2 = w * scale; y = conv(x, w2)  ->  once: w2 = w * scale;  at each call: y = conv(x, w2)
"""

from __future__ import annotations

from ...ir import expr as E
from ...ir.dtypes import QUANTIZED_TYPES
from ...ir.graph import Graph
from ...ir.instances import symbols_of
from ...ir.size import hint
from ...ir.steps import Launch, Loop, Step, is_pure
from ...ir.view import FLOAT_TYPES, Buffer, Opaque, Role, View, whole

_NUMBERS_IN_ELEMENT = {"int32": 8} | dict.fromkeys(QUANTIZED_TYPES, 1)
_MIN_MATRIX = 1024  # elements


def widens(step: Step) -> bool:
    """Whether it dequantizes a matrix of 8-bit numbers, or of nibbles packed in int32."""
    loop = step.op if isinstance(step, Launch) else step
    if not isinstance(loop, Loop) or loop.out.dtype not in FLOAT_TYPES or hint(loop.out.distinct) < _MIN_MATRIX:
        return False
    sources = (node.attr for node in E.loads(loop.value) if not node.args)
    return any(view.distinct * _NUMBERS_IN_ELEMENT.get(view.dtype, 0) == loop.out.distinct for view in sources)


def mark_static(graph: Graph) -> None:
    """A dequantized weight does not count as static: keeping it would take the memory that quantizing it saved."""
    given = {*graph.input_values(), *graph.output_values()}
    uses = [
        (is_pure(step) and not widens(step) and not symbols_of(step), step.reads(), step.writes())
        for step in graph.steps
    ]
    for _, _, writes in uses:
        for value in writes:
            if value not in given:
                value.role = Role.WEIGHT
    changed = True
    while changed:  # a buffer with several writers can turn out variable after it was first read
        changed = False
        for may_be_kept, reads, writes in uses:
            if not (may_be_kept and all(value.static for value in (*reads, *writes))):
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
    main = Graph([*graph.inputs, *results], graph.constants, late, graph.outputs, symbols=graph.symbols)
    return Graph(graph.inputs, graph.constants, early, results), main
