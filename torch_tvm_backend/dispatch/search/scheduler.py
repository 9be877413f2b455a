"""Which op each worker of a search takes next, and when the search ends."""

from __future__ import annotations

import math
import threading
import time
from collections.abc import Sequence
from typing import NamedTuple

from ...cache.records import EFFORTS
from .task_state import TaskState


class SearchOver(Exception):
    pass


class Job(NamedTuple):
    state: TaskState
    effort: str | None  # whose shortlist to try; None for a round of open-ended search


def _share_of_model(state: TaskState) -> float:
    return state.task.count * state.expected_us()


def _priority(state: TaskState) -> float:
    return _share_of_model(state) / (1 + state.seconds) / (1 + state.rounds_without_gain)


class TaskScheduler:
    """All shortlists come first, the costliest op first. Open-ended search then gets `extra_seconds`."""

    def __init__(self, states: Sequence[TaskState], deadline: float, extra_seconds: float) -> None:
        self._states, self._deadline, self._extra_seconds = states, deadline, extra_seconds
        self._shortlists = {effort: list(states) for effort in EFFORTS[1:]}
        self._changed = threading.Condition()

    @property
    def is_over(self) -> bool:
        return time.monotonic() >= self._deadline

    def end(self) -> None:
        self._deadline = -math.inf

    def seconds_left(self, at_most: float = math.inf) -> float:
        """Raises SearchOver once the deadline has passed."""
        if (remaining := self._deadline - time.monotonic()) <= 0:
            raise SearchOver
        return min(at_most, remaining)

    def upcoming(self) -> list[Job]:
        with self._changed:
            return [
                Job(state, effort)
                for effort, waiting in self._shortlists.items()
                for state in sorted(waiting, key=_share_of_model, reverse=True)
            ]

    def take(self) -> Job:
        """Waits for an op that no other worker has."""
        with self._changed:
            while not self.is_over:
                job = self._take_shortlist() if any(self._shortlists.values()) else self._take_round()
                if job:
                    job.state.busy = True
                    return job
                if any(state.busy for state in self._states):
                    self._changed.wait(0.5)
                else:
                    self.end()  # also for the workers that are still starting
        raise SearchOver

    def give_back(self, job: Job, seconds: float, *, done: bool) -> None:
        with self._changed:
            job.state.busy = False
            if job.effort is None:
                job.state.seconds += seconds
            elif not done:
                self._shortlists[job.effort].append(job.state)
            self._changed.notify_all()

    def _take_shortlist(self) -> Job | None:
        job = next((job for job in self.upcoming() if not job.state.busy), None)
        if job and job.effort:
            self._shortlists[job.effort].remove(job.state)
        return job

    def _take_round(self) -> Job | None:
        shortlists_are_done = not any(state.busy and not state.rounds for state in self._states)
        if shortlists_are_done:
            self._deadline = min(self._deadline, time.monotonic() + self._extra_seconds)
        if not self._extra_seconds:
            return None
        eligible = [s for s in self._states if not s.busy and (s.evolves or s.remaining_configs())]
        if not eligible:
            return None
        chosen = max(eligible, key=_priority)
        chosen.rounds += 1
        return Job(chosen, None)
