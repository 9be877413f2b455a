"""Searched schedules: that they are right, that records replay them, and that a record cannot carry code."""

import contextlib
import json
import math
import sys
from dataclasses import replace

import numpy as np
import pytest
import torch
from support import compile_and_run, in_float64, slow
from torch import nn

from torch_tvm_backend.cache import store
from torch_tvm_backend.cache.records import Trial
from torch_tvm_backend.dispatch.search import budget, evolution
from torch_tvm_backend.errors import ToolchainError
from torch_tvm_backend.ir.steps import Launch
from torch_tvm_backend.ir.target import Target
from torch_tvm_backend.kernels.codegen import nvrtc, scheduled
from torch_tvm_backend.kernels.searched import schedules
from torch_tvm_backend.ops.contraction import Contraction
from torch_tvm_backend.toolchain import builds


def task_of(model, x, folder):
    run = compile_and_run(model, x, cache_dir=folder, tune="off")
    return max(run.choices, key=lambda choice: isinstance(choice.step, Contraction)).task


def buildable_proposal(step, target, folder):
    """TVM cannot build every schedule that it proposes. A search drops those, and so do these tests."""
    for _ in range(32):
        config = evolution.propose(step, target, [], 1)[0]
        launches = [part for part in schedules.expand(step, config, target) if isinstance(part, Launch)]
        with contextlib.suppress(ToolchainError):
            (module,) = (builds.KernelStore(folder, target).job(launch).module() for launch in launches)
            if target.is_gpu:
                cubin = nvrtc.compile_cubin(scheduled.cuda_source(module.imports[0].inspect_source()), target.arch)
                assert cubin.startswith(b"\x7fELF")
            return config, module
    pytest.fail("none of 32 proposed schedules could be built")


def rerun_with(config, task, model, x, folder):
    """As if an imported record said that this schedule is the fastest."""
    record = task.record([Trial(schedules.NAME, json.loads(json.dumps(config)), 0.01)], "full")
    store.record_store(folder).write(replace(record, checked=False))
    torch._dynamo.reset()
    return compile_and_run(model, x, cache_dir=folder)


class Residual(nn.Sequential):
    def forward(self, x):
        return (super().forward(x) + x).relu()


LAYERS = {
    "conv, norm, residual": (lambda: Residual(nn.Conv2d(16, 16, 3, padding=1), nn.BatchNorm2d(16)), (1, 16, 8, 8)),
    "grouped": (lambda: nn.Sequential(nn.Conv2d(6, 12, (3, 2), 2, (2, 0), 2, groups=3), nn.ReLU6()), (2, 6, 9, 8)),
    "epilogue of its own": (lambda: nn.Sequential(nn.Linear(32, 16), nn.GELU()), (16, 32)),
    "transposed": (lambda: nn.ConvTranspose2d(6, 4, (3, 4), (2, 3), (1, 0), (1, 2), groups=2), (2, 6, 5, 4)),
    "transposed, cropped": (lambda: nn.ConvTranspose2d(5, 4, 2, 2, 3, dilation=(1, 2)), (1, 5, 7, 6)),
    "chain": (lambda: nn.Sequential(nn.BatchNorm1d(6), nn.SiLU(), nn.ReLU6()), (4, 6, 16)),
    "layer norm": (lambda: nn.LayerNorm(48), (8, 48)),
    "padded pooling": (lambda: nn.AvgPool2d(3, 2, 1), (2, 4, 9, 8)),
    "one mean": (lambda: nn.AdaptiveAvgPool2d(1), (1, 1, 8, 12)),
}


@pytest.mark.parametrize("name", LAYERS)
def test_a_record_replays_a_schedule_without_search(tmp_path, monkeypatch, name, device):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    model, x = LAYERS[name][0]().to(device).eval(), torch.randn(LAYERS[name][1], device=device)
    task = task_of(model, x, tmp_path)
    config, _ = buildable_proposal(task.step, task.target, tmp_path)
    monkeypatch.setattr(evolution, "propose", None)
    x.view(-1)[0] = math.nan
    run = rerun_with(config, task, model, x, tmp_path)
    assert run.kernels[schedules.NAME] == 1
    torch.testing.assert_close(run.output, model(x), equal_nan=True)


