"""Under `torch.compile`, an op without a rule races its decomposition."""

from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from support import assert_as_accurate_as_eager, compile_and_run, slow

from torch_tvm_backend.dispatch.task import Task
from torch_tvm_backend.lowering import decomposing
from torch_tvm_backend.ops.group import pattern_of
from torch_tvm_backend.ops.group.decomposed import Decomposed


@pytest.fixture
def decomposition_wins(monkeypatch):
    real = Task.cost
    monkeypatch.setattr(Task, "cost", lambda self, t, freeze: real(self, t, freeze) + 1e9 * (t.family == "pytorch"))


def raced(run):
    return [choice for choice in run.choices if pattern_of(choice.step, Decomposed)]


def assert_all_decomposed(run, count=1):
    assert [(each.winner.family, each.fallback) for each in raced(run)] == [("apart", None)] * count
    assert all(len(each.trials) > 1 and all(trial.us for trial in each.trials) for each in raced(run))


def test_layers_of_one_shape_share_a_race_and_a_record(device, decomposition_wins, tmp_path):
    def function(x):
        return (x * 2).nansum(1) + x[:, 8:].nansum(1) - x[:, :-8].nansum(1)

    x = torch.randn(9, 40, device=device)
    run = compile_and_run(function, x, cache_dir=tmp_path, verify=True)
    assert_all_decomposed(run, 3)
    assert len({each.task for each in raced(run)}) == 2
    assert_as_accurate_as_eager(run.output, function, x)
    torch._dynamo.reset()
    assert {each.reason for each in raced(compile_and_run(function, x, cache_dir=tmp_path))} == {"record"}


def test_a_bad_index_still_raises(decomposition_wins):
    x, labels = torch.randn(6, 5), torch.tensor([0, 4, -100, 2, 2, 1])
    run = compile_and_run(F.nll_loss, x, labels)
    assert_all_decomposed(run)
    assert_as_accurate_as_eager(run.output, F.nll_loss, x, labels)
    with pytest.raises((IndexError, RuntimeError), match="5 is out of bounds"), torch.no_grad():
        run.function(x, labels.clamp(min=0) + 1)


@pytest.mark.parametrize(
    "function",
    [slow(lambda x: F.unfold(x, 3)), slow(lambda x: F.pixel_unshuffle(x, 2)), slow(lambda x: x.aminmax(dim=1))],
)
def test_on_a_gpu(cuda_like, decomposition_wins, function):
    x = torch.randn(2, 3, 6, 8, device=cuda_like()).half()
    run = compile_and_run(function, x)
    assert_all_decomposed(run)
    assert_as_accurate_as_eager(run.output, function, x, slack=0)


@pytest.mark.slow
def test_training_and_writes_to_an_operand(device, decomposition_wins):
    def function(x, state):
        loss = F.huber_loss(x, state * 2) + state.nansum(0).sum()
        state.add_(1)
        return loss

    x, state = torch.randn(8, 16, device=device, requires_grad=True), torch.randn(8, 16, device=device)
    want = function(x, before := state.clone())
    run = compile_and_run(function, x, state, grad=True)
    assert_all_decomposed(run, 2)
    ours, eager = (torch.autograd.grad(loss, x) for loss in (run.output, want))
    torch.testing.assert_close((run.output, ours, state), (want, eager, before))


def test_a_wrong_decomposition_loses(decomposition_wins, monkeypatch, tmp_path):
    monkeypatch.setattr(decomposing, "pytorch_decomposition", lambda op: lambda x: x + 1)
    run = compile_and_run(torch.deg2rad, x := torch.randn(50), cache_dir=tmp_path)
    (choice,) = raced(run)
    assert choice.fallback.name == "aten.deg2rad.default" and "differ" in choice.trials[1].error
    assert torch.equal(run.output, x.deg2rad())


def test_an_op_that_refuses_the_sample_stays_a_call(monkeypatch, tmp_path, recwarn):
    def refuse(*args):
        raise RuntimeError("not these values")

    real = Decomposed.__init__
    monkeypatch.setattr(Decomposed, "__init__", lambda self, call: real(self, replace(call, function=refuse)))
    run = compile_and_run(torch.deg2rad, x := torch.randn(50), cache_dir=tmp_path)
    assert not raced(run) and not recwarn and torch.equal(run.output, x.deg2rad())


@pytest.mark.parametrize(
    ("function", "how"),
    [
        (lambda x: x.nansum(0), {"tune": "off"}),
        (lambda x: x.nansum(0), {"dynamic": True}),
        (lambda x: x.mvlgamma(1), {}),  # its decomposition ends in lgamma
        (lambda x: F.binary_cross_entropy(x, x), {}),
    ],
)
def test_what_does_not_race(function, how):
    run = compile_and_run(function, x := torch.rand(7), **how)
    assert not raced(run) and len(run.fallbacks) == 1 and torch.equal(run.output, function(x))


def test_a_cache_without_its_record_serves_with_the_call(tmp_path):
    run = compile_and_run(torch.deg2rad, x := torch.randn(50), cache_only=True, cache_dir=tmp_path)
    assert raced(run)[0].fallback and torch.equal(run.output, x.deg2rad())


@pytest.mark.slow
def test_a_search_races_them_in_its_worker(tmp_path):
    run = compile_and_run(torch.deg2rad, x := torch.randn(50), tune="full", cache_dir=tmp_path)
    assert {trial.family for trial in raced(run)[0].trials if trial.us} == {"pytorch", "apart"}
    torch.testing.assert_close(run.output, x.deg2rad())
