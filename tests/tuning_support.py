"""What the tests of tuning share. Worker processes import it too."""

import contextlib
import os
import signal
import subprocess
import sys
import time
from pathlib import Path
from unittest import mock

import torch

from torch_tvm_backend.cache.records import Record, Trial
from torch_tvm_backend.dispatch import candidates
from torch_tvm_backend.ir.steps import Call
from torch_tvm_backend.kernels.family import Family
from torch_tvm_backend.ops.contraction import Matmul
from torch_tvm_backend.tools.cli import main

ROOT = Path(__file__).parents[1]


def python(source, *arguments, **how):
    path = os.pathsep.join(map(str, [ROOT, ROOT / "tests"]))
    command = [sys.executable, "-c", source, *map(str, arguments)]
    return subprocess.Popen(command, env={**os.environ, "PYTHONPATH": path}, stdout=subprocess.PIPE, text=True, **how)


def command(capsys, *arguments):
    try:
        main([str(argument) for argument in arguments])
    except SystemExit as end:
        return (end.code, *capsys.readouterr())


def record(op="a", effort="quick", trials=None, **fields):
    trials = trials or (Trial("library", {"kind": "plain"}, 5.0),)
    where = {"summary": f"op {op}", "device": "card", "arch": "sm_90", "toolchain": "tools"}
    return Record(op=op, effort=effort, trials=tuple(trials), **{**where, **fields})


def product():
    """A function with one fused op and several candidates for it, and its arguments."""
    generator = torch.Generator().manual_seed(0)
    return (lambda x, w: x @ w), torch.randn(8, 48, generator=generator), torch.randn(48, 40, generator=generator)


def _misbehave(how, x, weight):
    if how == "crash":
        os.kill(os.getpid(), signal.SIGSEGV)
    if how == "killed" and not (mark := Path(os.environ["KILLED_ONCE"])).exists():
        mark.touch()
        os.kill(os.getppid() if "RAY_JOB_ID" in os.environ else os.getpid(), signal.SIGKILL)  # on Ray, the actor
        time.sleep(60)
    if how == "fault":
        x.flatten()[torch.tensor([2**30], device=x.device)].sum().item()
    time.sleep({"hang": 3600, "slow": 0.03, "slower": 0.06}.get(how, 0))
    return torch.bmm(x, weight) + (how == "wrong")


def _expand(step, config, target):
    return [Call("rogue", _misbehave, (config["how"], step.x, step.weight), (step.epilogue.out,), capturable=False)]


@contextlib.contextmanager
def rogue_family(*behaviours, quick=9):
    """Plain matmuls have no candidates but these."""

    def configs(step, target):
        return [{"how": how} for how in behaviours] if isinstance(step, Matmul) else []

    with mock.patch.dict(candidates.FAMILIES, {"rogue": Family("rogue", configs, _expand, quick)}, clear=True):
        yield
