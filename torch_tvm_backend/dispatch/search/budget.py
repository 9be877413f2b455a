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
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from dataclasses import replace
from pathlib import Path

import torch

from ...cache.inventory import trim_kernels
from ...cache.legacy import Tiles
from ...cache.records import EFFORTS, Trial, label
from ...cache.store import record_store
from ...errors import ToolchainError, warn_once
from ...ir.target import Target
from ...kernels.searched import schedules
from ...toolchain.build_pool import worker_count
from ..candidates import Option, shortlist
from ..hints import Hints
from ..race import Candidate
from ..task import Findings, Task
from .isolation import Failed, Interrupted, LocalWorker, Worker, request
from .retrying import BUILD_SECONDS, RetryingWorker, WorkerLost
from .scheduler import SearchOver, TaskScheduler
from .task_state import NEARLY_BEST, TaskState
from .workbench import Setup

log = logging.getLogger(__name__)
HANG_SECONDS = 30.0  # for one trial, plus an allowance for the op's size
_LOOK_AHEAD = 4  # ops whose kernels are built while a GPU times another's
_CLOSE = 1.1  # candidates within this factor of the best are timed again, side by side


def extra_seconds() -> int:
    """How long `tune="full"` goes on for each graph, after the likely configs."""
    wanted = os.environ.get("TORCH_TVM_SEARCH_SECONDS") or "30"
    if not wanted.isdecimal():
        warn_once("search seconds", f"TORCH_TVM_SEARCH_SECONDS={wanted} was ignored; give a whole number of seconds")
    return int(wanted) if wanted.isdecimal() else 30


def setup_for(device: torch.device, target: Target, cache_dir: Path) -> Setup:
    return Setup(device, target, cache_dir, torch.get_num_threads(), torch.backends.cudnn.benchmark)


def _finalists(state: TaskState, entered: set[str]) -> list[Trial]:
    """The trials to time again if a new one came close: times drift, and the minimum of many is biased low."""
    timed, limit = state.timed(), _CLOSE * state.best()
    finalists = timed[:2] + [trial for trial in timed[2:3] if state.cost(trial) < limit]
    # A family with many candidates has had more chances of a lucky time, so the best outsider is timed again too.
    if len({trial.family for trial in finalists}) == 1:
        finalists += [trial for trial in timed if trial.family != timed[0].family][:1]
    is_contested = len(finalists) > 1 and any(t.label in entered and state.cost(t) < limit for t in finalists)
    return finalists if is_contested else []


