"""A fused op that needs a kernel, and what is known of its candidates."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field

from ..cache.records import Record, Trial, label
from ..ir.steps import Origin, Step
from ..ir.summary import summarize
from ..ir.target import Target
from ..kernels.family import Config
from ..kernels.searched import schedules as searched
from ..toolchain.machine import toolchain
from .candidates import FAMILIES, Option, expand
from .race import Candidate

_SIDE_BRANCH_SHARE = 0.5  # of the time of preparing weights that a GPU fails to hide behind other work


@dataclass(eq=False)
class Task:
    """A fused op that may occur several times."""

    step: Step  # canonical
    op: str
    origins: tuple[Origin, ...]
    configs: dict[str, list[Config]]
    target: Target
    count: int = 0
    trials: list[Trial] = field(default_factory=list)
    reason: str = "record"
    effort: str = "off"
    pending: list[Candidate] = field(default_factory=list)
    timed: bool = False
    saved: Record | None = None  # what the user's cache held

    @property
    def is_searchable(self) -> bool:
        return searched.NAME in FAMILIES and searched.accepts(self.step)

    def offers(self, trial: Trial) -> bool:
        """A config that this release does not offer is never run, whoever wrote the record."""
        if trial.family == searched.NAME:
            return self.is_searchable and searched.is_valid(trial.config)
        configs = self.configs.get(trial.family, ())
        return any(label(trial.family, config) == trial.label for config in configs if config == trial.config)

    def cost(self, trial: Trial, freeze: bool) -> float:
        share = 0 if freeze else _SIDE_BRANCH_SHARE if self.target.is_gpu else 1
        return (trial.us or 0) + share * trial.weights_us

    def ranked(self, trials: Iterable[Trial], freeze: bool) -> list[Trial]:
        usable = (trial for trial in trials if not trial.error and self.offers(trial))
        return sorted(usable, key=lambda trial: (trial.us is None, self.cost(trial, freeze)))

    def favourites(self, trials: Iterable[Trial], freeze: bool) -> list[Option]:
        """The winner for this value of `freeze`, then the winner for the other."""
        usable = self.ranked(trials, freeze)
        return [(trial.family, trial.config) for trial in usable[:1] + self.ranked(usable, not freeze)[:1]]

    def candidates(self, options: Iterable[Option]) -> list[Candidate]:
        unique = {label(*option): option for option in options}.values()
        return [Candidate(*option, expand(self.step, option, self.target)) for option in unique]

    def record(self, trials: Iterable[Trial]) -> Record:
        where = self.target.name, self.target.arch, toolchain(self.target)
        return Record(self.op, summarize(self.step), *where, self.effort, tuple(trials))
