"""Reductions that are split over blocks or threads."""

from dataclasses import replace
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from support import assert_as_accurate_as_eager, compile_and_run, only_family, relative_error, slow
from torch import nn

from torch_tvm_backend import compiler
from torch_tvm_backend.dispatch import candidates
from torch_tvm_backend.kernels.loops import staged


@pytest.fixture(params=["cpu", "cuda_like"])
def device(request, cuda_like):
    return "cpu" if request.param == "cpu" else cuda_like()


def statistics(x):
    return x.var(), x.argmax(), (x > 1003).sum(), x.softmax(0)


def test_a_prime_length_far_from_zero(device, monkeypatch):
    monkeypatch.delitem(candidates.FAMILIES, "cluster_reduce")
    x = torch.randn(40009, device=device) + 1000
    x[-1] = 1010  # in the short last part
    run = compile_and_run(statistics, x, tune="off")
    assert run.kernels == {"staged": 4} and not run.fallbacks
    if run.choices[0].task.target.is_gpu:  # one block's sum would fail the check on a longer row
        assert all(list(choice.task.configs) == ["staged"] for choice in run.choices)
    assert_as_accurate_as_eager(run.output, statistics, x)


def random_affine(norm):
    nn.init.normal_(norm.weight), nn.init.normal_(norm.bias)
    return norm


def test_a_channels_last_group_norm_takes_its_activation_and_reads_twice(device):
    model = nn.Sequential(random_affine(nn.GroupNorm(4, 40)), nn.SiLU()).to(device).requires_grad_(False)
    x = (torch.randn(2, 61, 59, 40, device=device) + torch.arange(40, device=device) + 300).permute(0, 3, 1, 2)
    run = compile_and_run(model, x, tune="off")
    (choice,) = run.choices
    readers = [step for step in choice.steps if any(value.size == x.numel() for value in step.reads())]
    assert choice.winner.family == "staged" and sum(step.op.out.numel >= x.numel() for step in readers) == 2
    assert relative_error(run.output, model.double()(x.double().contiguous())) < 2e-5


@pytest.mark.parametrize(("shape", "axis"), [((6, 7, 5), 1), slow((6, 1, 70_000), 2)])
def test_logsumexp_is_one_reduction_and_keeps_infinities(device, shape, axis):
    def function(x):
        return (x * 30).logsumexp(axis).relu()

    x = torch.randn(shape, device=device)
    x[0], x[1, 0, 0], x[2, 0, 0], x[3, 0, 0] = -torch.inf, torch.inf, torch.nan, -torch.inf
    run = compile_and_run(function, x, tune="off")
    assert len(run.choices) == 1 and not run.fallbacks
    torch.testing.assert_close(run.output, function(x), equal_nan=True)


@pytest.mark.parametrize("dtype", [torch.float32, slow(torch.bfloat16)])
@pytest.mark.parametrize(
    "normalize",
    [
        lambda x: x.softmax(1),
        lambda x: F.normalize(x.flatten(1)),
        slow(lambda x: F.group_norm(x, 5)),
        slow(lambda x: F.group_norm(F.max_pool2d(x, 2), 2)),
        slow(lambda x: x - x.mean((2, 3), keepdim=True)),
    ],
)
def test_rows_that_are_stored_across_may_be_reduced_first(cuda_like, monkeypatch, normalize, dtype):
    def function(x):
        return normalize(x).contiguous()

    monkeypatch.setattr(staged, "_LEAST_TRANSPOSED", 0)
    monkeypatch.setitem(candidates.FAMILIES, "rows_first", replace(staged.ROWS_FIRST, priority=lambda *_: -9))
    x = torch.randn(3, 7, 12, 20, device=cuda_like(), dtype=dtype).movedim(-1, 1)
    run = compile_and_run(function, x, tune="off")
    assert "rows_first" in [each.winner.family for each in run.choices] and not run.fallbacks
    assert_as_accurate_as_eager(run.output, function, x)


@pytest.mark.parametrize("length", [32, slow(12), slow(64)])
@pytest.mark.parametrize("function", [lambda x: (x * x[0]).sum(-1), slow(lambda x: x.softmax(-1))])
def test_many_short_rows_may_have_small_teams(cuda_like, function, length):
    device = torch.device(cuda_like())
    x = torch.randn(512 * compiler.target_for(device).cores + 1, length, device=device)
    with only_family("reduce", lambda configs: [min(configs, key=lambda config: config["team"])]):
        run = compile_and_run(function, x, tune="off")
    assert [each.winner.config["team"] for each in run.choices] == [max(2, length // 16)]
    assert_as_accurate_as_eager(run.output, function, x)


@pytest.mark.parametrize(("channels", "team"), [(64, 2), slow(20, 1), slow(128, 4)])
def test_a_softmax_over_channels_stores_planes_from_small_teams(cuda_like, channels, team):
    def function(x):
        return x.softmax(1).contiguous()

    x = torch.randn(2, 47, 49, channels, device=cuda_like()).movedim(-1, 1)
    with only_family("transposing_reduce"), mock.patch.dict(candidates.FAMILIES) as families:
        del families["reduce"]
        run = compile_and_run(function, x, tune="off")
    assert [(each.winner.family, each.winner.config["team"]) for each in run.choices] == [("transposing_reduce", team)]
    assert_as_accurate_as_eager(run.output, function, x)
