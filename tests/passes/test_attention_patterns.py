"""Attention that is written out as matmuls and a softmax."""

import pytest
import torch
import torch.nn.functional as F
from attention_support import attention_steps, optimized_steps, run_on
from support import assert_as_accurate_as_eager

from torch_tvm_backend.ir.steps import Matmul

LENGTH = 13


def heads_of(x):
    return x.unflatten(2, (3, 2, 16)).permute(2, 0, 3, 1, 4)


def plain(x, bias):
    query, key, value = heads_of(x)
    return ((query @ key.mT / 4).softmax(-1) @ value).transpose(1, 2).flatten(2)


def causal_in_float32(x, bias):
    query, key, value = heads_of(x)
    future = torch.ones(LENGTH, LENGTH, dtype=torch.bool, device=x.device).triu(1)
    scores = (query @ key.mT * 0.25).masked_fill(future, -torch.inf)
    return F.softmax(scores, -1, torch.promote_types(x.dtype, torch.float32)).to(x.dtype) @ value


def bias_before_the_scale(x, bias):
    query, key, value = heads_of(x)
    return ((bias + query @ key.mT) * 0.25).softmax(-1) @ value


def shifted_windows(x, bias):
    query, key, value = heads_of(x)
    scores = (query * 0.25) @ key.mT + bias
    scores = scores.view(2, 2, 2, LENGTH, LENGTH) + bias.mT[None, :, None]
    return (scores.view(4, 2, LENGTH, LENGTH).softmax(-1) @ value).transpose(1, 2).flatten(2)


def flat_batch(x, bias):
    query, key, value = (each.flatten(0, 1) for each in heads_of(x))
    return torch.bmm(torch.baddbmm(bias[0], query, key.mT, beta=0, alpha=0.25).softmax(-1), value)


def inputs(device="cpu"):
    return torch.randn(4, LENGTH, 96).to(device, torch.float16), torch.randn(2, LENGTH, LENGTH).to(
        device, torch.float16
    )


@pytest.mark.parametrize("function", [plain, causal_in_float32, bias_before_the_scale, shifted_windows, flat_batch])
def test_it_becomes_the_fused_step(cuda_like, function):
    args = inputs(cuda_like())
    run = run_on("attention", function, *args)
    assert_as_accurate_as_eager(run.output, function, *args)
    if function in (plain, causal_in_float32):
        assert [step.name for step in run.compilations[0].graph.steps] == ["attention"]


def test_a_row_that_sees_no_key_is_still_nan(cuda_like):
    x, bias = inputs(cuda_like())
    bias[1, 4] = -torch.inf
    got, want = run_on("attention", bias_before_the_scale, x, bias).output, bias_before_the_scale(x, bias)
    assert want.isnan().any() and torch.equal(got.isnan(), want.isnan())


def wanted_weights(query, key, value, bias):
    weights = (query @ key.mT).softmax(-1)
    return weights @ value, weights


@pytest.mark.parametrize(
    "function",
    [
        wanted_weights,
        lambda query, key, value, bias: (query @ key.mT).softmax(-2) @ value,
        lambda query, key, value, bias: (query @ key.mT).softmax(-1).mT @ value,
        lambda query, key, value, bias: (query @ key.mT).mT.softmax(-1) @ value,
        lambda query, key, value, bias: (query @ key.mT).transpose(0, 1).softmax(-1) @ value.transpose(0, 1),
        lambda query, key, value, bias: (query @ key.mT).log_softmax(-1) @ value,
        lambda query, key, value, bias: (query @ key.mT).tanh().softmax(-1) @ value,
        lambda query, key, value, bias: (query @ key.mT * bias).softmax(-1) @ value,
        lambda query, key, value, bias: (query @ key.mT + bias.float() * 999).softmax(-1).half() @ value,
        lambda query, key, value, bias: (query @ key.mT).masked_fill(bias > 0, -9).softmax(-1) @ value,
    ],
)
def test_lookalikes_stay_matmuls(function):
    steps = optimized_steps(lambda x, bias: function(*heads_of(x), bias), *inputs())
    assert not attention_steps(steps) and sum(isinstance(step, Matmul) for step in steps) == 2
