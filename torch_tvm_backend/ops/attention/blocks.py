"""Block sparsity, as flex attention's `BlockMask` holds it."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from ...ir import expr as E
from ...ir.expr import Expr
from ...ir.steps import Loop, Node, Pair
from ...ir.view import Shape, View, allocate, ceil_div


@dataclass(frozen=True, eq=False)
class BlockList(Node):
    """For each block of rows, some blocks of columns, in any order."""

    counts: View  # (batch, head, row block)
    indices: View  # (batch, head, row block, place in the list)


def read_list(view: View, shape: Shape, *indices: Expr) -> Expr:
    """For a loop over (batch, head, ...). It is 0 beyond the list, whose length may be a symbol of its own."""
    strides = (*view.strides[:2], *[0] * (len(shape) - 2), *view.strides[2:])
    return E.load(View(view.buffer, (*shape, *view.shape[2:]), strides, view.offset), indices)


@dataclass(frozen=True, eq=False)
class Blocks(Node):
    """In a full block every score is seen, in a partial one those that are `visible`, and in any other none."""

    size: Pair  # rows and columns of a block
    partial: BlockList
    full: BlockList | None

    @property
    def lists(self) -> Sequence[BlockList]:
        return [self.partial, self.full] if self.full else [self.partial]

    @property
    def heads(self) -> Shape:
        """The batch and the heads, with 1 where all lists are shared."""
        views = [view for each in self.lists for view in (each.counts, each.indices)]
        return tuple(n if any(view.strides[d] for view in views) else 1 for d, n in enumerate(views[0].shape[:2]))

    def tables(self, scores: Shape) -> list[Loop]:
        """For each list: whether it has a block, over (batch, head, row block, column block)."""
        loops, row, column, place = [], *(E.position(axis, 5) for axis in (2, 3, 4))
        for each in self.lists:
            shape = (*self.heads, *map(ceil_div, scores[2:], self.size), each.indices.shape[3])
            named = E.cast(read_list(each.indices, shape, row, place), "int32")
            found = E.apply("eq", named, column) & (place < E.cast(read_list(each.counts, shape, row), "int32"))
            out = allocate("int32", shape[:4]).unsqueeze(4).expand(shape)
            loops.append(Loop(out, E.reduce("amax", E.cast(found, "int32")), (4,)))
        return loops

    def seen(self, tables: Sequence[Loop], visible: Expr | None, scores: Shape) -> Expr:
        """Over (batch, head, row, column), from the results of `tables`."""
        block = {axis: E.apply("div", E.position(axis, 4), size) for axis, size in zip((2, 3), self.size, strict=True)}
        views = (View(each.out.buffer, each.shape[:4], each.out.strides[:4]) for each in tables)
        partial, *full = (E.gather(view, scores, block) > 0 for view in views)
        partial = partial & visible if visible else partial
        return partial | full[0] if full else partial