SIMPLIFIER_TRAPS = {
    "softmax": lambda x: x.softmax(0),
    "least": lambda x: x.amin(1),
    "pooling": lambda x: nn.functional.max_pool2d(x[None], 3, 2, 1),
    "maximum": lambda x: torch.maximum(x, x.T).square(),
    "times zero": lambda x: x * 0 + 1 / (0 - x),
    "cancelling": lambda x: (x + x.T) - x.T,
    "equal products": lambda x: (x * x.T - x.T * x) * 1e9 + (x * x.T + x.T * -x) * 1e9,
    "rounding": lambda x: (x.float() * 9 + 12582912.0) - 12582912.0,
    "comparisons": lambda x: ~(x < x.T) & (x != x) | (x >= 1),
}


@pytest.mark.parametrize("name", SIMPLIFIER_TRAPS)
def test_nan_infinities_and_rounding_survive_a_schedule(tmp_path, name, device):
    function, x = SIMPLIFIER_TRAPS[name], torch.randn(16, 16, device=device)
    x[0, 1], x[2, 3], x[4, 5], x[6, 7], x[8, 9] = math.nan, -math.nan, math.inf, -math.inf, 0
    task = task_of(function, x, tmp_path)
    run = rerun_with(buildable_proposal(task.step, task.target, tmp_path)[0], task, function, x, tmp_path)
    assert run.kernels == {schedules.NAME: 1}
    torch.testing.assert_close(run.output, function(x), equal_nan=True)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_16_bit_schedules_round_once(tmp_path, dtype, device):
    model = nn.Sequential(nn.Conv2d(8, 8, 5, padding=2, groups=8), nn.ReLU()).to(device, dtype)
    x = torch.randn(1, 8, 9, 9, device=device, dtype=dtype)
    task = task_of(model, x, tmp_path)
    run = rerun_with(buildable_proposal(task.step, task.target, tmp_path)[0], task, model, x, tmp_path)
    assert run.kernels[schedules.NAME] == 1
    exact = in_float64(model, x)
    torch.testing.assert_close(run.output.double(), exact, rtol=torch.finfo(dtype).eps / 2, atol=1e-6)


def squared_again_and_again(x):
    for _ in range(16):
        x = x * x - 0.5
    return x


@pytest.mark.parametrize("function", [squared_again_and_again, lambda x: x.long() + 1])
def test_huge_expressions_and_integer_arithmetic_are_not_searched(tmp_path, function):
    assert not task_of(function, torch.randn(8, 8), tmp_path).is_searchable


def test_a_trace_cannot_carry_code_and_one_that_does_not_fit_is_dropped(tmp_path):
    model, x = nn.Linear(32, 16), torch.randn(16, 32)
    task = task_of(model, x, tmp_path)
    block = ["GetSBlock", [], ["sums", "main"], ["b0"]]
    call = json.dumps({"nodes": [{"type": "ir.Call", "data": {}}]})
    assert schedules.is_valid({"trace": [[block], []]})
    for instruction in (
        ["Annotate", ["b0", '"x"'], ["pragma_import_llvm"], []],
        ["TransformBlockLayout", ["b0"], [call], []],
        ["CacheRead", ["b0", []], [0, "shared; abort()"], ["b1"]],
        ["UnsafeSetDType", ["b0"], [0, "int8"], []],
        7,
    ):
        assert not schedules.is_valid({"trace": [[block, instruction], []]})
    run = rerun_with({"trace": [[["GetSBlock", [], ["missing", "main"], ["b0"]]], []]}, task, model, x, tmp_path)
    assert not run.kernels[schedules.NAME] and [choice.reason for choice in run.choices] == ["race"]


def test_old_tile_sizes_come_first_and_a_search_measures_them(tmp_path):
    (tmp_path / "workloads").mkdir()
    tiles = {"x": [2, 1, 2, 4, 1], "column": [1, 1, 2, 1, 8], "channel": [4, 8]}
    (tmp_path / "workloads" / f"{'0' * 24}.json").write_text(
        json.dumps({"x": [16, 32], "weight": [16, 32], "tiles": tiles})
    )
    (choice,) = compile_and_run(nn.Linear(32, 16), torch.randn(16, 32), cache_dir=tmp_path, tune="off").choices
    setup = budget.setup_for(torch.device("cpu"), choice.task.target, tmp_path)
    hunt = budget.Search({choice.task: choice.findings}, setup, freeze=True)

    def tick():
        if any(trial.family == schedules.NAME for trial in hunt.states[0].findings.trials):
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        hunt.run(tick=tick)
    first = next(trial for trial in hunt.states[0].findings.trials if trial.family == schedules.NAME)
    splits = [decision for _, decision in first.config["trace"][1] if isinstance(decision, list)]
    assert first.us and splits == [[1, 1, 1, 1], [2, 2, 4, 1], [1, 2, 1, 8], [4, 8]]


