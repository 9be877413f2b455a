"""Which steps must keep their order. `conflicts` is the only answer to that, and all else here builds on it.

A pass asks `Uses.may_move` before it moves a step, or fuses it into another. Schedules ask `dependencies`.
"""

from __future__ import annotations

import weakref
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import TypeVar

from .graph import Graph
from .size import surely_le
from .steps import Inherit, Step, is_pure, value_of
from .view import Buffer, Opaque, Role, Value, View, extent

StepT = TypeVar("StepT", bound=Step)
_MAX_WRITES = 64  # to one buffer that are told apart; the next waits for them all, which bounds the search
_Accesses = dict[Value, list[View | Opaque]]
_footprints: weakref.WeakKeyDictionary[Step, tuple[_Accesses, _Accesses]] = weakref.WeakKeyDictionary()


def _columns(view: View, pitch: int) -> tuple[int, int]:
    """The part of each row that a view may touch, with its buffer cut into rows of `pitch` elements."""
    start = view.offset % pitch
    stop = start + extent(view.shape, [stride % pitch for stride in view.strides])
    return (start, stop) if surely_le(stop, pitch) else (0, pitch)


def disjoint(a: View | Opaque, b: View | Opaque) -> bool:
    """Whether two views of one buffer, such as slices of a concatenation, surely share no element."""
    if not isinstance(a, View) or not isinstance(b, View):
        return False
    if surely_le(a.end, b.offset) or surely_le(b.end, a.offset):
        return True
    spans = ((_columns(a, pitch), _columns(b, pitch)) for pitch in set(b.strides) - {0, 1})
    return any(surely_le(first[1], second[0]) or surely_le(second[1], first[0]) for first, second in spans)


def _by_value(operands: Iterable[View | Opaque]) -> _Accesses:
    accesses: _Accesses = {}
    for operand in operands:
        accesses.setdefault(value_of(operand), []).append(operand)
    return accesses


def _footprint(step: Step) -> tuple[_Accesses, _Accesses]:
    """What it reads and writes. An `Inherit` counts as a write of its base: a later read would cost a copy."""
    if step not in _footprints:
        doomed = [step.base] if isinstance(step, Inherit) else []
        _footprints[step] = _by_value(step.loaded()), _by_value([*step.outputs(), *doomed])
    return _footprints[step]


def _meet(some: _Accesses, others: _Accesses) -> bool:
    return any(not disjoint(a, b) for value in some.keys() & others.keys() for a in some[value] for b in others[value])


def overwrites(writer: Step, reader: Step) -> bool:
    """Whether `writer` changes something that `reader` reads."""
    return _meet(_footprint(writer)[1], _footprint(reader)[0])


def write_alike(a: Step, b: Step) -> bool:
    return _meet(_footprint(a)[1], _footprint(b)[1])


def conflicts(a: Step, b: Step) -> bool:
    """A read after a write, a write after a read or a write, or two side effects."""
    return overwrites(a, b) or overwrites(b, a) or write_alike(a, b) or not (is_pure(a) or is_pure(b))


class StepSet:
    """Steps, indexed so that finding a conflict looks only at those which share a value."""

    def __init__(self) -> None:
        self._readers: dict[Value, list[Step]] = defaultdict(list)
        self._writers: dict[Value, list[Step]] = defaultdict(list)
        self._steps: set[Step] = set()
        self._impure: list[Step] = []

    def __contains__(self, step: Step) -> bool:
        return step in self._steps

    def add(self, step: Step) -> None:
        self._steps.add(step)
        self._impure += [] if is_pure(step) else [step]
        for table, values in zip((self._readers, self._writers), _footprint(step), strict=True):
            for value in values:
                table[value].append(step)

    def conflicts_with(self, step: Step) -> bool:
        reads, writes = _footprint(step)
        rivals = *(self._writers[v] for v in (*reads, *writes)), *(self._readers[v] for v in writes), self._impure[-1:]
        return any(conflicts(step, other) for each in rivals for other in reversed(each))


