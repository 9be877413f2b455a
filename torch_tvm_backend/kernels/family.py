"""What every kind of kernel provides."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from ..ir.size import SizeDependent
from ..ir.steps import Launch, Step
from ..ir.target import Target
from ..ir.view import ceil_div, round_up

Config = dict[str, Any]  # plain JSON data
Expand = Callable[[Any, Config, Target], list[Step]]
# Landmarks for priorities.
FIRST, TEMPLATE, VENDOR, LAST = 0, 1, 2, 3


@dataclass(frozen=True)
class SearchSpace:
    """For a family whose configs are too many to list. A search proposes them, and each fits only its own op."""

    accepts: Callable[[Any], bool]  # whether a step can be searched
    contains: Callable[[Config], bool]  # whether a config from a record is safe to run


@dataclass(frozen=True)
class Family:
    """`configs` lists ways to run a step, the likeliest first, and none for a step that the family declines.

    `expand` gives the steps that do the work: launches, PyTorch calls, and loops for any change of layout.
    `priority` places the family among those that offer to run a step: the lowest is tried first, and wins untimed.
    Configs are plain JSON, and each launch names the function that generates its code.
    """

    name: str
    configs: Callable[[Any, Target], list[Config]]
    expand: Expand
    quick: int  # how many of the configs a quick race tries
    priority: Callable[[Any, Target], float] = lambda step, target: FIRST
    outclassed_by: str = ""  # a family that nearly always beats it; beside that one it enters only a full search
    beats_parts: bool = False  # it nearly always beats a group's parts, so a minor op's quick race omits those
    vendor: bool = False  # its configs are different library calls, which no other device's record can rank
    may_fail: bool = False  # whether a wrong or refused candidate is to be expected, and is no bug of ours
    search_space: SearchSpace | None = None
    tentative: bool = False  # it is offered tentative fusions, and nothing else
    last_resort: bool = False  # only export tries it, for a step that no other kernel of ours takes


def configs_of(family: Family, step: Step, target: Target) -> list[Config]:
    """Each holds for the whole range of the step's sizes. A family raises SizeDependent to decline a range."""
    try:
        return family.configs(step, target)
    except SizeDependent:
        return []


def launches(name: str, generate: Callable[..., Any], lower: Callable[[Any, list[Step]], Sequence[Step]]) -> Expand:
    """A template's `expand`. `lower` gives the ops to launch it on, and appends the copies that they need to a list."""

    def expand(step: Step, config: Config, target: Target) -> list[Step]:
        copies: list[Step] = []
        ops = lower(step, copies)
        return [*copies, *(Launch(name, generate, op, config) for op in ops)]

    return expand


def distinct(configs: list[Config]) -> list[Config]:
    return list({repr(config): config for config in configs}.values())


def even_tile(size: int, limit: int, unit: int = 16) -> int:
    """The length, in whole units, of the fewest equal tiles of about `limit` at most that cover `size`."""
    return round_up(ceil_div(size, ceil_div(size, limit)), unit)


def largest_divisor(size: int, limit: int) -> int:
    return next(n for n in range(max(1, min(size, limit)), 0, -1) if size % n == 0)


def power_of_two_above(value: int) -> int:
    return 1 << max(value - 1, 0).bit_length()
