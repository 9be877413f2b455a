"""Spends a budget of time on finding faster kernels, where the model's time is.

First each op gets its quick race, then its templates' other likely configs. The rest of the time goes, a round at a
time, to the templates' unlikely configs and to MetaSchedule. The record is saved after every trial.
"""

from __future__ import annotations

import contextlib
import logging
import math
import os
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import torch

from ...cache.inventory import trim_kernels
from ...cache.records import EFFORTS, Trial, label
from ...cache.store import record_store
from ...errors import ToolchainError, warn_once
from ...ir.canonical import buffers_of
from ...ir.steps import Contraction
from ...ir.summary import summarize
from ...ir.target import Target
from ...kernels.searched import schedules as searched
from ...toolchain.build_pool import worker_count
from ..candidates import Option, shortlist
from ..hints import Hints
from ..race import Candidate
from ..task import Task
from .isolation import START_SECONDS, Failed, Interrupted, LocalWorker, Worker, request
from .workbench import Setup

log = logging.getLogger(__name__)
HANG_SECONDS = 30.0  # for one trial, plus an allowance for the op's size
_BUILD_SECONDS = 600.0
_ATTEMPTS = 3  # of a request whose worker is lost through no fault of its own
_RESTART_SECONDS = 30.0  # for which a lost worker keeps its op from the others
_LOOK_AHEAD = 4  # ops whose kernels are built while a GPU times another's
_CLOSE = 1.1  # candidates within this factor of the best are timed again, side by side
_KEPT_SCHEDULES = 4  # traces are large, so a record keeps only a few, and only those that are nearly the best
_NEARLY = 1.5


class _Over(Exception):
    pass


class _Away(Exception):
    """A worker was lost, and is not back yet."""


@dataclass(eq=False)
class Subject:
    """A task's state in one search."""

    task: Task
    freeze: bool
    first: str  # the label of the kernel that it had before
    measured: set[str] = field(default_factory=set)  # in this search
    rounds: int = 0
    fruitless: int = 0  # rounds since the last gain
    seconds: float = 0.0
    busy: bool = False
    evolves: bool = True

    def best(self, family: str | None = None) -> float:
        trials = (t for t in self.task.trials if t.us is not None and family in (None, t.family))
        return next((self.task.cost(t, self.freeze) for t in self.task.ranked(trials, self.freeze)), math.inf)

    def before(self) -> float:
        timed = (t for t in self.task.trials if t.us is not None and t.label == self.first)
        return next((self.task.cost(trial, self.freeze) for trial in timed), self.best())

    def untried(self, options: Sequence[Option]) -> list[Option]:
        known = {trial.label for trial in self.task.trials if trial.us is not None or trial.error} | self.measured
        return [option for option in options if label(*option) not in known]

    def long_shots(self) -> list[Option]:
        """The families take turns, except those that are far behind."""
        limit = 3 * self.best()
        hopeful = {name: each for name, each in self.task.configs.items() if not limit < self.best(name) < math.inf}
        numbered = [(n, (name, config)) for name, each in hopeful.items() for n, config in enumerate(each)]
        return self.untried([option for _, option in sorted(numbered, key=lambda pair: pair[0])])

    def weight(self) -> float:
        """Its microseconds in the model, or until it is timed, a guess at them."""
        task, best = self.task, self.best()
        flops = task.step.flops if isinstance(task.step, Contraction) else 0
        work = flops + 50 * sum(buffer.nbytes for buffer in buffers_of(task.step))
        return task.count * (best if best < math.inf else 2 + work / 2e8 if task.target.is_gpu else work / 1e5)


def extra_seconds() -> int:
    """How long `tune="full"` goes on for each graph, after the likely configs."""
    wanted = os.environ.get("TORCH_TVM_SEARCH_SECONDS") or "30"
    if not wanted.isdecimal():
        warn_once("search seconds", f"TORCH_TVM_SEARCH_SECONDS={wanted} was ignored; give a whole number of seconds")
    return int(wanted) if wanted.isdecimal() else 30


def setup_for(device: torch.device, target: Target, cache_dir: Path) -> Setup:
    return Setup(device, target, cache_dir, torch.get_num_threads(), torch.backends.cudnn.benchmark)


