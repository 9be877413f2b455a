"""A shape that turns hot compiles while requests go on."""

import os
import threading

import pytest
import torch
from policy_report import PolicyReport
from torch.testing import assert_close

from torch_tvm_backend import compiler, symbolic
from torch_tvm_backend.dispatch.background import Background
from torch_tvm_backend.errors import CompileError
from torch_tvm_backend.frontend import specialize
from torch_tvm_backend.toolchain.build_pool import BuildPool
from torch_tvm_backend.toolchain.machine import target_for


def function(x, weight):
    return (x @ weight).relu() + 1


@pytest.fixture
def args(device):
    with torch.no_grad():
        yield torch.randn(6, 8, device=device), torch.randn(8, 4, device=device)


def nearly_hot(args, **options):
    run = torch.compile(function, backend="tvm", dynamic=True, options={"strict": True, "tune": "off", **options})
    for x in (args[0][:3].clone(), *[args[0]] * (specialize._HOT_CALLS - 1)):
        run(x, args[1])
    return run


def test_requests_go_on_until_the_program_is_ready(args, in_background, monkeypatch):
    run, go, real = nearly_hot(args), threading.Event(), compiler._attempt
    monkeypatch.setattr(compiler, "_attempt", lambda *given: go.wait(60) and real(*given))
    with compiler.observe() as seen:
        for _ in range(3):
            assert_close(run(*args), function(*args))
        assert not seen
        go.set()
        for _ in range(20):
            assert_close(run(*args), function(*args))
        in_background.wait()
    with symbolic.observe() as launches:
        for _ in range(3):
            assert_close(run(*args), function(*args))
    assert len(seen) == 1 and not launches


def test_an_option_compiles_inside_the_request(args, in_background):
    run = nearly_hot(args, background=False)
    with compiler.observe() as seen:
        assert_close(run(*args), function(*args))
        assert seen and not in_background.jobs


def test_a_failure_reaches_the_next_request_under_strict(args, in_background, monkeypatch):
    run = nearly_hot(args)
    monkeypatch.setattr(compiler, "_attempt", lambda *_: 1 / 0)
    run(*args)
    in_background.wait()
    with pytest.raises(CompileError, match="ZeroDivisionError"):
        run(*args)


def test_a_time_that_a_request_overlapped_is_taken_again():
    background, times = Background(), [9.0, 7.0, 2.0, 1.0]

    def measure():
        if len(times) > 2:
            background.serve(len, [])
        return times.pop(0)

    assert background.undisturbed(measure, 8) == 2.0 and times == [1.0]


def test_hot_shapes_share_their_prepared_weights(monkeypatch):
    monkeypatch.setattr(specialize, "_HOT_CALLS", 1)
    model = torch.nn.Linear(64, 64)
    run = torch.compile(
        lambda x: x @ (model.weight * 2), backend="tvm", dynamic=True, options={"freeze": True, "tune": "off"}
    )

    def prepared():
        for x in (torch.randn(rows, 64) for rows in (20, 20, 24, 24)):
            assert_close(run(x), x @ (model.weight * 2), rtol=1e-4, atol=1e-4)
        return [id(each) for c in seen for binding in c.program._bindings.values() for each in binding.prepared]

    with compiler.observe() as seen, torch.no_grad():
        for _ in range(2):
            copies = prepared()
            assert len(seen) == 2 and len(copies) == 2 * len(set(copies)) > 0
            model.weight.data.neg_()
    offers = [choice.task.configs.get("library", []) for each in seen for choice in each.choices if choice.task]
    assert {config["kind"] for configs in offers for config in configs} == {"plain"}, "MKL's packing is for one shape"


def test_only_builds_in_the_background_wait_for_idle_cores(in_background, tmp_path):
    pool, job = BuildPool(target_for(torch.device("cpu"))), PolicyReport()
    in_background.submit(lambda: pool.submit(job, tmp_path / "behind").result())
    in_background.wait()
    assert pool.submit(job, tmp_path / "front").result() == ""
    assert [int((tmp_path / name).read_text()) for name in ("behind", "front")] == [os.SCHED_IDLE, os.SCHED_OTHER]
