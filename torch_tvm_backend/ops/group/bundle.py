"""Horizontal fusion: small loops that share one launch, since each would take less time than launching it does."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from ...ir import domain
from ...ir import expr as E
from ...ir.hazards import dependencies
from ...ir.size import highest, hint
from ...ir.steps import Loop, Step
from . import Group, Pattern

_MAX_POINTS = 2**15
_MAX_OPERANDS = 400  # a kernel's parameters must fit in 4 KB


class Bundle(Pattern):
    """The loops run in order, and each leaves its own result in memory: none overwrites another's."""

    label, rounds = "Bundle", True

    def key_terms_of(self, group: Group) -> dict[str, Any]:
        return {"loops": group.parts}

    def summary_of(self, group: Group) -> str:
        operations = E.operations(*(loop.value for loop in group.inner_loops()))
        return f"{len(group.parts)} small loops [{operations or 'copy'}]"


def chains_of(loops: Sequence[Loop]) -> list[list[list[Loop]]]:
    """Sets of loops that do not depend on one another, each as stages whose loops do not either."""
    depths: list[int] = []
    groups: list[set[int]] = []
    for number, needs in enumerate(dependencies(loops)):
        depths.append(max((depths[need] + 1 for need in needs), default=0))
        joined = [group for group in groups if not group.isdisjoint(needs)]
        groups = [*(group for group in groups if group not in joined), {number}.union(*joined)]
    return [
        [[loops[n] for n in sorted(group) if depths[n] == depth] for depth in sorted({depths[n] for n in group})]
        for group in groups
    ]


def bundled(loops: list[Loop]) -> list[Step]:
    if len(loops) < 2:
        return list(loops)
    bundle = Group.of(Bundle(), loops, (view for loop in loops for view in loop.outputs()))
    if len({*bundle.reads(), *bundle.writes()}) > _MAX_OPERANDS:
        return bundled(loops[: len(loops) // 2]) + bundled(loops[len(loops) // 2 :])
    return [bundle]


def is_small(loop: Loop) -> bool:
    """Whether a bundle takes it. The bundle's kernel has only float32 reductions along one axis."""
    in_floats = all(node.dtype == "float32" for node in E.reductions(loop.value))
    points = (hint(loop.out.numel) + highest(loop.out.numel)) / 2
    return points <= _MAX_POINTS and in_floats and len(domain.simplify(loop).reduced) <= 1
