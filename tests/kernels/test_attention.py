"""The attention template and the library's attention, on seeded random shapes."""

import random
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from support import assert_as_accurate_as_eager, compile_and_run, only_family
from torch import nn

from torch_tvm_backend.lowering import RULES, attention


@pytest.fixture(autouse=True)
def _lower_the_cpus_op(monkeypatch):
    """The emulator's tensors are the CPU's, and so is the op that reaches the compiler."""

    def rule(b, query, key, value, dropout_p=0.0, is_causal=False, attn_mask=None, scale=None):
        return attention.attention(b, query, key, value, attn_mask, False, dropout_p, is_causal, scale=scale)

    monkeypatch.setitem(RULES, "aten._scaled_dot_product_flash_attention_for_cpu.default", rule)


def run_on(family, function, *args, pick=None, **options):
    with only_family(family, pick):
        run = compile_and_run(function, *args, tune="off", **options)
    assert run.kernels[family] >= 1 and not run.fallbacks
    return run


@pytest.mark.parametrize("seed", range(10))
@pytest.mark.parametrize("family", ["attention", "library"])
def test_random_shapes(cuda_like, family, seed):
    rng, dtype = random.Random(seed), (torch.float16, torch.bfloat16)[seed % 2]
    device = cuda_like("sm_90" if seed % 2 else "sm_75", cores=rng.choice((1, 8)))
    batch, heads, width = rng.randint(1, 2), rng.choice((1, 4)), rng.choice((16, 24, 64, 80))
    kind = ("plain", "causal", "boolean", "additive", "padding")[seed % 5]
    queries = rng.choice((1, 17, 70)) if kind != "causal" else rng.choice((70, 150))
    keys = rng.choice((9, 64, 131, 600)) if kind != "causal" else queries
    shared = heads // 2 if heads > 1 and kind in ("plain", "causal") else heads
    query, key, value = (
        torch.randn(batch, length, count, width).to(device, dtype).transpose(1, 2)
        for length, count in ((queries, heads), (keys, shared), (keys, shared))
    )
    masks = {
        "boolean": torch.rand(queries, keys, device=device) < 0.7,
        "additive": torch.randn(1, heads, queries, keys).to(device, dtype),
        "padding": (torch.arange(keys, device=device) < keys - 4).expand(batch, 1, 1, keys),
    }
    attend = partial(F.scaled_dot_product_attention, is_causal=kind == "causal", enable_gqa=shared < heads)
    args = query, key, value, masks.get(kind)
    run = run_on(family, lambda *args: attend(*args), *args, pick=lambda configs: [configs[seed // 2 % len(configs)]])
    assert_as_accurate_as_eager(run.output, attend, *args)


def test_wide_heads_fit_in_turings_shared_memory(cuda_like):
    query, key, value = torch.randn(3, 1, 2, 100, 128).to(cuda_like("sm_75"), torch.float16)
    run = run_on("attention", lambda *args: F.scaled_dot_product_attention(*args), query, key, value)
    assert_as_accurate_as_eager(run.output, F.scaled_dot_product_attention, query, key, value)


def test_masked_rows_huge_masks_and_nan(cuda_like):
    device = cuda_like()
    query, key, value = torch.randn(3, 1, 1, 80, 16).to(device, torch.bfloat16)
    mask = torch.zeros(80, 80, device=device, dtype=torch.bfloat16)
    mask[0], mask[1], mask[2, :70], query[0, 0, 3, 5] = -torch.inf, torch.finfo(mask.dtype).min, -torch.inf, torch.nan

    def attend(*args):
        return F.scaled_dot_product_attention(*args)

    got = run_on("attention", attend, query, key, value, mask, pick=lambda configs: configs[-1:]).output
    with nn.attention.sdpa_kernel(nn.attention.SDPBackend.MATH):
        want = attend(*(each.float() for each in (query, key, value, mask)))
    assert not got[0, 0, 0].any() and got[0, 0, 3].isnan().all()
    torch.testing.assert_close(got.float(), want, rtol=0.016, atol=0.004, equal_nan=True)


class SelfAttention(nn.Module):
    def __init__(self):
        super().__init__()
        self.projections, self.out = nn.ModuleList(nn.Linear(32, 32) for _ in range(3)), nn.Linear(32, 32)

    def forward(self, x):
        heads = (project(x).unflatten(2, (2, 16)).transpose(1, 2) for project in self.projections)
        return self.out(F.scaled_dot_product_attention(*heads).transpose(1, 2).flatten(2))


def test_a_layer_is_three_kernels(cuda_like):
    device = cuda_like()
    model, x = SelfAttention().to(device, torch.float16), torch.randn(2, 40, 32).to(device, torch.float16)
    run = compile_and_run(model, x, tune="off", freeze=True)
    launched = [step.name for step in run.compilations[0].program.main.graph.steps]
    assert launched == ["hopper", "attention", "hopper"]
    assert_as_accurate_as_eager(run.output, model, x)
