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
from ...ops.group.gated import gated_experts, gated_pair
from ...ops.grouped_matmul import GATE, GroupedMatmul
from .loops import absorbed


def _halves(wide: Matmul | GroupedMatmul, loop: Loop) -> tuple[Step, Step] | None:
    """Where one product makes both halves and `loop` joins them: a product for each, the second ending in the loop."""
    whole, (width, odd) = wide.epilogue.out, divmod(wide.weight.shape[2], 2)
    reads = sorted(E.loads(loop.value, whole.buffer), key=lambda node: hint(node.attr.offset))
    if len(reads) != 2 or odd or not whole.covers_buffer or any(node.args for node in reads):
        return None
    if wide.epilogue.place or not loop.is_elementwise or GATE in E.walk(wide.epilogue.value):
        return None
    products, value = [], loop.value
    alternates = isinstance(wide, GroupedMatmul) and reads[1].attr.offset == whole.strides[1]  # as gpt-oss's columns do
    for start, read in zip((0, 1 if alternates else width), reads, strict=True):
        columns = (start, width, 1 + alternates)
        half = domain.narrow(wide.epilogue, whole.rank - 1, *columns)
        mapping, out = domain.locate(read.attr, half.out), allocate(whole.dtype, half.shape)
        if mapping is None:
            return None
        value = E.substitute(value, {read: E.load(View(out.buffer, read.attr.shape, *mapping.carry(out.strides, 0)))})
        products.append(replace(wide, weight=wide.weight.narrow(2, *columns), epilogue=replace(half, out=out)))
    main = absorbed(products[1], domain.simplify(replace(loop, value=value)))
    return (replace(products[0], origins=()), main) if main else None


def _pair(graph: Graph, kind: type[Matmul | GroupedMatmul], join: Callable[[Step, Step], Step | None]) -> None:
    uses = Uses(graph)
    for number, step in enumerate(graph.steps):
        for source, first in uses.private_producers(number, kind):
            parts = _halves(first, step) if isinstance(step, Loop) else (first, step)
            if parts and (pair := join(*parts)):
                uses.fuse([source], number, pair)
                break
    uses.commit()


def pair_gated_matmuls(graph: Graph, has_kernel: Callable[[Group], bool]) -> None:
    _pair(graph, Matmul, lambda gate, main: pair if (pair := gated_pair(gate, main)) and has_kernel(pair) else None)


def pair_gated_experts(graph: Graph) -> None:
    _pair(graph, GroupedMatmul, gated_experts)
