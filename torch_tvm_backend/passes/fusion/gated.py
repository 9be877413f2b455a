"""Pairs the two products of a gated layer, such as SwiGLU, so that neither result is stored.

g = matmul(x, wg) [silu]; y = matmul(x, wu) [sum * g]  ->  y = group(both)
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

from ...ir import domain
from ...ir import expr as E
from ...ir.graph import Graph
from ...ir.hazards import Uses
from ...ir.size import hint
from ...ir.steps import Loop, Step
from ...ir.view import View, allocate
from ...ops.contraction import Matmul
from ...ops.group import Group
from ...ops.group.gated import gated_pair
from .loops import absorbed


def _halves(wide: Matmul, loop: Loop) -> tuple[Step, Step] | None:
    """Where one product makes both halves and `loop` joins them: a product for each, the second ending in the loop."""
    whole, width = wide.epilogue.out, wide.columns // 2
    reads = E.loads(loop.value, whole.buffer)
    if len(reads) != 2 or wide.columns % 2 or not whole.covers_buffer or any(node.args for node in reads):
        return None
    if wide.epilogue.place or not loop.is_elementwise:
        return None
    products, value = [], loop.value
    for start, read in zip((0, width), sorted(reads, key=lambda node: hint(node.attr.offset)), strict=True):
        half = domain.narrow(wide.epilogue, 2, start, width)
        mapping, out = domain.locate(read.attr, half.out), allocate(whole.dtype, half.shape)
        if mapping is None:
            return None
        value = E.substitute(value, {read: E.load(View(out.buffer, read.attr.shape, *mapping.carry(out.strides, 0)))})
        products.append(replace(wide, weight=wide.weight.narrow(2, start, width), epilogue=replace(half, out=out)))
    main = absorbed(products[1], domain.simplify(replace(loop, value=value)))
    return (replace(products[0], origins=()), main) if main else None


def pair_gated_matmuls(graph: Graph, has_kernel: Callable[[Group], bool]) -> None:
    uses = Uses(graph)
    for number, step in enumerate(graph.steps):
        for source, first in uses.private_producers(number, Matmul):
            parts = _halves(first, step) if isinstance(step, Loop) else (first, step)
            if parts and (pair := gated_pair(*parts)) and has_kernel(pair):
                uses.fuse([source], number, pair)
                break
    uses.commit()
