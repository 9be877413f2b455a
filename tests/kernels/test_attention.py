"""The attention templates and the library's attention, on seeded random shapes."""

import random
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from attention_support import attention_steps, run_on
from support import assert_as_accurate_as_eager, compile_and_run, slow
from torch import nn

from torch_tvm_backend import compiler
from torch_tvm_backend.kernels.attention import hopper_tiling

WIDEST = {"attention": 128, "split_attention": 256, "hopper_attention": 512, "library": 512}
FAMILIES = list(WIDEST)
MASKS = ["plain", "causal", "sliding", "padding", "causal padding", "offset", "holes", "bias", "lowest"]


def random_mask(kind, rng, batch, heads, queries, keys, device, dtype):
    """A function that builds the mask as a model would, and the tensor that it is given."""
    past, reach = max(keys - queries, 0), rng.randint(1, keys)
    starts = torch.tensor([rng.randrange(keys) * rng.randint(0, 1) for _ in range(batch)], device=device)[:, None]
    ends = starts + 1 + torch.tensor([rng.randrange(keys) for _ in range(batch)], device=device)[:, None]
    real = (torch.arange(keys, device=device) >= starts) & (torch.arange(keys, device=device) < ends)

    def distance():
        return torch.arange(keys, device=device) - torch.arange(queries, device=device)[:, None]

    if kind in ("plain", "causal"):
        return lambda _: None, None
    if kind == "sliding":
        return lambda _: (distance() <= past) & (distance() > past - reach), None
    if kind == "padding":
        return lambda real: real[:, None, None], real
    if kind == "causal padding":
        return lambda real: real[:, None, None] & (distance() <= past), real
    if kind == "offset":
        return lambda position: distance() <= position, torch.tensor(rng.randint(0, past), device=device)
    if kind == "holes":
        return lambda given: given, (torch.rand(queries, keys, device=device) < 0.9) & real[0]
    if kind == "bias":
        return lambda given: given, torch.randn(1, heads, queries, keys).to(device, dtype)
    return lambda given: given, ((~real) * torch.finfo(dtype).min).to(dtype)[:, None, None]


def check_random_shape(cuda_like, family, seed, *, large):
    rng = random.Random(f"{family} {seed}")
    hopper = family == "hopper_attention" or rng.random() < 0.6
    dtype = rng.choice((torch.float16, torch.bfloat16)) if hopper else torch.float16
    device = cuda_like("sm_90" if hopper else "sm_75", cores=rng.choice((3, 132) if large else (1, 8)))
    widths = (16, 24, 40, 64, 80, 96, 128, 160, 256, 328, 512) if large else (16, 24, 64, 80)
    width = rng.choice([n for n in widths if n <= WIDEST[family]])
    batch, key_heads, sharing = rng.randint(1, 2), rng.randint(1, 3 if large else 2), rng.choice((1, 2))
    if family == "split_attention":
        sharing, queries = rng.choice((1, 4, 7, 12)), rng.choice((1, 1, 1, 3, 16) if large else (1, 1, 3))
        keys = rng.choice((64, 1024, 9000, rng.randint(2, 3000)) if large else (9, 131, 600))
    elif large:
        queries, keys = (rng.choice((128, 1024, rng.randint(2, 200), rng.randint(2, 1500))) for _ in range(2))
    else:
        queries, keys = rng.choice((1, 17, 70)), rng.choice((9, 64, 131, 300))
    kind = MASKS[seed % len(MASKS)]
    keys = queries if kind == "causal" else keys
    query, key, value = (
        torch.randn(batch, length, count, width).to(device, dtype).transpose(1, 2)
        for length, count in ((queries, key_heads * sharing), (keys, key_heads), (keys, key_heads))
    )
    build, given = random_mask(kind, rng, batch, key_heads * sharing, queries, keys, device, dtype)
    sdpa = partial(F.scaled_dot_product_attention, is_causal=kind == "causal")

    def attend(query, key, value, given):
        key, value = (each[:, :, None].expand(-1, -1, sharing, -1, -1).flatten(1, 2) for each in (key, value))
        return sdpa(query, key, value, build(given))

    args, choice = (query * 2, key, value, given), rng.randrange(60)
    run = run_on(family, attend, *args, pick=lambda configs: [configs[choice % len(configs)]])
    assert_as_accurate_as_eager(run.output, attend, *args)


@pytest.mark.parametrize(
    ("family", "seed"), [(family, seed) for n, family in enumerate(FAMILIES) for seed in range(n % 2, len(MASKS), 2)]
)
def test_random_shapes(cuda_like, family, seed):
    check_random_shape(cuda_like, family, seed, large=False)


@pytest.mark.gpu
@pytest.mark.parametrize("family", ["hopper_attention", "split_attention"])
@pytest.mark.parametrize("seed", range(len(MASKS), 2 * len(MASKS)))
def test_larger_random_shapes(cuda_like, family, seed):
    check_random_shape(cuda_like, family, seed, large=True)


def test_wide_heads_fit_in_turings_shared_memory(cuda_like):
    query, key, value = torch.randn(3, 1, 2, 100, 128).to(cuda_like("sm_75"), torch.float16)
    run = run_on("attention", lambda *args: F.scaled_dot_product_attention(*args), query, key, value)
    assert_as_accurate_as_eager(run.output, F.scaled_dot_product_attention, query, key, value)


