"""Replaces each fused op of a graph with the steps of its best kernel."""

from __future__ import annotations

import contextlib
import logging
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path

import torch

from ..cache.files import digest
from ..cache.records import EFFORTS, Record, Trial, label, record_key
from ..cache.store import record_store, shipped_records
from ..checking.indices import NoIndexInRange
from ..errors import CompileError, NoKernelError, ToolchainError, UncheckableError, warn_once
from ..ir.canonical import canonical
from ..ir.graph import Graph
from ..ir.steps import Call, Step
from ..ir.target import Target
from ..ir.view import Opaque
from ..kernels.family import Config
from ..kernels.vendor import fallback
from ..ops.group import Group, Tentative, pattern_of
from ..ops.group.decomposed import Decomposed
from ..passes.fusion.tentative import tentative_fusions
from ..toolchain.builds import kernel_store
from ..toolchain.built import NotCached, built_kernels
from ..toolchain.machine import toolchain, versions
from .candidates import FAMILIES, Option, expand, offered, shortlist
from .hints import Hints
from .race import Candidate, Race
from .search.budget import Search, extra_seconds, setup_for
from .search.workbench import Setup
from .shares import minor_ops
from .task import Findings, Task

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Choice:
    """What became of one step, and why."""

    step: Step
    steps: list[Step]
    reason: str  # "record", "race", "heuristic" or "fallback"
    winner: Trial | None = None
    task: Task | None = None
    findings: Findings = field(default_factory=Findings)
    stand_in: tuple[Step, ...] = ()  # our own kernels, where the steps call a library at sizes that vary

    @property
    def trials(self) -> tuple[Trial, ...]:
        return self.findings.trials

    @property
    def fallback(self) -> Call | None:
        """The call that runs an op in PyTorch, for lack of a kernel or because it beat the op's decomposition."""
        return next((step for step in self.steps if isinstance(step, Call) and step.fallback_reason), None)


@dataclass(frozen=True)
class _Progress:
    """How far the dispatcher is with a task. With trials, `pending` are to be checked; without, they are to race."""

    findings: Findings
    reason: str
    pending: tuple[Candidate, ...] = ()


def _with_winning_groups(steps: list[Step], costs: dict[Step, float | None]) -> list[Step]:
    """Any other group has its parts as a candidate in its own race. A tentative one's have had their own races."""
    replaced: dict[Step, Step | None] = {}
    for group in (step for step in costs if isinstance(step, Group) and pattern_of(step, Tentative)):
        fused, *unfused = (costs[step] for step in (group, *group.parts))
        is_free = replaced.keys().isdisjoint(group.parts)
        if is_free and fused is not None and None not in unfused and fused < sum(filter(None, unfused)):
            replaced |= dict.fromkeys(group.parts) | {group.parts[0]: group}
    return [kept for step in steps if (kept := replaced.get(step, step))]


@contextlib.contextmanager
def _blaming(alike: Iterable[Step]) -> Iterator[None]:
    """Whatever fails meanwhile becomes an error that names these steps, so that the rest of the graph is compiled."""
    try:
        yield
    except (NotCached, ToolchainError, torch.OutOfMemoryError):
        raise
    except Exception as error:
        steps = list(alike)
        subject = steps[0].origins, steps[0].summary()
        failure = error if isinstance(error, CompileError) else CompileError.about(*subject, repr(error))
        failure = UncheckableError.of(*subject) if isinstance(error, NoIndexInRange) else failure
        # The op refuses the sample, or does not even agree with itself on it, as when made-up indices repeat.
        if pattern_of(steps[0], Decomposed) and isinstance(error, NoIndexInRange | CompileError):
            failure = NoKernelError.about(*subject, "its decomposition cannot be checked")
        failure.nodes = tuple(origin.node for step in steps for origin in step.origins)
        raise failure from (error.__cause__ if failure is error else error)


