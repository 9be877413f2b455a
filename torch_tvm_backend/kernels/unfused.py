"""The unfused candidate for a group: each of its parts in a kernel of its own."""

from __future__ import annotations

from collections.abc import Sequence

from ..ir.steps import Call, Step
from ..ir.target import Target
from ..ops.group import Group
from .family import LAST, Config, Family, configs_of


def family_of_parts(families: Sequence[Family]) -> Family:
    """Each part gets the likeliest of `families`' kernels: with "vendor", the library's where it has one."""

    def likeliest(part: Step, vendor: bool, target: Target) -> tuple[Family, Config] | None:
        offers = [(family, config) for family in families for config in configs_of(family, part, target)[:1]]
        return min(offers, key=lambda o: (o[0].vendor != vendor, o[0].priority(part, target)), default=None)

    def configs(step: Step, target: Target) -> list[Config]:
        if not isinstance(step, Group):
            return []
        parts = [part for part in step.parts if not isinstance(part, Call)]
        ways = {vendor: [likeliest(part, vendor, target) for part in parts] for vendor in (True, False)}
        if None in ways[True]:
            return []
        return [{"vendor": False}] if ways[True] == ways[False] else [{"vendor": True}, {"vendor": False}]

    def expand(step: Group, config: Config, target: Target) -> list[Step]:
        steps: list[Step] = []
        for part in step.parts:
            choice = likeliest(part, config["vendor"], target)
            steps += choice[0].expand(part, choice[1], target) if choice else [part]
        return steps

    return Family("apart", configs, expand, quick=2, priority=lambda step, target: LAST, may_fail=True)
