"""Made-up inputs that keep computed indices in range, as `table[ids - 1000]` needs ids of at least 1000."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from dataclasses import replace

import torch

from ..ir import expr as E
from ..ir.expr import Expr
from ..ir.instances import sizes_in
from ..ir.size import Point
from ..ir.steps import Loop, Step
from ..ir.view import allocate
from ..ops.comparison import nodes_of
from ..ops.reference import Tensors, expected


class NoIndexInRange(Exception):
    """No inputs were found on which the op could run, so no kernel for it can be checked."""


def _is_in_range(loop: Loop, index: Expr, tensors: Tensors) -> bool:
    """Only a maximum along one axis is kept, since an index of attention may have a value for each score."""
    axes = sorted(E.varying_axes(index))
    if len(axes) > 1 and not loop.reduced:
        loop, index = replace(loop, reduced=(axes.pop(),)), E.reduce("amax", index)
    shape = [n if d in axes else 1 for d, n in enumerate(loop.shape)]
    try:
        expected(Loop(allocate("int64", shape).expand(loop.shape), index, loop.reduced), tensors)
    except IndexError:
        return False
    return True


def _ranges(index: Expr) -> Iterator[tuple[int, int]]:
    """The first value and the length of each to try, widest first. An index's own constants say where to look."""
    nodes = E.walk(index)
    constants = [node.attr for node in nodes if node.op == "const"] + [n.attr[1] for n in nodes if n.op == "index"]
    magnitudes = (max(abs(value), 1 / abs(value)) for value in constants if value)  # x * 0.25 is as x // 4
    sizes = sorted({round(size) for size in magnitudes if size < 2**62} | {0, 1})[:8]
    pairs = list(itertools.combinations(sizes, 2))
    starts = [*sizes, *(a * b for a, b in pairs), *(a + b for a, b in pairs), *(b // a + 1 for a, b in pairs if a)]
    for length in dict.fromkeys((index.attr, max(1, index.attr // 8), 2, 1)):
        yield from ((sign * start, length) for start in dict.fromkeys(starts) if start < 2**62 for sign in (1, -1))


def _redraw(loop: Loop, index: Expr, tensors: Tensors, generator: torch.Generator) -> None:
    """All of the index's sources move together, or one alone while the others are 0."""
    sources = [tensors[buffer] for buffer in dict.fromkeys(node.attr.buffer for node in E.loads(index))]
    groups = [sources, *([source] for source in sources if len(sources) > 1)] if sources else []
    for (start, length), moving in itertools.product(_ranges(index), groups):
        for source in sources:
            source.zero_()
        for source in moving:
            source.copy_(torch.randint(length, source.shape, generator=generator, device=source.device) + start)
        if _is_in_range(loop, index, tensors):
            return


def with_longer_tables(step: Step, point: Point) -> list[Point]:
    """The point, and those to try next: a table with a symbol of its own may be too short for the positions."""
    limits = sizes_in([node.attr for node in nodes_of(step) if node.op == "checked"])
    longest = {each: each.high for size in limits for each in size.symbols}
    return [point, {**point, **longest}, {each: each.low for each in point} | longest] if longest else [point]


def bring_indices_into_range(loop: Loop, tensors: Tensors, generator: torch.Generator) -> None:
    """Changes the tensors behind each index that is out of range. It may find no values that will do."""
    for node in E.walk(loop.value):
        if node.op == "checked" and E.ACCUMULATOR not in E.walk(node) and not _is_in_range(loop, node, tensors):
            _redraw(loop, node, tensors, generator)