@pytest.mark.parametrize("family", FAMILIES[:3])
def test_masked_rows_huge_masks_and_nan(cuda_like, family):
    device = cuda_like()
    query = torch.randn(1, 1, 8, 16).to(device, torch.bfloat16)
    key, value = torch.randn(2, 1, 1, 160, 16).to(device, torch.bfloat16)
    mask = torch.zeros(8, 160, device=device, dtype=torch.bfloat16)
    mask[0], mask[1], mask[2, :150], query[0, 0, 3, 5] = -torch.inf, torch.finfo(mask.dtype).min, -torch.inf, torch.nan
    mask[4, 7] = torch.nan

    def attend(*args):
        return F.scaled_dot_product_attention(*args)

    got = run_on(family, attend, query, key, value, mask, pick=lambda configs: configs[-1:]).output
    with nn.attention.sdpa_kernel(nn.attention.SDPBackend.MATH):
        want = attend(*(each.float() for each in (query, key, value, mask)))
    assert not got[0, 0, 0].any() and got[0, 0, 3:5].isnan().all()
    torch.testing.assert_close(got.float(), want, rtol=0.016, atol=0.004, equal_nan=True)


@pytest.mark.parametrize("family", FAMILIES[:3])
def test_keys_far_behind_the_mask_are_never_read(cuda_like, family):
    device = cuda_like()
    query = torch.randn(1, 2, 1, 16).to(device, torch.float16)
    key, value = torch.randn(2, 1, 2, 1000, 16).to(device, torch.float16)
    key[:, :, 300:], value[:, :, 300:] = torch.nan, torch.nan

    def attend(query, key, value, position):
        return F.scaled_dot_product_attention(query, key, value, torch.arange(1000, device=device) <= position)

    got = run_on(family, attend, query, key, value, torch.tensor([[20]], device=device)).output
    assert_as_accurate_as_eager(got, F.scaled_dot_product_attention, query, key[:, :, :21], value[:, :, :21])


@pytest.mark.parametrize(
    ("family", "scale"), [("attention", -0.5), ("hopper_attention", -0.5), ("library", -0.5), ("library", 0.0)]
)
def test_a_scale_that_is_not_positive(cuda_like, family, scale):
    query, key, value = torch.randn(3, 1, 1, 20, 16).to(cuda_like(), torch.float16)
    with nn.attention.sdpa_kernel(nn.attention.SDPBackend.MATH):
        want = F.scaled_dot_product_attention(query.float() * scale, key.float(), value.float(), None, 0, True, scale=1)

    def attend(*args):
        return F.scaled_dot_product_attention(*args, is_causal=True, scale=scale)

    torch.testing.assert_close(run_on(family, attend, query, key, value).output.float(), want, rtol=0.002, atol=0.002)


def test_a_known_causal_mask_with_a_negative_scale(device):
    def attend(x):
        return F.scaled_dot_product_attention(x, x, x, torch.ones_like(x[0, 0], dtype=torch.bool).tril(), scale=-1.0)

    x = torch.randn(1, 2, 16, 16, device=device)
    torch.testing.assert_close(compile_and_run(attend, x, tune="off").output, attend(x), rtol=1e-4, atol=1e-4)


@pytest.mark.gpu
def test_a_sequence_whose_scores_would_not_fit_in_memory():
    query, key, value = torch.randn(3, 1, 8, 2**16, 64, device="cuda", dtype=torch.float16)

    def attend(*args):
        return F.scaled_dot_product_attention(*args, is_causal=True)

    run = compile_and_run(attend, query, key, value, tune="off")
    assert not run.fallbacks
    torch.testing.assert_close(run.output, attend(query, key, value), rtol=0.01, atol=0.003)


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
    launched = [step.name for step in run.compilations[0].graph.steps if step.name != "refresh"]  # of frozen weights
    assert launched == ["hopper", "hopper_attention", "hopper"]
    assert_as_accurate_as_eager(run.output, model, x)


@pytest.mark.parametrize("causal", [False, True])
def test_wide_heads_with_two_stages(cuda_like, causal):
    device = cuda_like(cores=1)
    operands = [torch.randn(1, 1, 330, 128).to(device, torch.float16) for _ in range(3)]
    config = {"groups": 2, "keys": 128, "overlap": True}

    def attend(*operands):
        return F.scaled_dot_product_attention(*operands, is_causal=causal)

    run = run_on("hopper_attention", attend, *operands, pick=lambda configs: [config])
    assert_as_accurate_as_eager(run.output, attend, *operands)


@pytest.mark.parametrize(("length", "dynamic"), [(170, False), slow(250, False), slow(170, True)])
def test_causal_tiles_of_several_sections_are_dealt_in_pairs(cuda_like, monkeypatch, length, dynamic):
    device, heads = cuda_like(cores=4), 10
    monkeypatch.setattr(hopper_tiling, "_SECTION_BYTES", 3 * 2 * 256 * 16 * 2)
    operands = [torch.randn(1, heads, length, 16).to(device, torch.float16) for _ in range(3)]
    for each in operands if dynamic else ():
        torch._dynamo.maybe_mark_dynamic(each, 2)
    config = {"groups": 1, "keys": 64, "overlap": True}

    def attend(*operands):
        return F.scaled_dot_product_attention(*operands, is_causal=True)

    run = run_on("hopper_attention", attend, *operands, pick=lambda configs: [config], dynamic=None)
    (step,) = attention_steps(choice.step for choice in run.choices)
    assert hopper_tiling.AttentionTiling(step, compiler.target_for(device), **config).dealt_together == 2
    assert_as_accurate_as_eager(run.output, attend, *operands)
