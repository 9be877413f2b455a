"""A new range of sizes is compiled while requests go on."""

import contextlib
import gc
import os
import statistics
import threading
import time
import weakref
from unittest import mock

import pytest
import torch
from policy_report import DeviceReport, PolicyReport
from torch.testing import assert_close

from torch_tvm_backend import compiler
from torch_tvm_backend.dispatch.background import Background
from torch_tvm_backend.errors import CompileError
from torch_tvm_backend.frontend import specialize
from torch_tvm_backend.runtime.program import Program
from torch_tvm_backend.toolchain.build_pool import BuildPool


def function(x, weight):
    return (x @ weight).relu() + 1


@pytest.fixture
def args(device):
    with torch.no_grad():
        yield torch.randn(12, 8, device=device), torch.randn(8, 4, device=device)


def in_another_range(args, function=function, **options):
    run = torch.compile(function, backend="tvm", dynamic=True, options={"strict": True, "tune": "off", **options})
    run(args[0][:3].clone(), args[1])
    return run


def calls_of_programs():
    return mock.patch.object(Program, "__call__", autospec=True, side_effect=Program.__call__)


def test_requests_go_on_until_the_program_is_ready(args, in_background, monkeypatch):
    run, go, real = in_another_range(args), threading.Event(), compiler._attempt
    monkeypatch.setattr(compiler, "_attempt", lambda *given: go.wait(60) and real(*given))
    with compiler.observe() as seen:
        for _ in range(3):
            assert_close(run(*args), function(*args))
        assert not seen
        go.set()
        for _ in range(20):
            assert_close(run(*args), function(*args))
        in_background.wait()
    with calls_of_programs() as calls:
        for _ in range(3):
            assert_close(run(*args), function(*args))
    assert len(seen) == 1 and calls.call_count == 3


@contextlib.contextmanager
def held_back(background):
    """Jobs wait meanwhile."""
    go = threading.Event()
    background.submit(lambda: go.wait(60))
    try:
        yield
    finally:
        go.set()
        background.wait()


@pytest.fixture
def saving(monkeypatch, tmp_path):
    monkeypatch.setenv("TORCH_TVM_SAVED_GRAPHS", "1")
    monkeypatch.setenv("TORCH_TVM_CACHE_DIR", str(tmp_path))


def assert_right_now_and_after_a_restart(run, function, args, background):
    for each in (run, None):
        if each is None:
            torch._dynamo.reset()
            each = in_another_range(args, function)
        for _ in range(2):
            assert_close(each(*args), function(*args))
            background.wait()
        with calls_of_programs() as calls:
            assert_close(each(*args), function(*args))
        assert calls.call_count == 1


@pytest.mark.parametrize(
    "change",
    [lambda x: setattr(x, "data", x.data.half()), lambda x: x.resize_(2, 8), lambda x: x.untyped_storage().resize_(0)],
    ids=["converted", "resized", "offloaded"],
)
def test_the_callers_tensors_may_change_before_the_job_runs(args, in_background, saving, change):
    run, given = in_another_range(args), [each.clone() for each in args]
    with held_back(in_background):
        run(*given)
        for tensor in given:
            change(tensor)
    assert_right_now_and_after_a_restart(run, function, args, in_background)


def test_a_job_keeps_no_tensor_of_the_callers(args, in_background):
    args = args[0], torch.nn.Parameter(args[1])
    run, given = in_another_range(args, freeze=True), [args[0].clone(), torch.nn.Parameter(args[1].clone())]
    storages = [weakref.ref(each.untyped_storage()) for each in given]
    with held_back(in_background):
        run(*given)
        del given
        assert len(in_background.jobs) == 2 and [each() for each in storages] == [None, None]
    assert_close(run(*args), function(*args))


def test_a_switch_that_is_set_and_set_back_during_a_job(args, in_background, saving, monkeypatch):
    def divide(x, weight):
        return x.long() / 3 + weight.sum()

    def with_another_default(*given):
        torch.set_default_dtype(torch.float16)
        time.sleep(0.01)
        try:
            return real(*given)
        finally:
            torch.set_default_dtype(torch.float32)

    run, real = in_another_range(args, divide), specialize.copy_of
    with monkeypatch.context() as patch:
        patch.setattr(specialize, "copy_of", with_another_default)
        run(*args)
        in_background.wait()
    assert_right_now_and_after_a_restart(run, divide, args, in_background)


