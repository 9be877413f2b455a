"""A large matmul with the element-wise loops that read its result, where an epilogue's single result is not enough.

In training, an activation's operand is saved beside its result, and a gated unit's gradient has two results.
"""

from __future__ import annotations

from dataclasses import replace

from ...ir import domain
from ...ir import expr as E
from ...ir.steps import Launch, Step
from ...ir.target import Feature, Target
from ...ir.view import HALF_TYPES
from ...ops.group import Group, pattern_of
from ...ops.group.readers import ExtraOutputs
from ..family import Config, Family
from .sm90 import large
from .sm90.large_tiling import Product

_MAX_STORES, _MAX_NODES = 3, 80  # an epilogue is unrolled over many accumulators


def _as_product(pair: Group, copies: list[Step]) -> Product | None:
    pattern = pattern_of(pair, ExtraOutputs)
    if pattern is None or (product := large.as_matrices(pair.parts[0], copies)) is None:
        return None
    loops = [loop for each in pattern.loops if (loop := domain.reshape(each, product.epilogue.shape))]
    if len(loops) < len(pattern.loops):
        return None
    if product.epilogue.out.buffer in pair.writes():
        loops.insert(0, product.epilogue)
    outs = [product.epilogue.out, *(loop.out for loop in loops)]
    if any(out.dtype not in HALF_TYPES or out.strides[1] != 1 or not out.rows_are_aligned() for out in outs):
        return None
    is_small = len(loops) <= _MAX_STORES and len(E.walk(loop.value for loop in loops)) <= _MAX_NODES
    return replace(product, epilogue=loops[0], sequels=tuple(loops[1:])) if is_small else None


def configs(pair: Group, target: Target) -> list[Config]:
    return large.tilings_for(_as_product(pair, []), target) if target.has(Feature.WGMMA) else []


def expand(pair: Group, config: Config, target: Target) -> list[Step]:
    copies: list[Step] = []
    product = _as_product(pair, copies)
    assert product is not None
    return [*copies, Launch("hopper_sequels", large.generate, product, config)]


FAMILY = Family("hopper_sequels", configs, expand, quick=4, tentative=True)
