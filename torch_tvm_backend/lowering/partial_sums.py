"""Split reductions: a long sum with few results becomes partial sums that fill a GPU, and a sum of those."""

from __future__ import annotations

import math
from collections.abc import Sequence

from ..ir import domain
from ..ir import expr as E
from ..ir.expr import Expr
from ..ir.size import gcd, hint
from ..ir.steps import Loop
from ..ir.view import View, allocate, dense_strides
from .builder import Builder

_PARTIAL_RESULTS = 2**15  # enough to keep a GPU busy, and few enough for one short kernel to finish
_SHORTEST_PART = 64
_SHORT_SUM = 1024


def is_long(x: View, axes: Sequence[int]) -> bool:
    return hint(math.prod(x.shape[axis] for axis in axes)) > _SHORT_SUM


def is_column_reduction(b: Builder, x: View, axes: Sequence[int]) -> bool:
    """Whether the sums run down the columns of a matrix, and the target has a kernel that splits those itself."""
    order = [axis for axis in x.order() if x.shape[axis] != 1]
    summed = [axis in axes for axis in order]
    is_matrix = x.has_strides(dense_strides(x.shape, x.order())) and summed == sorted(summed, reverse=True)
    return b.settings.column_sums and is_matrix and not all(summed)


def reduce_together(b: Builder, values: Sequence[Expr], source: View, axes: Sequence[int]) -> list[View]:
    """Several float32 reductions over `source` in one loop, as slices of one buffer with size 1 along `axes`."""
    shape = [1 if d in axes else n for d, n in enumerate(source.shape)]
    order = [0, *(d + 1 for d in b.order_like([source], shape))]
    out = allocate("float32", (len(values), *shape), order)
    reduced = tuple(sorted(axis + 1 for axis in axes))
    b.emit(Loop(out.expand((len(values), *source.shape)), domain.stacked(values, source.shape), reduced))
    return [out.select(0, number) for number in range(len(values))]


def _nearest_divisor(size: int, wanted: float) -> int:
    known = gcd(size)
    small = [n for n in range(1, math.isqrt(known) + 1) if known % n == 0]
    divisors = (*small, *(size // n for n in small), *(known // n for n in small))
    return min(divisors, key=lambda n: abs(math.log(hint(n) / wanted)))


class SplitReduction:
    """`x` with one of the summed axes split in two. The `outer` axes then number the parts, and the `inner` ones run
    through each."""

    def __init__(self, x: View, axes: Sequence[int]) -> None:
        count = hint(math.prod(x.shape[axis] for axis in axes))
        wanted = max(1.0, min(_PARTIAL_RESULTS * count / hint(x.numel), count / _SHORTEST_PART))
        pending, outer = [axis for axis in x.order() if axis in axes], []
        while len(pending) > 1 and hint(x.shape[pending[0]]) <= wanted:
            outer.append(pending.pop(0))
            wanted /= hint(x.shape[outer[-1]])
        cut = pending[0]
        pieces = _nearest_divisor(x.shape[cut], wanted)
        self._whole, self._split = x, (cut, pieces, x.shape[cut] // pieces)
        self.x = x.split(*self._split)
        self.outer = [cut, *(axis + (axis > cut) for axis in outer)]
        self.inner = [axis + (axis >= cut) for axis in pending]
        self.length = math.prod(self.x.shape[axis] for axis in self.inner)

    def over(self, value: Expr) -> Expr:
        """An expression over the unsplit tensor's axes, rewritten for the split one's."""
        return domain.split(Loop(self._whole, value), *self._split).value

    def middle(self) -> View:
        """Each part's middle element, at all of its points."""
        view = self.x
        for axis in self.inner:
            view = view.narrow(axis, view.shape[axis] // 2, 1)
        return view.expand(self.x.shape)


def totals(b: Builder, terms: Sequence[Expr], x: View, axes: Sequence[int]) -> list[View]:
    """The float32 sum of each term along these axes of `x`, whose shape the terms have. Each has its own buffer."""
    shape = [1 if d in axes else n for d, n in enumerate(x.shape)]
    if not is_long(x, axes) or is_column_reduction(b, x, axes):
        return [b.reduce(E.reduce("sum", term), x, axes, "float32") for term in terms]
    split = SplitReduction(x, axes)
    partials = reduce_together(b, [E.reduce("sum", split.over(term)) for term in terms], split.x, split.inner)
    return [b.reshape(b.reduce(E.reduce("sum", E.load(p)), p, split.outer, "float32"), shape) for p in partials]
