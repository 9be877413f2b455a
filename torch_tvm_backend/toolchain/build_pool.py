"""The client of the build server."""

from __future__ import annotations

import contextlib
import itertools
import os
import pickle
import threading
from concurrent.futures import Future
from contextvars import ContextVar
from pathlib import Path
from typing import TYPE_CHECKING

from .processes import spawn

if TYPE_CHECKING:  # the server starts while this process has yet to import TVM
    from .build_job import BuildJob

_SERVER = f"{__package__}.build_server"
in_background: ContextVar[bool] = ContextVar("in_background", default=False)  # its builds take only idle cores


def worker_count() -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    wanted = os.environ.get("TORCH_TVM_BUILD_JOBS", "")
    if wanted and not (wanted.isdigit() and int(wanted)):
        raise ValueError(f"TORCH_TVM_BUILD_JOBS must be a positive whole number, not {wanted!r}")
    return int(wanted) if wanted else min(cores, 32)


class BuildPool:
    """For one kind of target: "cpu" or "cuda"."""

    def __init__(self, kind: str) -> None:
        arguments = str(worker_count()), kind
        one_thread = {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}
        # A group of its own, since Ctrl-C is for the client. In a new session, autogroups would undo SCHED_IDLE.
        self._server, self._connection = spawn(_SERVER, *arguments, variables=one_thread, process_group=0)
        self._owner, self._tickets, self._lock = os.getpid(), itertools.count(), threading.Lock()
        self._pending: dict[int, Future[str | None]] = {}
        self._ended = False
        threading.Thread(target=self._collect, name="torch-tvm-builds", daemon=True).start()

    @property
    def is_usable(self) -> bool:
        return not self._ended and self._owner == os.getpid()

    def submit(self, job: BuildJob, path: Path) -> Future[str | None]:
        """The future gives "" on success, the error's text, or None if the server went away."""
        future: Future[str | None] = Future()
        with self._lock:
            ticket = next(self._tickets)
            if self._ended:
                future.set_result(None)
                return future
            self._pending[ticket] = future
            with contextlib.suppress(OSError):
                self._connection.send_bytes(pickle.dumps((ticket, job, path, in_background.get())))
        return future

    def _collect(self) -> None:
        with contextlib.suppress(EOFError, OSError):
            while True:
                ticket, error = self._connection.recv()
                self._pending.pop(ticket).set_result(error)
        with self._lock:
            self._ended = True
            for future in self._pending.values():
                future.set_result(None)
        self._server.wait()


pools: dict[str, BuildPool] = {}


def start_pool(kind: str) -> BuildPool:
    if kind not in pools or not pools[kind].is_usable:
        pools[kind] = BuildPool(kind)
    return pools[kind]
