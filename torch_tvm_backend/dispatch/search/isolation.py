"""Runs trials in a worker process, which is replaced when a candidate crashes or hangs it."""

from __future__ import annotations

import contextlib
import io
import pickle
import pkgutil
import signal
import tempfile
import time
from typing import Any, Protocol

import torch

from ...errors import ToolchainError
from ...toolchain.processes import Spawned, exit_cause, spawn
from .workbench import Setup

START_SECONDS = 300.0


class Failed(Exception):
    """The request raised, crashed, hung or faulted the device."""


class Interrupted(Exception):
    """The request is not to blame, and may be tried again."""


class Worker(Protocol):
    def start(self, seconds: float) -> None:
        """Start the worker unless it is running. Raises ToolchainError, or Interrupted if it needs longer."""

    def call(self, request: bytes, seconds: float) -> Any: ...

    def close(self) -> None:
        """Any thread may call this. A call in flight then raises."""


class _Pickler(pickle.Pickler):
    def reducer_override(self, item: Any) -> Any:
        is_operator = isinstance(item, torch._ops.OpOverload | torch._ops.OpOverloadPacket)
        return (pkgutil.resolve_name, (f"torch:ops.{item}",)) if is_operator else NotImplemented


def request(method: str, *arguments: Any) -> bytes:
    """A call of a Workbench's method."""
    _Pickler(buffer := io.BytesIO()).dump((method, arguments))
    return buffer.getvalue()


class LocalWorker:
    def __init__(self, setup: Setup) -> None:
        self._setup, self._closed = setup, False
        self._running: Spawned | None = None

    def start(self, seconds: float) -> None:
        if self._running:
            return
        with tempfile.TemporaryFile() as log:
            # A session of its own, since Ctrl-C is for the client.
            _, connection = self._running = spawn(f"{__package__}.workbench", stderr=log, start_new_session=True)
            began = time.monotonic()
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
            hung = "broken", f"it hung for {seconds:.0f} s"
            status, result = connection.recv() if connection.poll(seconds) else hung
        except (EOFError, OSError):
            code = process.wait()
            self._stop()
            if -code in (signal.SIGKILL, signal.SIGTERM):
                raise Interrupted("its worker was killed") from None
            raise Failed(f"it crashed ({exit_cause(code)})") from None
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

    def close(self) -> None:
        self._closed = True
        self._stop()
