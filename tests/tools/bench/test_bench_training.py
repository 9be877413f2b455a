import pytest
import torch
from torch import nn

from torch_tvm_backend.tools.bench.contenders import parse_contender
from torch_tvm_backend.tools.bench.race import Race
from torch_tvm_backend.tools.bench.results import Method
from torch_tvm_backend.tools.cli import main
from torch_tvm_backend.tools.models import ModelRequest


def classifier():
    return nn.Sequential(nn.Linear(8, 16, bias=False), nn.BatchNorm1d(16), nn.Tanh()), (torch.randn(6, 8),)


def with_dropout():
    return nn.Sequential(nn.Conv2d(2, 2, 1), nn.Dropout()), (torch.randn(2, 2, 4, 4),)


class _Doubled(torch.autograd.Function):
    forward = staticmethod(lambda _, x: x.clone())
    backward = staticmethod(lambda _, grad: grad * 2)


def wrong_gradients(module, _):
    return lambda *args: [_Doubled.apply(out) for out in module(*args)]


@pytest.fixture
def race():
    with torch.enable_grad():  # a Race switches it off
        yield Race()


def entered(race, factory, *contenders):
    race.load(ModelRequest(f"{__file__}:{factory}", device="cpu", train=True), Method(calls=2))
    race.compute_reference()
    notes = [race.first_call(contender)["notes"] for contender in contenders]
    for contender in contenders:
        race.time_round(contender)
    return notes, [race.check(contender) for contender in contenders]


def test_gradients_are_checked_after_the_timed_steps(race, monkeypatch):
    monkeypatch.setitem(torch._dynamo.backends.registry._COMPILER_FNS, "wrong_gradients", wrong_gradients)
    monkeypatch.setitem(torch._dynamo.backends.registry._BACKENDS, "wrong_gradients", None)
    _, (ours, wrong) = entered(race, "classifier", *map(parse_contender, ["tvm:tune=off", "wrong_gradients"]))
    assert 0 < ours.pop("error") < 1e-5 and ours == {"within_bound": True}
    assert wrong["error"] == pytest.approx(1, abs=1e-3) and wrong["status"] == "wrong"
    assert "its error is" in wrong["notes"][0]


def test_a_random_model_says_that_it_is_not_compared(race):
    ((note,),), (found,) = entered(race, "with_dropout", parse_contender("eager"))
    assert "random" in note and found["error"] is None and "status" not in found


def test_training_needs_a_model(capsys):
    with pytest.raises(SystemExit, match="2"):
        main(["bench", "--train"])
    assert "--train needs a model" in capsys.readouterr().err
