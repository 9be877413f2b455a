"""Runs a workbench in a process of its own, which is replaced when a candidate takes it down.

It is a plain subprocess, so it starts from notebooks and unguarded scripts.
"""

from __future__ import annotations

import contextlib
import io
import os
import pickle
import signal
import subprocess
import sys
import tempfile
import time
from multiprocessing.connection import Connection, Pipe
from pathlib import Path
from typing import Any, Protocol

import torch

from ...errors import ToolchainError
from .workbench import Setup

START_SECONDS = 300.0


class Failed(Exception):
    """The request raised, crashed, hung or faulted the device."""


class Interrupted(Exception):
    """The request is not to blame, and may be tried again."""


class Worker(Protocol):
    def start(self, seconds: float) -> None:
        """Make sure that it runs. Raises ToolchainError if it cannot, or Interrupted if it needs longer."""

    def call(self, request: bytes, seconds: float) -> Any: ...

    def close(self) -> None:
        """Any thread may call this. A call in flight then raises."""


def _operator(name: str) -> Any:
    found: Any = torch.ops
    for part in name.split("."):
        found = getattr(found, part)
    return found


class _Pickler(pickle.Pickler):
    def reducer_override(self, item: Any) -> Any:
        is_operator = isinstance(item, torch._ops.OpOverload | torch._ops.OpOverloadPacket)
        return (_operator, (str(item),)) if is_operator else NotImplemented


def request(method: str, *arguments: Any) -> bytes:
    """A call of a Workbench's method."""
    _Pickler(buffer := io.BytesIO()).dump((method, arguments))
    return buffer.getvalue()


class LocalWorker:
    def __init__(self, setup: Setup) -> None:
        self._setup, self._closed = setup, False
        self._running: tuple[subprocess.Popen[bytes], Connection] | None = None

    def start(self, seconds: float) -> None:
        if self._running:
            return
        connection, theirs = Pipe()
        path = os.pathsep.join([str(Path(__file__).parents[3]), *filter(None, sys.path)])
        with tempfile.TemporaryFile() as log, theirs:
            process = subprocess.Popen(
                [sys.executable, "-Pc", f"from {__package__}.workbench import main; main()", str(theirs.fileno())],
                env={**os.environ, "PYTHONPATH": path},
                pass_fds=[theirs.fileno()],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                stderr=log,
                start_new_session=True,  # Ctrl-C is for the client
            )
            theirs.close()
            self._running, began = (process, connection), time.monotonic()
            with contextlib.suppress(OSError):
                connection.send(self._setup)
            try:
                self.call(request("identity"), seconds)
            except Failed as failure:
                self._stop()
                if time.monotonic() - began >= seconds:
                    raise Interrupted("its worker did not start in time") from None
                log.seek(0)
                cause = log.read().decode(errors="replace").strip().rpartition("\n")[2] or failure
                raise ToolchainError(f"the search's worker process did not start: {cause}") from None

    def call(self, request: bytes, seconds: float) -> Any:
        if self._running is None or self._closed:
            self._stop()
            raise Interrupted("its worker is gone")
        process, connection = self._running
        try:
            connection.send_bytes(request)
            status, result = (
                connection.recv() if connection.poll(seconds) else ("broken", f"it hung for {seconds:.0f} s")
            )
        except (EOFError, OSError):
            code = process.wait()
            self._stop()
            if -code in (signal.SIGKILL, signal.SIGTERM):
                raise Interrupted("its worker was killed") from None
            raise Failed(f"it crashed ({signal.strsignal(-code) if code < 0 else f'exit status {code}'})") from None
        if status == "done":
            return result
        if status == "broken":
            self._stop()
        raise (Interrupted if status == "interrupted" else Failed)(result)

    def _stop(self) -> None:
        running, self._running = self._running, None
        if running:
            running[0].kill()
            running[0].wait()
            running[1].close()

    def close(self) -> None:
        self._closed = True
        if running := self._running:
            running[0].kill()
            running[0].wait()
