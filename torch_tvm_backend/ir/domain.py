"""Changes of a loop's coordinates, and how one view's points map to another's."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from . import expr as E
from .dtypes import DTYPES
from .expr import Expr
from .size import hint, largest, smallest, surely_le
from .steps import Loop
from .view import Shape, View, put, reshape_strides

INDEX_TYPES = ("int32", "int64")


@dataclass(frozen=True)
class Mapping:
    """An affine map from new points to old ones: a step along new axis d moves `moves[d] = (old axis, distance)`."""

    shape: Shape
    moves: tuple[tuple[int, int] | None, ...]
    origin: Shape

    def carry(self, strides: Sequence[int], offset: int) -> tuple[Shape, int]:
        new = tuple(0 if move is None else strides[move[0]] * move[1] for move in self.moves)
        return new, offset + sum(start * stride for start, stride in zip(self.origin, strides, strict=True))


def _rewrite_affine(value: Expr, shape: Shape, carry: Callable[[Shape, int], tuple[Shape, int]]) -> Expr:
    def rule(node: Expr) -> Expr:
        if node.op == "index":
            strides, offset = carry(*node.attr)
            return E.index([t if n != 1 else 0 for n, t in zip(shape, strides, strict=True)], offset, node.dtype)
        if node.op != "load":
            return node
        view, old = node.attr, E.point_strides(node)
        strides, offset = carry(old, view.offset)
        moved = View(view.buffer, shape + view.shape[len(old) :], strides + view.strides[len(old) :], offset)
        return E.load(moved, node.args[1:], node.args[0].attr if node.args else 0)

    return E.rewrite(value, rule)


def remap_value(value: Expr, mapping: Mapping) -> Expr:
    return _rewrite_affine(value, mapping.shape, mapping.carry)


def remap(loop: Loop, mapping: Mapping) -> Loop:
    out = View(loop.out.buffer, mapping.shape, *mapping.carry(loop.out.strides, loop.out.offset))
    reduced = tuple(d for d, move in enumerate(mapping.moves) if move and move[0] in loop.reduced)
    return replace(loop, out=out, value=remap_value(loop.value, mapping), reduced=reduced)


def permute(loop: Loop, *axes: int) -> Loop:
    """Reorder the axes. One that is left out is fixed at 0."""
    shape = tuple(loop.shape[d] for d in axes)
    return remap(loop, Mapping(shape, tuple((d, 1) for d in axes), (0,) * loop.out.rank))


def narrow(loop: Loop, axis: int, start: int, length: int, step: int = 1) -> Loop:
    moves = tuple((d, step if d == axis else 1) for d in range(loop.out.rank))
    return remap(loop, Mapping(put(loop.shape, axis, length), moves, put((0,) * loop.out.rank, axis, start)))


def _all_strides(loop: Loop) -> set[Shape]:
    leaves = (node for node in E.walk(loop.value) if node.op in ("index", "load"))
    return {loop.out.strides, *map(E.point_strides, leaves)}


def reshape(loop: Loop, shape: Sequence[int]) -> Loop | None:
    """The same loop over another shape, or None if some access is not affine in it. Reduced axes are forgotten."""
    reshaped = {old: reshape_strides(loop.shape, old, shape) for old in _all_strides(loop)}
    table = {old: new for old, new in reshaped.items() if new is not None}
    if len(table) < len(reshaped):
        return None
    out = replace(loop.out, shape=tuple(shape), strides=table[loop.out.strides])
    value = _rewrite_affine(loop.value, tuple(shape), lambda strides, offset: (table[strides], offset))
    return replace(loop, out=out, value=value, reduced=())


def split(loop: Loop, axis: int, outer: int, inner: int) -> Loop:
    moves = [(d, 1) for d in range(loop.out.rank)]
    moves.insert(axis, (axis, inner))
    return remap(loop, Mapping(put(loop.shape, axis, outer, inner), tuple(moves), (0,) * loop.out.rank))


def stacked(values: Sequence[Expr], shape: Shape) -> Expr:
    """Values over `shape` as one value, with a new leading axis that picks among them."""
    rank = len(shape)
    lift = Mapping((len(values), *shape), (None, *((d, 1) for d in range(rank))), (0,) * rank)
    *others, value = (remap_value(each, lift) for each in values)
    for number, other in enumerate(others):
        value = E.where(E.apply("eq", E.position(0, rank + 1), number), other, value)
    return value


def always_within(index: Expr, shape: Sequence[int], size: int) -> bool:
    if index.op == "const":
        return surely_le(0, index.attr) and surely_le(index.attr + 1, size)
    if index.op in ("div", "rem") and index.args[1].op == "const" and surely_le(1, divisor := index.args[1].attr):
        if index.op == "div":
            return always_within(index.args[0], shape, size * divisor)
        return surely_le(divisor, size) and always_within(index.args[0], shape, 2**31)
    if index.op != "index":
        return False
    strides, offset = index.attr
    reach = [stride * (length - 1) for stride, length in zip(strides, shape, strict=False)]
    first, last = (offset + sum(end(r, 0) for r in reach) for end in (smallest, largest))
    return surely_le(0, first) and surely_le(last + 1, size)


def affine_terms(node: Expr, rank: int) -> list[int] | None:
    """The strides and then the offset of an integer that is affine in the point."""
    if node.op == "index":
        return [*node.attr[0], node.attr[1]]
    return [0] * rank + [node.attr] if node.op == "const" and node.dtype in INDEX_TYPES else None


def strided_load(view: View, indices: Sequence[Expr], fill: E.Scalar = 0) -> Expr:
    """As `E.load`, but an index that follows the point and stays inside becomes strides, which can be vectorized."""
    rank = view.rank - len(indices)
    shape, strides, offset, gathered = view.shape[:rank], view.strides[:rank], view.offset, []
    for index, size, stride in zip(indices, view.shape[rank:], view.strides[rank:], strict=True):
        terms = affine_terms(index, rank) if always_within(index, shape, size) else None
        if terms and all(surely_le(0, term) for term in terms):
            strides = tuple(old + term * stride for old, term in zip(strides, terms, strict=False))
            offset += terms[-1] * stride
        elif stride or index.op == "checked":
            gathered.append((E.index(terms[:-1], terms[-1]) if terms else index, size, stride))
    at, sizes, steps = zip(*gathered, strict=True) if gathered else ((), (), ())
    return E.load(View(view.buffer, (*shape, *sizes), (*strides, *steps), offset), at, fill)


def product(x: Expr, weight: Expr) -> Expr:
    """One term of a conv or a matmul, in the type of its sum."""
    dtype = DTYPES[x.dtype].accumulator
    return E.cast(x, dtype) * E.cast(weight, dtype)


def dot_products(epilogue: Loop, x: View, weight: View) -> Loop:
    """A product as a reduction. Both operands have the epilogue's axes, then the axis of the sum."""
    shape = (*epilogue.shape, x.shape[-1])
    return sums_of_products(epilogue, E.load(x.expand(shape)), E.load(weight.expand(shape)), shape[-1])


