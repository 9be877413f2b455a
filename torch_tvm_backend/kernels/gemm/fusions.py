"""A large matmul with the element-wise loops that read its result, where an epilogue's single result is not enough.

In training, an activation's operand is saved beside its result, and a gated unit's gradient has two results.
"""

from __future__ import annotations

from dataclasses import replace

from ...ir import domain
from ...ir import expr as E
from ...ir.steps import Launch, Loop, Step
from ...ir.target import Feature, Target
from ...ir.view import HALF_TYPES, View
from ...ops.contraction import Matmul
from ...ops.group import Tentative, parts_of
from ...ops.group.siblings import Siblings
from ..family import Config, Family
from .sm90 import large
from .sm90.large_tiling import Product

_MAX_STORES, _MAX_NODES = 3, 80  # an epilogue is unrolled over many accumulators


def _sequels(reader: Step, epilogue: Loop) -> list[Loop]:
    """The reader's loops over the epilogue's points, with its rounded value in place of their load of it."""
    results, out = tuple(view for view in reader.outputs() if isinstance(view, View)), epilogue.out
    loops = Siblings(parts_of(reader), results).over_matrix()
    if not loops or any(loop.reduced or loop.out.numel != out.numel for loop in loops):
        return []
    reads = {node.attr for loop in loops for node in E.loads(loop.value) if node.attr.buffer is out.buffer}
    if len(reads) != 1 or not (read := reads.pop()).covers_buffer or not (mapping := domain.locate(out, read)):
        return []
    stored = {E.load(out): E.cast(epilogue.value, out.dtype)}
    moved = (domain.remap(loop, mapping) for loop in loops)
    return [Loop(loop.out, E.substitute(loop.value, stored)) for loop in moved]


def _as_product(pair: Tentative, copies: list[Step]) -> Product | None:
    matmul, reader = pair.parts
    product = large.as_matrices(matmul, copies) if isinstance(matmul, Matmul) else None
    if product is None or not product.epilogue.out.covers_buffer or not (loops := _sequels(reader, product.epilogue)):
        return None
    if product.epilogue.out.buffer in pair.writes():
        loops.insert(0, product.epilogue)
    outs = [product.epilogue.out, *(loop.out for loop in loops)]
    if any(out.dtype not in HALF_TYPES or out.strides[1] != 1 or not out.rows_are_aligned() for out in outs):
        return None
    is_small = len(loops) <= _MAX_STORES and len(E.walk(loop.value for loop in loops)) <= _MAX_NODES
    return replace(product, epilogue=loops[0], sequels=tuple(loops[1:])) if is_small else None


def configs(pair: Tentative, target: Target) -> list[Config]:
    return large.tilings_for(_as_product(pair, []), target) if target.has(Feature.WGMMA) else []


def expand(pair: Tentative, config: Config, target: Target) -> list[Step]:
    copies: list[Step] = []
    product = _as_product(pair, copies)
    assert product is not None
    return [*copies, Launch("hopper_sequels", large.generate, product, config)]


FAMILY = Family("hopper_sequels", configs, expand, quick=4, tentative=True)
