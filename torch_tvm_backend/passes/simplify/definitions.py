"""Reads a buffer's values off the loop that writes it. Meant for graphs that fusion has not changed yet."""

from __future__ import annotations

from ...ir import domain
from ...ir import expr as E
from ...ir.expr import Expr
from ...ir.graph import Graph
from ...ir.size import surely_le
from ...ir.steps import Call, Loop, Step, is_pure
from ...ir.view import Buffer, Value, View
from ...ops.scan import Scan


def _without_padding(node: Expr) -> Expr:
    """A gather whose indices are affine and stay in range, as a plain load."""
    if node.op != "load" or not node.args or any(index.op != "index" for index in node.args[1:]):
        return node
    view, strides = node.attr, E.point_strides(node)
    shape, offset = view.shape[: len(strides)], view.offset
    for index, size, pitch in zip(node.args[1:], view.shape[len(shape) :], view.strides[len(shape) :], strict=True):
        steps, start = index.attr
        last = start + sum(step * (n - 1) for step, n in zip(steps, shape, strict=True))
        if not all(surely_le(0, each) for each in (start, *steps, size - 1 - last)):
            return node
        strides = tuple(t + step * pitch for t, step in zip(strides, steps, strict=True))
        offset += start * pitch
    return E.load(View(view.buffer, shape, strides, offset))


class Definitions:
    def __init__(self, graph: Graph) -> None:
        self._steps = graph.steps
        self._writers: dict[Value, list[Step]] = {}
        self._constant: dict[Value, bool] = {}  # whether it depends on no input, weight or literal tensor
        self._inlined: dict[Expr, Expr] = {}
        given = set(graph.input_values())
        for step in graph.steps:
            is_scatter = isinstance(step, Loop) and step.place
            plain = isinstance(step, Loop | Scan | Call) and is_pure(step) and not is_scatter
            constant = plain and all(self._constant.get(value, False) for value in step.reads())
            for value in step.writes():
                self._writers.setdefault(value, []).append(step)
                internal = isinstance(value, Buffer) and value not in given
                self._constant[value] = constant and internal and self._constant.get(value, True)

    def writer(self, view: View) -> Step | None:
        writers = self._writers.get(view.buffer, [])
        return writers[0] if len(writers) == 1 else None

    def of(self, load: Expr) -> Expr | None:
        """What a plain load reads, over the load's own domain, before it was rounded for storage."""
        loop = self.writer(load.attr) if load.plain_view else None
        if not isinstance(loop, Loop) or not loop.is_elementwise or not loop.out.covers_buffer:
            return None
        value = domain.value_at(load.attr, loop)
        return _without_padding(value) if value else None

    def source(self, value: Expr) -> Expr:
        """The same values, from before any copies."""
        while (copied := self.of(value)) and copied.plain_view and copied.attr.dtype == value.attr.dtype:
            value = copied
        return value

    def defining_op(self, value: Expr) -> Expr:
        """The operation behind any loads and roundings. The caller must not mind rounding, as with 0 and -inf."""
        while inner := value.args[0] if value.op == "round_to" else self.of(value):
            value = inner
        return value

    def inlined(self, value: Expr) -> Expr:
        """The same values, with as few loads as can be."""

        def rule(node: Expr) -> Expr:
            if node not in self._inlined:
                definition = self.of(node)
                self._inlined[node] = E.cast(self.inlined(definition), node.attr.dtype) if definition else node
            return self._inlined[node]

        return E.rewrite(value, rule)

    def is_constant(self, value: Expr) -> bool:
        return all(self._constant.get(load.attr.buffer, False) for load in E.loads(value))

    def producers(self, value: Expr) -> list[Step]:
        needed: set[Value] = {load.attr.buffer for load in E.loads(value)}
        found = []
        for step in reversed(self._steps):
            if needed.intersection(step.writes()):
                needed.update(step.reads())
                found.append(step)
        return found[::-1]
