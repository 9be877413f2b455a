"""`flex_attention` on each family, with seeded random scores and masks, against float64."""

import math
import random

import emulator
import pytest
import torch
from attention_support import run_on
from support import compile_and_run, only_family, relative_errors, slow_after
from torch.nn.attention.flex_attention import AuxRequest, BlockMask, create_block_mask, create_mask, flex_attention

from torch_tvm_backend import compiler
from torch_tvm_backend.dispatch import candidates
from torch_tvm_backend.errors import FallbackWarning
from torch_tvm_backend.ir.expr import ACCUMULATOR
from torch_tvm_backend.ir.view import allocate
from torch_tvm_backend.ops.attention import Attention

FAMILIES = ["hopper_attention", "attention", "split_attention"]
DTYPES = [torch.float32, torch.float32, torch.bfloat16, torch.float32, torch.float16]
SCORES = ["plain", "soft cap", "alibi", "relative", "table", "lowest", "scaled"]
MASKS = ["none", "causal", "documents", "sliding", "prefix", "empty rows", "heads"]


def random_score(kind, batch, heads, queries, keys, device):
    slopes, table = torch.rand(heads, device=device) / 8, torch.randn(heads, queries, keys, device=device)
    relative, factor = torch.randn(queries + keys, heads, device=device), torch.tensor(-0.7, device=device)
    return {
        "plain": None,
        "soft cap": lambda score, b, h, q, k: 5 * torch.tanh(score / 5),
        "alibi": lambda score, b, h, q, k: score - slopes[h] * (q - k).abs(),
        "relative": lambda score, b, h, q, k: score + relative[q - k + keys, h] + relative[k - q, b % heads],
        "table": lambda score, b, h, q, k: score + table[h][q, k],
        "lowest": lambda score, b, h, q, k: torch.where((k % 3 == 0) | (q == 1), -1e30, score),
        "scaled": lambda score, b, h, q, k: score * factor * 2,
    }[kind]


