"""A process that imports TVM once and forks for each build, so a crash or a hang costs one kernel.

Requests and replies are messages on the socket whose descriptor is the first argument. It ends with its client.
"""

from __future__ import annotations

import contextlib
import importlib
import os
import pickle
import signal
import sys
from collections import deque
from multiprocessing.connection import Connection, Pipe, wait
from typing import Any

from .processes import exit_cause

_TIME_LIMIT = 60  # seconds for one build; in the background, of its own CPU time
_FIRST_JOB_WITHIN = 120  # seconds; the server starts ahead of a compilation, which may find all its kernels cached


def _take_only_idle_cores() -> None:
    """Even beside a nice process, Linux puts two of a request's OpenMP threads on one core, where they spin in turn."""
    with contextlib.suppress(OSError):  # some sandboxes have only one policy
        os.sched_setscheduler(0, os.SCHED_IDLE, os.sched_param(0))


def _fork(job: Any, path: Any, in_background: bool) -> tuple[Connection, int]:
    receiver, sender = Pipe(duplex=False)
    child = os.fork()
    if child == 0:
        try:
            signal.setitimer(signal.ITIMER_PROF if in_background else signal.ITIMER_REAL, _TIME_LIMIT)
            if in_background:
                _take_only_idle_cores()
            job.write(path)
            sender.send("")
        except Exception as error:
            sender.send(f"{type(error).__name__}: {error}"[:4000])
        finally:
            os._exit(0)
    sender.close()
    return receiver, child


def _outcome(receiver: Connection, child: int) -> str:
    """The build's error, or "" if it succeeded."""
    error = None
    with contextlib.suppress(EOFError):
        error = receiver.recv()
    code = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    return f"the compiler crashed or timed out ({exit_cause(code)})" if error is None else error


def serve(client: Connection, workers: int) -> None:
    queue: deque[tuple[int, Any, Any, bool]] = deque()
    running: dict[Any, tuple[int, int]] = {}
    while True:
        while queue and len(running) < workers:
            ticket, job, path, in_background = queue.popleft()
            receiver, child = _fork(job, path, in_background)
            running[receiver] = ticket, child
        readable: list[Any] = wait([client, *running])
        for ready in readable:
            if ready is client:
                queue.append(pickle.loads(client.recv_bytes()))
                continue
            ticket, child = running.pop(ready)
            client.send((ticket, _outcome(ready, child)))


def main() -> None:
    sys.modules["torch"] = None  # type: ignore[assignment]  # tvm_ffi would spend seconds importing it
    from ..kernels.codegen import nvrtc
    from .requirements import forgo_gpus, load_cuda_runtime

    descriptor, workers, kind = sys.argv[1:]
    if kind == "cuda":  # each fork starts warm
        load_cuda_runtime()
        forgo_gpus()
        nvrtc.compile_cubin('extern "C" __global__ void warm() {}', "sm_80")
    importlib.import_module(".build_job", __package__)
    client = Connection(int(descriptor))
    with contextlib.suppress(EOFError, ConnectionError):
        if client.poll(_FIRST_JOB_WITHIN):
            serve(client, int(workers))