class Search:
    """Each task's `known` findings must include a correct kernel. The results accumulate in `states`."""

    def __init__(self, known: Mapping[Task, Findings], setup: Setup, *, freeze: bool) -> None:
        self._setup, self._freeze = setup, freeze
        self._hints, self._records = Hints(setup.cache_dir), record_store(setup.cache_dir)
        self.states = [TaskState(task, findings, freeze) for task, findings in known.items()]
        self.trials, self.activity = 0, "starting"
        self.failures: list[tuple[Task, Trial]] = []
        self._counting = threading.Lock()

    def microseconds(self) -> tuple[float, float]:
        """The total time of the ops measured so far, with their earlier kernels and with the best ones now."""
        timed = [(each.task.count, each.before(), best) for each in self.states if (best := each.best()) < math.inf]
        return sum(count * before for count, before, _ in timed), sum(count * best for count, _, best in timed)

    def run(
        self,
        *,
        deadline: float = math.inf,
        extra_seconds: float = math.inf,
        workers: Sequence[Worker] = (),
        tick: Callable[[], None] = lambda: None,
    ) -> None:
        """Searches until `deadline`, or `extra_seconds` after the likely configs, or nothing is left to try."""
        workers = workers or [LocalWorker(self._setup)]
        scheduler = TaskScheduler(self.states, deadline, extra_seconds)
        retrying = [RetryingWorker(worker, scheduler, is_one_of_several=len(workers) > 1) for worker in workers]
        with ThreadPoolExecutor(len(workers), "torch-tvm-search") as threads:
            try:
                futures = [threads.submit(self._work, worker, scheduler) for worker in retrying]
                while wait(futures, timeout=0.5).not_done and not scheduler.is_over:
                    tick()
            finally:
                scheduler.end()
                for worker in workers:
                    worker.close()
        trim_kernels(self._setup.cache_dir)
        errors = [error for future in futures if (error := future.exception())]
        for error in errors:
            if len(errors) == len(workers) or not isinstance(error, ToolchainError):
                raise error
            log.warning("the search went on without one worker: %s", error)

    def _work(self, worker: RetryingWorker, scheduler: TaskScheduler) -> None:
        with contextlib.suppress(SearchOver):
            while True:
                if worker.is_one_of_several:  # one that waits for its device must not hold an op meanwhile
                    worker.start()
                with contextlib.suppress(WorkerLost), scheduler.take() as state:
                    self.activity = state.task.step.summary()
                    if state.efforts:
                        self._try_shortlist(worker, state, scheduler)
                    else:
                        self._explore(worker, state)

    def _due(self, state: TaskState, effort: str) -> list[Candidate]:
        task, findings, freeze = state.task, state.findings, self._freeze
        options = task.favourites(findings.trials, freeze) + self._hints.same_op(task, findings.saved, freeze)
        options += self._hints.nearby(task, freeze) + shortlist(task.configs, effort)
        return task.candidates(state.untried(options))

    def _try_shortlist(self, worker: RetryingWorker, state: TaskState, scheduler: TaskScheduler) -> None:
        builds_ahead = self._setup.target.is_gpu and not worker.is_one_of_several
        upcoming = scheduler.shortlists()[1 : 1 + _LOOK_AHEAD] if builds_ahead else []
        ahead = [candidate for each in upcoming for candidate in self._due(*each)]
        self._round(worker, state, self._due(state, state.efforts[0]), ahead)
        effort = state.efforts.pop(0)
        if EFFORTS.index(effort) > EFFORTS.index(state.findings.effort):
            state.findings = replace(state.findings, effort=effort)
            state.save(self._records)

    def _explore(self, worker: RetryingWorker, state: TaskState) -> None:
        """Templates and MetaSchedule take turns. MetaSchedule starts if an old log gave it tile sizes."""
        before, count, start = state.best(), min(max(8, worker_count()), 16), time.monotonic()
        state.rounds += 1
        options, tiles = state.remaining_configs()[:count], self._hints.old_tiles(state.task.step)
        is_its_turn = state.rounds % 2 == (1 if tiles else 0)
        is_far_behind = 2 * before < state.best(schedules.NAME) < math.inf
        if state.evolves and (not options or (is_its_turn and not is_far_behind)):
            options = self._propose(worker, state, count, tiles)
            state.evolves = bool(options)
        self._round(worker, state, state.task.candidates(options))
        state.seconds += time.monotonic() - start
        is_catching_up = before < state.best(schedules.NAME) < NEARLY_BEST * before
        if state.best() < 0.99 * before:
            state.rounds_without_gain = 0
        elif not is_catching_up:
            state.rounds_without_gain += 1

    def _propose(self, worker: RetryingWorker, state: TaskState, count: int, tiles: Tiles | None) -> list[Option]:
        step, ranked = state.task.step, state.task.ranked(state.findings.trials, freeze=True)
        history = [(trial.config, trial.us) for trial in ranked if trial.family == schedules.NAME and trial.us]
        try:
            configs = worker.call(request("propose", step, history, count, None if history else tiles), BUILD_SECONDS)
        except (Failed, Interrupted) as reason:
            log.info("MetaSchedule gave up on %s: %s", step.summary(), reason)
            return []
        return state.untried([(schedules.NAME, config) for config in configs])

    def _round(
        self, worker: RetryingWorker, state: TaskState, candidates: list[Candidate], ahead: Sequence[Candidate] = ()
    ) -> None:
        if not candidates:
            return
        worker.build([*candidates, *ahead], wait=False)
        for candidate in candidates:
            self._try(worker, state, candidate)
        finalists = _finalists(state, {label(candidate.family, candidate.config) for candidate in candidates})
        for candidate in state.task.candidates((trial.family, trial.config) for trial in finalists):
            self._try(worker, state, candidate)

    def _try(self, worker: RetryingWorker, state: TaskState, candidate: Candidate) -> None:
        task, name = state.task, label(candidate.family, candidate.config)
        worker.build([candidate], wait=True)
        timeout = HANG_SECONDS + 200 * state.expected_us() / 1e6
        try:
            trial = worker.call(request("trial", task.step, candidate), timeout)
        except Failed as reason:
            trial = Trial(candidate.family, candidate.config, error=str(reason))
        except Interrupted as reason:
            log.warning("a candidate for %s was skipped: %s", task.step.summary(), reason)
            state.measured.add(name)
            return
        trial = state.add(trial)
        with self._counting:
            self.trials += 1
            if trial.error:
                self.failures.append((task, trial))
        log.info("%s: %.60s: %s", task.step.summary(), name, trial.error or f"{trial.us} us")
        state.save(self._records)
