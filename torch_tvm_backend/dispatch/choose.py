"""Replaces each fused op of a graph with the steps of its best kernel."""

from __future__ import annotations

import logging
from dataclasses import dataclass, field, replace
from pathlib import Path

import torch

from ..errors import CompileError, warn_once
from ..ir.canonical import canonical
from ..ir.graph import Graph
from ..ir.steps import Call, Origin, Step
from ..ir.summary import summarize
from ..ir.target import Target
from ..kernels.family import Config
from ..tuning.builds import kernel_store
from ..tuning.files import digest
from ..tuning.machine import toolchain
from ..tuning.race import Candidate, Race
from ..tuning.records import EFFORTS, Record, Trial, label, record_key
from ..tuning.store import record_store, shipped_records
from .candidates import Option, expand, offered, shortlist

log = logging.getLogger(__name__)
_SIDE_BRANCH_SHARE = 0.5  # of the time of preparing weights that a GPU fails to hide behind other work


@dataclass(frozen=True)
class Choice:
    """What became of one step, and why."""

    step: Step
    steps: list[Step]
    reason: str  # "record", "race", "heuristic" or "fallback"
    winner: Trial | None = None
    trials: tuple[Trial, ...] = ()


@dataclass
class Task:
    """A fused op that may occur several times."""

    step: Step  # canonical
    op: str
    origins: tuple[Origin, ...]
    configs: dict[str, list[Config]]
    count: int = 0
    trials: list[Trial] = field(default_factory=list)
    reason: str = "record"
    effort: str = "off"
    pending: list[Candidate] = field(default_factory=list)
    timed: bool = False
    saved: Record | None = None  # what the user's cache held

    def offers(self, trial: Trial) -> bool:
        configs = self.configs.get(trial.family, ())
        return any(label(trial.family, config) == trial.label for config in configs if config == trial.config)


class Dispatcher:
    def __init__(
        self, device: torch.device, target: Target, cache_dir: Path, *, effort: str, freeze: bool, strict: bool
    ) -> None:
        self.target, self._effort, self._freeze, self._strict = target, effort, freeze, strict
        self.kernels, self._records = kernel_store(cache_dir, target), record_store(cache_dir)
        self._race = Race(self.kernels, device)

    def _cost(self, trial: Trial, freeze: bool) -> tuple[bool, float]:
        share = 0 if freeze else _SIDE_BRANCH_SHARE if self.target.is_gpu else 1
        return trial.us is None, (trial.us or 0) + share * trial.weights_us

    def _ranked(self, task: Task, trials: list[Trial] | tuple[Trial, ...], freeze: bool) -> list[Trial]:
        """A config that this release does not offer is never run, whoever wrote the record."""
        usable = (t for t in trials if not t.error and task.offers(t))
        return sorted(usable, key=lambda trial: self._cost(trial, freeze))

    def _favourites(self, task: Task, record: Record) -> list[Option]:
        best = (self._ranked(task, record.trials, freeze)[:1] for freeze in (self._freeze, not self._freeze))
        return [(trial.family, trial.config) for trials in best for trial in trials]

    def _suffices(self, task: Task, record: Record) -> bool:
        return EFFORTS.index(record.effort) >= EFFORTS.index(self._effort) and bool(self._favourites(task, record))

    def _plan(self, task: Task) -> None:
        key = record_key(task.op, self.target.name, toolchain(self.target))
        local = task.saved = self._records.get(key)
        if local and self._suffices(task, local):
            task.trials, task.effort = list(local.trials), local.effort
            if not local.checked:
                self._enter(task, self._favourites(task, local), timed=False)
            return
        related = [record for record in shipped_records(task.op) if record.arch == self.target.arch]
        same = next((record for record in related if record.key == key and self._suffices(task, record)), None)
        if same:  # measured on this model of device, but not yet checked on this machine
            task.trials, task.effort = list(same.trials), same.effort
            self._enter(task, self._favourites(task, same), timed=False)
            return
        hints = [option for record in (local, *related) if record for option in self._favourites(task, record)]
        self._enter(task, hints + shortlist(task.configs, self._effort), timed=self._effort != "off")
        task.timed = task.timed and len(task.pending) > 1
        task.effort, task.reason = self._effort, "race" if task.timed else "heuristic"

    def _enter(self, task: Task, options: list[Option], *, timed: bool) -> None:
        unique = {repr((name, sorted(config.items()))): (name, config) for name, config in options}.values()
        task.pending = [Candidate(*option, expand(task.step, option, self.target)) for option in unique]
        task.timed = timed

    def _settle(self, task: Task) -> None:
        if task.trials:
            checks = [self._race.run(task.step, [candidate], timed=False)[0] for candidate in task.pending]
            if any(check.error for check in checks):
                task.trials, task.effort, task.reason = (
                    [],
                    self._effort,
                    "heuristic" if self._effort == "off" else "race",
                )
                self._enter(task, shortlist(task.configs, self._effort), timed=self._effort != "off")
        fresh = [] if task.trials else self._race.run(task.step, task.pending, timed=task.timed)
        task.trials += fresh
        log.debug("%s: %s", summarize(task.step), task.trials)
        for trial in fresh:
            if trial.error and trial.family != "library":
                cause = f"its {trial.family} kernel {trial.config} failed: {trial.error}"
                error = CompileError.about(task.origins, summarize(task.step), cause)
                if self._strict:
                    raise error
                warn_once("kernel", str(error))
        if not self._ranked(task, task.trials, self._freeze):
            raise CompileError.about(task.origins, summarize(task.step), f"no kernel worked: {task.trials[0].error}")
        where = self.target.name, self.target.arch, toolchain(self.target)
        self._records.put(Record(task.op, summarize(task.step), *where, task.effort, tuple(task.trials)), task.saved)

    def tasks(self, graph: Graph) -> dict[Step, Task]:
        by_op: dict[str, Task] = {}
        by_step = {}
        for step in graph.steps:
            if not isinstance(step, Call):
                form = canonical(step)
                op = digest(form.text)
                if op not in by_op:
                    by_op[op] = Task(form.step, op, step.origins, offered(form.step, self.target))
                by_step[step] = by_op[op]
                by_op[op].count += 1
        return by_step

    def run(self, graph: Graph) -> list[Choice]:
        by_step = self.tasks(graph)
        tasks = list({task.op: task for task in by_step.values()}.values())
        for task in tasks:
            self._plan(task)
            likely = task.pending if task.timed or task.trials else task.pending[:1]
            self.kernels.request((step for each in likely for step in each.steps), more_to_come=len(tasks) > 2)
        for task in tasks:
            if task.pending:
                self._settle(task)
        choices = [self._choose(step, by_step.get(step)) for step in graph.steps]
        graph.steps = [part for choice in choices for part in choice.steps]
        self.kernels.request(graph.steps)
        return choices

    def _choose(self, step: Step, task: Task | None) -> Choice:
        if task is None:
            return Choice(step, [step], "fallback")
        winner = self._ranked(task, task.trials, self._freeze)[0]
        parts = [
            replace(part, origins=step.origins) for part in expand(step, (winner.family, winner.config), self.target)
        ]
        return Choice(step, parts, task.reason, winner, tuple(task.trials))
