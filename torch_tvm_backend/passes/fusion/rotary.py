"""Rotary embeddings, in the kernel of the large product that makes their queries and keys."""

from __future__ import annotations

from ...ir.graph import Graph
from ...ir.steps import Loop
from ...ir.target import Target
from ...ir.uses import Uses
from ...ir.view import View, dense_strides, extent
from ...kernels.gemm.sm90 import large
from ...ops.contraction import Matmul
from ...ops.group import Fused
from ...ops.group.rotary import as_section


def _lies_right_of(view: View, column: int, pitch: int) -> bool:
    start = view.offset % pitch
    return column <= start <= pitch - extent(view.shape, [stride % pitch for stride in view.strides])


def _with_rotations(uses: Uses, matmul: Matmul) -> tuple[list[int], Fused] | None:
    """The loops that join the product, and the step that takes the place of the last of them."""
    result = matmul.epilogue.out
    readers = {number: uses.steps[number] for number in sorted(uses.readers[result.buffer])}
    sections = {number: section for number, step in readers.items() if (section := as_section(step, result))}
    if not sections or any(number < max(sections) for number in readers.keys() - sections.keys()):
        return None
    loops = [step for number in sections if isinstance(step := readers[number], Loop)]
    if any(reader <= max(sections) for loop in loops for reader in uses.readers[loop.out.buffer]):
        return None
    stop, pitch = max(section.stop for section in sections.values()), result.shape[2]
    others = (view for number in readers.keys() - sections.keys() for view in readers[number].inputs())
    if not all(_lies_right_of(v, stop, pitch) for v in others if isinstance(v, View) and v.buffer is result.buffer):
        return None
    rest = [result.narrow(2, stop, pitch - stop)] if stop < pitch else []
    origins = tuple(origin for step in (matmul, *loops) for origin in step.origins)
    return list(sections), Fused((matmul, *loops), (*(loop.out for loop in loops), *rest), origins=origins)


def fuse_rotations(graph: Graph, target: Target) -> None:
    uses = Uses(graph)
    for number, step in enumerate(graph.steps):
        if not isinstance(step, Matmul) or step.epilogue.place or step.x.shape[0] > 1:
            continue
        out = step.epilogue.out
        if out.buffer in uses.outputs or not out.covers_buffer or not out.has_strides(dense_strides(out.shape)):
            continue
        if (found := _with_rotations(uses, step)) and large.configs(found[1], target):
            loops, fused = found
            for each in (number, *loops):
                uses.remove(each)
            uses.put(loops[-1], fused)
    uses.commit()