def random_mask(kind, rng, batch, queries, keys, device):
    document = (torch.rand(max(queries, keys), device=device) < 1 / 90).cumsum(0)
    lengths, reach = torch.randint(keys, (batch,), device=device), rng.randint(1, keys)
    return {
        "none": None,
        "causal": lambda b, h, q, k: q >= k,
        "documents": lambda b, h, q, k: (document[q] == document[k]) & (q >= k),
        "sliding": lambda b, h, q, k: (q - k).abs() < reach,
        "prefix": lambda b, h, q, k: (k < lengths[b]) | (q >= k),
        "empty rows": lambda b, h, q, k: (q > queries * 2 // 3) & (k < lengths[b]),
        "heads": lambda b, h, q, k: (k // 40 + h) % 3 != 0,
    }[kind]


def dense_attention(query, key, value, score_mod, mask_mod):
    """In the operands' type, but for scores in at least float32, as PyTorch's kernels have them."""
    key, value = (each.repeat_interleave(query.shape[1] // key.shape[1], 1) for each in (key, value))
    wide = torch.promote_types(query.dtype, torch.float32)
    scores = query.to(wide) @ key.to(wide).mT / query.shape[3] ** 0.5
    points = torch.meshgrid(*(torch.arange(n, device=query.device) for n in scores.shape), indexing="ij")
    if score_mod:
        heads = [
            score_mod(scores[:, h], *(h if n == 1 else p[:, 0] for n, p in enumerate(points)))
            for h in range(scores.shape[1])
        ]
        scores = torch.stack(heads, 1)
    if mask_mod:
        scores = scores.masked_fill(~create_mask(mask_mod, *scores.shape, query.device), -torch.inf)
    return torch._safe_softmax(scores, -1).to(value.dtype) @ value, scores.logsumexp(-1)


def assert_accurate(got, operands, score_mod, mask_mod):
    want, log_sums = dense_attention(*(each.double() for each in operands), score_mod, mask_mod)
    ours, plain = relative_errors([got[0], dense_attention(*operands, score_mod, mask_mod)[0]], [want, want])
    assert ours <= 2 * plain + 1e-6
    if len(got) > 1:
        torch.testing.assert_close(got[1].double(), log_sums, rtol=2e-3, atol=2e-3)


def check_random_variant(device, dtype, family, seed, *, large=False):
    rng = random.Random(f"{family} {seed}")
    torch.manual_seed(seed)
    batch, key_heads, sharing, width = rng.randint(1, 2), rng.randint(1, 2), rng.choice((1, 2)), rng.choice((16, 32))
    queries, keys = rng.choice((17, 70, 130)), rng.choice((64, 131, 300))
    is_general = family in ("cpu_attention", "simt_attention")
    if family == "split_attention" or (is_general and seed % 3 == 1):
        queries, keys, sharing = (
            rng.choice((1, 1, 3)),
            rng.choice((9, 131, 600, 9000 if large else 64)),
            rng.choice((1, 4)),
        )
    elif large:
        queries, keys = (rng.choice((1024, rng.randint(2, 3000))) for _ in range(2))
        key_heads, width = rng.randint(1, 8), rng.choice((64, 128, 256 if family == "hopper_attention" else 96))
    heads, size = (
        key_heads * sharing,
        rng.choice((64, 128, (128, 64), (256, 128)) + (32,) * (family != "hopper_attention")),
    )
    value_width = width
    if is_general:
        size, (width, value_width) = rng.choice((size, 20, (7, 600))), rng.choices((width, 3, 72, 38), k=2)
        keys = 2100 if family == "cpu_attention" and seed % 4 == 0 else keys
    operands = [
        torch.randn(batch, *shape).to(device, dtype).transpose(1, 2)
        for shape in ((queries, heads, width), (keys, key_heads, width), (keys, key_heads, value_width))
    ]
    score_mod = random_score(SCORES[seed % len(SCORES)], batch, heads, queries, keys, device)
    mask_kind = MASKS[(seed + seed // len(SCORES) + len(family)) % len(MASKS)]
    mask_mod = random_mask(mask_kind, rng, batch, queries, keys, device)
    listed_heads = heads if mask_kind == "heads" or seed % 2 else None
    blocks = mask_mod and create_block_mask(mask_mod, batch, listed_heads, queries, keys, device, BLOCK_SIZE=size)
    with_sums, choice = rng.random() < 0.5, rng.randrange(60)

    def attend(*operands):
        out, extra = flex_attention(*operands, score_mod, blocks, enable_gqa=True, return_aux=AuxRequest(lse=with_sums))
        return [out, extra.lse] if with_sums else [out]

    run = run_on(family, attend, *operands, pick=lambda configs: [configs[choice % len(configs)]])
    assert_accurate(run.output, operands, score_mod, mask_mod)


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("seed", slow_after(4, range(21)))
def test_random_variants(cuda_like, family, seed):
    seed += 3 * FAMILIES.index(family)
    check_random_variant(
        cuda_like(cores=1 + seed % 2 * 7), (torch.float16, torch.bfloat16)[seed // 2 % 2], family, seed
    )


@pytest.mark.gpu
@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("seed", range(21, 35))
def test_larger_random_variants(cuda_like, family, seed):
    check_random_variant(cuda_like(), (torch.float16, torch.bfloat16)[seed // 2 % 2], family, seed, large=True)


@pytest.mark.parametrize("seed", slow_after(6, range(28)))
def test_random_variants_on_the_cpu(seed):
    check_random_variant("cpu", DTYPES[seed % len(DTYPES)], "cpu_attention", seed)


@pytest.mark.parametrize("seed", slow_after(2, range(1, 15)))
def test_random_variants_without_tensor_cores(cuda_like, seed):
    check_random_variant(cuda_like(), DTYPES[seed % len(DTYPES)], "simt_attention", seed)


@pytest.mark.gpu
@pytest.mark.parametrize("seed", range(15, 21))
def test_larger_random_variants_without_tensor_cores(cuda_like, without_tf32, seed):
    check_random_variant(cuda_like(), DTYPES[seed % len(DTYPES)], "simt_attention", seed, large=True)


@pytest.mark.parametrize("seed", slow_after(1, range(2, 9)))
def test_random_variants_unfused(seed):
    check_random_variant("cpu", torch.float32, "spare_attention", seed)


def test_maximal_scores(cuda_like):
    """PyTorch refuses them for CPU tensors, which the emulator's are."""
    device = cuda_like()
    query, key, value = torch.randn(3, 1, 2, 70, 16).to(device, torch.float16)
    blocks = create_block_mask(lambda b, h, q, k: q > k, None, None, 70, 70, device, BLOCK_SIZE=32).as_tuple()

    def attend(*operands):
        return torch.ops.higher_order.flex_attention(*operands, lambda s, *_: s * 2, blocks, 0.25, {"OUTPUT_MAX": True})

    run = compile_and_run(attend, query, key, value, tune="off")
    assert run.kernels["simt_attention"] == run.kernels["attention"] == 1 and not run.fallbacks
    scores = (query.float() @ key.float().mT / 2).masked_fill(torch.ones(70, 70, device=device).triu() > 0, -torch.inf)
    torch.testing.assert_close(run.output[2] * math.log(2), scores.amax(3))


@pytest.mark.parametrize("family", ["cpu_attention", "simt_attention"])
def test_a_long_sequence_stores_no_scores(family):
    query, target = allocate("float32", (1, 8, 2**16, 64)), emulator.small_gpu()
    step = Attention(query, query, query, None, allocate("float32", query.shape), 1.0, False, score=ACCUMULATOR * 2)
    target = target if family == "simt_attention" else compiler.target_for(torch.device("cpu"))
    assert [name for name, each in candidates.FAMILIES.items() if each.configs(step, target)] == [family]


def test_captured_tensors_and_masks_change_between_calls(cuda_like):
    device = cuda_like()
    operands = list(torch.randn(3, 1, 2, 200, 16).to(device, torch.float16))
    slopes, document = torch.rand(2, device=device), torch.zeros(200, dtype=torch.int64, device=device)
    score_mod, mask_mod = (
        lambda s, b, h, q, k: s + slopes[h] * (k - q) / 8,
        lambda b, h, q, k: document[q] == document[k],
    )

    def mask():
        return create_block_mask(mask_mod, None, None, 200, 200, device, BLOCK_SIZE=64)

    run = run_on("hopper_attention", lambda blocks: flex_attention(*operands, score_mod, blocks), mask())
    slopes.neg_(), document.copy_(torch.arange(200) // 70)
    with torch.no_grad(), torch.compiler.set_stance("fail_on_recompile"):
        assert_accurate([run.function(mask())], operands, score_mod, mask_mod)


def test_blocks_that_are_not_listed_are_hidden(cuda_like):
    device = cuda_like()
    operands = list(torch.randn(3, 1, 1, 128, 16).to(device, torch.float16))
    counts, indices = torch.tensor([[[1, 2]]]), torch.tensor([[[[1, 0], [1, 0]]]])
    blocks = BlockMask.from_kv_blocks(counts.to(device, torch.int32), indices.to(device, torch.int32), BLOCK_SIZE=64)
    run = run_on("attention", lambda *operands: flex_attention(*operands, block_mask=blocks), *operands)
    assert_accurate([run.output], operands, None, lambda b, h, q, k: (q >= 64) | (k >= 64))


@pytest.mark.parametrize("family", ["hopper_attention", "attention"])
def test_lengths_that_vary(cuda_like, family):
    device = cuda_like(cores=2)

    def request(length):
        mask_mod = random_mask("documents", random.Random(0), 1, length, length, device)
        blocks = create_block_mask(mask_mod, None, None, length, length, device, BLOCK_SIZE=64)
        return list(torch.randn(3, 1, 2, length, 16).to(device, torch.float16)), blocks, mask_mod

    def attend(operands, blocks):
        return flex_attention(*operands, score_mod, blocks)

    score_mod = random_score("soft cap", 1, 2, 1, 1, device)
    with only_family(family), torch.no_grad():
        run = compile_and_run(attend, *request(150)[:2], dynamic=True, tune="off", background=False)
        assert run.kernels[family] == 1 and not run.fallbacks
        for length in (129, 192, 255):
            operands, blocks, mask_mod = request(length)
            assert_accurate([run.function(operands, blocks)], operands, score_mod, mask_mod)


def test_an_index_out_of_range_is_an_error():
    operands, table, starts = torch.randn(3, 1, 1, 20, 16), torch.randn(30), torch.arange(20)
    with pytest.raises(IndexError, match="38 is out of bounds for size 30"):
        compile_and_run(lambda: flex_attention(*operands, lambda s, b, h, q, k: s + table[starts[q] + k]), tune="off")


def test_the_dense_path_warns():
    operands = torch.randn(3, 1, 1, 20, 16)
    with pytest.warns(FallbackWarning, match="flex_attention runs in PyTorch"):
        compile_and_run(lambda: flex_attention(*operands, lambda s, *_: torch.lgamma(s.abs() + 1)), tune="off")
