"""A process that holds one model, so that a crash or a GPU fault costs only that process."""

import logging
import os
import subprocess
import sys
import time
from collections.abc import Mapping
from typing import Any

from torch_tvm_backend.toolchain.processes import exit_cause, spawn

logger = logging.getLogger(__name__)
_SERVER = f"{__package__}.race"
_EXIT_GRACE_S = 10


class StepFailed(Exception):
    def __init__(self, reason: str, worker_lost: bool = False) -> None:
        super().__init__(reason)
        self.worker_lost = worker_lost


class Worker:
    """Runs the methods of `race.Race`. Its output is shown only if this module's logger is at INFO or below."""

    def __init__(self, timeout_s: float, variables: Mapping[str, str] | None = None) -> None:
        self._timeout_s = timeout_s
        output = sys.__stderr__ if logger.isEnabledFor(logging.INFO) else subprocess.DEVNULL
        variables = {"PYTHONPATH": os.pathsep.join(sys.path), **(variables or {})}  # with the working directory
        self._process, self._connection = spawn(_SERVER, variables=variables, stdout=output, stderr=output)

    def run(self, step: str, *arguments: object) -> Any:
        try:
            self._connection.send((step, arguments))
            self._wait_for_reply()
            reply = self._connection.recv()
        except (EOFError, OSError) as error:
            raise StepFailed(self._cause_of_death(), worker_lost=True) from error
        if isinstance(reply, Exception):
            raise reply
        return reply

    def close(self) -> None:
        self._connection.close()
        self._reap()

    def kill(self) -> None:
        self._process.kill()
        self._process.wait()

    def _wait_for_reply(self) -> None:
        deadline = time.monotonic() + self._timeout_s
        # A child of the worker may keep the connection open after the worker has died.
        while not self._connection.poll(min(1, self._timeout_s)):
            if self._process.poll() is not None:
                raise EOFError
            if time.monotonic() > deadline:
                self.kill()
                raise StepFailed(f"no answer in {self._timeout_s:g} s; --timeout allows more", worker_lost=True)

    def _reap(self) -> None:
        try:
            self._process.wait(_EXIT_GRACE_S)
        except subprocess.TimeoutExpired:
            self.kill()

    def _cause_of_death(self) -> str:
        self._reap()
        return f"the process died ({exit_cause(self._process.returncode)}); --verbose shows its output"
