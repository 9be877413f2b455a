"""Takes a gate or a scale for each sequence, as a diffusion transformer has them, into the matmul before it.

t = matmul(x, w); y[s, r] = t[s * rows + r] * gate[s]  ->  y = matmul(x, w) [sum * gate[row // rows]]
"""

from __future__ import annotations

from dataclasses import replace

from ...ir import domain
from ...ir import expr as E
from ...ir.expr import Expr
from ...ir.graph import Graph
from ...ir.size import hint
from ...ir.steps import Loop
from ...ir.view import View
from ...ops.contraction import Matmul
from .loops import absorb_consumers

_LEAST_ROWS = 64  # of a sequence


def _over_all_rows(loop: Loop) -> Loop:
    """Over (row, column), if it is over (sequence, row, column) only for the sake of such operands."""
    loop = domain.simplify(loop)
    if loop.out.rank != 3 or hint(loop.shape[1]) < _LEAST_ROWS or loop.place:
        return loop
    sequences, rows, columns = loop.shape
    shared = [n for n in E.loads(loop.value) if not n.args and n.attr.strides[0] and not n.attr.strides[1]]
    marks = {node: Expr("mark", node.dtype, (), number) for number, node in enumerate(shared)}
    flat = domain.reshape(replace(loop, value=E.substitute(loop.value, marks)), (sequences * rows, columns))
    if flat is None:
        return loop

    def lookup(view: View) -> Expr:
        return E.gather(view.select(1, 0), flat.shape, {0: E.apply("div", E.position(0, 2), rows)})

    lookups = {mark: lookup(node.attr) for node, mark in marks.items()}
    return replace(flat, value=E.substitute(flat.value, lookups))


def absorb_modulations(graph: Graph) -> None:
    absorb_consumers(graph, lambda producer, _: isinstance(producer, Matmul), _over_all_rows)
