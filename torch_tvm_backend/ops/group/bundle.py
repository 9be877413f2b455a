"""Small loops that share one launch, since each would take less time than launching it does."""

from __future__ import annotations

from dataclasses import dataclass, replace

from ...ir import domain
from ...ir import expr as E
from ...ir.graph import dependencies
from ...ir.steps import Loop, Step
from ...ir.view import Opaque, View

_MAX_POINTS = 2**15
_MAX_OPERANDS = 400  # a kernel's parameters must fit in 4 KB


@dataclass(frozen=True, eq=False)
class Bundle(Step):
    """The loops run in order, and each leaves its own result in memory: none overwrites another's."""

    loops: tuple[Loop, ...]

    def outputs(self) -> list[View | Opaque]:
        return [view for loop in self.loops for view in loop.outputs()]

    @property
    def members(self) -> tuple[Step, ...]:
        return self.loops

    def chains(self) -> list[list[list[Loop]]]:
        """Groups that do not depend on one another, each as stages whose loops do not either."""
        depths: list[int] = []
        groups: list[set[int]] = []
        for number, needs in enumerate(dependencies(self.loops)):
            depths.append(max((depths[need] + 1 for need in needs), default=0))
            joined = [group for group in groups if not group.isdisjoint(needs)]
            groups = [*(group for group in groups if group not in joined), {number}.union(*joined)]
        return [
            [
                [self.loops[n] for n in sorted(group) if depths[n] == depth]
                for depth in sorted({depths[n] for n in group})
            ]
            for group in groups
        ]


def bundled(loops: list[Loop]) -> list[Step]:
    if len(loops) < 2:
        return list(loops)
    bundle = Bundle(tuple(loops))
    if len({*bundle.reads(), *bundle.writes()}) > _MAX_OPERANDS:
        return bundled(loops[: len(loops) // 2]) + bundled(loops[len(loops) // 2 :])
    return [replace(bundle, origins=tuple(origin for loop in loops for origin in loop.origins))]


def is_small(loop: Loop) -> bool:
    """And if it reduces, then floats along one axis."""
    in_floats = all(node.dtype == "float32" for node in E.walk(loop.value) if node.op in E.REDUCTIONS)
    return loop.out.numel <= _MAX_POINTS and in_floats and len(domain.simplify(loop).reduced) <= 1
