"""Loops that read a matmul's result head by head, and mix the two halves of each head, as rotary embeddings do."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, replace

from ...ir import domain
from ...ir import expr as E
from ...ir.expr import Expr
from ...ir.size import hint
from ...ir.steps import Loop, Step
from ...ir.view import Opaque, View, put
from . import Pattern


@dataclass(frozen=True, eq=False)
class Section(Step):
    """A loop over (row axes..., head, half, column in the half), on the result's columns from `start`.

    It has `result_at` nodes where it read the result.
    """

    start: int
    loop: Loop

    def outputs(self) -> list[View | Opaque]:
        return [self.loop.out]

    @property
    def head_width(self) -> int:
        return 2 * self.loop.shape[-1]

    @property
    def stop(self) -> int:
        return self.start + self.loop.shape[-3] * self.head_width


@dataclass(frozen=True, eq=False)
class Rotary(Pattern):
    """The parts are a matmul and such loops."""

    sections: tuple[Section, ...]  # from its first column to its last


def result_at(half: int | None) -> Expr:
    """The matmul's result at the loop's point, but in the first or second half of the head unless `half` is None."""
    return Expr("result_at", "float32", (), half)


def as_section(step: Step, result: View) -> Section | None:
    """`result` is a matmul's dense (1, row, column) output."""
    if not isinstance(step, Loop) or not step.is_elementwise:
        return None
    loop, (_, rows, pitch) = domain.simplify(step), result.shape
    reads = [node.attr for node in E.loads(loop.value, result.buffer)]
    lower = min(reads, key=lambda view: (hint(view.offset), hint(view.distinct)))
    repeats = [axis for axis, stride in enumerate(lower.strides) if not stride]
    if lower.rank != loop.out.rank or len(repeats) != 1 or lower.shape[repeats[0]] != 2 or lower.strides[-1] != 1:
        return None
    half, heads = lower.shape[-1], lower.numel // rows // lower.shape[-1] // 2
    own = replace(lower, strides=put(lower.strides, repeats[0], half))
    row_axes = [own.shape[axis] for axis in own.order() if own.strides[axis] >= pitch]
    if not heads or lower.offset + heads * 2 * half > pitch or own.numel != rows * heads * 2 * half:
        return None
    layout = result.select(0, 0).narrow(1, lower.offset, heads * 2 * half).reshape((*row_axes, heads, 2, half))
    if layout is None or (mapping := domain.locate(layout, own)) is None:
        return None
    loop = domain.remap(loop, mapping)
    halves = {E.load(layout.narrow(layout.rank - 2, n, 1).expand(layout.shape)): result_at(n) for n in range(2)}
    loop = replace(loop, value=E.substitute(loop.value, halves | {E.load(layout): result_at(None)}), origins=())
    return None if result.buffer in loop.reads() else Section(lower.offset, loop)


def tiling_sections(found: Iterable[Section], result: View) -> tuple[Section, ...]:
    """Those that were found, if they follow one another from the first column on, and one that stores the rest."""
    found = sorted(found, key=lambda section: section.start)
    stops = [0, *(section.stop for section in found)]
    if [section.start for section in found] != stops[:-1]:
        return ()
    width, rest = found[0].head_width, result.shape[2] - stops[-1]
    if any(section.head_width != width for section in found) or rest % width:
        return ()
    if rest:
        out = result.select(0, 0).narrow(1, stops[-1], rest).split(1, rest // width, 2, width // 2)
        found.append(Section(stops[-1], Loop(out, result_at(None))))
    return tuple(found)
