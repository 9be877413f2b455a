"""Requests to a worker that may be lost, within the time that a search has left."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from typing import Any

from ...errors import ToolchainError
from ..race import Candidate
from .isolation import START_SECONDS, Failed, Interrupted, Worker, request
from .scheduler import TaskScheduler

BUILD_SECONDS = 600.0
_ATTEMPTS = 3  # of a request whose worker is lost through no fault of its own
_RESTART_SECONDS = 30.0  # for which a lost worker keeps its op from the others


class WorkerLost(Exception):
    """A worker was lost, and is not back yet."""


class RetryingWorker:
    def __init__(self, worker: Worker, scheduler: TaskScheduler, *, is_one_of_several: bool) -> None:
        self._worker, self._scheduler, self.is_one_of_several = worker, scheduler, is_one_of_several

    def start(self) -> None:
        for attempt in range(1, _ATTEMPTS + 1):
            try:
                return self._worker.start(self._scheduler.seconds_left(START_SECONDS))
            except (Failed, Interrupted) as reason:
                self._scheduler.seconds_left()  # the end of the budget is not the worker's fault
                if attempt == _ATTEMPTS:
                    raise ToolchainError(f"the search cannot go on, since {reason}") from None

    def _restart_or_give_way(self) -> None:
        try:
            self._worker.start(self._scheduler.seconds_left(_RESTART_SECONDS))
        except (Failed, Interrupted):
            raise WorkerLost from None

    def call(self, message: bytes, seconds: float) -> Any:
        for attempt in range(1, _ATTEMPTS + 1):
            if self.is_one_of_several:
                self._restart_or_give_way()
            else:
                self.start()
            try:
                return self._worker.call(message, self._scheduler.seconds_left(seconds))
            except (Failed, Interrupted) as reason:
                self._scheduler.seconds_left()  # the end of the budget is no candidate's fault
                if attempt == _ATTEMPTS or isinstance(reason, Failed):
                    raise

    def build(self, candidates: Sequence[Candidate], *, wait: bool) -> None:
        with contextlib.suppress(Failed, Interrupted):  # the trial will meet the same trouble, and report it
            self.call(request("build", [step for each in candidates for step in each.steps], wait), BUILD_SECONDS)
