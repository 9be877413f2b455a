"""A step of a recurrence whose rows are independent: the new state, its store in place, and the sums read off it."""

from __future__ import annotations

from dataclasses import dataclass

from ...ir.steps import Loop
from ..group import Pattern


@dataclass(frozen=True, eq=False)
class StateUpdate(Pattern):
    """The loops share one domain, and read the old state. The last one overwrites it, at the point that it read."""

    loops: tuple[Loop, ...]

    label = "StateUpdate"