def test_the_programs_own_settings_of_the_collector_outlast_a_job(in_background):
    def during_a_job(action):
        in_background.submit(action)
        in_background.wait()

    thresholds, meanwhile = gc.get_threshold(), []
    gc.unfreeze()
    try:
        during_a_job(lambda: [[] for _ in range(200_000)])
        assert gc.get_count()[2] < thresholds[2] and gc.get_freeze_count() < 1000, "a full collection is overdue"
        during_a_job(lambda: meanwhile.append(gc.get_threshold()) or gc.freeze())
        assert gc.get_freeze_count() > 10_000 and gc.get_threshold() == thresholds != meanwhile[0]
        during_a_job(lambda: gc.set_threshold(900, 11, 12))
        assert gc.get_threshold() == (900, 11, 12)
    finally:
        gc.set_threshold(*thresholds)
        gc.freeze()


def test_an_option_compiles_inside_the_request(args, in_background):
    run = in_another_range(args, background=False)
    with compiler.observe() as seen:
        assert_close(run(*args), function(*args))
        assert seen and not in_background.jobs


def test_a_failure_reaches_the_next_request_under_strict(args, in_background, monkeypatch):
    run = in_another_range(args)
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


def share_of_a_job(background, meanwhile):
    """Of one second, that it spent working."""

    def work():
        while time.perf_counter() < end:
            in_a_python_function()
        worked.append(time.thread_time())

    def in_a_python_function():
        pass

    worked, end = [], time.perf_counter() + 1
    background.submit(work)
    while background.jobs:
        meanwhile()
    return worked[0]


def test_a_job_takes_little_time_from_requests(in_background):
    assert 0 < share_of_a_job(in_background, lambda: (in_background.serve(len, []), time.sleep(0.01))) < 0.25


def test_a_job_takes_little_time_from_the_programs_eager_code(in_background):
    assert 0 < share_of_a_job(in_background, torch.ones(4).relu_) < 0.25


def test_a_job_does_not_rest_while_the_program_is_idle():
    background = Background()
    with mock.patch("time.sleep") as sleep:
        share_of_a_job(background, background.wait)
    assert statistics.median(call.args[0] for call in sleep.call_args_list) < 1e-5


@pytest.mark.parametrize("returns_a_view", [False, True], ids=["direct", "in AOTAutograd's wrapper"])
@torch.no_grad()
def test_a_range_without_a_plan_runs_the_programs_own_ops(in_background, returns_a_view):
    """On a GPU, the first plan of such a graph would serve any size."""

    def resize(x, state):
        state.add_(1)
        return torch.nn.functional.interpolate(x[None], scale_factor=2, mode="linear"), x[0] if returns_a_view else None

    def ops_of(run, state):
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
            results = run(x, state)
        return [event.name for event in profile.events() if event.name.startswith("aten::")], (results, state)

    x, state = torch.randn(2400, 8), torch.randn(8, 4)
    run = in_another_range((x, state.clone()), resize)
    with held_back(in_background):
        run(x, state.clone())
        (ours, got), (eagers, want) = ops_of(run, state.clone()), ops_of(resize, state.clone())
    assert ours == eagers
    assert_close(got, want)


def test_ranges_share_their_prepared_weights():
    model = torch.nn.Linear(64, 64)
    run = torch.compile(
        lambda x: x @ (model.weight * 2), backend="tvm", dynamic=True, options={"freeze": True, "tune": "off"}
    )

    def prepared():
        for x in (torch.randn(rows, 64) for rows in (20, 24, 40, 44)):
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
    pool, job = BuildPool("cpu"), PolicyReport()
    in_background.submit(lambda: pool.submit(job, tmp_path / "behind").result())
    in_background.wait()
    assert pool.submit(job, tmp_path / "front").result() == ""
    assert [int((tmp_path / name).read_text()) for name in ("behind", "front")] == [os.SCHED_IDLE, os.SCHED_OTHER]


@pytest.mark.gpu
def test_a_build_does_not_start_the_driver(tmp_path):
    assert BuildPool("cuda").submit(DeviceReport(), tmp_path / "status").result() == ""
    assert int((tmp_path / "status").read_text()) == 100  # cudaErrorNoDevice


@pytest.mark.gpu
@pytest.mark.parametrize("device", ["cuda"])
def test_requests_may_synchronize_the_device_during_a_race(args, in_background, tmp_path):
    run = in_another_range(args, tune="quick", cache_dir=tmp_path)
    with compiler.observe() as seen:
        assert_close(run(*args), function(*args))
        while in_background.jobs:
            torch.cuda.synchronize()
            time.sleep(1e-4)
    assert "race" in {choice.reason for choice in seen[0].choices}


def test_the_thread_does_not_rest_during_a_measurement():
    background, rests = Background(), []

    def measure():
        before, end = sleep.call_count, time.perf_counter() + 0.02
        while time.perf_counter() < end:
            threading.current_thread()  # each Python function is a chance to give way
        rests.append(sleep.call_count - before)
        return 0.0

    with mock.patch("time.sleep") as sleep:
        background.submit(lambda: (background.undisturbed(measure, 1), measure()))
        background.wait()
    assert rests[0] == 0 < rests[1]
