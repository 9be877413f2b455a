"""The axes of attention's scores, cut finer where a bias was built in another shape, as for an image's rows."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace

from ...ir import domain
from ...ir import expr as E
from ...ir.expr import Expr
from ...ir.size import highest
from ...ir.steps import Loop
from ...ir.view import Shape, View, allocate, put, reshape_strides
from .definitions import Definitions

BATCH, HEAD, QUERY, KEY = range(4)


@dataclass(frozen=True)
class ScoreAxes:
    shape: Shape
    owners: Shape = (BATCH, HEAD, QUERY, KEY)  # for each axis, the one of attention's four that it is a part of

    def parts_of(self, owner: int) -> list[int]:
        return [axis for axis, each in enumerate(self.owners) if each == owner]

    def varying(self, value: Expr) -> set[int]:
        """Among attention's four."""
        return {self.owners[axis] for axis in E.varying_axes(value)}

    def is_pairwise(self, value: Expr) -> bool:
        return self.varying(value) >= {QUERY, KEY}

    def stored_shape(self, value: Expr) -> Shape:
        axes = E.varying_axes(value)
        return tuple(size if axis in axes else 1 for axis, size in enumerate(self.shape))

    def elements(self, value: Expr) -> int:
        """At the top of the range."""
        return highest(math.prod(self.stored_shape(value)))

    def expanded(self, definitions: Definitions, value: Expr) -> tuple[ScoreAxes, Expr]:
        """The value in terms of what it is computed from, over axes that are cut as far as that needs."""
        axes, loop, opaque = self, Loop(allocate("float32", self.shape), value), set[Expr]()
        while load := next((each for each in E.loads(loop.value) if each.plain_view and each not in opaque), None):
            writer = definitions.writer(load.attr)
            if not isinstance(writer, Loop) or not writer.is_elementwise:
                opaque.add(load)
            elif load.dtype == "float32" and not (
                axes.is_pairwise(load) or writer.is_copy or definitions.is_constant(load)
            ):
                opaque.add(load)  # a small activation
            elif definition := definitions.of(load):
                loop = replace(loop, value=E.substitute(loop.value, {load: definition}))
            elif axes.is_pairwise(load) and (split := domain.find_split(load.attr, writer.out)):
                axis, inner = split
                loop = domain.split(loop, axis, loop.shape[axis] // inner, inner)
                axes = ScoreAxes(loop.shape, put(axes.owners, axis, *[axes.owners[axis]] * 2))
            else:
                opaque.add(load)
        return axes, loop.value

    def _coordinate(self, axis: int) -> Expr:
        parts = self.parts_of(self.owners[axis])
        value = E.position(self.owners[axis], 4)
        if axis != parts[-1]:
            value = E.apply("div", value, math.prod(self.shape[each] for each in parts if each > axis))
        return value if axis == parts[0] else E.apply("rem", value, self.shape[axis])

    def merged(self, value: Expr) -> Expr:
        """Over (batch, head, query, key). An access that is not affine in those takes quotients and remainders."""
        groups = [self.parts_of(owner) for owner in range(4)]
        shape = tuple(math.prod(self.shape[axis] for axis in group) for group in groups)

        def rule(node: Expr) -> Expr:
            if node.op not in ("index", "load"):
                return node
            old, strides, computed = E.point_strides(node), list[int](), list[int]()
            for group, size in zip(groups, shape, strict=True):
                affine = reshape_strides([self.shape[d] for d in group], [old[d] for d in group], (size,))
                strides += affine or (0,)
                computed += [] if affine else [axis for axis in group if old[axis]]
            if node.op == "index":
                terms = (E.cast(self._coordinate(axis), node.dtype) * old[axis] for axis in computed)
                return sum(terms, E.index(strides, node.attr[1], node.dtype))
            view, indexed = node.attr, [*range(len(old), node.attr.rank), *computed]
            sizes, pitches = ([each[axis] for axis in indexed] for each in (view.shape, view.strides))
            indices = [*node.args[1:], *map(self._coordinate, computed)]
            fill = node.args[0].attr if node.args else 0
            return E.load(View(view.buffer, (*shape, *sizes), (*strides, *pitches), view.offset), indices, fill)

        return E.rewrite(value, rule)


def _is_position(node: Expr) -> bool:
    """An `arange` in a type that holds it exactly."""
    if node.op == "cast":
        return node.dtype in ("int32", "int64", "float32") and _is_position(node.args[0])
    return node.op == "index" and set(node.attr[0]) <= {0, 1} and highest(abs(node.attr[1])) < 2**22


def is_relative(value: Expr) -> bool:
    """Whether it depends on the last two axes only through key - query."""
    drifts: dict[Expr, int | None] = {}  # what a step along the diagonal adds, if that is a constant
    for node in E.walk(value):
        args = [drifts[arg] for arg in node.args]
        known = [each for each in args if each is not None]
        is_exact = all(arg.dtype in ("int32", "int64") or _is_position(arg) for arg in node.args)
        if node.op == "index":
            drifts[node] = sum(E.point_strides(node)[-2:])
        elif len(known) < len(args) or (node.op == "load" and any(E.point_strides(node)[-2:])):
            drifts[node] = None
        elif not any(known) or (is_exact and node.op in E.COMPARISONS and known[0] == known[1]):
            drifts[node] = 0
        elif _is_position(node):
            drifts[node] = known[0]
        elif is_exact and node.op in ("add", "sub", "neg"):
            drifts[node] = sum(known) if node.op == "add" else sum(known[:-1]) - known[-1]
        else:
            drifts[node] = None
    return drifts[value] == 0
