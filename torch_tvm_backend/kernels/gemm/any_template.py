"""Runs a product, or a group from `fusions.py`, on the best general template that the target has. A config names it."""

from __future__ import annotations

from ...ir.steps import Step
from ...ir.target import Feature, Target
from ...ops.group import Group
from ..family import LAST, TEMPLATE, VENDOR, Config, Family
from .fusions import fills_device, fused_gemms, is_bound_by_weights, product_in
from .sm80 import ampere, mma
from .sm90 import hopper, large

_TEMPLATES = {"hopper": hopper, "ampere": ampere, "mma": mma}


def configs(step: Step, target: Target) -> list[Config]:
    offers = ([{"template": name, **c} for c in each.configs(step, target)] for name, each in _TEMPLATES.items())
    return next(filter(None, offers), [])


def expand(step: Step, config: Config, target: Target) -> list[Step]:
    config = dict(config)
    return _TEMPLATES[config.pop("template")].FAMILY.expand(step, config, target)


def _is_worth_a_group(group: Group, target: Target) -> bool:
    """An offer makes the passes form the group, whose parts then have no races of their own. A smaller product needs
    those. On Hopper the large template decides for many rows, as it did for the stored records."""
    if target.has(Feature.WGMMA):
        gated = (gemm for gemm in hopper.wgmma_gemms(group, target) if gemm.gate)  # a rotation gains nothing there
        return bool(large.configs(group, target)) or any(map(is_bound_by_weights, gated))
    return any(fills_device(gemm, target) for gemm in fused_gemms(group, []))


def _for_groups(step: Step, target: Target) -> list[Config]:
    return configs(step, target) if isinstance(step, Group) and _is_worth_a_group(step, target) else []


def _priority(group: Group, target: Target) -> float:
    """Where the libraries would get its product, the group's parts go first."""
    product = product_in(group)
    assert product is not None
    return TEMPLATE if ampere.priority(product, target) < VENDOR else LAST + 0.5


FAMILIES = (
    Family("fused_matmul", _for_groups, expand, quick=4, priority=_priority, outclassed_by="hopper_large"),
    Family("matmul_outputs", configs, expand, quick=2, tentative=True, outclassed_by="hopper_sequels"),
)
