"""What one search knows of one fused op."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from ...cache.records import EFFORTS, Trial, label
from ...cache.store import RecordStore
from ...ir.canonical import buffers_of
from ...ir.instances import typical
from ...kernels.searched import schedules
from ...ops.contraction import Contraction
from ..candidates import Option
from ..task import Findings, Task

NEARLY_BEST = 1.5  # a factor on the best time
_KEPT_SCHEDULES = 4  # traces are large, so a record keeps only a few, and only those that are nearly the best
_FAR_BEHIND = 3


@dataclass(eq=False)
class TaskState:
    task: Task
    findings: Findings
    freeze: bool
    measured: set[str] = field(default_factory=set)  # the labels of this search's trials
    rounds: int = 0  # of open-ended search
    rounds_without_gain: int = 0  # since the last gain
    seconds: float = 0.0  # spent on open-ended search
    busy: bool = False

    def __post_init__(self) -> None:
        self.efforts = list(EFFORTS[1:])  # whose shortlists are still to be tried
        self.evolves = self.task.is_searchable  # until MetaSchedule has nothing new to propose
        self._first_winner = self.ranked()[0].label

    def ranked(self) -> list[Trial]:
        return self.task.ranked(self.findings.trials, self.freeze)

    def timed(self) -> list[Trial]:
        return [trial for trial in self.ranked() if trial.us is not None]

    def cost(self, trial: Trial) -> float:
        return self.task.cost(trial, self.freeze)

    def best(self, family: str | None = None) -> float:
        trials = (t for t in self.findings.trials if t.us is not None and family in (None, t.family))
        return next(map(self.cost, self.task.ranked(trials, self.freeze)), math.inf)

    def before(self) -> float:
        """The cost of the kernel that the op had before this search."""
        timed = (t for t in self.findings.trials if t.us is not None and t.label == self._first_winner)
        return next(map(self.cost, timed), self.best())

    def untried(self, options: Sequence[Option]) -> list[Option]:
        known = {trial.label for trial in self.findings.trials if trial.us is not None or trial.error} | self.measured
        return [option for option in options if label(*option) not in known]

    def remaining_configs(self) -> list[Option]:
        """The templates' untried configs. The families take turns, except those that are far behind."""
        limit = _FAR_BEHIND * self.best()
        eligible = {name: each for name, each in self.task.configs.items() if not limit < self.best(name) < math.inf}
        numbered = [(n, (name, config)) for name, each in eligible.items() for n, config in enumerate(each)]
        return self.untried([option for _, option in sorted(numbered, key=lambda pair: pair[0])])

    def expected_us(self) -> float:
        """The time of one occurrence, or until it is timed, a guess from its flops and bytes."""
        if (best := self.best()) < math.inf:
            return best
        step = typical(self.task.step)
        flops = step.flops if isinstance(step, Contraction) else 0
        work = flops + 50 * sum(buffer.nbytes for buffer in buffers_of(step))
        return 2 + work / 2e8 if self.task.target.is_gpu else work / 1e5

    def add(self, trial: Trial) -> Trial:
        """Returns the trial as it is kept: with the lower of two timings, since noise only ever adds time."""
        trials = {each.label: each for each in self.findings.trials}
        earlier = trials.get(trial.label)
        if earlier and earlier.us is not None and trial.us is not None:
            trial = replace(trial, us=min(trial.us, earlier.us), weights_us=min(trial.weights_us, earlier.weights_us))
        trials[trial.label] = self.task.stamped(trial)
        self.findings = replace(self.findings, trials=tuple(trials.values()))
        self.measured.add(trial.label)
        return trial

    def save(self, store: RecordStore) -> None:
        task, trials, kept = self.task, self.findings.trials, set()
        for freeze in (True, False):
            ranked = task.ranked(trials, freeze)
            near = (t for t in ranked if task.cost(t, freeze) <= NEARLY_BEST * task.cost(ranked[0], freeze))
            kept.update([trial.label for trial in near if trial.family == schedules.NAME][:_KEPT_SCHEDULES])
        record = task.record((t for t in trials if t.family != schedules.NAME or t.label in kept), self.findings.effort)
        store.put(record, self.findings.saved)
        self.findings = replace(self.findings, saved=record)
