"""The mask of attention's dropout: a function of a head's seed, the query and the key.

One call of Philox serves 4 queries by 4 keys: those at 2n, 2n + 1, 2n + 8 and 2n + 9 of a block of 16. In an mma's
result two threads then hold a call's scores, whether its rows are queries, as in the forward pass, or keys.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from ...ir import expr as E
from ...ir.expr import Expr
from ...ir.philox import halves, philox
from ...ir.steps import Node
from ...ir.view import View

LEVELS = 2**16  # of a score's random number
_ROUNDS = 7  # the fewest with which Philox passes BigCrush
# Score n's number takes four bits, one from each word, at each of these distances from bit n, the lowest four first.
# Its upper byte is its own. The lower one is borrowed from neighbours, and breaks a tie for one score in 256.
_DISTANCES = (1, 15, 16, 0)


def group_of(position: Any) -> Any:
    """The number of the four queries, or keys, among which this one is."""
    return (position >> 4) * 4 + ((position >> 1) & 3)


def bit_of(query: Any, key: Any) -> Any:
    """A score's place among the 16 of its groups."""
    return (query & 8) + (query & 1) * 4 + ((key >> 2) & 2) + (key & 1)


@dataclass(frozen=True, eq=False)
class Dropout(Node):
    seeds: View  # (batch, head), in int64
    threshold: int  # a probability is dropped if its random number is lower

    @property
    def scale(self) -> float:
        return LEVELS / (LEVELS - self.threshold)

    def kept(self, query_group: Expr, key_group: Expr) -> Expr:
        """Over (batch, head) and two more axes: a word whose low half has the bits of the scores that are kept.

        All 16 comparisons run at once, bit-sliced.
        """
        low, high = halves(E.load(self.seeds.unsqueeze(2).unsqueeze(3)))
        words = philox([query_group, low, key_group, high], (0, 0), _ROUNDS)
        at_least, aligned = E.const(-1, "int32"), _DISTANCES[0]
        for nibble, distance in enumerate(_DISTANCES):
            shift, aligned = distance - aligned, distance
            at_least = at_least * 2**shift if shift >= 0 else E.apply("shift_right", at_least, -shift)
            for level, word in enumerate(words, 4 * nibble):
                at_least = at_least & word if self.threshold >> level & 1 else at_least | word
        return at_least
