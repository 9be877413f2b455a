"""Which kernels may run a step, and the order in which they are likely to win."""

from __future__ import annotations

import math

from ..ir.steps import Attention, Contraction, Conv, Loop, Step
from ..ir.target import Target
from ..kernels import library, sort
from ..kernels.attention import warp_attention as attention
from ..kernels.family import Config, Family
from ..kernels.gemm import hopper, hopper_deform, mma, stem
from ..kernels.gemm.implicit import may_round
from ..kernels.loops import direct
from ..kernels.searched import schedules as searched

FAMILIES = {
    family.name: family
    for family in (
        *direct.LOOP_FAMILIES,
        sort.FAMILY,
        attention.FAMILY,
        stem.FAMILY,
        direct.FAMILY,
        hopper.FAMILY,
        hopper_deform.FAMILY,
        mma.FAMILY,
        library.FAMILY,
        searched.FAMILY,
    )
}
_FULL = 14  # configs of one family in a full search
_HEAVY_FLOPS = 1.5e11  # above this cuDNN and cuBLAS usually beat the Hopper template
_STEM_DEPTH = 256  # a patch embedding with longer sums is better off as a plain product
_HEAVY_FLOPS_MMA = 1e9
_SHORT_KEYS = 256  # beyond this the libraries' attention usually wins

Option = tuple[str, Config]


def _priority(name: str, step: Step, target: Target) -> float:
    """Lower goes first. Ties keep the order of FAMILIES."""
    if isinstance(step, Attention):
        return name == "attention" and step.key.shape[2] > _SHORT_KEYS
    if not isinstance(step, Contraction):
        return 0
    depthwise = isinstance(step, Conv) and step.groups > 1 and step.weight.shape[1] == 1
    if name == "direct":
        narrow = min(step.columns, step.epilogue.out.numel // step.columns) <= 4
        return 0 if depthwise or (narrow and target.is_gpu) else 3
    if name == "stem":
        return 0 if step.depth <= _STEM_DEPTH else 1.5
    if name == "hopper":
        return 2.5 if step.flops > _HEAVY_FLOPS else 1
    if name == "mma":
        limit = _HEAVY_FLOPS_MMA if may_round(step) else _HEAVY_FLOPS_MMA / 10
        return 1 if step.flops < limit or (isinstance(step, Conv) and step.offsets) else 2.6
    return 2 if name == "library" else 0


def offered(step: Step, target: Target) -> dict[str, list[Config]]:
    names = sorted(FAMILIES, key=lambda name: _priority(name, step, target))
    return {name: configs for name in names if (configs := FAMILIES[name].configs(step, target))}


def shortlist(configs: dict[str, list[Config]], effort: str) -> list[Option]:
    def limit(family: Family) -> float:
        if effort == "full":
            return 2 if family.name == "mma" and "hopper" in configs else _FULL
        return 0 if family.name == "mma" and "hopper" in configs else math.inf if effort == "off" else family.quick

    return [
        (name, c) for name, each in configs.items() for n, c in enumerate(each) if n < min(_FULL, limit(FAMILIES[name]))
    ]


def expand(step: Step, option: Option, target: Target) -> list[Step]:
    """The launches and calls for one choice. Loops that it needs on the side get their likeliest kernel."""
    steps: list[Step] = []
    for part in FAMILIES[option[0]].expand(step, option[1], target):
        if isinstance(part, Loop):
            family, config = next((f, c) for f in direct.LOOP_FAMILIES for c in f.configs(part, target))
            steps += family.expand(part, config, target)
        else:
            steps.append(part)
    return steps
