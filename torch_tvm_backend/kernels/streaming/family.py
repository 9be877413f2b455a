"""The candidates for products of a few rows: the streaming template, and the same work as separate kernels."""

from __future__ import annotations

from collections.abc import Sequence

from ...ir.size import highest, hint
from ...ir.steps import Launch, Step
from ...ir.target import Feature, Target
from ...ir.view import ITEM_SIZES
from ...ops.contraction import Matmul
from ...ops.projections import Projections, from_matmul, streams_weights, unfused, without_prologue
from ..family import FIRST, LAST, TEMPLATE, Config, Family, configs_of, distinct
from .template import generate
from .tiling import StreamingTiling

_SMALL_X = 24 * 1024  # bytes of x that leave the pipeline deep enough
_MIN_WEIGHT_BYTES = 2**18  # for a lone Matmul; less is over before the pipeline has filled


def _projections(step: Step) -> Projections | None:
    if isinstance(step, Matmul):
        large = hint(step.weight.distinct) * step.weight.itemsize >= _MIN_WEIGHT_BYTES
        return from_matmul(step) if large and not step.is_quantized else None
    return step if isinstance(step, Projections) else None


def _launched(op: Projections, config: Config) -> tuple[list[Step], Projections]:
    """To go straight into registers, x has to lie in memory in aligned rows."""
    if config["x"] == "shared" or (op.x_view and op.x_view.rows_are_aligned()):
        return [], op
    prologue, op = without_prologue(op)
    return [prologue], op


def configs(step: Step, target: Target) -> list[Config]:
    op = _projections(step)
    if op is None or not streams_weights(target):
        return []
    layout, whole_kb = op.sources[0].layout, target.shared_memory // 1024
    # Only under programmatic dependent launch is there a successor to leave room for.
    leaves_room = target.has(Feature.DEPENDENT_LAUNCH) and whole_kb > 128
    half_kb = min(108, whole_kb // 2 - 4) if leaves_room else min(96, whole_kb)
    copy = "bulk" if target.has(Feature.TMA) and layout != "by_depth" else "async"
    usual: Config = {"copy": copy, "shared_kb": half_kb, "in_flight": 3}
    # A warp takes about 35 ns to issue a bulk copy, and widening weights takes more warps than just reading them.
    if highest(op.rows) > 8:
        usual |= {"warps": 8, "stage": 32, "copiers": 2, "resident": 1, "in_flight": 2}
    elif layout == "int4":
        usual |= {"warps": 8, "stage": 16, "copiers": 1, "resident": 3}
    elif op.sources[0].weight.dtype != op.dtype:
        usual |= {"warps": 8, "stage": 32, "copiers": 2, "resident": 3, "in_flight": 2}
    else:
        usual |= {"warps": 4, "stage": 16, "copiers": 4, "resident": 3}
    usual |= {"copiers": 4, "resident": min(usual["resident"], 2)} if usual["copy"] == "async" else {}
    shared, registers = usual | {"x": "shared"}, usual | {"x": "registers"}
    alone = shared | {"shared_kb": whole_kb, "resident": 1}
    small = highest(op.rows) * op.depth * ITEM_SIZES[op.dtype] <= _SMALL_X
    offered = [shared, registers] if small else [registers, shared, alone]
    tilings = (StreamingTiling(_launched(op, config)[1], config, target) for config in distinct(offered))
    return [tiling.config for tiling in tilings if tiling.is_feasible]


def expand(step: Step, config: Config, target: Target) -> list[Step]:
    op = _projections(step)
    assert op is not None
    before, op = _launched(op, config)
    return [*before, Launch("streaming", generate, op, config)]


def priority(step: Step, target: Target) -> float:
    return FIRST if isinstance(step, Projections) else TEMPLATE


FAMILY = Family("streaming", configs, expand, quick=4, priority=priority)


def unfused_family(families: Sequence[Family]) -> Family:
    """A config names the family that runs each product, with its likeliest kernel."""
    by_name = {family.name: family for family in families}

    def configs(step: Step, target: Target) -> list[Config]:
        products = [part for part in unfused(step) if isinstance(part, Matmul)] if isinstance(step, Projections) else []
        able = (f for f in families if products and all(configs_of(f, part, target) for part in products))
        return [{"products": family.name} for family in able]

    def expand(step: Projections, config: Config, target: Target) -> list[Step]:
        family, steps = by_name[config["products"]], list[Step]()
        for part in unfused(step):
            is_product = isinstance(part, Matmul)
            steps += family.expand(part, family.configs(part, target)[0], target) if is_product else [part]
        return steps

    return Family("unfused", configs, expand, quick=2, priority=lambda step, target: LAST, may_fail=True)