def sums_of_products(epilogue: Loop, x: Expr, weight: Expr, depth: int) -> Loop:
    """The same, for any values over those axes."""
    rank = epilogue.out.rank
    deep = remap(epilogue, Mapping((*epilogue.shape, depth), (*((d, 1) for d in range(rank)), None), (0,) * rank))
    total = E.reduce("sum", product(x, weight))
    accumulator = E.INTEGER_ACCUMULATOR if total.dtype == "int32" else E.ACCUMULATOR
    return Loop(deep.out, E.substitute(deep.value, {accumulator: total}), (rank,))


def largest_load(loop: Loop) -> View | None:
    return max((node.attr for node in E.loads(loop.value)), key=lambda view: hint(view.distinct), default=None)


def contiguous_axis(loop: Loop) -> int:
    """The axis along which the largest operand is read in order."""
    source = largest_load(loop) or loop.out
    return next((d for d in reversed(range(loop.out.rank)) if source.strides[d] == 1), loop.out.rank - 1)


def simplify(loop: Loop) -> Loop:
    """Fewest axes, in the output's memory order, with the reduced ones last."""
    source = largest_load(loop) or loop.out
    axes = [d for d in range(loop.out.rank) if loop.shape[d] != 1]
    # A scatter's output has no stride along the axes of its indices, and those go first.
    kept = sorted((d for d in axes if d not in loop.reduced), key=lambda d: -(hint(loop.out.strides[d]) or math.inf))
    reduced = sorted((d for d in axes if d in loop.reduced), key=lambda d: -hint(source.strides[d]))
    accesses = _all_strides(loop)
    runs: list[tuple[int, int]] = []  # (innermost old axis, size)
    for axis in kept + reduced:
        size = loop.shape[axis]
        if runs and (runs[-1][0] in reduced) == (axis in reduced):
            outer = runs[-1][0]
            if all(strides[outer] == strides[axis] * size for strides in accesses):
                size *= runs.pop()[1]
        runs.append((axis, size))
    shape, moves = tuple(size for _, size in runs), tuple((axis, 1) for axis, _ in runs)
    simple = remap(loop, Mapping(shape or (1,), moves or (None,), (0,) * loop.out.rank))
    if reduced or not loop.reduced:
        return simple
    return replace(simple, value=E.rewrite(simple.value, lambda n: n.args[0] if n.op in E.REDUCTIONS else n))


