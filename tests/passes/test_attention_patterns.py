"""Attention that is written out as matmuls and a softmax."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F
from attention_support import attention_steps, optimized_steps, run_on
from support import assert_as_accurate_as_eager, compile_and_run

from torch_tvm_backend.ops.contraction import Matmul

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


def masked(query, key, value, hidden, *, spelling="masked_fill"):
    scores = query @ key.mT * 0.25
    if spelling == "where":
        return torch.where(~hidden, scores + key[..., :1].mT, -torch.inf).softmax(-1) @ value
    return scores.masked_fill(hidden, -torch.inf).softmax(-1) @ value


def with_garbage_keys(device, queries, keys):
    """The hidden keys lie among visible ones, so that no tile is skipped for them."""
    query, key, value = (torch.randn(2, 2, length, 16).to(device, torch.float16) for length in (queries, keys, keys))
    hidden = torch.zeros(2, 1, queries, keys, dtype=torch.bool, device=device)
    hidden[0, ..., 5:7], hidden[1, ..., 37:] = True, True  # holes, and a run
    key[0, :, 5], key[0, :, 6], key[1, 0, 37:], key[1, 1, 37:] = torch.nan, torch.inf, torch.nan, torch.inf
    return query, key, value, hidden


@pytest.mark.parametrize(
    ("family", "queries", "keys", "spelling"),
    [
        ("attention", 20, 64, "where"),
        ("hopper_attention", 20, 160, "masked_fill"),
        ("split_attention", 1, 64, "masked_fill"),
        ("library", 20, 64, "masked_fill"),
    ],
)
def test_masked_fill_hides_nan_and_infinite_keys(cuda_like, family, queries, keys, spelling):
    function, args = partial(masked, spelling=spelling), with_garbage_keys(cuda_like(), queries, keys)
    run = run_on(family, function, *args)
    assert attention_steps(choice.step for choice in run.choices)
    assert_as_accurate_as_eager(run.output, function, *args, slack=1e-4)


def test_masked_fill_hides_nan_keys_in_unfused_attention(cuda_like):
    args = with_garbage_keys(cuda_like(), 20, 64)
    assert_as_accurate_as_eager(run_on("spare_attention", masked, *args).output, masked, *args)


def causally_masked(query, key, value):
    future = torch.ones(query.shape[2], key.shape[2], dtype=torch.bool, device=query.device).triu(1)
    return masked(query, key, value, future)


def assert_nan_only_from_row_nine(function, query, key, value):
    key[:, :, 9] = torch.nan
    got, want = function(query, key, value), causally_masked(query.float(), key.float(), value.float())
    assert want[:, :, :9].isfinite().all()
    torch.testing.assert_close(got.float(), want, rtol=0.01, atol=0.01, equal_nan=True)


@pytest.mark.parametrize(("family", "config"), [("library", 0), ("library", -1), ("split_attention", 0)])
def test_a_causal_masked_fill_hides_later_nan_keys(cuda_like, family, config):
    def run(*args):
        return run_on(family, causally_masked, *args, pick=lambda configs: [configs[config]]).output

    assert_nan_only_from_row_nine(run, *torch.randn(3, 1, 2, LENGTH, 16).to(cuda_like(), torch.float16))


@pytest.mark.gpu
def test_the_winner_of_a_race_hides_later_nan_keys():
    args = torch.randn(3, 2, 4, 512, 64, device="cuda", dtype=torch.float16)
    assert_nan_only_from_row_nine(lambda *args: compile_and_run(causally_masked, *args).output, *args)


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
    ],
)
def test_lookalikes_stay_matmuls(function):
    steps = optimized_steps(lambda x, bias: function(*heads_of(x), bias), *inputs())
    assert not attention_steps(steps) and sum(isinstance(step, Matmul) for step in steps) == 2