def dependencies(steps: Sequence[Step]) -> list[list[int]]:
    """For each step, earlier ones that it must follow. With theirs, those are all that it conflicts with."""
    readers: dict[Value, list[int]] = defaultdict(list)
    writers: dict[Value, list[int]] = defaultdict(list)
    fences: dict[Value | None, int] = {}  # the last step that waited for all before it; under None, the last effect
    result = []
    for number, step in enumerate(steps):
        reads, writes = _footprint(step)
        rivals = {n for value in (*reads, *writes) for n in writers[value]} | {n for v in writes for n in readers[v]}
        needs = {n for n in rivals if conflicts(steps[n], step)}
        effects = () if is_pure(step) else (None,)
        needs.update(fences[value] for value in (*reads, *writes, *effects) if value in fences)
        fences |= dict.fromkeys(effects, number)
        for value in (value for value in writes if len(writers[value]) >= _MAX_WRITES):
            needs.update(readers.pop(value, ()), writers.pop(value))
            fences[value] = number
        for table, values in ((readers, reads), (writers, writes)):
            for value in values:
                table[value].append(number)
        result.append(sorted(needs))
    return result


class Uses:
    """Who reads and writes each value, kept up to date while a pass edits steps. Steps keep their numbers."""

    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self.steps: dict[int, Step] = {}
        self.readers: dict[Value, set[int]] = defaultdict(set)
        self.writers: dict[Value, set[int]] = defaultdict(set)
        self.outputs = set(graph.output_values())
        for number, step in enumerate(graph.steps):
            self.put(number, step)

    def remove(self, number: int) -> None:
        step = self.steps.pop(number, None)
        for table, values in ((self.readers, step.reads()), (self.writers, step.writes())) if step else ():
            for value in values:
                table[value].discard(number)

    def put(self, number: int, step: Step) -> None:
        self.remove(number)
        self.steps[number] = step
        for table, values in ((self.readers, step.reads()), (self.writers, step.writes())):
            for value in values:
                table[value].add(number)

    def fuse(self, numbers: Iterable[int], at: int, step: Step) -> None:
        """Replaces these steps with one, in the place of step `at`."""
        for number in numbers:
            self.remove(number)
        self.put(at, step)

    def sole_writer(self, value: Value) -> int | None:
        """The step that makes the whole value. State has none: it holds a value before any step writes it."""
        writers = self.writers[value]
        return next(iter(writers)) if len(writers) == 1 and value.role is not Role.STATE else None

    def is_private_to(self, value: Value, reader: int) -> bool:
        return self.readers[value] == {reader} and value not in self.outputs

    def is_needed_beyond(self, value: Value, numbers: Iterable[int]) -> bool:
        """Whether it must be stored though these steps become one."""
        return value in self.outputs or value.role is Role.STATE or bool(self.readers[value].difference(numbers))

    def private_producers(self, reader: int, kind: type[StepT]) -> Iterator[tuple[int, StepT]]:
        """The steps of this kind that make a value for `reader` alone, and may move down to it."""
        for value in self.steps[reader].reads():
            source = self.sole_writer(value) if self.is_private_to(value, reader) else None
            if source is not None and isinstance(step := self.steps[source], kind) and self.may_move(source, reader):
                yield source, step

    def is_versioned(self, value: Value) -> bool:
        """Whether it is, or is inherited by, a version of a buffer that is meant to be written in place."""
        return any(isinstance(self.steps[number], Inherit) for number in self.readers[value] | self.writers[value])

    def may_move(self, number: int, to: int, *, along: Collection[int] = (), as_copy: bool = False) -> bool:
        """Whether a pure step may run in the place of step `to`, earlier or later. The steps `along` move with it.

        With `as_copy`, it stays and its work is repeated there, so only what it reads matters.
        """
        step, between = self.steps[number], range(min(number, to) + 1, max(number, to))
        sharers = {n for value in (*step.reads(), *step.writes()) for n in self.readers[value] | self.writers[value]}
        others = (self.steps[n] for n in sharers if n in between and n not in along)
        return not any(overwrites(other, step) if as_copy else conflicts(other, step) for other in others)

    def rename(self, old: Buffer, new: Buffer, offset: int = 0) -> None:
        def moved(view: View) -> View:
            return replace(view, buffer=new, offset=view.offset + offset) if view.buffer is old else view

        for number in self.readers[old] | self.writers[old]:
            self.put(number, self.steps[number].map_views(moved))

    def commit(self, before: Mapping[int, Sequence[Step]] | None = None) -> None:
        """Gives the graph the edited steps, and new ones `before` some of them."""
        inserted = before or {}
        self._graph.steps = [step for n in sorted(self.steps) for step in (*inserted.get(n, ()), self.steps[n])]
