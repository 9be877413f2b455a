"""Loops over one matrix that share their large operands, so that a single pass over memory gives all their results."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

from ...ir import domain
from ...ir import expr as E
from ...ir.expr import Expr
from ...ir.size import highest
from ...ir.steps import Loop, Step, value_of
from ...ir.view import Buffer, Opaque, Shape, View
from . import Pattern

ALONG_ROWS, DOWN_COLUMNS = (1,), (0,)  # the reduced axis of a loop over the matrix
_LONGEST_ROW_BESIDE_SUMS = 2**13  # the columns' sums stay in a block's registers


@dataclass(frozen=True, eq=False)
class Siblings(Pattern):
    """Element-wise loops, reductions along the rows and sums down the columns. They may write state in place."""

    label = "Siblings"
    loops: tuple[Loop, ...]  # as `over_matrix` gives them


def over_matrix(steps: Sequence[Step], results: Iterable[View | Opaque]) -> list[Loop] | None:
    """A loop of shape (row, column) for each result. Loads give the values from before the step.

    Where operands have their rows in different orders, such as batch first and sequence first, a third axis counts
    groups of rows. Sums down the columns run over it too.
    """
    parts = [domain.simplify(part) for part in steps if isinstance(part, Loop)]
    reducing = [part for part in parts if part.reduced]
    widths = [_columns(reducing[0])] if reducing else [parts[0].out.numel, *(part.shape[-1] for part in parts)]
    kept = {value_of(view) for view in results}
    for columns in dict.fromkeys(widths):
        loops = [loop for part in parts if (loop := _rows_first(part, parts[0].out.numel, columns))]
        if len(loops) == len(parts) and (merged := _merged(_on_one_matrix(loops, columns))):
            return [loop for loop in merged if loop.out.buffer in kept]
    return None


def _is_along_rows(loop: Loop) -> bool:
    return domain.contiguous_axis(loop) in loop.reduced


def _columns(loop: Loop) -> int:
    length = math.prod(loop.shape[axis] for axis in loop.reduced)
    return length if _is_along_rows(loop) else loop.out.numel // length


def _is_plain_sum(loop: Loop) -> bool:
    sums = E.reductions(loop.value)
    in_floats = all(node.op == "sum" and node.dtype == "float32" and not E.reductions(node.args) for node in sums)
    return bool(sums) and in_floats and not any(loop.out.strides[axis] for axis in loop.reduced)


def _rows_first(loop: Loop, points: int, columns: int) -> Loop | None:
    """Its `reduced` is already that of a loop over the matrix."""
    if loop.place or loop.out.numel != points or points % columns or (loop.reduced and _columns(loop) != columns):
        return None
    if not loop.reduced or _is_along_rows(loop):
        return replace(loop, reduced=ALONG_ROWS if loop.reduced else ())
    if not _is_plain_sum(loop):
        return None
    return replace(domain.permute(loop, *loop.reduced, *range(loop.reduced[0])), reduced=DOWN_COLUMNS)


def _as_matrix(loop: Loop, shape: Shape, axes: Shape = (0, 1)) -> Loop | None:
    reshaped = domain.reshape(loop, shape)
    if reshaped is None or highest((matrix := domain.permute(reshaped, *axes)).out.strides[1]) > 1:
        return None
    if any(node.args or highest(node.attr.strides[1]) > 1 for node in E.loads(matrix.value)):
        return None
    return replace(matrix, reduced=loop.reduced)


def _on_one_matrix(loops: list[Loop], columns: int) -> list[Loop]:
    """Empty if they fit none."""
    rows = loops[0].out.numel // columns
    flat = [_as_matrix(loop, (rows, columns)) for loop in loops]
    if None not in flat:
        return list(filter(None, flat))
    groups = loops[flat.index(None)].shape[0]
    if rows % groups or groups in (1, rows):
        return []
    orders = {(1, 2, 0): (groups, rows // groups, columns), (0, 2, 1): (rows // groups, groups, columns)}
    ways = [[way for axes, shape in orders.items() if (way := _as_matrix(loop, shape, axes))] for loop in loops]
    accesses = {way: {E.load(way.out), *E.loads(way.value)} for each in ways for way in each}

    def count_accesses(choice: Sequence[Loop]) -> int:
        """A loop that fits either order takes the one in which it shares its operands with the others."""
        return len({node for way in choice for node in accesses[way]})

    return list(min(itertools.product(*ways), key=count_accesses, default=()))


def _merged(loops: list[Loop]) -> list[Loop] | None:
    """Each with the values of the earlier ones in place of its loads of them."""
    writers: dict[Buffer, Loop] = {loop.out.buffer: loop for loop in loops}
    reads = {node for loop in loops for node in E.loads(loop.value) if node.attr.buffer in writers}
    if len(writers) < len(loops) or any(node is not E.load(writers[node.attr.buffer].out) for node in reads):
        return None
    if any(writers[node.attr.buffer].reduced == DOWN_COLUMNS for node in reads):
        return None
    known: dict[Expr, Expr] = {}
    merged = []
    for loop in loops:
        merged.append(replace(loop, value=E.substitute(loop.value, known)))
        known[E.load(loop.out)] = merged[-1].value
    kinds = {loop.reduced for loop in loops}
    overwrites = any(node.attr.buffer in writers for loop in merged for node in E.loads(loop.value))
    too_long = {ALONG_ROWS, DOWN_COLUMNS} <= kinds and highest(loops[0].shape[1]) > _LONGEST_ROW_BESIDE_SUMS
    return None if too_long or (overwrites and kinds != {()}) else merged


def column_sums(loop: Loop) -> list[Expr]:
    """Of a loop over the matrix. Reductions within their terms run along the rows."""
    return E.outermost_reductions(loop.value) if loop.reduced == DOWN_COLUMNS else []
