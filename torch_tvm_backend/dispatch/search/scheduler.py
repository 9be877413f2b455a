"""Which op each worker of a search takes next, and when the search ends."""

from __future__ import annotations

import contextlib
import math
import threading
import time
from collections.abc import Iterator, Sequence

from ...cache.records import EFFORTS
from .task_state import TaskState


class SearchOver(Exception):
    pass


def _share_of_model(state: TaskState) -> float:
    return state.task.count * state.expected_us()


def _priority(state: TaskState) -> float:
    return _share_of_model(state) / (1 + state.seconds) / (1 + state.rounds_without_gain)


class TaskScheduler:
    """All shortlists come first, the costliest op first. Open-ended search then gets `extra_seconds`."""

    def __init__(self, states: Sequence[TaskState], deadline: float, extra_seconds: float) -> None:
        self._states, self._deadline, self._extra_seconds = states, deadline, extra_seconds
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

    def shortlists(self) -> list[tuple[TaskState, str]]:
        """The ops and efforts whose shortlists are not yet done, in the order in which they are taken."""
        waiting = sorted((state for state in self._states if state.efforts), key=_share_of_model, reverse=True)
        return [(state, effort) for effort in EFFORTS for state in waiting if effort in state.efforts]

    def _next(self) -> TaskState | None:
        if not (shortlists := self.shortlists()):
            self._deadline = min(self._deadline, time.monotonic() + self._extra_seconds)
        state = next((state for state, _ in shortlists if not state.busy), None)
        if state or not self._extra_seconds:
            return state
        eligible = (s for s in self._states if not s.busy and (s.evolves or s.remaining_configs()))
        return max(eligible, key=_priority, default=None)

    @contextlib.contextmanager
    def take(self) -> Iterator[TaskState]:
        """Waits for an op that no other worker has."""
        with self._changed:
            while self.seconds_left() and not (state := self._next()):
                if any(each.busy for each in self._states):
                    self._changed.wait(0.5)
                else:
                    self.end()  # also for the workers that are still starting
            assert state
            state.busy = True
        try:
            yield state
        finally:
            with self._changed:
                state.busy = False
                self._changed.notify_all()
