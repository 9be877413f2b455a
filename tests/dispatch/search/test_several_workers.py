"""How a search shares its ops between workers, some of which come and go."""

import contextlib
import threading

import pytest
import torch
from support import InProcessWorker
from tuning_support import rogue_family

import torch_tvm_backend
from torch_tvm_backend.cache import inventory
from torch_tvm_backend.dispatch.search import cluster, retrying
from torch_tvm_backend.dispatch.search.isolation import Interrupted


class Deserter(InProcessWorker):
    """It is lost after some calls, and its device never comes back."""

    def __init__(self, setup, calls):
        super().__init__(setup)
        self._calls, self._closed, self.gone = calls, threading.Event(), threading.Event()

    def start(self, seconds):
        if self._calls <= 0:
            self.gone.set()
            self._closed.wait(seconds)
            raise Interrupted("its device is taken")

    def call(self, request, seconds):
        self._calls -= 1
        if self._calls <= 0:
            raise Interrupted("its node is gone")
        return super().call(request, seconds)

    def close(self):
        self._closed.set()


@pytest.mark.parametrize("calls", [0, 1, 4], ids=["never starts", "lost at once", "lost after a trial"])
def test_an_absent_worker_holds_up_neither_an_op_nor_the_end(tmp_path, monkeypatch, calls):
    def workers(setup):
        deserter, steady = Deserter(setup, calls), InProcessWorker(setup)
        steady.start = deserter.gone.wait  # so that the deserter has first choice of the ops
        return [deserter, steady]

    monkeypatch.setattr(retrying, "_RESTART_SECONDS", 0.2)
    monkeypatch.setattr(cluster, "connected", contextlib.nullcontext)
    monkeypatch.setattr(cluster, "workers", workers)
    inputs, options = (torch.randn(8, 8), torch.randn(64, 64)), {"cache_dir": tmp_path, "strict": True}
    with rogue_family("right", "slow"):
        report = torch_tvm_backend.warmup(lambda a, b: (a @ a, b @ b), inputs, budget=60, options=options, ray="fake")
    assert (report.searched, report.ops, report.failures) == (2, 2, ()) and report.seconds < 50
    assert [sum(bool(trial.us) for trial in record.trials) for record in inventory.records(tmp_path)] == [2, 2]
