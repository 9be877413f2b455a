"""Gated layers, such as SwiGLU and GEGLU: two products of one input that meet in an element-wise op."""

from __future__ import annotations

from ..ir.fused import Fused, is_gated_pair
from ..ir.graph import Graph
from ..ir.steps import Matmul
from ..ir.target import Target
from ..kernels.gemm import large
from .uses import Uses


def pair_gated_matmuls(graph: Graph, target: Target) -> None:
    """Only where a kernel offers to run both, since a pair's parts have no races of their own."""
    uses = Uses(graph)
    for number, main in enumerate(graph.steps):
        if not isinstance(main, Matmul) or main.epilogue.place:
            continue
        for value in main.epilogue.reads():
            source = uses.sole_writer(value) if uses.is_private_to(value, number) else None
            if source is None:
                continue
            gate = uses.steps[source]
            pair = Fused((gate, main), (main.epilogue.out,), origins=gate.origins + main.origins)
            if is_gated_pair(pair) and large.configs(pair, target):
                uses.remove(source)
                uses.put(number, pair)
                break
    uses.commit()