def test_evolution_learns_from_history(tmp_path, monkeypatch):
    task = task_of(nn.Linear(64, 48), torch.randn(24, 64), tmp_path)
    history = []
    for _ in range(2):
        history += [(c, 1.0 + n) for n, c in enumerate(evolution.propose(task.step, task.target, history, 6))]
    asked, real = [], evolution.fit
    monkeypatch.setattr(evolution, "fit", lambda *data: lambda rows: asked.append(rows) or real(*data)(rows))
    assert evolution.propose(task.step, task.target, history, 2) and asked


@pytest.mark.parametrize("boosted", [False, True])
def test_the_cost_model_ranks_unseen_schedules(monkeypatch, boosted):
    pytest.importorskip("xgboost") if boosted else monkeypatch.setitem(sys.modules, "xgboost", None)
    features = np.random.default_rng(0).normal(size=(80, 10))
    scores = 0.5 + 0.2 * features[:, 3]
    assert np.corrcoef(evolution.fit(features[:50], scores[:50])(features[50:]), scores[50:])[0, 1] > 0.8


@pytest.mark.parametrize("dtype", [slow(torch.float32), torch.float16], ids=str)
def test_gpu_schedules_compile_without_the_toolkits_headers(tmp_path, dtype):
    model = nn.Sequential(nn.Conv2d(16, 32, 3, padding=1), nn.ReLU()).to(dtype)
    step = task_of(model, torch.randn(1, 16, 8, 8, dtype=dtype), tmp_path).step
    target = Target("cuda", "card", "sm_90", 132, 232448)
    _, module = buildable_proposal(step, target, tmp_path)
    assert module.imports[0].kind == "cuda"


@pytest.mark.parametrize(
    ("name", "dtype"), [("transposed", torch.float16), ("chain", torch.bfloat16), ("layer norm", torch.float16)]
)
def test_gpu_schedules_of_other_ops_compile(tmp_path, name, dtype):
    step = task_of(LAYERS[name][0]().to(dtype).eval(), torch.randn(LAYERS[name][1]).to(dtype), tmp_path).step
    _, module = buildable_proposal(step, Target("cuda", "card", "sm_90", 132, 232448), tmp_path)
    assert module.imports[0].kind == "cuda"


@pytest.mark.parametrize("name", ["layer norm", "one mean"])
def test_a_gpu_schedule_never_gets_a_temporary_in_global_memory(tmp_path, monkeypatch, name):
    step = task_of(LAYERS[name][0]().eval(), torch.randn(LAYERS[name][1]), tmp_path).step
    target = Target("cuda", "card", "sm_90", 132, 232448)

    def build(config):
        (launch,) = schedules.expand(step, config, target)
        return builds.KernelStore(tmp_path, target).job(launch).module()

    sources = [build(config).imports[0].inspect_source() for config in evolution.propose(step, target, [], 4)]
    assert {nvrtc.kernel_text(source).count("__global__") for source in sources} == {2}  # a kernel and its prototype
    monkeypatch.setattr(
        evolution, "has_global_temporary", lambda function: not scheduled.has_global_temporary(function)
    )
    with pytest.raises(ToolchainError, match="temporary in global memory"):
        build(evolution.propose(step, target, [], 4)[0])


@pytest.mark.gpu
def test_tensor_core_schedules_are_right(tmp_path):
    model = nn.Sequential(nn.Conv2d(32, 32, 3, padding=1), nn.ReLU()).cuda().half()
    x = torch.randn(1, 32, 16, 16, device="cuda", dtype=torch.float16)
    task = task_of(model, x, tmp_path)
    config = next(c for c in evolution.propose(task.step, task.target, [], 4) if "wmma_sync" in json.dumps(c))
    run = rerun_with(config, task, model, x, tmp_path)
    assert run.kernels[schedules.NAME] == 1
    torch.testing.assert_close(run.output, model(x), rtol=4e-3, atol=4e-3)
