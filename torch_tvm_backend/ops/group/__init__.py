"""Several steps that one kernel may run together. Each other file here matches one pattern of them.

A group's kernel is taken only if it beats the parts run one by one.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, TypeVar

from ...ir.steps import Loop, Node, Step, origins_of, value_of, views_in
from ...ir.view import Opaque, Value, View


@dataclass(frozen=True, eq=False)
class Pattern(Node):
    """How a group's parts fit together. Its fields hold what matching found, in the form that kernels take."""

    label: ClassVar[str] = "Fused"  # the group's name in the key of a tuning record
    rounds: ClassVar[bool] = False  # whether a 16-bit value is rounded on its way from one part to another

    def key_terms_of(self, group: Group) -> dict[str, Any]:
        return {"parts": group.parts, "results": group.results}

    def summary_of(self, group: Group) -> str:
        return " + ".join(part.summary() for part in group.parts)


class Tentative(Pattern):
    """A step and a reader of its result. They stay in the graph, with races of their own, until dispatch has found
    the group to be faster than their sum."""

    label, rounds = "Tentative", True


PatternT = TypeVar("PatternT", bound=Pattern)


@dataclass(frozen=True, eq=False)
class Group(Step):
    """Its parts, in order. Whatever they write beside `results` is read by no other step, and need not be stored."""

    parts: tuple[Step, ...]
    results: tuple[View, ...]
    pattern: Pattern

    @classmethod
    def of(cls, pattern: Pattern, parts: Sequence[Step], results: Iterable[View | Opaque]) -> Group:
        return cls(tuple(parts), tuple(views_in(results)), pattern, origins=origins_of(parts))

    def outputs(self) -> list[View | Opaque]:
        return list(self.results)

    def inputs(self) -> list[View | Opaque]:
        found: list[View | Opaque] = []
        made: set[Value] = set()
        for part in self.members:
            found += [operand for operand in part.inputs() if value_of(operand) not in made]
            if not any(loop.place for loop in part.inner_loops()):
                made.update(view.buffer for view in views_in(part.outputs()) if view.covers_buffer)
        return found

    @property
    def members(self) -> Sequence[Step]:
        return [member for part in self.parts for member in part.members]

    def inner_loops(self) -> Sequence[Loop]:
        return [loop for part in self.parts for loop in part.inner_loops()]

    def key_terms(self) -> tuple[str, dict[str, Any]]:
        return self.pattern.label, self.pattern.key_terms_of(self)

    def summary(self) -> str:
        return self.pattern.summary_of(self)


def pattern_of(step: Step, kind: type[PatternT]) -> PatternT | None:
    return step.pattern if isinstance(step, Group) and isinstance(step.pattern, kind) else None
