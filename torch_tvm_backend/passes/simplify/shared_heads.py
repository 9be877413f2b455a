"""Recognizes keys and values that a model repeats for each head of grouped-query attention, in training too.

Before: attention(q, repeat_kv(k), repeat_kv(v))
After:  attention(q, k, v)
"""

from __future__ import annotations

from collections.abc import Iterator

from ...ir import expr as E
from ...ir.size import gcd
from ...ir.view import View
from .definitions import Definitions


def shared_heads(definitions: Definitions, *operands: View) -> Iterator[list[View]]:
    """Each way to read the operands, over (batch, head, position, feature), from before their heads were repeated.

    The fewest heads come first. Head h of an operand is head h // repeats of what is found for it.
    """
    heads = operands[0].shape[1]
    for repeats in (n for n in range(gcd(heads), 1, -1) if heads % n == 0):
        sources = [definitions.source(E.load(view.split(1, heads // repeats, repeats))).attr for view in operands]
        if all(source.strides[2] == 0 and source.strides[4] == 1 for source in sources):
            yield [source.select(2, 0) for source in sources]
