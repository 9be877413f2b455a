"""A loop with long reductions as several loops: partial results over parts of each row, then their combination.

Variance takes one pass. Each part measures from one of its own elements, which avoids the cancellation in
E[x^2] - E[x]^2, and the parts are combined by Chan's formula.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

from ...ir import domain
from ...ir import expr as E
from ...ir.expr import Expr
from ...ir.size import Size, gcd, highest, hint, largest, lowest, smallest
from ...ir.steps import SCATTERS, Loop
from ...ir.view import Shape, View, allocate, ceil_div, put, round_up

_VECTOR = 16  # elements; parts start on such a boundary, so that they can be read in vectors
_WIDEST_GROUP = 256


def fits_one_loop(shape: Sequence[int], axes: Sequence[int]) -> bool:
    """Whether a reduction has results enough for its length."""
    count = math.prod(shape[axis] for axis in axes)
    return highest(count) <= (2**20 if hint(math.prod(shape)) >= 128 * hint(count) else 2**15)


def channel_axis(loop: Loop) -> int | None:
    """A short reduced axis that a kept one continues in memory, like the channels of a channels-last group norm."""
    source, last = domain.largest_load(loop), loop.out.rank - 1
    if not source or len(loop.reduced) < 2 or source.strides[last] != 1 or highest(loop.shape[last]) > _WIDEST_GROUP:
        return None
    return last if loop.shape[last] in source.strides[: loop.reduced[0]] else None


@dataclass(frozen=True)
class Cut:
    """Parts of `length` points along `axis`, of which the last may be shorter. Each spans the `inner` axes whole."""

    axis: int
    length: int
    inner: Shape

    @staticmethod
    def of(loop: Loop, parts: int) -> Cut:
        """About this many parts to a row, or to each of its channels."""
        pending, wanted = [axis for axis in loop.reduced if axis != channel_axis(loop)], float(parts)
        while len(pending) > 1 and hint(loop.shape[pending[0]]) <= wanted:
            wanted /= hint(loop.shape[pending.pop(0)])
        size = loop.shape[pending[0]]
        unit = _VECTOR if pending[0] == domain.contiguous_axis(loop) else 1
        shortest = min(hint(size), round_up(ceil_div(hint(size), int(wanted)), unit))
        if isinstance(size, Size):
            return Cut(pending[0], _length_for_range(size, shortest, unit), tuple(pending[1:]))
        even = (length for length in range(shortest, min(2 * shortest, size + 1), unit) if size % length == 0)
        return Cut(pending[0], next(even, shortest), tuple(pending[1:]))


def _length_for_range(size: int, wanted: int, unit: int) -> int:
    """One that always divides the size, if there is one near `wanted`. Else one that is always shorter."""
    factors = [n for n in range(1, gcd(size) + 1) if size % n == 0]
    even = [length for n in factors for length in (n, size // n) if length == size or length % unit == 0]
    best = min(even, key=lambda length: abs(math.log2(hint(length) / wanted)))
    shorter = min(wanted, (lowest(size) - 1) // unit * unit)
    return best if wanted / 2 <= hint(best) <= wanted * 2 or not shorter else shorter


def parts_and_rest(size: int, length: int) -> tuple[int, int]:
    """Full parts, and the length of the last. If that varies it is never 0, since no loop may be empty."""
    full_parts, rest = divmod(size, length)
    if isinstance(rest, int):
        return full_parts, rest
    full_parts, unit = (size - 1) // length, gcd(size, length)
    return full_parts, unit * largest(smallest((size - full_parts * length) // unit, length // unit), 1)


def varied_value(node: Expr, count: int) -> Expr | None:
    """The value whose squared distances from its mean the node sums, if it does."""
    square = node.args[0]
    if node.op != "sum" or node.dtype != "float32" or square.op != "mul" or square.args[0] is not square.args[1]:
        return None
    distance = square.args[0]
    value = distance.args[0] if distance.op == "sub" else None
    return value if value is not None and distance.args[1] is E.reduce("sum", value) / count else None


def _stacked(values: Sequence[Expr], out: View, reduced: Shape) -> Loop:
    """One loop that stores value n in out[n]."""
    return Loop(out, domain.stacked(values, out.shape[1:]), tuple(axis + 1 for axis in reduced))


def rows_then_points(loop: Loop) -> list[Loop]:
    """A loop that stores whole rows, as one for its reductions, which are of one type, and one over the points."""
    totals = E.outermost_reductions(loop.value)
    shape = [1 if d in loop.reduced else n for d, n in enumerate(loop.shape)]
    rows = allocate(totals[0].dtype, (len(totals), *shape)).expand((len(totals), *loop.shape))
    stored = {node: E.load(rows.select(0, number)) for number, node in enumerate(totals)}
    return [_stacked(totals, rows, loop.reduced), Loop(loop.out, _replaced(loop.value, stored))]


class _Stages:
    """Emits the stages of a split reduction. `summary` is the loop's shape with one point for each part."""

    def __init__(self, loop: Loop, cut: Cut, *, planar: bool) -> None:
        self.loop, self.cut, self.planar = loop, cut, planar
        self.steps: list[Loop] = []
        self.count = math.prod(loop.shape[d] for d in loop.reduced)
        self.full_parts, self.rest = parts_and_rest(loop.shape[cut.axis], cut.length)
        self.across = math.prod(loop.shape[d] for d in cut.inner)
        shape = [1 if d in cut.inner else n for d, n in enumerate(loop.shape)]
        self.summary = put(shape, cut.axis, self.full_parts + bool(self.rest))
        source = domain.largest_load(loop) or loop.out
        self.order = [d for d in source.order() if d < loop.out.rank]  # a gather has further axes
        self.spanned = set(loop.reduced) - {channel_axis(loop)}

    def _allocate(self, values: Sequence[Expr], shape: Shape) -> View:
        order = [d + 1 for d in sorted(self.order, key=lambda d: d == domain.contiguous_axis(self.loop))]
        order.insert(0 if self.planar else order.index(self.cut.axis + 1) + 1, 0)
        if order[-1] == 0:
            order.insert(0, order.pop())
        return allocate(values[0].dtype, (len(values), *shape), order)

    def _part_results(self, node: Expr, shape: Shape, mapping: domain.Mapping) -> list[Expr]:
        """What a part hands on: its own reduction, or its mean and its sum of squared distances from that."""
        varied = varied_value(node, self.count)
        if varied is None:
            return [domain.remap_value(node, mapping)]
        within, value = self._within_part(), domain.remap_value(varied, mapping)
        moves = tuple(None if d in within else (d, 1) for d in range(len(shape)))
        middle = tuple(n // 2 if d in within else 0 for d, n in enumerate(shape))
        pivot = domain.remap_value(value, domain.Mapping(shape, moves, middle))
        drift, squares = E.reduce("sum", value - pivot), E.reduce("sum", (value - pivot) * (value - pivot))
        shift = drift / math.prod(shape[d] for d in within)
        return [pivot + shift, squares - drift * shift]

    def _within_part(self) -> Shape:
        return tuple(d + 1 for d in (self.cut.axis, *self.cut.inner))

    def partials(self, nodes: Sequence[Expr]) -> list[Expr]:
        """Emits the first stage for reductions of one type. Returns its results, as loads over the summary."""
        (axis, length), rank = (self.cut.axis, self.cut.length), self.loop.out.rank
        moves = (*((d, 1) for d in range(axis)), (axis, length), *((d, 1) for d in range(axis, rank)))
        out = None
        for first, parts, size in ((0, self.full_parts, length), (self.full_parts, 1, self.rest)):
            if size:
                shape = put(self.loop.shape, axis, parts, size)
                mapping = domain.Mapping(shape, moves, put((0,) * rank, axis, first * length))
                values = [value for node in nodes for value in self._part_results(node, shape, mapping)]
                out = out or self._allocate(values, self.summary)
                place = out.narrow(axis + 1, first, parts).unsqueeze(axis + 2).expand((len(values), *shape))
                self.steps.append(_stacked(values, place, self._within_part()))
        assert out is not None
        return [E.load(out.select(0, number)) for number in range(out.shape[0])]

    def _part_size(self) -> Expr:
        size = E.const(self.cut.length * self.across, "float32")
        is_full = E.position(self.cut.axis, len(self.summary)) < self.full_parts
        return E.where(is_full, size, self.rest * self.across) if self.rest else size

    def sweep(self, value: Expr) -> dict[Expr, Expr]:
        """One pass for the reductions that depend on no other. Returns each as a reduction over the summary."""
        ready = [node for node in E.reductions(value) if not E.reductions(varied_value(node, self.count) or node.args)]
        with_variance = {E.reduce("sum", varied) for node in ready if (varied := varied_value(node, self.count))}
        combined: dict[Expr, Expr] = {}
        for dtype in dict.fromkeys(node.dtype for node in ready):
            group = [node for node in ready if node.dtype == dtype and node not in with_variance]
            partials = iter(self.partials(group))
            for node in group:
                first = next(partials)
                if varied := varied_value(node, self.count):
                    total = combined[E.reduce("sum", varied)] = E.reduce("sum", first * self._part_size())
                    deviation = first - total / self.count
                    first = next(partials) + deviation * deviation * self._part_size()
                combined[node] = E.reduce(node.op, first)
        return combined

    def summarized(self, value: Expr, combined: dict[Expr, Expr]) -> Expr:
        """A value that is the same for all parts, over the summary."""
        marks = {node: Expr("mark", node.dtype, (), number) for number, node in enumerate(combined)}
        rank = len(self.summary)
        mapping = domain.Mapping(self.summary, tuple((d, 1) for d in range(rank)), (0,) * rank)
        moved = domain.remap_value(_replaced(value, marks), mapping)
        return E.substitute(moved, {marks[node]: total for node, total in combined.items()})

    def with_stored_rows(self, value: Expr, combined: dict[Expr, Expr]) -> Expr:
        """Emits a loop for the largest subexpressions that the sweep has settled, and reads them from there."""
        settled, needs_sweep = set[Expr](), set(combined)
        for node in E.walk(value, stop=combined.__contains__):
            if needs_sweep.intersection(node.args):
                needs_sweep.add(node)
            moves = node.op in ("index", "load") and any(E.point_strides(node)[d] for d in self.spanned)
            if node in combined or not (moves or node.op in E.REDUCTIONS or not settled.issuperset(node.args)):
                settled.add(node)
        if value.op in SCATTERS:  # its place is no value
            settled -= {value, value.args[1]}
        rows = [node for node in E.walk(value, stop=settled.__contains__) if node in settled & needs_sweep]
        shape = tuple(1 if d in self.spanned else n for d, n in enumerate(self.loop.shape))
        stored: dict[Expr, Expr] = {}
        for dtype in dict.fromkeys(node.dtype for node in rows):
            group = [node for node in rows if node.dtype == dtype]
            out = allocate(dtype, (len(group), *shape))
            values = [self.summarized(node, combined) for node in group]
            self.steps.append(_stacked(values, out.expand((len(group), *self.summary)), self.loop.reduced))
            stored |= {node: E.load(out.select(0, n).expand(self.loop.shape)) for n, node in enumerate(group)}
        return _replaced(value, stored)


def _replaced(value: Expr, replacements: dict[Expr, Expr]) -> Expr:
    """Unlike `substitute`, from the root down: a node is replaced whole though its arguments would be too."""
    done: dict[Expr, Expr] = {}
    for node in E.walk(value, stop=replacements.__contains__):
        known = replacements.get(node)
        done[node] = known or Expr(node.op, node.dtype, [done[arg] for arg in node.args], node.attr)
    return done[value]


def _over_summary(source: View, image: View, sums: View) -> tuple[Shape, Shape] | None:
    """The axes of `source` that run over the pixels of the channels-last `image`, and its strides in `sums`."""
    pitch, pixels = image.strides[-1], math.prod(image.shape[2:])
    flat = image.reshape((*image.shape[:2], pixels))
    mapping = flat and source.numel == source.distinct == image.numel and domain.locate(source, flat)
    if not mapping or hint(pitch) < hint(image.shape[1]) or any(mapping.origin):
        return None
    spatial = tuple(d for d, move in enumerate(mapping.moves) if move and move[0] == 2)
    return spatial, mapping.carry((sums.strides[0], sums.strides[3], 0), 0)[0]


def from_sums(loop: Loop, image: View, sums: View) -> list[Loop] | None:
    """A simplified norm of `image` without its first pass, given sums over parts of each image's pixels.

    `sums` is (image, part, values or squares, channel). None if the loop needs more than a mean and a variance.
    """
    reductions = E.reductions(loop.value)
    count = math.prod(loop.shape[d] for d in loop.reduced)
    if len(reductions) != 2 or (load := varied_value(reductions[1], count)) is None:
        return None
    if load.op != "load" or load.args or load.attr.buffer is not image.buffer:
        return None
    spatial, strides = _over_summary(load.attr, image, sums) or ((), ())
    if not spatial or not set(spatial) <= set(loop.reduced) or not any(loop.out.strides[d] for d in spatial):
        return None
    stages = _Stages(loop, Cut(spatial[0], loop.shape[spatial[0]], spatial[1:]), planar=True)
    stages.summary = put(stages.summary, spatial[0], sums.shape[1])
    values = View(sums.buffer, stages.summary, put(strides, spatial[0], sums.strides[1]), sums.offset)
    total, squares = (
        E.reduce("sum", E.load(replace(values, offset=values.offset + at))) for at in (0, sums.strides[2])
    )
    combined = {reductions[0]: total, reductions[1]: E.apply("max", squares - total * (total / count), 0)}
    value = stages.with_stored_rows(loop.value, combined)
    return [*stages.steps, Loop(loop.out, value)]


def in_stages(loop: Loop, cut: Cut, *, planar: bool) -> list[Loop]:
    """`loop` is simplified. With `planar` the partial results are a struct of arrays, else an array of structs."""
    stages, value = _Stages(loop, cut, planar=planar), loop.value
    is_whole = any(loop.out.strides[d] for d in loop.reduced)
    while reductions := E.reductions(value):
        combined = stages.sweep(value)
        if not is_whole and all(node in combined for node in reductions):
            out = replace(loop.out, shape=stages.summary)
            return [*stages.steps, Loop(out, stages.summarized(value, combined), loop.reduced)]
        value = stages.with_stored_rows(value, combined)
    return [*stages.steps, Loop(loop.out, value)]