def locate(access: View, layout: View) -> Mapping | None:
    """Map each point of `access` to the point of the dense `layout` that has the same address."""
    axes = [d for d in layout.order() if layout.shape[d] != 1 and layout.strides[d]]
    origin, rest = [0] * layout.rank, access.offset - layout.offset
    for axis in axes:
        origin[axis], rest = divmod(rest, layout.strides[axis])
    reach = list(origin)
    moves: list[tuple[int, int] | None] = []
    for size, stride in zip(access.shape, access.strides, strict=True):
        if size == 1 or stride == 0:
            moves.append(None)
            continue
        along = next((d for d in axes if hint(layout.strides[d]) <= hint(stride)), None)
        if along is None or stride % layout.strides[along]:
            return None
        distance = stride // layout.strides[along]
        moves.append((along, distance))
        reach[along] += distance * (size - 1)
    if rest or not all(surely_le(last + 1, size) for last, size in zip(reach, layout.shape, strict=True)):
        return None
    return Mapping(access.shape, tuple(moves), tuple(origin))


def value_at(access: View, producer: Loop) -> Expr | None:
    """The value that `producer` stores at each point of `access`."""
    mapping = locate(access, producer.out)
    return remap_value(producer.value, mapping) if mapping else None


def at_indices(value: Expr, rank: int, indices: Sequence[Expr]) -> Expr:
    """A value over its domain's first `rank` axes, with the others at these indices, which must be in range."""

    def rule(node: Expr) -> Expr:
        if node.op not in ("index", "load"):
            return node
        strides = E.point_strides(node)
        moving = {axis: at for axis, at in enumerate(indices, rank) if strides[axis]}
        if node.op == "index":
            start = E.index(strides[:rank], node.attr[1], node.dtype)
            return sum((E.cast(at, node.dtype) * strides[axis] for axis, at in moving.items()), start)
        source = node.attr
        axes = [d for d in range(source.rank) if d in moving or not rank <= d < rank + len(indices)]
        source = replace(
            source, shape=tuple(source.shape[d] for d in axes), strides=tuple(source.strides[d] for d in axes)
        )
        return E.load(source, [*moving.values(), *node.args[1:]], node.args[0].attr if node.args else 0)

    return E.rewrite(value, rule)


def padded_value(gather: Expr, producer: Loop) -> Expr | None:
    """What a load with affine indices, such as a padding, reads from the results of `producer`."""
    view, (fill, *indices) = gather.attr, gather.args
    value, rank = value_at(view, producer), view.rank - len(indices)
    if value is None or any(index.op != "index" for index in indices):
        return None
    nearest = [E.clamp(index, 0, size - 1) for index, size in zip(indices, view.shape[rank:], strict=True)]
    inside = [E.apply("eq", index, at) for index, at in zip(indices, nearest, strict=True)]
    return E.where(functools.reduce(operator.and_, inside), E.cast(at_indices(value, rank, nearest), view.dtype), fill)


def find_split(access: View, layout: View) -> tuple[int, int] | None:
    """An (axis, inner size) at which to split `access`, where one of its axes runs across several of `layout`."""
    for axis, (size, stride) in enumerate(zip(access.shape, access.strides, strict=True)):
        for length, boundary in zip(layout.shape, layout.strides, strict=True):
            crosses = length != 1 and 0 < hint(stride) < hint(boundary) < hint(stride * size)
            if crosses and boundary % stride == 0 and size % (boundary // stride) == 0:
                return axis, boundary // stride
    return None


def split_to_fit(loop: Loop, layout: View) -> Loop:
    """The same loop, with no axis of its result that runs across several of `layout`."""
    while found := find_split(loop.out, layout):
        loop = split(loop, found[0], loop.shape[found[0]] // found[1], found[1])
    return loop


def inlined(consumer: Loop, producer: Loop) -> Loop | None:
    producer = simplify(producer)
    while reads := E.loads(consumer.value, producer.out.buffer):
        if value := value_at(reads[0].attr, producer):
            consumer = replace(consumer, value=E.substitute(consumer.value, {reads[0]: value}))
        elif found := find_split(reads[0].attr, producer.out):
            axis, inner = found
            consumer = split(consumer, axis, consumer.shape[axis] // inner, inner)
        else:
            return None
    return consumer
