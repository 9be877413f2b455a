"""Readers of a result that the kernel which makes it may take in, beside those of `statistics.py`."""

from __future__ import annotations

from dataclasses import dataclass

from ...ir import domain
from ...ir import expr as E
from ...ir.steps import Loop, Step
from . import Tentative
from .siblings import over_matrix


class WindowReader(Tentative):
    """A conv, and pooling or a depthwise conv of its result."""


class NormReader(Tentative):
    """A norm or a softmax, and the only loop that reads its result, such as pooling."""


@dataclass(frozen=True, eq=False)
class ExtraOutputs(Tentative):
    """A matmul and element-wise loops. In training, an activation's operand is saved beside its result."""

    loops: tuple[Loop, ...]  # over the epilogue's points, with its rounded value in place of their load of it


def extra_outputs(epilogue: Loop, reader: Step) -> ExtraOutputs | None:
    loops, out = over_matrix(reader.members, reader.outputs()), epilogue.out
    if not loops or not out.covers_buffer or any(loop.reduced or loop.out.numel != out.numel for loop in loops):
        return None
    reads = {node.attr for loop in loops for node in E.loads(loop.value, out.buffer)}
    if len(reads) != 1 or not (read := reads.pop()).covers_buffer or not (mapping := domain.locate(out, read)):
        return None
    stored = {E.load(out): E.cast(epilogue.value, out.dtype)}
    moved = (domain.remap(loop, mapping) for loop in loops)
    return ExtraOutputs(tuple(Loop(loop.out, E.substitute(loop.value, stored)) for loop in moved))
