"""One pass over the scores, and how it cuts up its work."""

from __future__ import annotations

import math
from collections.abc import Collection
from dataclasses import dataclass

from ....ir import domain
from ....ir.expr import Expr
from ....ir.size import gcd, highest, smallest
from ....ir.steps import Node, Step
from ....ir.target import Target
from ....ir.view import Opaque, View, ceil_div, round_up
from ....ops.attention_gradient import AttentionGradient
from ...cuda.pipeline import BARRIER_BYTES
from ...family import largest_divisor
from ..block_lists import tiles_fit
from ..hopper_tiling import GROUP_ROWS, tile_bytes

MAX_TILE = 128
HEADER_BYTES = 16  # four integers that the producer leaves for the consumers
_MAX_ACCUMULATORS = 192  # of a thread's 240 registers
_MAX_HELD = 208  # with a tile of rounded probabilities
_SECTION_HEADS = 16  # that are in progress together: several blocks then stream the same tiles through L2


@dataclass(frozen=True, eq=False)
class MaskTables(Node):
    """Each has the batch and the heads as its first axes."""

    kinds: View  # (tile of rows, tile of columns): its flags
    spans: View  # (tile of rows): its live tiles of columns, as end << 32 | first
    words: View  # (row, tile of columns, thread of the row): a bit for each of that thread's scores in the key range


@dataclass(frozen=True, eq=False)
class Pass(Step):
    """`op` has only the gradients that this launch stores."""

    op: AttentionGradient
    statistics: View  # (batch, head, padded query, 2): for each two queries, their log-sums and then their deltas
    counter: View  # of the tiles that were handed out, beyond each block's first
    query_sums: View | None = None  # dQ in float32, each 16 rows in the order of a warp's accumulators
    order: View | None = None  # (batch, head, turn): the blocks of rows, longest first
    tables: MaskTables | None = None

    def outputs(self) -> list[View | Opaque]:
        return [*self.op.outputs(), self.counter, *([self.query_sums] if self.query_sums else [])]

    @property
    def names(self) -> list[str]:
        return [*self.op.gradients, *["query"] * bool(self.query_sums)]

    def summary(self) -> str:
        return self.op.summary()


@dataclass
class Tiling:
    """A block keeps a tile of rows in shared memory, and streams tiles of columns past it.

    Rows are keys, with K and V kept and Q and dO streamed. In a pass for dQ alone it is the other way round.
    """

    op: AttentionGradient
    target: Target
    names: Collection[str]  # of the gradients
    groups: int  # consumer warpgroups
    columns: int  # in a tile
    sharing: int  # heads of queries whose dK and dV a block sums
    bulk: bool  # dQ is added by bulk copies from shared memory, and not from the registers

    def __post_init__(self) -> None:
        forward, self.over_keys = self.op.forward, set(self.names) != {"query"}
        self.fused, self.rows = self.over_keys and "query" in self.names, self.groups * GROUP_ROWS
        (batch, heads, queries, keys), (low, high) = forward.scores, forward.diagonals
        pairs = (forward.query, self.op.grad_out), (forward.key, forward.value)
        kept, self.streamed = pairs[::-1] if self.over_keys else pairs
        self.shape = (batch, heads, keys, queries) if self.over_keys else forward.scores
        self.diagonals = (-high, -low) if self.over_keys else (low, high)
        self.blocks = self.op.transposed_blocks if self.over_keys else forward.blocks
        self.needs_products = set(self.names) != {"value"}  # dP
        self.kept = kept[: 1 + self.needs_products]
        # The widths of the sums of dS times the first streamed operand, and of P times the second.
        wanted = self.needs_products, "value" in self.names
        self.widths = [round_up(view.shape[3], 16) * n for view, n in zip(self.streamed, wanted, strict=True)]
        self.accumulators = (sum(self.widths) + self.columns * (1 + self.needs_products)) // 2
        # A tile of dQ is dealt out to the warpgroups in pieces of 64 rows.
        self.pieces_across = self.groups * GROUP_ROWS // self.columns
        self.piece_width = 64 if self.pieces_across > 1 else self.widths[0]
        self._divide_work(batch * heads // self.sharing)
        self._divide_shared_memory()

    def _divide_work(self, heads: int) -> None:
        unit = self.blocks.size[0] if self.blocks else self.rows  # any block of rows may come first
        self.row_tiles = ceil_div(self.shape[2], unit) * (unit // self.rows)
        section = heads if highest(heads) <= _SECTION_HEADS else largest_divisor(gcd(heads), _SECTION_HEADS)
        self.grid = (heads // section, self.row_tiles, section)
        self.tiles = math.prod(self.grid)
        self.launched = smallest(self.tiles, self.target.cores)

    def _divide_shared_memory(self) -> None:
        self.note_bytes = HEADER_BYTES + 8 * self.columns * self.over_keys
        self.exchange_bytes = self.rows * self.columns * 2 * self.fused  # a tile of dS
        self.staging_bytes = self.rows * self.piece_width * 4 * (self.fused and self.bulk)
        kept = sum(tile_bytes(self.rows, view.shape[3]) for view in self.kept)
        stage = sum(tile_bytes(self.columns, view.shape[3]) for view in self.streamed)
        others = 2 * (self.note_bytes + self.exchange_bytes + HEADER_BYTES) + self.staging_bytes + 2 * BARRIER_BYTES
        room = self.target.shared_memory - others
        self.kept_stages = 2 if 2 * kept + 3 * stage <= room else 1
        self.stages = min(4, (room - self.kept_stages * kept) // stage)

    @property
    def rounds_early(self) -> bool:
        """Whether there are registers to round P, and start dV, before dP has arrived."""
        return self.accumulators + self.columns // 4 <= _MAX_HELD and not self.op.biases

    @property
    def overlaps(self) -> bool:
        """Whether the exponentials can run beside dP. P and its product with a slope cannot both wait in float32."""
        return self.needs_products and (self.rounds_early or not (self.op.slope or self.op.biases))

    def oriented(self, value: Expr) -> Expr:
        """An expression of the forward pass, over (batch, head, row, column)."""
        swap = domain.Mapping(self.shape, ((0, 1), (1, 1), (3, 1), (2, 1)), (0,) * 4)
        return domain.remap_value(value, swap) if self.over_keys else value

    def is_valid(self) -> bool:
        width = self.widths[0]
        if self.fused and (self.columns % 64 or self.pieces_across != ceil_div(width, 64)):
            return False
        fits = self.stages >= 2 and self.accumulators <= _MAX_ACCUMULATORS
        return fits and tiles_fit(self.blocks, self.rows, self.columns)
