"""Checks a graph's use of memory against the graph that lowering made.

Checks of single kernels cannot see a pass that connects right kernels wrongly. `Validator(graph)` notes which version
of a buffer each step reads, while each version still has a buffer of its own. `check` then holds any later form of
the graph to four rules:

1. No step, and no output, reads memory that was not written.
2. Each step finds its version in memory: not yet overwritten, and no longer waiting for a write.
3. Each write to state reaches the caller's tensor.
4. The collectives are all there, in their order.

It shares no reasoning with the passes' hazard query, and reports only what is surely wrong.
"""

from __future__ import annotations

import functools
import operator
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace
from types import SimpleNamespace

import numpy as np

from .graph import Graph
from .size import hint
from .steps import Call, Collective, Commit, Inherit, Step, value_of, views_in
from .view import Buffer, Opaque, Value, View

_MAX_WORK = 10**5  # for NumPy's exact test of overlap


class InvalidGraph(Exception):
    def __init__(self, problem: str, step: Step | None = None) -> None:
        super().__init__(problem)
        self.origins = step.origins if step else ()


@dataclass(frozen=True)
class _Write:
    position: int
    view: View
    sources: int  # a bit set of the lowered steps that it stands for


def _addresses(view: View) -> np.ndarray:
    """An array with a byte for each element, and no memory behind it. Sizes that vary take a typical value."""
    shape, strides = (tuple(map(hint, sizes)) for sizes in (view.shape, view.strides))
    layout = {"shape": shape, "strides": strides, "typestr": "|u1", "data": (2**40 + hint(view.offset), True)}
    return np.asarray(SimpleNamespace(__array_interface__=layout))


def _overlap(a: View, b: View) -> bool:
    try:
        return np.shares_memory(_addresses(a), _addresses(b), max_work=_MAX_WORK)  # type: ignore[arg-type]
    except np.exceptions.TooHardError:
        return True


def _least_elements(view: View) -> int:
    """Sliding windows visit an element several times, so axes that interleave are not counted."""
    count, span = 1, 1
    for stride, size in sorted(zip(map(hint, view.strides), map(hint, view.shape), strict=True)):
        if stride >= span:
            count, span = count * size, span + stride * (size - 1)
    return count


def _sources(step: Step) -> int:
    return functools.reduce(operator.or_, (1 << origin.step for origin in step.origins if origin.step >= 0), 0)


def _collectives(steps: list[Step]) -> list[int]:
    return [_sources(step) for step in steps if isinstance(step, Collective)]


class _Memory:
    """What has been written so far."""

    def __init__(self, graph: Graph) -> None:
        self._whole: set[Value] = {*graph.input_values(), *graph.constants}
        self._pieces: dict[Value, list[View]] = defaultdict(list)
        self._counts: dict[Value, int] = defaultdict(int)

    def write(self, operand: View | Opaque, *, whole: bool) -> None:
        value = value_of(operand)
        if isinstance(operand, View) and not whole:
            self._pieces[value].append(operand)
            self._counts[value] += hint(operand.distinct)
            whole = self._counts[value] >= hint(operand.buffer.size)
        if whole or isinstance(operand, Opaque):
            self._whole.add(value)

    def holds(self, operand: View | Opaque) -> bool:
        value = value_of(operand)
        if value in self._whole or isinstance(operand, Opaque):
            return value in self._whole
        written = sum(hint(piece.distinct) for piece in self._pieces[value] if _overlap(piece, operand))
        return written >= _least_elements(operand)


def _check_initialized(graph: Graph) -> None:
    memory = _Memory(graph)
    for step in graph.steps:
        made: set[Value] = set()  # a group hands these on without storing them
        for part in step.members:
            if not all(value_of(operand) in made or memory.holds(operand) for operand in part.inputs()):
                raise InvalidGraph("it reads memory that was not written", step)
            made.update(part.writes())
        for operand in step.outputs():
            memory.write(operand, whole=isinstance(step, Call))
    if not all(memory.holds(out) for out in graph.outputs if isinstance(out, View | Opaque)):
        raise InvalidGraph("an output was not written")


def _check_own_writes(step: Step) -> None:
    """Only an element-wise loop may read what it overwrites, and only at the same point."""
    for out in views_in(step.outputs()) if not set(step.reads()).isdisjoint(step.writes()) else ():
        is_elementwise = any(store.out == out and not store.reduced for store in step.inner_loops())
        for view in (view for view in views_in(step.loaded()) if view.buffer is out.buffer):
            if not (is_elementwise and view.is_laid_out_as(out)) and _overlap(view, out):
                raise InvalidGraph("it overwrites its own operand while other threads read it", step)


