"""Sums over all pixels of a conv's result, such as a batch norm and its gradient take, as the conv's own work."""

from __future__ import annotations

from dataclasses import dataclass, replace

from ...ir import domain
from ...ir import expr as E
from ...ir.expr import Expr
from ...ir.steps import Loop
from ...ir.view import View, allocate, channels_last, dense_strides
from ..loop.stages import from_sums
from . import Tentative
from .siblings import DOWN_COLUMNS, Siblings, column_sums

STORED = Expr("stored", "float32")  # in a term: the conv's result at that point, as rounded for memory


@dataclass(frozen=True, eq=False)
class BatchStatistics(Tentative):
    loops: tuple[Loop, ...]  # over (pixel, channel)
    terms: tuple[Expr, ...]  # what each of `sums` adds up, over the conv's result

    @property
    def sums(self) -> list[Expr]:
        return list(dict.fromkeys(node for loop in self.loops for node in column_sums(loop)))


@dataclass(frozen=True, eq=False)
class NormStatistics(Tentative):
    """A group or instance norm of the result, which needs each image's sums and sums of squares."""

    norm: Loop


def _without_pivot(node: Expr, x: Expr, count: int) -> Expr:
    """Expands sum(x - pivot) and sum((x - pivot)^2): the pivot is a result of the conv, known only at its end."""
    term = node.args[0] if node.op == "sum" else node
    distance = term.args[0] if term.op == "mul" and term.args[0] is term.args[1] else term
    if term is node or distance.op != "sub" or distance.args[0] is not x or 0 in E.varying_axes(distance.args[1]):
        return node
    pivot, total = distance.args[1], E.reduce("sum", x)
    drift = total - pivot * count
    return drift if term is distance else E.reduce("sum", x * x) - pivot * (total + drift)


def batch_statistics(image: View, siblings: Siblings) -> BatchStatistics | None:
    """None unless they only sum terms that each take the image at their own point."""
    loops, channels = list(siblings.loops), image.shape[1]
    count, strides = image.numel // channels, dense_strides(image.shape, channels_last(image.rank))
    if not loops or any((loop.shape, loop.reduced) != ((count, channels), DOWN_COLUMNS) for loop in loops):
        return None
    if not image.has_strides(strides):
        return None
    x = E.load(View(image.buffer, (count, channels), (channels, 1), image.offset))
    loops = [replace(loop, value=E.rewrite(loop.value, lambda node: _without_pivot(node, x, count))) for loop in loops]
    terms = {node: E.substitute(node.args[0], {x: STORED}) for loop in loops for node in column_sums(loop)}
    if any(E.loads(term, image.buffer) for term in terms.values()):
        return None
    moves = tuple((1, 1) if axis == 1 else (0, stride // channels) for axis, stride in enumerate(strides))
    over_image = domain.Mapping(image.shape, moves, (0, 0))
    return BatchStatistics(tuple(loops), tuple(domain.remap_value(term, over_image) for term in terms.values()))


def norm_statistics(image: View, loop: Loop) -> NormStatistics | None:
    norm, sums = domain.simplify(loop), allocate("float32", (image.shape[0], 2, 2, image.shape[1]))
    return NormStatistics(norm) if from_sums(norm, image, sums) else None
