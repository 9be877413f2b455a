"""Which op each worker of a search takes next, and when the search ends."""

from __future__ import annotations

import math
import threading
import time
from collections.abc import Sequence
from typing import NamedTuple

from ...cache.records import EFFORTS
from .task_state import Subject


class SearchOver(Exception):
    pass


class Job(NamedTuple):
    subject: Subject
    effort: str | None  # whose shortlist to try; None for a round of open-ended search


def _share_of_model(subject: Subject) -> float:
    return subject.task.count * subject.expected_us()


def _promise(subject: Subject) -> float:
    return _share_of_model(subject) / (1 + subject.seconds) / (1 + subject.fruitless_rounds)


class Agenda:
    """All shortlists come first, the costliest op first. Open-ended search then gets `extra_seconds`."""

    def __init__(self, subjects: Sequence[Subject], deadline: float, extra_seconds: float) -> None:
        self._subjects, self._deadline, self._extra_seconds = subjects, deadline, extra_seconds
        self._shortlists = {effort: list(subjects) for effort in EFFORTS[1:]}
        self._changed = threading.Condition()

    @property
    def is_over(self) -> bool:
        return time.monotonic() >= self._deadline

    def end(self) -> None:
        self._deadline = -math.inf

    def seconds_left(self, at_most: float = math.inf) -> float:
        """Raises SearchOver if there are none."""
        if (remaining := self._deadline - time.monotonic()) <= 0:
            raise SearchOver
        return min(at_most, remaining)

    def upcoming(self) -> list[Job]:
        with self._changed:
            return [
                Job(subject, effort)
                for effort, waiting in self._shortlists.items()
                for subject in sorted(waiting, key=_share_of_model, reverse=True)
            ]

    def take(self) -> Job:
        """Waits for an op that no other worker has."""
        with self._changed:
            while not self.is_over:
                job = self._take_shortlist() if any(self._shortlists.values()) else self._take_round()
                if job:
                    job.subject.busy = True
                    return job
                if any(subject.busy for subject in self._subjects):
                    self._changed.wait(0.5)
                else:
                    self.end()  # also for the workers that are still starting
        raise SearchOver

    def give_back(self, job: Job, seconds: float, *, done: bool) -> None:
        with self._changed:
            job.subject.busy = False
            if job.effort is None:
                job.subject.seconds += seconds
            elif not done:
                self._shortlists[job.effort].append(job.subject)
            self._changed.notify_all()

    def _take_shortlist(self) -> Job | None:
        job = next((job for job in self.upcoming() if not job.subject.busy), None)
        if job and job.effort:
            self._shortlists[job.effort].remove(job.subject)
        return job

    def _take_round(self) -> Job | None:
        shortlists_are_done = not any(subject.busy and not subject.rounds for subject in self._subjects)
        if shortlists_are_done:
            self._deadline = min(self._deadline, time.monotonic() + self._extra_seconds)
        if not self._extra_seconds:
            return None
        hopeful = [s for s in self._subjects if not s.busy and (s.evolves or s.long_shots())]
        if not hopeful:
            return None
        chosen = max(hopeful, key=_promise)
        chosen.rounds += 1
        return Job(chosen, None)
