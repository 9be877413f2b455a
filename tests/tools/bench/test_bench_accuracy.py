import copy

import pytest
import torch
from torch import nn

from torch_tvm_backend.tools.bench.accuracy import Reference
from torch_tvm_backend.tools.bench.contenders import parse_contender
from torch_tvm_backend.tools.models.blueprint import clone_inputs
from torch_tvm_backend.tools.models.loader import Model


class Function(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


def reference_for(function, dtype=torch.float32):
    x = torch.linspace(-2, 2, 64).to(dtype)
    return Reference(Model("model", Function(function), (x,), x.device)), (x,)


def judge(function, run, contender="tvm"):
    reference, inputs = reference_for(function)
    return reference.judge(parse_contender(contender), Function(run), run, clone_inputs(inputs))


@pytest.mark.parametrize(
    ("contender", "error", "wrong"),
    [
        ("tvm", 1e-3, True),
        ("inductor-frozen", 1e-3, False),
        ("inductor-frozen", 0.05, True),
        ("tvm:precision=fp16", 1e-3, False),
        ("tvm:precision=fp16", 0.05, True),
        ("tvm:precision=bf16", 0.05, False),
        ("tvm:precision=bf16", 0.1, True),
        ("tvm:precision=fp8", 0.1, False),
        ("tvm:precision=fp8", 0.3, True),
    ],
)
def test_only_we_are_disqualified_by_rounding(contender, error, wrong):
    verdict = judge(torch.sin, lambda x: x.sin() * (1 + error), contender)
    assert verdict.error == pytest.approx(error, rel=0.01)
    assert not verdict.within_bound
    assert (verdict.objection is not None) == wrong


@pytest.mark.parametrize("function", [torch.sin, torch.log, torch.argsort, torch.zeros_like, lambda x: x.mul_(2)])
def test_eager_passes_its_own_check(function):
    verdict = judge(function, function)
    assert verdict.within_bound and verdict.objection is None


@pytest.mark.parametrize(
    ("function", "run", "objection"),
    [
        (torch.sin, lambda x: x.sin().double(), "dtype"),
        (torch.sin, lambda x: x.sin()[None], "shape"),
        (torch.sin, lambda x: x.sin().where(x < 2, torch.nan), "NaN"),
        (torch.log, lambda x: x.log().nan_to_num(), "NaN"),
        (torch.argsort, lambda x: x.argsort().clamp(min=1), "integer"),
        (lambda x: (x * 1e6, x), lambda x: (x * 1e6, -x), "error"),
    ],
)
def test_even_a_peer_is_wrong_for(function, run, objection):
    assert objection in judge(function, run, "inductor").objection


def test_a_result_remembered_by_address_is_wrong():
    seen = {}
    verdict = judge(torch.sin, lambda x: seen.setdefault(x.data_ptr(), (x, x.sin()))[1], "inductor")
    assert verdict.objection is not None


def test_a_reused_output_buffer_is_not_wrong():
    buffer = torch.empty(64)
    assert judge(torch.sin, lambda x: torch.sin(x, out=buffer)).objection is None


def test_a_check_restores_the_timed_inputs():
    reference, inputs = reference_for(torch.sin)
    timed = clone_inputs(inputs)
    reference.judge(parse_contender("eager"), Function(torch.sin), torch.sin, timed)
    assert torch.equal(timed[0], inputs[0])


def test_eager_is_the_reference_where_float64_cannot_be():
    assert reference_for(lambda x: x @ torch.ones(64))[0].kind == "eager"
    assert reference_for(lambda x: (x * 10).exp(), torch.float16)[0].kind == "eager"
    assert reference_for(torch.exp, torch.float16)[0].kind == "float64"


class Cache(nn.Module):
    def __init__(self, shift=0):
        super().__init__()
        self.shift = shift
        self.register_buffer("rows", torch.ones(4096, 4))
        self.register_buffer("calls", torch.zeros(()))

    def forward(self, row, position):
        self.rows.index_add_(0, position + self.shift, row)
        return row * self.calls.add_(1)


@pytest.mark.parametrize(("shift", "wrong"), [(0, False), (1, True)])
def test_state_is_reset_before_a_check_and_checked_after_it(shift, wrong):
    inputs = torch.rand(1, 4) / 10, torch.tensor([9])
    reference, module = Reference(Model("model", Cache(), inputs, torch.device("cpu"))), Cache(shift)
    for _ in range(3):
        module(*inputs)
    verdict = reference.judge(parse_contender("inductor"), module, module, clone_inputs(inputs))
    assert (verdict.objection is not None) == wrong


@torch.no_grad()
def test_a_stale_replay_of_a_single_token_is_wrong():
    module, inputs = nn.Embedding(10, 4), (torch.tensor([7]),)
    reference, first = Reference(Model("model", module, inputs, torch.device("cpu"))), module(*inputs)
    assert reference.judge(parse_contender("inductor"), module, lambda _: first, clone_inputs(inputs)).objection


@pytest.mark.parametrize(("factor", "wrong"), [(0.5, False), (1.1, False), (1.3, True)])
@torch.no_grad()
def test_a_quantized_model_is_judged_against_the_unquantized_one(factor, wrong):
    exact, x = nn.Linear(16, 16), torch.randn(4, 16)
    rounded = copy.deepcopy(exact)
    rounded.weight.mul_(32).round_().div_(32)
    reference = Reference(Model("model", rounded, (x,), x.device, unquantized=lambda: copy.deepcopy(exact)))
    verdict = reference.judge(
        parse_contender("tvm"), rounded, lambda x: exact(x).lerp(rounded(x), factor), (x.clone(),)
    )
    assert (verdict.objection is not None) == wrong
