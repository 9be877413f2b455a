"""Element-wise ops, pooling and reductions."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from ...ir.steps import Loop, Step
from ...ir.view import Opaque, View


@dataclass(frozen=True, eq=False)
class Loops(Step):
    """Loops over one domain, in one kernel."""

    loops: tuple[Loop, ...]

    def outputs(self) -> list[View | Opaque]:
        return [out for loop in self.loops for out in loop.outputs()]

    def inner_loops(self) -> Sequence[Loop]:
        return self.loops


def row_length(loop: Loop) -> int:
    return math.prod(loop.shape[d] for d in loop.reduced)


def stores_rows(loop: Loop) -> bool:
    """Whether the result differs along the reduced axes, as a softmax does, and is not one value for each row."""
    return any(loop.out.strides[d] for d in loop.reduced)
