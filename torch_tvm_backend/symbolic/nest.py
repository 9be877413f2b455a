"""A loop with symbolic sizes and strides, and how two of them become one."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from torch import fx

from ..ir import expr as E
from ..ir.expr import Expr
from .sizes import Size, Sizes, product

Move = tuple[int, Size] | None  # what a step along a new axis is: a distance along an old axis, or nothing


@dataclass(frozen=True)
class Access:
    """The attribute of an "operand" leaf. Its source is a tensor that owns its memory, or a Python number."""

    source: fx.Node
    strides: Sizes
    offset: Size = 0


@dataclass(frozen=True)
class Nest:
    """As a Loop, without axes of size 1. `out` holds the strides of the result, which is dense."""

    shape: Sizes
    out: Sizes
    value: Expr
    reduced: tuple[int, ...] = ()

    def operands(self) -> list[Expr]:
        return [node for node in E.walk(self.value) if node.op == "operand"]


def _restrided(nest: Nest, shape: Sizes, reduced: Sequence[int], change: Callable[[Sizes], Sizes]) -> Nest:
    def rule(node: Expr) -> Expr:
        if node.op != "operand":
            return node
        return Expr(node.op, node.dtype, (), replace(node.attr, strides=change(node.attr.strides)))

    return Nest(shape, change(nest.out), E.rewrite(nest.value, rule), tuple(reduced))


def _moved(nest: Nest, shape: Sizes, moves: Sequence[Move]) -> Nest:
    reduced = [d for d, move in enumerate(moves) if move and move[0] in nest.reduced]
    return _restrided(nest, shape, reduced, lambda old: tuple(product(old[m[0]], m[1]) if m else 0 for m in moves))


def _tiling(size: Size, stride: Size, shape: Sizes, strides: Sizes) -> dict[int, Size] | None:
    """The axes that together run over `size` elements, `stride` apart: from the innermost, with the step of each."""
    steps: dict[int, Size] = {}
    reach = 1
    while reach != size:
        wanted = product(stride, reach)
        axis = next((d for d, each in enumerate(strides) if each == wanted and d not in steps), None)
        if axis is None:
            return None
        steps[axis], reach = reach, product(reach, shape[axis])
    return steps


def simplified(nest: Nest) -> Nest | None:
    """Fewest axes, in the result's memory order, with the reduced ones last. None if the result is not dense."""
    sizes = dict(enumerate(nest.shape))
    accesses = {nest.out, *(node.attr.strides for node in nest.operands())}

    def joins(outer: int, inner: int) -> bool:
        alike = (outer in nest.reduced) == (inner in nest.reduced)
        return alike and all(strides[outer] == product(strides[inner], sizes[inner]) for strides in accesses)

    while pair := next((pair for pair in itertools.permutations(sizes, 2) if joins(*pair)), None):
        sizes[pair[1]] = product(sizes.pop(pair[0]), sizes[pair[1]])
    written = [n for d, n in enumerate(nest.shape) if nest.out[d] != 0 or d not in nest.reduced]
    order = _tiling(product(*written), 1, nest.shape, nest.out)
    if order is None or len(order) != len(written):
        return None
    axes = [d for d in reversed(order) if d in sizes and d not in nest.reduced]
    axes += [d for d in nest.reduced if d in sizes]
    return _moved(nest, tuple(sizes[d] for d in axes), [(d, 1) for d in axes])


def _as_read(producer: Nest, shape: Sizes, strides: Sizes) -> Nest | None:
    """The simplified producer in the coordinates of a reader, if that sees all of it through these strides."""
    moves: list[Move] = [None] * len(shape)
    for axis, (size, stride) in enumerate(zip(producer.shape, producer.out, strict=True)):
        if stride == 0:  # the reader's broadcast axes stand for the reduced one
            repeats = [d for d in reversed(range(len(shape))) if strides[d] == 0]
            reaches = list(itertools.accumulate((shape[d] for d in repeats), product, initial=1))
            steps = dict(zip(repeats, reaches, strict=False)) if reaches[-1] == size else None
        else:
            steps = _tiling(size, stride, shape, strides)
        if steps is None:
            return None
        for d, step in steps.items():
            moves[d] = axis, step
    if any(move is None and (stride != 0 or producer.reduced) for move, stride in zip(moves, strides, strict=True)):
        return None
    return _moved(producer, shape, moves)


def inlined(consumer: Nest, source: fx.Node, producer: Nest) -> Nest | None:
    """The consumer with the simplified producer's formula in place of each read of `source`."""
    while read := next((node for node in consumer.operands() if node.attr.source is source), None):
        if 0 in producer.out and not consumer.reduced and 0 not in read.attr.strides:
            # It has one result for each row, so it moves into the reduction.
            shape = (*consumer.shape, producer.shape[-1])
            consumer = _restrided(consumer, shape, [len(consumer.shape)], lambda old: (*old, 0))
            continue
        moved = _as_read(producer, consumer.shape, read.attr.strides) if read.attr.offset == 0 else None
        if moved is None or (moved.reduced and consumer.reduced not in ((), moved.reduced)):
            return None
        value = E.substitute(consumer.value, {read: moved.value})
        consumer = replace(consumer, value=value, reduced=consumer.reduced or moved.reduced)
    return consumer