class Validator:
    """It numbers the origins of the lowered graph's steps, by which it knows them after fusion.

    A version of a buffer is the bit set of the steps that made it, so an input's first version is 0. A family is all
    versions of one tensor, which may come to share their memory.
    """

    def __init__(self, graph: Graph) -> None:
        graph.steps = [
            replace(step, origins=tuple(replace(origin, step=number) for origin in step.origins))
            for number, step in enumerate(graph.steps)
        ]
        self._family, self._collectives = self._families(graph.steps), _collectives(graph.steps)
        self._writers: dict[Value, int] = defaultdict(int)  # by family
        self._wanted: dict[int, list[tuple[Value, int]]] = defaultdict(list)  # by step: families and versions
        self._commits: list[tuple[Commit, int, int]] = []  # with the last writes, and with all partial ones
        versions: dict[Value, int] = defaultdict(int)
        inherited: dict[Value, int] = {}  # for a later version, the partial writes so far
        last: dict[Value, int] = defaultdict(int)
        for number, step in enumerate(graph.steps):
            reads = {view.buffer for view in views_in(step.loaded()) if view.buffer in self._family}
            self._wanted[number] = [(self._family[buffer], versions[buffer]) for buffer in reads]
            for value in (value for value in step.writes() if value in self._family):
                self._writers[self._family[value]] |= 1 << number
                if isinstance(step, Commit):
                    self._commits.append((step, last[step.source.buffer], inherited.get(step.source.buffer, 0)))
                elif isinstance(step, Inherit):
                    versions[value] = versions[step.base.buffer] | 1 << number
                    inherited[value] = inherited.get(step.base.buffer, 0)
                else:
                    versions[value] |= 1 << number
                    last[value] |= 1 << number
                    inherited |= {value: inherited[value] | 1 << number} if value in inherited else {}

    @staticmethod
    def _families(steps: list[Step]) -> dict[Value, Value]:
        family: dict[Value, Value] = {}
        for step in reversed(steps):
            if isinstance(step, Inherit | Commit):
                (old,), (new,) = step.reads(), step.writes()
                family.setdefault(old, family.setdefault(new, new))
        return family

    def check(self, graph: Graph) -> None:
        _check_initialized(graph)
        steps = [part for step in graph.steps for part in step.members]
        if _collectives(steps) != self._collectives:
            raise InvalidGraph("a collective was dropped, repeated or moved past another")
        writes: dict[Buffer, list[_Write]] = defaultdict(list)
        for position, step in enumerate(steps):
            _check_own_writes(step)
            for view in (view for view in views_in(step.outputs()) if view.buffer in self._family):
                if not isinstance(step, Commit):  # until they are put in place, commits all happen at once
                    own = _sources(step) & self._writers[self._family[view.buffer]]
                    writes[view.buffer].append(_Write(position, view, own))
        for position, step in enumerate(steps if writes else ()):
            self._check_versions(step, position, writes)
        self._check_commits(steps)

    def _check_versions(self, step: Step, position: int, writes: dict[Buffer, list[_Write]]) -> None:
        own = _sources(step)

        def problems(view: View, version: int) -> Iterator[str]:
            for write in writes.get(view.buffer, ()):
                belongs = write.sources & version or (version and not write.sources)
                if write.position < position and not belongs and _overlap(view, write.view):
                    yield "it reads an old value that has been overwritten"
                if write.position > position and write.sources & version & ~own and _overlap(view, write.view):
                    yield "it reads a value before a write to it"

        for family, version in (want for origin in step.origins for want in self._wanted.get(origin.step, ())):
            if version and not version & ~own:  # fusion has the step compute that version itself
                continue
            views = (view for view in views_in(step.loaded()) if self._family.get(view.buffer) is family)
            found = [next(problems(view, version), "") for view in views]
            if found and all(found):
                raise InvalidGraph(found[0], step)

    def _check_commits(self, steps: list[Step]) -> None:
        present, stored = 0, defaultdict[Value, int](int)
        for step in steps if self._commits else ():
            present |= _sources(step)
            for value in step.writes():
                stored[value] |= _sources(step)
        for commit, last, partial in self._commits:
            state = stored[commit.state.buffer]
            if not state or partial & ~present or (not state & _sources(commit) and last & present & ~state):
                raise InvalidGraph("its write does not reach the caller's tensor", commit)
