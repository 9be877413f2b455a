"""Attention whose two products are in float8."""

from __future__ import annotations

from dataclasses import dataclass

from ...ir.steps import Step
from ...ir.view import Opaque, View
from ..attention import Attention

KEY_GROUP = 32  # the values' keys are padded with zeros to a multiple of this, which is one wgmma's depth


def in_key_order(value: View) -> View:
    """The stored values as (batch, head, 16 keys, 8 keys, 2 keys, key, feature).

    Of each 16 keys a thread holds the scores of 2t, 2t + 1, 2t + 8 and 2t + 9, and wgmma takes four neighbouring bytes
    from it. So those keys' values are stored side by side, and no probability has to move between threads.
    """
    return value.split(2, value.shape[2] // 16, 4, 2, 2).permute(0, 1, 2, 4, 3, 5, 6)


@dataclass(frozen=True, eq=False)
class Float8Attention(Step):
    """Each operand stands for its elements times its scales. The probabilities are rounded to float8 too.

    wgmma cannot transpose 8-bit operands, so the values' keys are contiguous, in the order that `in_key_order` undoes.
    """

    attention: Attention  # with no mask but a band
    query_scales: View  # (batch, head, query)
    key_scales: View  # (batch, head of the keys)
    value_scales: View

    def outputs(self) -> list[View | Opaque]:
        return self.attention.outputs()

    def summary(self) -> str:
        return f"{self.attention.summary()} in float8"
