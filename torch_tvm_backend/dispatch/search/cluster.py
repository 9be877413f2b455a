"""Search workers on a Ray cluster: one for each GPU, or for a search on the CPU, one for each node."""

from __future__ import annotations

import contextlib
import logging
import subprocess
import sys
import threading
import time
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch

from ...errors import ToolchainError
from ...input_errors import InputError, summarize
from ...options import default_cache_dir
from ...toolchain.machine import toolchain
from .isolation import Failed, Interrupted, LocalWorker, Worker, request
from .workbench import Setup

log = logging.getLogger(__name__)
JOIN_SECONDS = 30.0
SLOW_START_SECONDS = 60.0
_GRACE_SECONDS = 30.0  # beyond a request's own limit, for the network
_POLL_SECONDS = 0.2


def _require_reachable(address: str) -> None:
    """`ray.init` tries a dead address for many minutes, and takes no limit. So a process that we can end goes first."""
    join = [sys.executable, "-Pc", "import ray, sys; ray.init(sys.argv[1])", address]
    silent = subprocess.DEVNULL
    try:
        subprocess.run(join, stdin=silent, stdout=silent, stderr=silent, timeout=JOIN_SECONDS, check=False)
    except subprocess.TimeoutExpired:
        raise TimeoutError(f"no answer in {JOIN_SECONDS:.0f} s") from None


@contextlib.contextmanager
def connected(address: str) -> Iterator[None]:
    try:
        import ray
    except ImportError:
        raise InputError("Ray is not installed; run pip install ray, or leave out --ray") from None
    if ray.is_initialized():  # the caller's own connection
        yield
        return
    try:
        _require_reachable(address)
        ray.init(address, logging_level=logging.ERROR, log_to_driver=False)
    except (OSError, ValueError, RuntimeError) as error:
        raise InputError(f"cannot join Ray at {address} ({summarize(error)}); give what `ray start` printed") from None
    try:
        yield
    finally:
        ray.shutdown()


class _Actor:
    """A Ray actor. Its trials run in a child process as they do locally, so a bad candidate never costs an actor."""

    def __init__(self, setup: Setup) -> None:
        device = torch.device("cuda", 0) if setup.target.is_gpu else setup.device  # Ray shows it only its own GPU
        cache_dir = setup.cache_dir if setup.cache_dir.is_dir() else default_cache_dir()
        self._worker = LocalWorker(replace(setup, device=device, cache_dir=cache_dir))

    def call(self, message: bytes, seconds: float) -> tuple[Exception | None, Any]:
        try:
            self._worker.start(max(seconds, _GRACE_SECONDS))
            return None, self._worker.call(message, seconds)
        except (Failed, Interrupted, ToolchainError) as error:
            return error, None


class RayWorker:
    def __init__(self, setup: Setup, resources: dict[str, Any]) -> None:
        self._setup, self._resources, self._closed = setup, resources, False
        self._actor: Any = None
        self._ready = self._has_warned = False

    def start(self, seconds: float) -> None:
        import ray

        if self._ready:
            return
        if self._actor is None and not self._closed:
            self._actor = ray.remote(_Actor).options(**self._resources).remote(self._setup)
        (reminder := threading.Timer(SLOW_START_SECONDS, self._warn_of_waiting)).start()
        try:
            theirs, target = self.call(request("identity"), seconds), self._setup.target
        finally:
            reminder.cancel()
        if theirs != (ours := (target.name, toolchain(target))):  # its times would be filed under the wrong device
            self.close()
            raise ToolchainError(f"a Ray node has {'; '.join(theirs)}, but this machine has {'; '.join(ours)}")
        self._ready = True

    def _warn_of_waiting(self) -> None:
        if not self._has_warned:
            wanted = "a GPU" if self._setup.target.is_gpu else "a node's CPUs"
            log.warning("a Ray worker is still waiting for %s; `ray status` shows what is free", wanted)
        self._has_warned = True

    def call(self, request: bytes, seconds: float) -> Any:
        import ray

        actor, limit = self._actor, time.monotonic() + seconds + _GRACE_SECONDS
        self._ready, was_ready = False, self._ready
        try:
            reply = actor and actor.call.remote(request, seconds)
            while not reply or not ray.wait([reply], timeout=_POLL_SECONDS)[0]:
                if self._closed or not reply or time.monotonic() > limit:
                    raise TimeoutError("no answer")
            error, result = ray.get(reply)
        except (ray.exceptions.RayError, TimeoutError) as lost:
            self._drop()
            raise Interrupted(f"its Ray worker was lost ({summarize(lost)})") from None
        if error:
            raise error
        self._ready = was_ready
        return result

    def _drop(self) -> None:
        import ray

        actor, self._actor = self._actor, None
        if actor is not None:
            ray.kill(actor)

    def close(self) -> None:
        self._closed = True
        self._drop()


def workers(setup: Setup) -> list[Worker]:
    import ray

    nodes = [node["Resources"] for node in ray.nodes() if node["Alive"]]
    if setup.target.is_gpu:
        shares = [{"num_gpus": 1, "num_cpus": 0} for node in nodes for _ in range(int(node.get("GPU", 0)))]
    else:  # all of a node's cores, so that nothing else of Ray's disturbs the timing
        shares = [{"num_cpus": int(node["CPU"])} for node in nodes if node.get("CPU", 0) >= setup.threads]
    if not shares:
        wanted = "a GPU" if setup.target.is_gpu else f"{setup.threads} CPUs"
        raise InputError(f"no node of the Ray cluster has {wanted}; add one, or leave out --ray")
    return [RayWorker(setup, share) for share in shares]
