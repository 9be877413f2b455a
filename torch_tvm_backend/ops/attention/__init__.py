"""Scaled dot-product attention."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, field

from ...ir import expr as E
from ...ir.expr import Expr
from ...ir.size import hint
from ...ir.steps import KEYED_IF_SET, Loop, Node, Pair, Step
from ...ir.view import Opaque, Shape, View, dimensions
from .blocks import Blocks
from .dropout import Dropout

# A mask value this low hides a key as -inf does, if the query sees another. For cuDNN, PyTorch turns False into it.
HIDING = -65504.0


def band_area(band: Pair, queries: int, keys: int) -> int:
    """How many scores lie in the band."""
    return sum(len(range(max(row + band[0], 0), min(row + band[1] + 1, keys))) for row in range(queries))


@dataclass(frozen=True, eq=False)
class Pages(Node):
    """The table of a paged cache. Keys and values are then pools, as (page, head, row in the page, feature)."""

    number: Expr  # of the page in the pools, over (batch, place in the table)
    count: int  # of places


@dataclass(frozen=True, eq=False)
class Attention(Step):
    """softmax(score(query key' * scale) + mask) value, on (batch, head, position, feature).

    Heads may share their keys. `score` and `visible` are expressions over (batch, head, query, key).
    """

    query: View
    key: View
    value: View
    mask: View | None  # (batch, head, query, key)
    out: View
    scale: float
    causal: bool  # a query sees the keys up to its own position
    # In place of `causal`: the least and the greatest key - query that is seen.
    band: Pair | None = field(default=None, metadata=KEYED_IF_SET)
    # The mask is known to hide keys, and not to weigh them.
    boolean: bool = field(default=False, metadata=KEYED_IF_SET)
    # -inf replaces a hidden score, and is not added to it, so a hidden NaN stays hidden.
    masked_fill: bool = field(default=False, metadata=KEYED_IF_SET)
    score: Expr | None = field(default=None, metadata=KEYED_IF_SET)  # of ACCUMULATOR, the scaled product
    visible: Expr | None = field(default=None, metadata=KEYED_IF_SET)
    blocks: Blocks | None = field(default=None, metadata=KEYED_IF_SET)
    pages: Pages | None = field(default=None, metadata=KEYED_IF_SET)
    log_sums: View | None = field(default=None, metadata=KEYED_IF_SET)  # each query's log-sum-exp, in float32
    only_max: bool = field(default=False, metadata=KEYED_IF_SET)  # `log_sums` gets the greatest score instead
    dropout: Dropout | None = field(default=None, metadata=KEYED_IF_SET)  # of the probabilities; it has `log_sums` too

    def outputs(self) -> list[View | Opaque]:
        return [self.out, self.log_sums] if self.log_sums else [self.out]

    def inner_loops(self) -> Sequence[Loop]:
        """Nothing stores their values, so they have `out` only for their domain."""
        values = [(self.score, self.scores), (self.visible, self.scores)]
        values += [(self.pages.number, (self.scores[0], self.pages.count))] if self.pages else []
        return [Loop(View(self.out.buffer, shape, (0,) * len(shape)), value) for value, shape in values if value]

    @property
    def scores(self) -> Shape:
        return (*self.query.shape[:3], self.key.shape[2] * (self.pages.count if self.pages else 1))

    @property
    def is_plain(self) -> bool:
        """Whether `scaled_dot_product_attention` can express it."""
        return not (self.score or self.visible or self.blocks or self.pages or self.log_sums)

    def masked_scores(self, products: Expr, visible: Expr | None) -> Expr:
        """What the softmax is given. With `blocks`, `visible` must come from their `seen`."""
        value = products * self.scale
        value = E.substitute(self.score, {E.ACCUMULATOR: value}) if self.score else value
        if self.mask:
            mask = E.load(self.mask)
            hidden = E.apply("eq", mask, -math.inf)
            value = E.where(hidden, -math.inf, value + mask) if self.masked_fill else value + mask
        if self.is_banded:
            distance, (low, high) = E.index((0, 0, -1, 1)), self.diagonals
            value = E.where((distance >= low) & (distance <= high), value, -math.inf)
        return E.where(visible, value, -math.inf) if visible else value

    @property
    def diagonals(self) -> Pair:
        """The least and the greatest key - query that is seen, the mask aside."""
        return self.band or (1 - self.query.shape[2], 0 if self.causal else self.scores[3] - 1)

    @property
    def has_bias(self) -> bool:
        """A mask that differs from head to head is likely to weigh keys, and to hide few."""
        return self.mask is not None and not self.boolean and self.mask.shape[1] != 1 and self.mask.strides[1] != 0

    @property
    def is_banded(self) -> bool:
        return self.causal or self.band is not None

    @property
    def flops(self) -> int:
        """At a typical size."""
        (low, high), (batch, heads, queries, width) = map(hint, self.diagonals), map(hint, self.query.shape)
        keys, value_width = hint(self.scores[3]), hint(self.value.shape[3])
        return 2 * batch * heads * band_area((low, high), queries, keys) * (width + value_width)

    def summary(self) -> str:
        masks = " masked" * bool(self.mask) + " causal" * self.causal + (f" band={self.band}" if self.band else "")
        masks += " paged" * bool(self.pages) + " blocks" * bool(self.blocks) + " visible" * bool(self.visible)
        masks += f" score=[{E.operations(self.score)}]" if self.score else ""
        masks += " dropout" * bool(self.dropout)
        shapes = f"{dimensions(self.query.shape)} keys={dimensions(self.scores[3:])}"
        return f"attention {self.out.dtype} {shapes}{masks}"
