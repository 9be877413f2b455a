"""Top-k of short rows, with the loop that makes each row and the loops that work on its first k."""

from __future__ import annotations

from dataclasses import dataclass, replace

from ...ir import domain
from ...ir.steps import Loop, Step
from ..group import Group, Pattern
from . import Sort

_MAX_LENGTH, _MAX_KEPT = 512, 32


class RowByRow(Pattern):
    label, rounds = "TopRows", True


@dataclass(frozen=True, eq=False)
class TopRows(Group):
    """One sort among loops over (row, column). Each part stores its results, and keeps to one row of another's."""


def has_short_rows(step: Step) -> bool:
    if not isinstance(step, Sort) or step.x.dtype == "int64":
        return False
    length, kept = step.x.shape[1], step.values.shape[1]
    return isinstance(length, int) and isinstance(kept, int) and length <= _MAX_LENGTH and kept <= _MAX_KEPT


def over_rows(step: Step, shape: tuple[int, ...]) -> Loop | None:
    """A loop in this shape, if it reduces along the last axis or not at all."""
    if not isinstance(step, Loop) or step.place or step.out.numel != shape[0] * shape[1]:
        return None
    loop = domain.simplify(step)
    if loop.reduced and (len(loop.reduced) > 1 or loop.shape[-1] != shape[1]):
        return None
    reshaped = domain.reshape(loop, shape)
    return reshaped and replace(reshaped, reduced=(1,) * len(loop.reduced))
