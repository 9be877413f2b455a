"""A fused op that needs a kernel, and what is known of its candidates."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field, replace

from ..cache.files import digest
from ..cache.records import Record, Trial, label
from ..ir.instances import symbols_of
from ..ir.size import highest
from ..ir.steps import Call, Origin, Step
from ..ir.target import Target
from ..ir.view import Buffer
from ..kernels.family import Config
from ..ops.contraction import Conv
from ..ops.weight_gradient import WeightGradient
from ..toolchain.builds import source_digest
from ..toolchain.machine import toolchain
from .candidates import FAMILIES, Option, expand
from .race import Candidate

_SIDE_BRANCH_SHARE = 0.5  # of the time of preparing weights that a GPU fails to hide behind other work
_CUDNN_HANDICAP, _LIBRARY_HANDICAP = 2, 1.02
_LARGE_SCRATCH, _SCRATCH_BYTES_PER_US = 2**27, 2**21  # less usually fits where a saved tensor has been


@dataclass(frozen=True)
class Findings:
    """What races, searches and records say of a task's candidates."""

    trials: tuple[Trial, ...] = ()
    effort: str = "off"
    saved: Record | None = None  # what the user's cache held when it was last read or written


@dataclass(frozen=True, eq=False)
class Task:
    """A fused op that may occur several times."""

    step: Step  # canonical
    op: str
    origins: tuple[Origin, ...]
    configs: dict[str, list[Config]]
    target: Target
    count: int
    is_compared: bool = False  # it is a tentative fusion or a part of one, so even a lone candidate is timed
    limits_memory: bool = False  # it is in a training step, where a kernel's scratch memory adds to the activations'
    is_minor: bool = False  # all its occurrences take only a small share of the graph's time
    _expanded: dict[str, list[Step]] = field(default_factory=dict, init=False, repr=False)

    @property
    def is_searchable(self) -> bool:
        return not symbols_of(self.step) and any(
            family.search_space and family.search_space.accepts(self.step) for family in FAMILIES.values()
        )

    def _steps(self, option: Option) -> list[Step]:
        """Each ranking asks for them again."""
        if (key := label(*option)) not in self._expanded:
            self._expanded[key] = expand(self.step, option, self.target)
        return self._expanded[key]

    def offers(self, trial: Trial) -> bool:
        """A config that this release does not offer is never run, whoever wrote the record."""
        if trial.family in FAMILIES and (space := FAMILIES[trial.family].search_space):
            return self.is_searchable and space.accepts(self.step) and space.contains(trial.config)
        configs = self.configs.get(trial.family, ())
        return any(label(trial.family, config) == trial.label for config in configs if config == trial.config)

    def cost(self, trial: Trial, freeze: bool) -> float:
        share = 0 if freeze else _SIDE_BRANCH_SHARE if self.target.is_gpu else 1
        return (trial.us or 0) * self._handicap(trial) + share * trial.weights_us + self._price_of_scratch(trial)

    def _handicap(self, trial: Trial) -> float:
        """Each size of a range costs a library's call a capture, and cuDNN plans a conv anew for about 10 ms."""
        if not (self.target.is_gpu and FAMILIES[trial.family].vendor and symbols_of(self.step)):
            return 1
        return _CUDNN_HANDICAP if isinstance(self.step, Conv | WeightGradient) else _LIBRARY_HANDICAP

    def _price_of_scratch(self, trial: Trial) -> float:
        """In microseconds. A transposed copy of a large weight has to win by more than a hair."""
        if not self.limits_memory:
            return 0
        written = {value for step in self._steps((trial.family, trial.config)) for value in step.writes()}
        nbytes = sum(
            highest(value.nbytes) for value in written.difference(self.step.writes()) if isinstance(value, Buffer)
        )
        return max(0, nbytes - _LARGE_SCRATCH) / _SCRATCH_BYTES_PER_US

    def ranked(self, trials: Iterable[Trial], freeze: bool) -> list[Trial]:
        usable = (trial for trial in trials if not trial.error and self.offers(trial))
        return sorted(usable, key=lambda trial: (trial.us is None, self.cost(trial, freeze)))

    def best_cost(self, trials: Iterable[Trial], freeze: bool) -> float | None:
        """None if nothing was timed."""
        return next((self.cost(trial, freeze) for trial in self.ranked(trials, freeze) if trial.us is not None), None)

    def favourites(self, trials: Iterable[Trial], freeze: bool) -> list[Option]:
        """The winner for this value of `freeze`, then the winner for the other."""
        usable = self.ranked(trials, freeze)
        return [(trial.family, trial.config) for trial in usable[:1] + self.ranked(usable, not freeze)[:1]]

    def stand_in(self, trials: Iterable[Trial], freeze: bool) -> list[Option]:
        """If a library won a range of inference on a GPU, the best timed option that calls none."""
        if not self.target.is_gpu or self.limits_memory or not symbols_of(self.step):
            return []

        def calls_library(trial: Trial) -> bool:
            return any(isinstance(step, Call) for step in self._steps((trial.family, trial.config)))

        timed = [trial for trial in self.ranked(trials, freeze) if trial.us is not None]
        own = (trial for trial in self.ranked(timed, freeze=False) if not calls_library(trial))
        best = next(own, None) if timed and calls_library(timed[0]) else None
        return [(best.family, best.config)] if best else []

    def candidates(self, options: Iterable[Option]) -> list[Candidate]:
        unique = {label(*option): option for option in options}.values()
        return [Candidate(*option, self._steps(option)) for option in unique]

    def stamped(self, trial: Trial) -> Trial:
        """A trial that has just run. Its verdict holds until the kernels' source or the target changes."""
        return replace(trial, checked_with=digest(source_digest(), self.target)[:8])

    def unchecked_favourites(self, trials: Iterable[Trial], freeze: bool) -> list[Option]:
        trials = list(trials)
        checked = {trial.label for trial in trials if trial == self.stamped(trial)}
        options = self.favourites(trials, freeze) + self.stand_in(trials, freeze)
        return [option for option in options if label(*option) not in checked]

    def record(self, trials: Iterable[Trial], effort: str) -> Record:
        where = self.target.name, self.target.arch, toolchain(self.target)
        return Record(self.op, self.step.summary(), *where, effort, tuple(trials))
