"""A function of scalars that a higher-order op takes, such as a `score_mod`, as one expression over a domain.

Before: lambda score, b, h, q, k: score + slopes[h] * (k - q)
After:  ACCUMULATOR + load(slopes, along axis 1) * index((0, 0, -1, 1))
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from torch import fx

from ..ir import domain
from ..ir import expr as E
from ..ir.expr import Expr
from ..ir.size import Size
from ..ir.steps import Call, Loop, Step
from ..ir.view import HALF_TYPES, Buffer, Shape, View, allocate
from .builder import Builder
from .indexing import INDEX_CHECK, check_on_cpu
from .registry import require


@dataclass(frozen=True)
class Subgraph:
    """`lower` takes the module and its arguments, and gives its steps and its result."""

    module: fx.GraphModule
    lower: Callable[[fx.GraphModule, Sequence[Any]], tuple[list[Step], Any]]
    dtypes: Sequence[str]  # of the arguments


def _affine(node: Expr, rank: int) -> list[int] | None:
    operands = [terms for arg in node.args if (terms := domain.affine_terms(arg, rank))]
    if node.dtype not in domain.INDEX_TYPES or not operands or len(operands) < len(node.args):
        return None
    if node.op in ("cast", "neg"):
        return [term if node.op == "cast" else -term for term in operands[0]]
    if node.op in ("add", "sub"):
        return [a + b if node.op == "add" else a - b for a, b in zip(*operands, strict=True)]
    if node.op == "mul" and any(arg.op == "const" for arg in node.args):
        terms, (*_, factor) = operands if node.args[1].op == "const" else operands[::-1]
        return [term * factor for term in terms]
    return None


class _Inliner:
    def __init__(self, shape: Shape, arguments: dict[Buffer, Expr]) -> None:
        self.shape, self.arguments, self.loops = shape, arguments, dict[Buffer, Loop]()
        self._known: dict[tuple[Expr, tuple[Expr, ...]], Expr] = {}

    def _simplified(self, node: Expr) -> Expr:
        """Arithmetic on positions becomes one `index`, whose bounds settle wrapping and checks."""
        if (terms := _affine(node, len(self.shape))) and not any(isinstance(term, Size) for term in terms[:-1]):
            index = E.index(terms[:-1], terms[-1], node.dtype)
            if domain.always_within(E.index(terms[:-1], terms[-1] + 2**30), self.shape, 2**31):
                return index
        if node.op == "where" and (test := node.args[0]).op == "lt" and test.args[1] is E.const(0, test.args[1].dtype):
            return node.args[2] if domain.always_within(test.args[0], self.shape, 2**31) else node
        if node.op == "checked" and domain.always_within(node.args[0], self.shape, node.attr):
            return node.args[0]
        return node.args[0] if node.op == "round_to" and node.attr in HALF_TYPES else node  # see `in_subgraph`

    def _sum(self, terms: Sequence[tuple[Expr, int]], offset: int, dtype: str) -> Expr:
        total = sum((E.cast(at, dtype) * factor for at, factor in terms if factor), E.const(offset, dtype))
        return E.rewrite(total, self._simplified)

    def _gather(self, view: View, indices: Sequence[Expr], fill: E.Scalar) -> Expr:
        spread = View(view.buffer, (*self.shape, *view.shape), (0,) * len(self.shape) + view.strides, view.offset)
        return domain.strided_load(spread, indices, fill)

    def element(self, view: View, indices: Sequence[Expr], fill: E.Scalar = 0) -> Expr:
        if view.buffer in self.arguments:
            return self.arguments[view.buffer]
        if (loop := self.loops.get(view.buffer)) is None:
            return self._gather(view, indices, fill)
        mapping = domain.locate(view, loop.out)
        require(mapping, "a function of the score that reshapes what it looks up")
        assert mapping is not None
        moves = [(at, *move) for at, move in zip(indices, mapping.moves, strict=True) if move]
        point = [
            self._sum([(at, step) for at, along, step in moves if along == axis], start, "int64")
            for axis, start in enumerate(mapping.origin)
        ]
        return self._at(loop.value, tuple(point))

    def _at(self, value: Expr, point: tuple[Expr, ...]) -> Expr:
        def rule(node: Expr) -> Expr:
            if node.op == "index":
                return self._sum(list(zip(point, node.attr[0], strict=True)), node.attr[1], node.dtype)
            if node.op == "load":
                return self.element(node.attr, [*point, *node.args[1:]], node.args[0].attr if node.args else 0)
            return self._simplified(node)

        if (value, point) not in self._known:
            self._known[value, point] = E.rewrite(value, rule)
        return self._known[value, point]


def inline(b: Builder, graph: Subgraph, scalars: Sequence[Expr], captured: Sequence[Any], shape: Shape) -> Any:
    """The graph's result, or each of its results, over `shape`. What does not depend on `scalars` runs before."""
    arguments = [allocate(dtype, ()) for dtype in graph.dtypes[: len(scalars)]]
    given = {v.buffer: E.cast(x, E.compute_type(v.dtype)) for v, x in zip(arguments, scalars, strict=True)}
    steps, result = graph.lower(graph.module, [*arguments, *captured])
    inliner, varying = _Inliner(shape, given), set[Any](given)
    for step in steps:
        is_pointwise = isinstance(step, Loop) and not step.reduced and not step.place
        is_whole = isinstance(step, Loop) and step.out.covers_buffer
        if varying.isdisjoint(step.reads()):
            b.emit(step)
        elif not (isinstance(step, Call) and step.name == INDEX_CHECK):  # `check_on_cpu` replaces those
            require(is_pointwise and is_whole, f"{step.origins[0].op} in a function of the score")
            varying.update(step.writes())
        if isinstance(step, Loop) and is_pointwise and is_whole and (step.out.buffer in varying or not step.out.rank):
            inliner.loops[step.out.buffer] = step

    def expression(view: View | None) -> Expr | None:
        if view is None:
            return None
        require(isinstance(view, View) and view.numel == 1, "a function of the score that gives no scalar")
        value = inliner.element(view, [E.const(0, "int32")] * view.rank)
        for index in (node for node in E.walk(value) if node.op == "checked"):
            check_on_cpu(b, index, shape)
        return value

    return list(map(expression, result)) if isinstance(result, list | tuple) else expression(result)