class Dispatcher:
    def __init__(
        self,
        device: torch.device,
        target: Target,
        cache_dir: Path,
        *,
        effort: str,
        freeze: bool,
        strict: bool,
        uses_records: bool = True,
        cache_only: bool = False,
        shares_weights: bool = False,
    ) -> None:
        self.target, self._freeze, self._strict, self._uses_records = target, freeze, strict, uses_records
        # A search starts from the heuristic choice, and tries everything else in another process.
        effort, self._cache_only = "off" if cache_only else effort, cache_only
        self._effort = "off" if effort == "full" else effort
        self._setup = setup_for(device, target, cache_dir) if effort == "full" else None
        self.kernels = (built_kernels if cache_only else kernel_store)(cache_dir, target)
        self._records, self._shares_weights = record_store(cache_dir), shares_weights
        self._race, self._hints = Race(self.kernels, device), Hints(cache_dir)

    def _suffices(self, task: Task, record: Record) -> bool:
        thorough = EFFORTS.index(record.effort) >= EFFORTS.index(self._effort)
        return thorough and bool(task.ranked(record.trials, self._freeze))

    def _look_up(self, task: Task) -> _Progress:
        if not self._uses_records:
            return self._due_for_race(task, None, [])
        key = record_key(task.op, self.target.name, toolchain(self.target))
        saved = self._records.get(key)
        # On Arm, a record whose key names no host is from an x86-64 host with this device, or from release 0.1.0.
        hostless = record_key(task.op, self.target.name, versions(self.target))
        others = [self._records.get(hostless) if hostless != key else None, *shipped_records(task.op)]
        borrowed = [record.from_elsewhere() for record in others if record and record.key in (key, hostless)]
        # An untimed choice that was saved here must not hide a measurement that ships.
        known = sorted(filter(None, (saved, *borrowed)), key=lambda record: record.effort == "off")
        if record := next((record for record in known if self._suffices(task, record)), None):
            return self._due_for_check(task, Findings(record.trials, record.effort, saved), "record")
        if record := next((r for r in self._hints.other_threads(task) if self._suffices(task, r)), None):
            return self._due_for_check(task, Findings(record.trials, record.effort, saved), "record")
        return self._due_for_race(task, saved, self._hints.same_op(task, saved, self._freeze))

    def _due_for_check(self, task: Task, findings: Findings, reason: str) -> _Progress:
        return _Progress(
            findings, reason, tuple(task.candidates(task.unchecked_favourites(findings.trials, self._freeze)))
        )

    def _due_for_race(self, task: Task, saved: Record | None, hints: list[Option]) -> _Progress:
        if self._effort == "off" and not self._setup:
            if pattern_of(task.step, Tentative):
                return _Progress(Findings(), "heuristic")  # without a time it cannot win
            if pattern_of(task.step, Decomposed):  # nor can a decomposition, and the call needs no check
                return _Progress(Findings((Trial(fallback.FAMILY.name, {}),)), "heuristic")
        if self._cache_only:
            raise NotCached(f"a kernel for {task.step.summary()}")
        configs = dict(task.configs)
        for name, config in self._hints.nearby(task, self._freeze) if self._effort != "off" else ():
            first, *others = configs[name]  # second place, so that the race grows no longer
            configs[name] = [first, *sorted(others, key=lambda other: other != config)]
        if hints and self._effort == "quick":  # a similar device has already tried the rest
            configs = {name: each if FAMILIES[name].vendor else each[:1] for name, each in configs.items()}
        options = hints + shortlist(configs, self._effort, is_minor=task.is_minor)
        # What crashed a worker here in an unfinished search must not get to crash this process.
        failed = {t.label for t in saved.trials if t.error and (saved.checked or t.checked_with)} if saved else set()
        pending = task.candidates([option for option in options if label(*option) not in failed] or options)
        reason = "race" if self._effort != "off" and (len(pending) > 1 or task.is_compared) else "heuristic"
        return _Progress(Findings((), self._effort, saved), reason, tuple(pending))

    def _settle(self, task: Task, progress: _Progress) -> _Progress:
        """Runs what is pending, and saves the result."""
        if not progress.pending:
            return progress
        findings = progress.findings
        if not findings.trials:
            trials = self._run_race(task, progress)
        elif any(self._race.run(task.step, [each], timed=False)[0].error for each in progress.pending):
            return self._settle(task, self._due_for_race(task, findings.saved, []))
        else:
            checked = {label(each.family, each.config) for each in progress.pending}
            trials = [task.stamped(trial) if trial.label in checked else trial for trial in findings.trials]
        record = task.record(trials, findings.effort)
        if self._uses_records:
            self._records.put(record, findings.saved)
        return _Progress(Findings(record.trials, record.effort, record), progress.reason)

    def _run_race(self, task: Task, progress: _Progress) -> list[Trial]:
        trials = self._race.run(task.step, progress.pending, timed=progress.reason == "race")
        log.debug("%s: %s", task.step.summary(), trials)
        for trial in trials:
            self._complain(task, trial)
        if not task.ranked(trials, self._freeze):
            raise CompileError.about(task.origins, task.step.summary(), f"no kernel worked: {trials[0].error}")
        return [task.stamped(trial) for trial in trials]

    def _complain(self, task: Task, trial: Trial) -> None:
        """A library may decline, and a searched schedule may be invalid. A template that fails is our bug."""
        if trial.error and not FAMILIES[trial.family].may_fail:
            cause = f"its {trial.family} kernel {trial.config} failed: {trial.error}"
            error = CompileError.about(task.origins, task.step.summary(), cause)
            if self._strict:
                raise error
            warn_once("kernel", str(error))

    def _search(self, progress: dict[Task, _Progress], setup: Setup) -> dict[Task, _Progress]:
        """The new state of each task that was worth a search."""
        seconds = extra_seconds()
        known = {
            task: each.findings
            for task, each in progress.items()
            if each.findings.effort != "full"
            and (sum(map(len, task.configs.values())) > 1 or (seconds and task.is_searchable))
        }
        if not known:
            return {}
        search = Search(known, setup, freeze=self._freeze)
        try:
            search.run(extra_seconds=seconds)
        except ToolchainError as error:
            if self._strict:
                raise
            warn_once("search", f"torch-tvm-backend chose kernels without a search, because {error}")
        for task, trial in search.failures:
            self._complain(task, trial)
        searched = {}
        for state in search.states:  # where the old winner failed, an older trial may now be the best
            task, reason = state.task, "race" if state.measured else progress[state.task].reason
            searched[task] = self._settle(task, self._due_for_check(task, state.findings, reason))
        return searched

    def _offered(self, step: Step) -> dict[str, list[Config]]:
        """A library packs weights for one shape, in a form of its own, which other shapes' programs could not share."""
        offers = offered(step, self.target)

        def packs(name: str, config: Config) -> bool:
            parts = FAMILIES[name].expand(step, config, self.target) if FAMILIES[name].vendor else []
            return any(isinstance(value, Opaque) for part in parts for value in part.writes())

        if not self._shares_weights:
            return offers
        return {name: kept for name, each in offers.items() if (kept := [c for c in each if not packs(name, c)])}

    def tasks(self, graph: Graph) -> dict[Step, Task]:
        """For the graph's steps, and for those of its tentative fusions that a kernel offers to run."""
        fusions = tentative_fusions(graph) if self.target.is_gpu else []
        forms = {step: canonical(step) for step in (*graph.steps, *fusions) if not isinstance(step, Call)}
        offers = {}
        for text, form in {form.text: form for form in forms.values()}.items():
            with _blaming(step for step, each in forms.items() if each.text == text):
                offers[text] = self._offered(form.step)
        forms = {step: form for step, form in forms.items() if offers[form.text] or not pattern_of(step, Tentative)}
        compared = {forms[step].text for fusion in fusions if fusion in forms for step in (fusion, *fusion.parts)}
        counts = Counter(form.text for form in forms.values())
        minor = minor_ops([forms[step] for step in graph.steps if step in forms]) if self.target.is_gpu else set()
        minor |= {forms[f].text for f in fusions if f in forms and all(forms[part].text in minor for part in f.parts)}
        by_text: dict[str, Task] = {}
        for step, form in forms.items():
            if form.text not in by_text:
                facts = offers[form.text], self.target, counts[form.text], form.text in compared
                by_text[form.text] = Task(
                    form.step, digest(form.text), step.origins, *facts, graph.training, form.text in minor
                )
        return {step: by_text[form.text] for step, form in forms.items()}

    def run(self, graph: Graph) -> list[Choice]:
        by_step = self.tasks(graph)
        if orphans := [step for step, task in by_step.items() if not task.configs]:
            origins = [origin for step in orphans for origin in step.origins]
            raise NoKernelError.about(origins, orphans[0].summary(), "no kernel takes it at these sizes")
        tasks, progress = dict.fromkeys(by_step.values()), {}
        for task in tasks:
            with _blaming(step for step, each in by_step.items() if each is task):
                progress[task] = due = self._look_up(task)
                likely = due.pending[:1] if due.reason == "heuristic" else due.pending
                self.kernels.request((step for each in likely for step in each.steps), more_to_come=len(tasks) > 2)
        for task, due in progress.items():
            with _blaming(step for step, each in by_step.items() if each is task):
                progress[task] = self._settle(task, due)
        if self._setup:
            progress |= self._search(progress, self._setup)
        costs = {step: task.best_cost(progress[task].findings.trials, self._freeze) for step, task in by_step.items()}
        choices = [
            self._choose(step, by_step[step], progress[by_step[step]])
            if step in by_step
            else Choice(step, [step], "fallback")
            for step in _with_winning_groups(graph.steps, costs)
        ]
        graph.steps = [part for choice in choices for part in choice.steps]
        self.kernels.request(graph.steps)
        return choices

    def _choose(self, step: Step, task: Task, progress: _Progress) -> Choice:
        winner = task.ranked(progress.findings.trials, self._freeze)[0]
        options = (winner.family, winner.config), *task.stand_in(progress.findings.trials, self._freeze)
        steps, *others = (
            [replace(part, origins=step.origins) for part in expand(step, each, self.target)] for each in options
        )
        return Choice(step, steps, progress.reason, winner, task, progress.findings, tuple(*others))
