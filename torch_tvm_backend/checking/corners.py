"""Proves that a constant tensor, at every size of a range, is a corner of itself at the top of the range.

A causal mask is, for example. One evaluation at the top then tells its values at all sizes.

It holds by induction over the steps, if sizes only bound their loops: an element then has the same formula at every
size, over elements with the same coordinates.
"""

from __future__ import annotations

from dataclasses import replace

from ..ir import domain
from ..ir import expr as E
from ..ir.expr import Expr
from ..ir.instances import at, sizes_in, symbols_of
from ..ir.size import evaluate, highest, hint, surely_le
from ..ir.steps import Loop, Step
from ..ir.view import Buffer, View
from ..ops.scan import Scan


def _without_wrapping(node: Expr) -> Expr:
    """A negative index counts from the end, which moves. Without that, it fails its check at the top of the range."""
    if node.op != "checked" or isinstance(node.attr, int) or node.args[0].op != "where":
        return node
    index = node.args[0].args[2]
    return E.checked(index, node.attr) if node.args[0] is E.where(index < 0, index + node.attr, index) else node


def _layout(out: View) -> View | None:
    """The whole buffer along the axes of a view that writes it, or a piece of it as in a concatenation."""
    pitches = sorted({1, *(stride for stride in E.load(out).attr.strides if stride)}, key=hint, reverse=True)
    pairs = list(zip((out.buffer.size, *pitches), pitches, strict=False))
    shape = tuple(outer // inner for outer, inner in pairs)
    return None if any(outer % inner for outer, inner in pairs) else View(out.buffer, shape, tuple(pitches))


def _has_fixed_coordinates(view: View, layout: View | None) -> bool:
    if not sizes_in((view.buffer, view.strides, view.offset)):
        return True
    mapping = domain.locate(view, layout) if layout else None
    return mapping is not None and not sizes_in((mapping.moves, mapping.origin))


def _stays_inside(index: Expr, points: tuple[int, ...], size: int) -> bool:
    """Beyond a varying end, a gather would give its fill value where a larger tensor has an element."""
    if isinstance(size, int) or index.op == "checked":
        return True
    strides, offset = index.attr if index.op == "index" else ((), size)
    return surely_le(offset + sum(max(t, 0) * (n - 1) for t, n in zip(strides, points, strict=False)) + 1, size)


def _has_one_formula(loop: Loop, layouts: dict[Buffer, View | None]) -> bool:
    nodes, loads = E.walk(loop.value), E.loads(loop.value)
    if sizes_in([node.attr for node in nodes if node.op in ("const", "index")]):
        return False
    if E.reductions(loop.value) and sizes_in([loop.shape[axis] for axis in loop.reduced]):
        return False
    gathered = (pair for node in loads for pair in zip(node.args[1:], node.attr.shape[loop.out.rank :], strict=True))
    if not all(_stays_inside(index, loop.shape, size) for index, size in gathered):
        return False
    views = [loop.out, *(node.attr for node in loads)]
    return all(_has_fixed_coordinates(view, layouts.get(view.buffer)) for view in views)


def at_top_of_range(steps: list[Step]) -> list[Step] | None:
    """The steps at the top of their range, if what they compute at any other size is a corner of that."""
    top = {each: each.high for step in steps for each in symbols_of(step)}
    layouts: dict[Buffer, View | None] = {}
    proven: list[Step] = []
    for step in steps:
        if symbols_of(step):
            if not isinstance(loop := step.loop if isinstance(step, Scan) else step, Loop):
                return None
            loop = replace(loop, value=E.rewrite(loop.value, _without_wrapping))
            layouts.setdefault(loop.out.buffer, _layout(loop.out))
            if any(evaluate(n, top) != highest(n) for n in loop.shape) or not _has_one_formula(loop, layouts):
                return None
            step = Scan(loop) if isinstance(step, Scan) else loop
        proven.append(step)
    return at(proven, top) if top else steps
