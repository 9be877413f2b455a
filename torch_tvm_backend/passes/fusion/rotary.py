"""Fuses rotary embeddings into the large matmul that makes their queries and keys.

t = matmul(x, w); q = rotate(t[:, :n]); k = rotate(t[:, n:m])  ->  q, k, t[:, m:] = group(all three)
"""

from __future__ import annotations

from collections.abc import Callable

from ...ir.graph import Graph
from ...ir.hazards import Uses, disjoint
from ...ir.steps import views_in
from ...ir.view import View, dense_strides
from ...ops.contraction import Matmul
from ...ops.group import Group
from ...ops.group.rotary import Rotary, as_section, tiling_sections


def _with_rotations(uses: Uses, number: int, result: View) -> tuple[list[int], Group] | None:
    """The steps that become a group, which takes the place of the last."""
    readers = {n: uses.steps[n] for n in sorted(uses.readers[result.buffer])}
    found = {n: section for n, step in readers.items() if (section := as_section(step, result))}
    numbers, rotated = [number, *found], {section.loop.out.buffer for section in found.values()}
    if not found or not (sections := tiling_sections(found.values(), result)):
        return None
    if any(rotated.intersection(readers[n].reads()) for n in found):
        return None
    if not all(uses.may_move(n, numbers[-1], along=numbers) for n in numbers):
        return None
    stop, width = max(section.stop for section in found.values()), result.shape[2]
    others = (view for n in readers.keys() - found.keys() for view in views_in(readers[n].inputs()))
    if not all(disjoint(view, result.narrow(2, 0, stop)) for view in others if view.buffer is result.buffer):
        return None
    rest = [result.narrow(2, stop, width - stop)] if stop < width else []
    results = [*(view for n in found for view in readers[n].outputs()), *rest]
    return numbers, Group.of(Rotary(sections), [uses.steps[n] for n in numbers], results)


def fuse_rotations(graph: Graph, has_kernel: Callable[[Group], bool]) -> None:
    uses = Uses(graph)
    for number, step in enumerate(graph.steps):
        if not isinstance(step, Matmul) or step.epilogue.place or step.x.shape[0] != 1:
            continue
        out = step.epilogue.out
        if out.buffer in uses.outputs or not out.covers_buffer or not out.has_strides(dense_strides(out.shape)):
            continue
        if (found := _with_rotations(uses, number, out)) and has_kernel(found[1]):
            numbers, group = found
            uses.fuse(numbers, numbers[-1], group)
    uses.commit()
