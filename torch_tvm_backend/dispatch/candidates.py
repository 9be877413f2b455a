"""Which kernels may run a step, and the order in which they are likely to win."""

from __future__ import annotations

from ..cache.records import UNFUSED
from ..ir.steps import Loop, Step
from ..ir.target import Target
from ..kernels.catalogue import ALL_FAMILIES, LOOP_FAMILIES
from ..kernels.family import Config, Family, configs_of
from ..ops.group import Tentative, pattern_of

FAMILIES = {family.name: family for family in ALL_FAMILIES}
_FULL = 14  # configs of one family in a full search
_FULL_IF_OUTCLASSED = 2

Option = tuple[str, Config]


def offered(step: Step, target: Target, *, last_resort: bool = False) -> dict[str, list[Config]]:
    is_tentative = pattern_of(step, Tentative) is not None
    families = (f for f in FAMILIES.values() if (f.tentative, f.last_resort) == (is_tentative, last_resort))
    offers = {family.name: configs for family in families if (configs := configs_of(family, step, target))}
    return dict(sorted(offers.items(), key=lambda offer: FAMILIES[offer[0]].priority(step, target)))


def has_fused_kernel(step: Step, target: Target) -> bool:
    return bool(offered(step, target).keys() - {UNFUSED})


def shortlist(configs: dict[str, list[Config]], effort: str, *, is_minor: bool = False) -> list[Option]:
    """A minor op's quick race builds half as many kernels. Over 2,201 races on an H200 its winner was 1.2% slower."""
    leader = next((name for name in configs if not FAMILIES[name].vendor), None)

    def limit(family: Family) -> int:
        if family.outclassed_by in configs:
            return _FULL_IF_OUTCLASSED if effort == "full" else 0
        if effort == "quick" and is_minor and not family.vendor:
            if family.name == UNFUSED and any(FAMILIES[name].beats_parts for name in configs):
                return 0
            return min(family.quick, 2 if family.name == leader else 1)
        return family.quick if effort == "quick" else _FULL

    return [(name, config) for name, each in configs.items() for config in each[: limit(FAMILIES[name])]]


def expand(step: Step, option: Option, target: Target) -> list[Step]:
    """The launches and calls for one choice. Loops that it needs on the side get their likeliest kernel."""
    steps: list[Step] = []
    for part in FAMILIES[option[0]].expand(step, option[1], target):
        if isinstance(part, Loop):
            family, config = next((f, c) for f in LOOP_FAMILIES for c in configs_of(f, part, target))
            steps += family.expand(part, config, target)
        else:
            steps.append(part)
    return steps
