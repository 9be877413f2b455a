"""A step on fresh buffers, so that equal operations at different places in a model look the same."""

from __future__ import annotations

import weakref
from dataclasses import dataclass, replace
from typing import Generic, TypeVar

from .keys import describe
from .size import Size, largest
from .steps import Launch, Loop, Step
from .view import ALIGNMENT, ITEM_SIZES, Buffer, Role, View

StepT = TypeVar("StepT", bound=Step)


@dataclass(frozen=True)
class Canonical(Generic[StepT]):
    step: StepT
    sources: list[tuple[Buffer, int]]  # for each fresh buffer in order: the original, and the byte offset into it
    text: str


def buffers_of(step: Step) -> list[Buffer]:
    return list(dict.fromkeys(view.buffer for view in step.operands() if isinstance(view, View)))


def canonical(step: StepT) -> Canonical[StepT]:
    """Its buffers keep only the roles that can change its kernel: a product's weights, and state that it writes."""
    spans: dict[Buffer, tuple[int, int]] = {}
    for view in step.operands():
        if isinstance(view, View):
            start = 0 if isinstance(view.offset, Size) else view.offset - view.offset % (ALIGNMENT // view.itemsize)
            low, high = spans.get(view.buffer, (start, view.end))
            spans[view.buffer] = min(low, start), largest(high, view.end)
    written = step.writes()

    def role(buffer: Buffer) -> Role:
        if buffer in written:
            return Role.STATE if buffer.role is Role.STATE else Role.TEMPORARY
        return Role.WEIGHT if buffer.static and not isinstance(step, Loop) else Role.TEMPORARY

    fresh = {old: Buffer(old.dtype, high - low, role(old)) for old, (low, high) in spans.items()}

    def move(view: View) -> View:
        return View(
            fresh[view.buffer], view.shape, view.expand(view.shape).strides, view.offset - spans[view.buffer][0]
        )

    moved = replace(step.map_views(move), origins=())
    originals = {new: old for old, new in fresh.items()}
    numbers = {buffer: number for number, buffer in enumerate(buffers_of(moved))}
    sources = [(originals[new], spans[originals[new]][0] * ITEM_SIZES[new.dtype]) for new in numbers]
    return Canonical(moved, sources, describe(moved, numbers))


_launch_forms: weakref.WeakKeyDictionary[Step, Canonical[Step]] = weakref.WeakKeyDictionary()


def launch_form(launch: Launch) -> Canonical[Step]:
    if launch.op not in _launch_forms:
        _launch_forms[launch.op] = canonical(launch.op)
    return _launch_forms[launch.op]
