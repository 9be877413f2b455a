"""The client of the build server. It is a plain subprocess, so it starts from notebooks and unguarded scripts."""

from __future__ import annotations

import contextlib
import itertools
import os
import pickle
import subprocess
import sys
import threading
from concurrent.futures import Future
from contextvars import ContextVar
from multiprocessing.connection import Pipe
from pathlib import Path

from ..ir.target import Target
from .build_job import BuildJob

in_background: ContextVar[bool] = ContextVar("in_background", default=False)  # its builds take only idle cores


def worker_count() -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    wanted = os.environ.get("TORCH_TVM_BUILD_JOBS", "")
    if wanted and not (wanted.isdigit() and int(wanted)):
        raise ValueError(f"TORCH_TVM_BUILD_JOBS must be a positive whole number, not {wanted!r}")
    return int(wanted) if wanted else min(cores, 32)


class BuildPool:
    def __init__(self, target: Target) -> None:
        self._connection, theirs = Pipe()
        path = os.pathsep.join([str(Path(__file__).parents[2]), *filter(None, sys.path)])
        arguments = [str(theirs.fileno()), str(worker_count()), target.arch if target.is_gpu else "cpu"]
        self._server = subprocess.Popen(
            [sys.executable, "-m", f"{__package__}.build_server", *arguments],
            env={**os.environ, "PYTHONPATH": path, "OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"},
            pass_fds=[theirs.fileno()],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            process_group=0,  # Ctrl-C is for the client. In a new session, autogroups would undo SCHED_IDLE.
        )
        theirs.close()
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
