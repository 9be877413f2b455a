import json
import signal
import time
from dataclasses import replace
from unittest import mock

import pytest
import torch
from support import InProcessWorker, assert_as_accurate_as_eager, compile_and_run
from tuning_support import command, product, python, rogue_family

import torch_tvm_backend
from torch_tvm_backend import errors
from torch_tvm_backend.cache import inventory, store
from torch_tvm_backend.cache.records import Trial
from torch_tvm_backend.dispatch import candidates
from torch_tvm_backend.dispatch.race import Race
from torch_tvm_backend.dispatch.search import budget, evolution
from torch_tvm_backend.kernels.searched import schedules
from torch_tvm_backend.toolchain import builds
from torch_tvm_backend.tools.models import InputError


def warm_product(folder, device="cpu", budget=200):
    function, x, w = product()
    options = {"cache_dir": folder, "strict": True}
    return torch_tvm_backend.warmup(function, (x.to(device), w.to(device)), budget=budget, options=options)


def outcomes(folder):
    return {trial.config["how"]: trial for record in inventory.records(folder) for trial in record.trials}


@pytest.mark.slow
def test_a_crash_a_hang_or_a_fault_costs_one_candidate(tmp_path, monkeypatch, device):
    monkeypatch.setattr(budget, "HANG_SECONDS", 5)
    monkeypatch.setenv("KILLED_ONCE", str(tmp_path / "killed"))
    with rogue_family("slow", "crash", "hang", "fault", "wrong", "killed"):
        report = warm_product(tmp_path, device)
        function, x, w = product()
        run = compile_and_run(function, x.to(device), w.to(device), cache_dir=tmp_path, tune="full")
        assert warm_product(tmp_path, device).trials == 0
    trials = outcomes(tmp_path)
    assert "Segmentation" in trials["crash"].error and "hung" in trials["hang"].error
    assert trials["fault"].error and "differ" in trials["wrong"].error
    assert (tmp_path / "killed").exists() and (len(report.failures), report.searched) == (4, 1) and report.speedup > 1
    assert [(choice.reason, choice.winner.config) for choice in run.choices] == [("record", {"how": "killed"})]


def test_a_full_tune_is_isolated_too(tmp_path, monkeypatch):
    monkeypatch.setattr(errors, "_warned", set())
    with rogue_family("slow", "right", "crash"), pytest.warns(errors.FallbackWarning, match="crashed"):
        run = compile_and_run(*product(), cache_dir=tmp_path, tune="full", strict=False)
    assert [(choice.reason, choice.winner.config) for choice in run.choices] == [("race", {"how": "right"})]


def test_a_full_tune_goes_on_to_metaschedule(tmp_path, monkeypatch):
    monkeypatch.setenv("TORCH_TVM_SEARCH_SECONDS", "200")
    real = evolution.propose
    monkeypatch.setattr(evolution, "propose", lambda *args: [] if args[2] else real(*args))  # one generation
    monkeypatch.setattr(budget, "LocalWorker", InProcessWorker)
    function, x, w = product()
    with rogue_family("slow"), mock.patch.dict(candidates.FAMILIES, {schedules.NAME: schedules.FAMILY}):
        run = compile_and_run(function, x, w, cache_dir=tmp_path, tune="full")
    assert run.kernels == {"metaschedule": 1}
    torch.testing.assert_close(run.output, x @ w)


def test_a_worker_that_cannot_start_is_reported(tmp_path, monkeypatch):
    with rogue_family("slow", "right"):
        compile_and_run(*product(), cache_dir=tmp_path, tune="off")
        monkeypatch.setenv("PYTHONHASHSEED", "invalid")
        with pytest.raises(errors.ToolchainError, match="did not start"):
            warm_product(tmp_path)


def test_the_budget_goes_where_the_time_is(tmp_path, monkeypatch):
    monkeypatch.setattr(budget, "LocalWorker", InProcessWorker)
    sizes, real = [], budget.Search._try
    monkeypatch.setattr(budget.Search, "_try", lambda *args: sizes.append(args[2].task.step.depth) or real(*args))
    small, large = torch.randn(8, 8), torch.randn(256, 256)
    with rogue_family("right"):
        torch_tvm_backend.warmup(lambda a, b: (a @ a, b @ b), (small, large), options={"cache_dir": tmp_path})
    assert sizes == [256, 8]


