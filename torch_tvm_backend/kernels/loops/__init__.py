"""Element-wise ops, pooling and reductions."""

from dataclasses import dataclass

from ...ir.steps import Loop, Step
from ...ir.view import Opaque, View


@dataclass(frozen=True, eq=False)
class Loops(Step):
    """Loops over one domain, in one kernel."""

    loops: tuple[Loop, ...]

    def outputs(self) -> list[View | Opaque]:
        return [loop.out for loop in self.loops]