class Search:
    """Each task must already have a kernel that is known to be right."""

    def __init__(self, tasks: Sequence[Task], setup: Setup, *, freeze: bool) -> None:
        self._setup, self._freeze, self._hints = setup, freeze, Hints(setup.cache_dir)
        self.subjects = [
            Subject(task, freeze, task.ranked(task.trials, freeze)[0].label, evolves=task.is_searchable)
            for task in tasks
        ]
        self.trials, self.activity = 0, "starting"
        self.failures: list[tuple[Task, Trial]] = []
        self._turn = threading.Condition()
        self._deadline = self._extra_seconds = math.inf
        self._queue: list[tuple[Subject, str]] = []
        self._is_shared = False  # between several workers

    def microseconds(self) -> tuple[float, float]:
        """Of the ops timed so far: with the kernels that they had before, and now."""
        timed = [(each.task.count, each.before(), best) for each in self.subjects if (best := each.best()) < math.inf]
        return sum(count * before for count, before, _ in timed), sum(count * best for count, _, best in timed)

    def run(
        self,
        *,
        deadline: float = math.inf,
        extra_seconds: float = math.inf,
        workers: Sequence[Worker] = (),
        tick: Callable[[], None] = lambda: None,
    ) -> None:
        """It ends at `deadline`, or `extra_seconds` after the likely configs, or when nothing is left to try."""
        workers = workers or [LocalWorker(self._setup)]
        self._deadline, self._extra_seconds = deadline, extra_seconds
        self._is_shared = len(workers) > 1
        self._queue = [(subject, effort) for effort in EFFORTS[1:] for subject in self.subjects]
        with ThreadPoolExecutor(len(workers), "torch-tvm-search") as threads:
            try:
                shifts = [threads.submit(self._work, worker) for worker in workers]
                while wait(shifts, timeout=0.5).not_done and time.monotonic() < self._deadline:
                    tick()
            finally:
                self._deadline = -math.inf
                for worker in workers:
                    worker.close()
        trim_kernels(self._setup.cache_dir)
        errors = [error for shift in shifts if (error := shift.exception())]
        for error in errors:
            if len(errors) == len(workers) or not isinstance(error, ToolchainError):
                raise error
            log.warning("the search went on without one worker: %s", error)

    def _work(self, worker: Worker) -> None:
        with contextlib.suppress(_Over):
            while True:
                if self._is_shared:  # one that waits for its device must not hold an op meanwhile
                    self._start(worker)
                subject, effort = self._next()
                start, self.activity = time.monotonic(), summarize(subject.task.step)
                try:
                    self._shortlisted(worker, subject, effort) if effort else self._explore(worker, subject)
                except (ToolchainError, _Away) as trouble:
                    with self._turn:  # another worker may take it
                        self._queue += [(subject, effort)] * bool(effort)
                    if isinstance(trouble, ToolchainError):
                        raise
                finally:
                    with self._turn:
                        subject.busy = False
                        subject.seconds += 0 if effort else time.monotonic() - start
                        self._turn.notify_all()

    def _next(self) -> tuple[Subject, str]:
        """An op that no other worker has, and which shortlist it is due, if any."""
        with self._turn:
            while time.monotonic() < self._deadline:
                weights = {subject: subject.weight() for subject in self.subjects}
                self._queue.sort(key=lambda job: (EFFORTS.index(job[1]), -weights[job[0]]))
                job = next((job for job in self._queue if not job[0].busy), None)
                if job:
                    self._queue.remove(job)
                elif not self._queue and not any(s.busy and not s.rounds for s in self.subjects):
                    self._deadline = min(self._deadline, time.monotonic() + self._extra_seconds)
                if not job and not self._queue and self._extra_seconds:
                    hopeful = (s for s in self.subjects if not s.busy and (s.evolves or s.long_shots()))
                    chosen = max(hopeful, key=lambda s: weights[s] / (1 + s.seconds) / (1 + s.fruitless), default=None)
                    job = (chosen, "") if chosen else None
                if job:
                    job[0].busy = True
                    job[0].rounds += not job[1]
                    return job
                if not any(subject.busy for subject in self.subjects):
                    self._deadline = -math.inf  # also for the workers that are still starting
                    break
                self._turn.wait(0.5)
        raise _Over

    def _due(self, subject: Subject, effort: str) -> list[Candidate]:
        task = subject.task
        options = task.favourites(task.trials, self._freeze) + self._hints.same_op(task, self._freeze)
        options += self._hints.nearby(task, self._freeze) + shortlist(task.configs, effort)
        return task.candidates(subject.untried(options))

    def _shortlisted(self, worker: Worker, subject: Subject, effort: str) -> None:
        builds_ahead = self._setup.target.is_gpu and not self._is_shared
        ahead = [self._due(*job) for job in self._queue[:_LOOK_AHEAD]] if builds_ahead else []
        self._round(worker, subject, self._due(subject, effort), [each for some in ahead for each in some])
        if EFFORTS.index(effort) > EFFORTS.index(subject.task.effort):
            subject.task.effort = effort
            self._save(subject)

    def _explore(self, worker: Worker, subject: Subject) -> None:
        task, before, count = subject.task, subject.best(), min(max(8, worker_count()), 16)
        options, tiles = subject.long_shots()[:count], self._hints.old_tiles(task.step)
        behind = 2 * before < subject.best(searched.NAME) < math.inf
        if subject.evolves and (not options or (subject.rounds % 2 == bool(tiles) and not behind)):
            history = [(t.config, t.us) for t in task.ranked(task.trials, True) if t.family == searched.NAME and t.us]
            tiles = None if history else tiles
            try:
                configs = self._call(worker, request("propose", task.step, history, count, tiles), _BUILD_SECONDS)
            except (Failed, Interrupted) as reason:
                log.info("MetaSchedule gave up on %s: %s", summarize(task.step), reason)
                configs = []
            options = subject.untried([(searched.NAME, config) for config in configs])
            subject.evolves = bool(options)
        self._round(worker, subject, task.candidates(options))
        catching_up = before < subject.best(searched.NAME) < _NEARLY * before
        subject.fruitless = 0 if subject.best() < 0.99 * before else subject.fruitless + (not catching_up)

    def _round(
        self, worker: Worker, subject: Subject, candidates: list[Candidate], ahead: Sequence[Candidate] = ()
    ) -> None:
        if not candidates:
            return
        task = subject.task
        self._build(worker, [*candidates, *ahead], wait=False)
        for candidate in candidates:
            self._try(worker, subject, candidate)
        # Times drift, and the least of many noisy times flatters its candidate.
        timed = [trial for trial in task.ranked(task.trials, self._freeze) if trial.us is not None]
        close = [t for n, t in enumerate(timed[:3]) if n < 2 or task.cost(t, self._freeze) < _CLOSE * subject.best()]
        # A family with many candidates has had more chances of a lucky time, so the best outsider is timed again too.
        close += [t for t in timed if t.family != timed[0].family][:1] * (len({t.family for t in close}) == 1)
        entered = {label(candidate.family, candidate.config) for candidate in candidates}
        if len(close) > 1 and any(
            t.label in entered and task.cost(t, self._freeze) < _CLOSE * subject.best() for t in close
        ):
            for candidate in task.candidates((trial.family, trial.config) for trial in close):
                self._try(worker, subject, candidate)

    def _build(self, worker: Worker, candidates: Sequence[Candidate], *, wait: bool) -> None:
        with contextlib.suppress(Failed, Interrupted):  # the trial will meet the same trouble, and report it
            self._call(worker, request("build", [s for each in candidates for s in each.steps], wait), _BUILD_SECONDS)

    def _try(self, worker: Worker, subject: Subject, candidate: Candidate) -> None:
        task, name = subject.task, label(candidate.family, candidate.config)
        self._build(worker, [candidate], wait=True)
        patience = HANG_SECONDS + 200 * subject.weight() / task.count / 1e6
        try:
            trial = self._call(worker, request("trial", task.step, candidate), patience)
        except Failed as reason:
            trial = Trial(candidate.family, candidate.config, error=str(reason))
        except Interrupted as reason:
            log.warning("a candidate for %s was skipped: %s", summarize(task.step), reason)
            subject.measured.add(name)
            return
        earlier = next((each for each in task.trials if each.label == name), None)
        if earlier and earlier.us is not None and trial.us is not None:  # disturbances only ever add time
            trial = replace(trial, us=min(trial.us, earlier.us), weights_us=min(trial.weights_us, earlier.weights_us))
        task.trials = [trial if each is earlier else each for each in task.trials] + [trial] * (earlier is None)
        subject.measured.add(name)
        with self._turn:
            self.trials += 1
            self.failures += [(task, trial)] * bool(trial.error)
        log.info("%s: %.60s: %s", summarize(task.step), name, trial.error or f"{trial.us} us")
        self._save(subject)

    def _left(self, limit: float) -> float:
        if (remaining := self._deadline - time.monotonic()) <= 0:
            raise _Over
        return min(limit, remaining)

    def _start(self, worker: Worker) -> None:
        for attempt in range(1, _ATTEMPTS + 1):
            try:
                return worker.start(self._left(START_SECONDS))
            except (Failed, Interrupted) as reason:
                self._left(0)
                if attempt == _ATTEMPTS:
                    raise ToolchainError(f"the search cannot go on, since {reason}") from None

    def _restart_or_give_way(self, worker: Worker) -> None:
        try:
            worker.start(self._left(_RESTART_SECONDS))
        except (Failed, Interrupted):
            raise _Away from None

    def _call(self, worker: Worker, message: bytes, seconds: float) -> Any:
        for attempt in range(1, _ATTEMPTS + 1):
            self._restart_or_give_way(worker) if self._is_shared else self._start(worker)
            try:
                return worker.call(message, self._left(seconds))
            except (Failed, Interrupted) as reason:
                self._left(0)  # the end of the budget is no candidate's fault
                if attempt == _ATTEMPTS or isinstance(reason, Failed):
                    raise

    def _save(self, subject: Subject) -> None:
        task, kept = subject.task, set()
        for freeze in (True, False):
            ranked = task.ranked(task.trials, freeze)
            near = (t for t in ranked if task.cost(t, freeze) <= _NEARLY * task.cost(ranked[0], freeze))
            kept.update([trial.label for trial in near if trial.family == searched.NAME][:_KEPT_SCHEDULES])
        record = task.record(trial for trial in task.trials if trial.family != searched.NAME or trial.label in kept)
        record_store(self._setup.cache_dir).put(record, task.saved)
        task.saved = record