def test_one_unlucky_time_does_not_lose_a_family_the_race(tmp_path, monkeypatch):
    times = {"a": iter([50] * 9), "b": iter([51] * 9), "c": iter([52] * 9), "outsider": iter([100, *[10] * 9])}

    def run(self, step, entered, timed):
        return [Trial(c.family, c.config, next(times[c.config["how"]]) if timed else None) for c in entered[:1]]

    monkeypatch.setattr(budget, "LocalWorker", InProcessWorker)
    monkeypatch.setattr(Race, "run", run)
    with rogue_family("a", "b", "c"):
        lone = replace(candidates.FAMILIES["rogue"], name="lone", configs=lambda step, target: [{"how": "outsider"}])
        candidates.FAMILIES["lone"] = lone
        assert warm_product(tmp_path).after_us == 10


@pytest.mark.slow
def test_ctrl_c_in_an_unguarded_script_loses_one_trial_and_a_rerun_resumes(tmp_path):
    script = tmp_path / "script.py"
    script.write_text(
        "import signal, sys, tools.test_warmup as test_warmup\n"
        "signal.signal(signal.SIGINT, signal.default_int_handler)\n"
        "with test_warmup.rogue_family('slow', 'slower', 'hang'):\n"
        "    test_warmup.warm_product(sys.argv[1])\n"
    )
    process = python(f"import runpy; runpy.run_path({str(script)!r}, run_name='__main__')", tmp_path)
    try:
        while "slower" not in outcomes(tmp_path):
            assert process.poll() is None
            time.sleep(0.1)
        process.send_signal(signal.SIGINT)
        assert process.wait(timeout=20) == -signal.SIGINT
    finally:
        process.kill()
        process.communicate()
    before = outcomes(tmp_path)
    assert before.keys() == {"slow", "slower"}

    # The budget now ends during the hang, for which that candidate is not blamed.
    with rogue_family("slow", "slower", "hang"):
        report = warm_product(tmp_path, budget=8)
    assert outcomes(tmp_path) == before and report.trials == 0 and "run it again" in str(report)
    assert 7 < report.seconds < 12


def test_after_a_warm_up_nothing_is_timed_or_built(tmp_path, monkeypatch, device):
    monkeypatch.delitem(candidates.FAMILIES, "metaschedule")
    model = torch.nn.Sequential(torch.nn.Conv2d(8, 8, 3, groups=8), torch.nn.ReLU()).to(device).eval()
    inputs = [torch.randn(batch, 8, 9, 9, device=device) for batch in (1, 2)]
    report = torch_tvm_backend.warmup(model, inputs, options={"cache_dir": tmp_path})
    assert report.ops == report.searched and not report.failures and 0 < report.after_us <= report.before_us
    store.record_store.cache_clear()
    builds.kernel_store.cache_clear()
    for owner, name in ((Race, "run"), (builds.BuildJob, "module"), (builds, "start_pool")):
        monkeypatch.setattr(owner, name, None)
    for x in inputs:
        run = compile_and_run(model, x, cache_dir=tmp_path)
        assert {choice.reason for choice in run.choices} == {"record"}
        assert_as_accurate_as_eager(run.output, model, x)


def test_the_command_tunes_imported_workloads(tmp_path, capsys, monkeypatch):
    monkeypatch.setenv("TORCH_TVM_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(budget, "LocalWorker", InProcessWorker)
    monkeypatch.delitem(candidates.FAMILIES, "metaschedule")
    assert "cache import LOG" in command(capsys, "warmup", "--imported")[2]
    tensors = [["TENSOR", shape, "float32"] for shape in ([4, 32], [16, 32])]
    entry = {"input": ["llvm", "dense", tensors, {}], "config": {"entity": []}, "result": [[1e-4], 0]}
    (tmp_path / "old.log").write_text(json.dumps(entry))
    command(capsys, "cache", "import", tmp_path / "old.log")
    status, out, _ = command(capsys, "warmup", "--imported", "--device", "cpu")
    assert status == 0 and "1 of 1 fused ops searched" in out
    assert [(r.summary, r.effort) for r in inventory.records(tmp_path)] == [
        ("matmul float32 1x4x32 * 1x32x16 [add]", "full")
    ]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "no MODEL"),
        (["stem7x7", "--budget", "soon"], "not a length of time"),
        (["stem7x7", "--options", "frieze=true"], "unknown option"),
        (["stem7x7", "--shape", "1x5x32x32"], "fails on these inputs"),
    ],
)
def test_bad_input_gets_one_line(capsys, arguments, message):
    status, _, err = command(capsys, "warmup", *arguments)
    assert status == 2 and message in err and err.count("\n") == 1


def test_the_function_needs_inputs():
    with pytest.raises(InputError, match="its inputs"):
        torch_tvm_backend.warmup(torch.nn.ReLU())
