"""Replaces each fused op of a graph with the steps of its best kernel."""

from __future__ import annotations

import logging
from dataclasses import dataclass, replace
from pathlib import Path

import torch

from ..cache.files import digest
from ..cache.records import EFFORTS, Record, Trial, label, record_key
from ..cache.store import record_store, shipped_records
from ..errors import CompileError, ToolchainError, warn_once
from ..ir.canonical import canonical
from ..ir.graph import Graph
from ..ir.steps import Call, Step
from ..ir.summary import summarize
from ..ir.target import Target
from ..toolchain.builds import kernel_store
from ..toolchain.machine import toolchain
from .candidates import FAMILIES, Option, expand, offered, shortlist
from .hints import Hints
from .race import Race
from .search.budget import Search, extra_seconds, setup_for
from .search.workbench import Setup
from .task import Task

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Choice:
    """What became of one step, and why."""

    step: Step
    steps: list[Step]
    reason: str  # "record", "race", "heuristic" or "fallback"
    winner: Trial | None = None
    trials: tuple[Trial, ...] = ()
    task: Task | None = None


class Dispatcher:
    def __init__(
        self, device: torch.device, target: Target, cache_dir: Path, *, effort: str, freeze: bool, strict: bool
    ) -> None:
        self.target, self._freeze, self._strict = target, freeze, strict
        # A search starts from the heuristic choice, and tries everything else in another process.
        self._effort = "off" if effort == "full" else effort
        self._setup = setup_for(device, target, cache_dir) if effort == "full" else None
        self.kernels, self._records = kernel_store(cache_dir, target), record_store(cache_dir)
        self._race, self._hints = Race(self.kernels, device), Hints(cache_dir)

    def _suffices(self, task: Task, record: Record) -> bool:
        thorough = EFFORTS.index(record.effort) >= EFFORTS.index(self._effort)
        return thorough and bool(task.ranked(record.trials, self._freeze))

    def _plan(self, task: Task) -> None:
        key = record_key(task.op, self.target.name, toolchain(self.target))
        local = task.saved = self._records.get(key)
        shipped = [replace(record, checked=False) for record in shipped_records(task.op) if record.key == key]
        # An untimed choice that was saved here must not hide a measurement that ships.
        known = sorted(filter(None, (local, *shipped)), key=lambda record: record.effort == "off")
        record = next((record for record in known if self._suffices(task, record)), None)
        if record:
            task.trials, task.effort = list(record.trials), record.effort
            if not record.checked:
                task.pending = task.candidates(task.favourites(record.trials, self._freeze))
        else:
            self._enter(task, self._hints.same_op(task, self._freeze))

    def _enter(self, task: Task, hints: list[Option]) -> None:
        configs = dict(task.configs)
        for name, config in self._hints.nearby(task, self._freeze) if self._effort != "off" else ():
            first, *others = configs[name]  # second place, so that the race grows no longer
            configs[name] = [first, *sorted(others, key=lambda other: other != config)]
        if hints and self._effort == "quick":  # a similar device has already tried the rest
            configs = {name: each if FAMILIES[name].vendor else each[:1] for name, each in configs.items()}
        options = hints + shortlist(configs, self._effort)
        # What crashed a worker in an unfinished search must not get to crash this process.
        failed = {t.label for t in task.saved.trials if t.error} if task.saved and task.saved.checked else set()
        task.trials, task.pending = [], task.candidates([o for o in options if label(*o) not in failed] or options)
        task.timed = self._effort != "off" and len(task.pending) > 1
        task.effort, task.reason = self._effort, "race" if task.timed else "heuristic"

    def _settle(self, task: Task) -> None:
        if task.trials and any(self._race.run(task.step, [each], timed=False)[0].error for each in task.pending):
            self._enter(task, [])
        fresh = [] if task.trials else self._race.run(task.step, task.pending, timed=task.timed)
        task.trials += fresh
        log.debug("%s: %s", summarize(task.step), task.trials)
        for trial in fresh:
            self._complain(task, trial)
        if not task.ranked(task.trials, self._freeze):
            raise CompileError.about(task.origins, summarize(task.step), f"no kernel worked: {task.trials[0].error}")
        self._records.put(record := task.record(task.trials), task.saved)
        task.saved = record

    def _complain(self, task: Task, trial: Trial) -> None:
        """A library may decline, and a searched schedule may be invalid. A template that fails is our bug."""
        if trial.error and not FAMILIES[trial.family].may_fail:
            cause = f"its {trial.family} kernel {trial.config} failed: {trial.error}"
            error = CompileError.about(task.origins, summarize(task.step), cause)
            if self._strict:
                raise error
            warn_once("kernel", str(error))

    def _search(self, tasks: list[Task], setup: Setup) -> None:
        seconds = extra_seconds()
        tasks = [t for t in tasks if sum(map(len, t.configs.values())) > 1 or (seconds and t.is_searchable)]
        if not tasks:
            return
        search = Search(tasks, setup, freeze=self._freeze)
        try:
            search.run(extra_seconds=seconds)
        except ToolchainError as error:
            if self._strict:
                raise
            warn_once("search", f"torch-tvm-backend chose kernels without a search, because {error}")
        for subject in search.subjects:
            subject.task.reason = "race" if subject.measured else subject.task.reason
        for task, trial in search.failures:
            self._complain(task, trial)

    def tasks(self, graph: Graph) -> dict[Step, Task]:
        by_op: dict[str, Task] = {}
        by_step = {}
        for step in graph.steps:
            if not isinstance(step, Call):
                form = canonical(step)
                op = digest(form.text)
                if op not in by_op:
                    by_op[op] = Task(form.step, op, step.origins, offered(form.step, self.target), self.target)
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
        if self._setup:
            self._search([task for task in tasks if task.effort != "full"], self._setup)
        choices = [self._choose(step, by_step.get(step)) for step in graph.steps]
        graph.steps = [part for choice in choices for part in choice.steps]
        self.kernels.request(graph.steps)
        return choices

    def _choose(self, step: Step, task: Task | None) -> Choice:
        if task is None:
            return Choice(step, [step], "fallback")
        winner = task.ranked(task.trials, self._freeze)[0]
        parts = [
            replace(part, origins=step.origins) for part in expand(step, (winner.family, winner.config), self.target)
        ]
        return Choice(step, parts, task.reason, winner, tuple(task.trials), task)
