"""Attention on the CPU and in float32."""

import pytest
import torch
from support import assert_as_accurate_as_eager, compile_and_run, only_family
from torch.nn.functional import scaled_dot_product_attention


def operands(device, dtype=torch.float32, shared=1, length=9):
    """As a model's projections leave them, with the heads inside the positions."""
    sizes = (4, 4 // shared, 4 // shared)
    return [torch.randn(2, length, heads, 16, device=device, dtype=dtype).transpose(1, 2) for heads in sizes]


def causal(query, key, value):
    return scaled_dot_product_attention(query, key, value, is_causal=True, enable_gqa=key.shape != query.shape)


def check(family, function, *args):
    with only_family(family):
        run = compile_and_run(function, *args, tune="off")
    assert run.kernels[family] == 1 and not run.fallbacks
    assert_as_accurate_as_eager(run.output, function, *args)


@pytest.mark.parametrize("family", ["spare_attention", "library"])
def test_a_mask_that_hides_all_from_one_query(device, family):
    mask = torch.rand(2, 1, 9, 9, device=device) > 0.3
    mask[1, 0, 4] = False
    check(family, scaled_dot_product_attention, *operands(device), mask)


def test_causal_with_shared_heads_in_bfloat16():
    check("spare_attention", causal, *operands("cpu", torch.bfloat16, shared=2))


def test_large_attention_races_with_the_library(device):
    args = operands(device, length=272)
    run = compile_and_run(causal, *args)
    (choice,) = run.choices
    fused = {"cpu_attention"} if device == "cpu" else set()
    assert {trial.family for trial in choice.trials if not trial.error} == {"unfused_attention", "library", *fused}
    assert_as_accurate_as_eager(run.output, causal, *args)
