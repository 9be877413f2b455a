"""For tests of warm starts, in which resetting Dynamo stands in for a new process."""

import contextlib
from unittest import mock

import pytest
import torch

from torch_tvm_backend import compiler
from torch_tvm_backend.frontend import backend


@pytest.fixture(autouse=True, name="cache")
def empty_cache(monkeypatch, tmp_path):
    monkeypatch.setenv("TORCH_TVM_SAVED_GRAPHS", "1")
    monkeypatch.setenv("TORCH_TVM_CACHE_DIR", str(tmp_path / "cache"))
    with torch.no_grad():
        yield tmp_path / "cache"


def started(function, dynamic=False, **options):
    torch._dynamo.reset()
    return torch.compile(function, backend="tvm", dynamic=dynamic, options={"strict": True, "tune": "off", **options})


@contextlib.contextmanager
def work_done():
    """How often AOTAutograd traces, and how often the compiler runs."""
    with (
        mock.patch.object(backend, "trace", wraps=backend.trace) as trace,
        mock.patch.object(compiler, "_attempt", wraps=compiler._attempt) as attempt,
    ):
        yield lambda: (trace.call_count, attempt.call_count)
