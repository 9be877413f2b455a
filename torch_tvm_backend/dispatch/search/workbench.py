"""The process in which a search builds, checks and times candidates. `isolation` is its client.

Requests and replies are pickles on the socket whose descriptor is the first argument.
"""

from __future__ import annotations

import contextlib
import ctypes
import os
import pickle
import resource
import signal
import sys
from dataclasses import dataclass
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import torch

from ...cache.records import Trial
from ...ir.steps import Loop, Step
from ...ir.target import Target
from ...kernels.family import Config
from ...ops.contraction import Contraction, Conv
from ...toolchain.builds import kernel_store
from ...toolchain.machine import target_for, toolchain
from ..race import Candidate, Race

_PR_SET_PDEATHSIG = 1


@dataclass(frozen=True)
class Setup:
    device: torch.device
    target: Target
    cache_dir: Path
    threads: int
    cudnn_benchmark: bool


class Workbench:
    def __init__(self, setup: Setup) -> None:
        self._setup, self._kernels = setup, kernel_store(setup.cache_dir, setup.target)
        self._race = Race(self._kernels, setup.device)

    def identity(self) -> tuple[str, str]:
        target = target_for(self._setup.device)
        return target.name, toolchain(target)

    def build(self, steps: list[Step], wait: bool) -> None:
        self._kernels.request(steps, more_to_come=True)
        if wait:
            self._kernels.wait(steps)

    def trial(self, step: Step, candidate: Candidate) -> Trial:
        if isinstance(step, Conv) and step.offsets:
            import torchvision  # noqa: F401  # it registers the reference op
        with torch.no_grad():
            return self._race.run(step, [candidate], timed=True)[0]

    def propose(self, step: Contraction | Loop, *arguments: Any) -> list[Config]:
        from .evolution import propose

        return propose(step, self._setup.target, *arguments)


def _is_healthy(device: torch.device) -> bool:
    try:
        if device.type == "cuda":
            torch.cuda.synchronize(device)
    except RuntimeError:
        return False
    return True


def _serve(client: Connection) -> None:
    setup: Setup = pickle.loads(client.recv_bytes())
    torch.set_num_threads(setup.threads)
    torch.backends.cudnn.benchmark = setup.cudnn_benchmark
    if setup.device.type == "cuda":
        torch.cuda.set_device(setup.device)
    bench = Workbench(setup)
    while True:
        request = client.recv_bytes()
        reply: tuple[str, Any]
        try:
            method, arguments = pickle.loads(request)
            if method == "trial" and isinstance(step := arguments[0], Contraction):
                torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = step.tf32
            reply = "done", getattr(bench, method)(*arguments)
        except torch.OutOfMemoryError:
            reply = "interrupted", "the device ran out of memory"
        except Exception as error:
            reply = "failed" if _is_healthy(setup.device) else "broken", f"{type(error).__name__}: {error}"[:300]
        client.send(reply)


def main() -> None:
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    with contextlib.suppress(AttributeError):  # Linux only; a hung kernel must not outlive the client
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, int(signal.SIGKILL))
    with contextlib.suppress(EOFError, ConnectionError):
        _serve(Connection(int(sys.argv[1])))
    os._exit(0)
