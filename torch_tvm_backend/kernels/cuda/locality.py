"""A kernel that reads a large tensor from its end finds that part in L2, if the kernel before went from the start."""

from __future__ import annotations

from ...ir import domain
from ...ir.size import hint
from ...ir.steps import Loop
from ...ir.view import View
from ..codegen.code import Tir

_LEAST_BYTES = 2**24


def outgrows_l2(view: View | None) -> bool:
    return view is not None and hint(view.distinct) * view.itemsize > _LEAST_BYTES


def block_for(loop: Loop, block: Tir, blocks: Tir) -> Tir:
    """The block's number in the loop's order."""
    return blocks - 1 - block if outgrows_l2(domain.largest_load(loop)) else block
