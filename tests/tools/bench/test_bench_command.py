import json
import subprocess
import sys
from pathlib import Path

import pytest

from torch_tvm_backend.tools.bench.worker import StepFailed, Worker
from torch_tvm_backend.tools.cli import main

ROOT = Path(__file__).parents[3]
TINY = f"{Path(__file__).with_name('bench_subjects.py')}:tiny"
QUICK = ["--device", "cpu", "--rounds", "4", "--calls", "2"]


def torch_tvm(*arguments, python_flags=()):
    command = [sys.executable, *python_flags, "-m", "torch_tvm_backend", *map(str, arguments)]
    return subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=False)


def contenders(*names):
    return [word for name in names for word in ("-c", name)]


def test_a_race_survives_wrong_and_crashing_contenders(tmp_path):
    reports = [word for suffix in ("json", "md", "html") for word in ("-o", tmp_path / f"report.{suffix}")]
    entrants = contenders("eager", "dies", "sleepy:ms=5", "stale", "raises")
    run = torch_tvm("bench", TINY, *QUICK, *entrants, *reports, "--profile")

    assert (run.returncode, run.stderr) == (0, "")
    report = json.loads((tmp_path / "report.json").read_text())
    assert report["format_version"] == 1
    assert {"device", "torch", "apache-tvm"} <= report["environment"].keys()
    (model,) = report["models"]
    eager, dies, sleepy, stale, raises = model["contenders"]
    assert (model["best_peer"], model["reference"], model["shapes"]) == ("eager", "float64", [[2, 8]])
    assert [entry["status"] for entry in model["contenders"]] == ["ok", "crashed", "ok", "wrong", "crashed"]
    assert [entry["speedup"] for entry in (dies, stale, raises)] == [None] * 3
    assert "died" in dies["notes"][0]
    assert raises["notes"] == ["NotImplementedError: no such op"]
    assert len(sleepy["round_ms"]) == 4
    assert sleepy["median_ms"] >= sleepy["host_ms"] >= 5
    assert sleepy["speedup"] < 1
    assert eager["within_bound"] and 0 < eager["error"] < 1e-6
    assert "aten::tanh" in eager["kernel_us"]
    for text in (run.stdout, (tmp_path / "report.md").read_text(), (tmp_path / "report.html").read_text()):
        assert all(word in text for word in ("sleepy:ms=5", "best peer", "wrong", "crashed"))


def test_concurrent_batch_sweep_against_a_baseline(tmp_path):
    baseline, report = tmp_path / "old.json", tmp_path / "new.json"
    fast = {"name": "sleepy:ms=5", "backend": "sleepy", "round_ms": [0.1] * 4}
    models = [{"name": f"{TINY} batch 3", "spec": TINY, "contenders": [fast]}]
    baseline.write_text(json.dumps({"format_version": 1, "method": {}, "environment": {}, "models": models}))

    sweep = ["--batch", "1,3", "--jobs", "2", "-c", "sleepy:ms=5"]
    run = torch_tvm("bench", TINY, *QUICK, *sweep, "--baseline", baseline, "-o", report)

    assert run.returncode == 1
    assert run.stderr.count("regression in") == 1
    assert "concurrently" in run.stdout and "Geometric mean" in run.stdout
    assert [model["shapes"] for model in json.loads(report.read_text())["models"]] == [[[1, 8]], [[3, 8]]]


@pytest.mark.slow
def test_cold_start_uses_one_empty_cache_for_two_new_processes(tmp_path):
    log = tmp_path / "caches.txt"
    (tmp_path / "net.py").write_text(
        "import os, torch\n"
        "def build():\n"
        f"    with open({str(log)!r}, 'a') as log:\n"
        "        print(os.getpid(), os.environ.get('TORCH_TVM_CACHE_DIR'), file=log)\n"
        "    return torch.nn.ReLU(), torch.randn(4)\n"
    )
    run = torch_tvm("bench", f"{tmp_path}/net.py:build", *QUICK, "-c", "eager", "--cold-start")

    assert run.returncode == 0 and "cold / warm" in run.stdout
    processes, (usual, cold, warm) = zip(*(line.split(" ", 1) for line in log.read_text().splitlines()), strict=True)
    assert len(set(processes)) == 3
    assert usual != cold == warm


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [(["-c", "inductr"], "did you mean inductor?"), (["--shape", "2x9"], "check --shape")],
)
def test_a_mistake_that_only_the_worker_can_see_is_one_line(tmp_path, arguments, expected):
    run = torch_tvm("bench", TINY, *QUICK, *arguments, "-o", tmp_path / "report.json")
    assert (run.returncode, run.stdout, len(run.stderr.splitlines())) == (2, "", 1)
    assert expected in run.stderr
    assert not (tmp_path / "report.json").exists()


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        (["stem7x8"], "did you mean stem7x7?"),
        (["missing.py:build"], "there is no file"),
        (["net.py"], "net.py:FUNCTION"),
        (["--shape", "1x0"], "1x3x224x224"),
        (["--batch", "one"], "1,8,64"),
        (["--dtype", "fp17"], "fp16"),
        (["--device", "tpu"], "cuda"),
        (["-c", "tvm:freeze"], "NAME=VALUE"),
        (["-c", "tvm:freez=true"], "freeze"),
        (["--options", "tune=fast"], "'quick'"),
        (["-c", "eager:fast=true"], "no options"),
        (["--rounds", "3"], "at least 4"),
        (["-o", "report.txt"], ".json"),
        (["-o", "missing/report.json"], "no folder"),
        (["--baseline", "missing.json"], "cannot read"),
    ],
)
def test_a_typo_is_one_line_with_the_fix(capsys, arguments, expected):
    with pytest.raises(SystemExit) as stopped:
        main(["bench", *arguments])
    (line,) = capsys.readouterr().err.splitlines()
    assert stopped.value.code == 2
    assert expected in line


@pytest.mark.parametrize("command", [[], ["bench"], ["explain"], ["doctor"]])
def test_help_has_an_example_and_does_not_import_torch(command):
    run = torch_tvm(*command, "--help", python_flags=["-X", "importtime"])
    imported = {line.rpartition("|")[2].strip() for line in run.stderr.splitlines()}
    assert f"torch-tvm {command[0] if command else 'bench'}" in run.stdout.partition("Example")[2]
    assert "typer" in imported and not {"torch", "tvm"} & imported


def test_a_step_that_takes_too_long_costs_its_worker():
    worker = Worker(timeout_s=0.01)
    with pytest.raises(StepFailed, match="--timeout") as failure:
        worker.run("start_profiler")
    worker.close()
    assert failure.value.worker_lost
