"""Attention's backward pass, with seeded random scores and masks, against float64."""

import math
import random
from functools import partial
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from support import Run, only_family, relative_errors, slow, slow_after
from test_flex_attention import MASKS, SCORES, dense_attention, random_mask, random_score
from torch.nn.attention import flex_attention as flex

from torch_tvm_backend.compiler import observe
from torch_tvm_backend.dispatch.candidates import FAMILIES
from torch_tvm_backend.errors import FallbackWarning
from torch_tvm_backend.lowering import RULES

HOPPER, UNFUSED, LIBRARY = "hopper_attention_gradient", "unfused_attention_gradient", "library_training"


@pytest.fixture(autouse=True)
def _flex_trains_on_the_cpu():
    with mock.patch.object(flex, "_validate_device", lambda *operands: None):
        yield


def gradients(function, leaves, weights):
    leaves = [each.requires_grad_() for each in leaves]
    results = function(*leaves)
    return torch.autograd.grad(
        results, leaves, [weight.to(each.dtype) for each, weight in zip(results, weights, strict=True)]
    )


def assert_ran_on(family, run, times=1):
    calls = (choice.step for choice in run.choices if getattr(choice.step, "fallback_reason", ""))
    assert not {call.name: call.fallback_reason for call in calls if "attention" in call.name}
    assert run.kernels[family] == times


def train_on(family, function, leaves, weights, pick=None, **settings):
    compiled = torch.compile(
        function, backend="tvm", options={"strict": True, "tune": "off"}, **{"dynamic": False} | settings
    )
    with only_family(family, pick, beside=FAMILIES.keys() - {HOPPER, UNFUSED, LIBRARY}), observe() as compilations:
        run = Run(compiled, gradients(compiled, leaves, weights), compilations)
    assert_ran_on(family, run)
    return run


def assert_accurate(got, dense, leaves, weights):
    """At most twice the error of plain PyTorch in the same types."""
    want = gradients(dense, [each.detach().double() for each in leaves], weights)
    for ours, plain in zip(
        relative_errors(got, want), relative_errors(gradients(dense, leaves, weights), want), strict=True
    ):
        assert ours <= 2 * plain + 2e-6


def random_problem(rng, device, dtype, *, large):
    """Operands as a projection lays them out, and the gradient of the result."""
    batch, key_heads, sharing = rng.randint(1, 2), rng.randint(1, 2), rng.choice((1, 2))
    queries, keys, width = rng.choice((17, 70, 260)), rng.choice((64, 131, 270)), rng.choice((16, 32, 72))
    if large:
        queries, keys = (rng.choice((1024, rng.randint(2, 2500))) for _ in range(2))
        key_heads, width = rng.randint(1, 8), rng.choice((64, 64, 128, 128, 96, 256))
    *operands, weight = (
        torch.randn(batch, length, count, width).to(device, dtype).transpose(1, 2)
        for length, count in ((queries, key_heads * sharing), *[(keys, key_heads)] * 2, (queries, key_heads * sharing))
    )
    return operands, [weight]


def any_config(rng):
    choice, grouped = rng.randrange(840), rng.random() < 0.5
    return lambda configs: (
        [configs[choice % len(configs)]]
        if not grouped
        else [next((c for c in configs if c.get("grouped")), configs[0])]
    )


def check_flex(device, dtype, family, seed, *, large=False):
    rng = random.Random(f"{family} {seed}")
    torch.manual_seed(seed)
    operands, weights = random_problem(rng, device, dtype, large=large)
    (batch, heads, queries, _), keys = operands[0].shape, operands[1].shape[2]
    kind = SCORES[seed % len(SCORES)].replace("lowest", "soft cap")  # a huge log-sum hides how many keys it has
    score_mod = random_score(kind, batch, heads, queries, keys, device)
    pattern = MASKS[(seed * 2 + seed // len(SCORES) + 1) % len(MASKS)]
    mask_mod = random_mask(pattern, rng, batch, queries, keys, device)
    shared, size = (pattern != "heads", rng.choice((128, 128, 64, (64, 128), (256, 128))))
    blocks = mask_mod and flex.create_block_mask(
        mask_mod, batch, None if shared else heads, queries, keys, device, BLOCK_SIZE=size
    )
    weights += [torch.randn(batch, heads, queries, device=device)] * (rng.random() < 0.4)

    def attend(*operands):
        request = flex.AuxRequest(lse=len(weights) > 1)
        out, extra = flex.flex_attention(*operands, score_mod, blocks, enable_gqa=True, return_aux=request)
        return [out, extra.lse][: len(weights)]

    def dense(*operands):
        return dense_attention(*operands, score_mod, mask_mod)[: len(weights)]

    assert_accurate(train_on(family, attend, operands, weights, any_config(rng)).output, dense, operands, weights)


@pytest.mark.parametrize("seed", slow_after(2, range(21)))
def test_random_variants(cuda_like, seed):
    check_flex(cuda_like(cores=1 + seed % 2 * 2), (torch.float16, torch.bfloat16)[seed // 2 % 2], HOPPER, seed)


@pytest.mark.gpu
@pytest.mark.parametrize("seed", range(21, 35))
def test_larger_random_variants(cuda_like, seed):
    check_flex(cuda_like(cores=20), (torch.float16, torch.bfloat16)[seed // 2 % 2], HOPPER, seed, large=True)


@pytest.mark.parametrize("seed", slow_after(1, range(1, 8)))
def test_random_variants_in_float32(device, seed):
    check_flex(device, torch.float32, UNFUSED, seed)


SDPA_MASKS = ["causal", "padding", "documents", "none", "bias", "empty rows"]


def check_sdpa(device, seed, *, large=False):
    rng, dtype, kind = random.Random(seed), (torch.float16, torch.bfloat16)[seed // 2 % 2], SDPA_MASKS[seed % 6]
    torch.manual_seed(seed)
    operands, weights = random_problem(rng, device, dtype, large=large)
    (batch, heads, queries, width), keys = operands[0].shape, operands[1].shape[2]
    if kind not in ("causal", "none") and width > 128:
        operands[1:] = [each.repeat_interleave(heads // each.shape[1], 1) for each in operands[1:]]
    lengths, bias = (
        torch.randint(1, keys + 1, (batch,), device=device),
        torch.randn(1, heads, queries, keys).to(device, dtype),
    )
    mask_mod = (
        (lambda b, h, q, k: k < lengths[b])
        if kind == "padding"
        else random_mask(kind.replace("bias", "none"), rng, batch, queries, keys, device)
    )
    mask = bias if kind == "bias" else mask_mod and flex.create_mask(mask_mod, batch, 1, queries, keys, device)
    mask = {"causal": None, "padding": mask[:, :, :1] if kind == "padding" else None}.get(kind, mask)

    if kind == "empty rows":  # for cuDNN, PyTorch turns False into a finite number
        mask = torch.where(mask, 0, -torch.inf).to(dtype)

    def attend(*operands):
        return [F.scaled_dot_product_attention(*operands, mask, is_causal=kind == "causal", enable_gqa=True)]

    def dense(*operands):
        return dense_attention(*operands, (lambda s, b, h, q, k: s + bias[0, h]) if kind == "bias" else None, mask_mod)[
            :1
        ]

    assert_accurate(train_on(HOPPER, attend, operands, weights, any_config(rng)).output, dense, operands, weights)


@pytest.mark.parametrize("seed", slow_after(2, range(18)))
def test_scaled_dot_product_attention(cuda_like, seed):
    check_sdpa(cuda_like(cores=1 + seed % 2 * 2), seed)


@pytest.mark.gpu
@pytest.mark.parametrize("seed", range(18, 30))
def test_larger_scaled_dot_product_attention(cuda_like, seed):
    check_sdpa(cuda_like(cores=20), seed, large=True)


def causal_problem(device, length=200, width=32, heads=2, key_heads=1, dtype=torch.float16):
    query, weight, key, value = (
        torch.randn(1, n, length, width).to(device, dtype) for n in (heads, heads, key_heads, key_heads)
    )
    return [query, key, value], [weight]


def causal(*operands):
    return [F.scaled_dot_product_attention(*operands, is_causal=True, enable_gqa=True)]


def dense_causal(*operands):
    return dense_attention(*operands, None, lambda b, h, q, k: q >= k)[:1]


@pytest.mark.parametrize(
    ("width", "config"),
    [
        (128, {"columns": [64], "bulk": False, "grouped": True}),
        slow(64, {"columns": [128], "bulk": True}),
        slow(64, {"columns": [128, 128], "grouped": True}),
        slow(64, {"columns": [64], "groups": 1}),
        slow(256, {}),
    ],
)
def test_each_design(cuda_like, width, config):
    problem = causal_problem(cuda_like(cores=1), 150, width)
    assert_accurate(
        train_on(HOPPER, causal, *problem, lambda configs: [configs[0] | config]).output, dense_causal, *problem
    )


@pytest.mark.gpu
@pytest.mark.parametrize("width", [64, 128])
@pytest.mark.parametrize("number", range(5))
def test_each_config_on_long_sequences(cuda_like, width, number):
    problem = causal_problem(cuda_like(cores=20), 2100, width, 8, 4, torch.bfloat16)
    run = train_on(HOPPER, causal, *problem, lambda configs: [configs[number]])
    assert_accurate(run.output, dense_causal, *problem)


@pytest.mark.gpu
@pytest.mark.parametrize("kind", ["cudnn", "flash", "efficient"])
@pytest.mark.parametrize(("ours", "length"), [(HOPPER, 200), ("hopper_attention", 216)])
def test_library_kernels_share_their_log_sums_with_ours(cuda_like, tmp_path, kind, ours, length):
    problem = causal_problem(cuda_like(), length, 64, 2, 2)
    mask = torch.ones(length, length, dtype=torch.bool, device="cuda").tril() if kind == "efficient" else None
    attend = causal if mask is None else lambda *operands: [F.scaled_dot_product_attention(*operands, mask)]
    compiled = torch.compile(attend, backend="tvm", options={"strict": True, "tune": "off", "cache_dir": str(tmp_path)})
    with only_family(LIBRARY, lambda _: [{"kind": kind}], beside=[ours]), observe() as compilations:
        run = Run(compiled, gradients(compiled, *problem), compilations)
    assert run.kernels[ours] == run.kernels[LIBRARY] == 1
    assert_accurate(run.output, dense_causal, *problem)


@pytest.mark.gpu
@pytest.mark.parametrize("columns", [[64], [64, 128]], ids=["fused", "two passes"])
def test_each_replay_hands_out_all_tiles_again(cuda_like, columns):
    """Each step has other values, so that a result left over from the step before would show."""
    device = cuda_like(cores=3)
    blocks = flex.create_block_mask(lambda b, h, q, k: q >= k, None, None, 512, 512, device)
    operands, weights = causal_problem(device, 512, 128, 2, 2)

    def attend(*operands):
        return [flex.flex_attention(*operands, block_mask=blocks)]

    run = train_on(HOPPER, attend, operands, weights, lambda configs: [configs[0] | {"columns": columns}])
    for _ in range(10):
        weights[0].normal_()
        assert_accurate(gradients(run.function, operands, weights), dense_causal, operands, weights)


@pytest.mark.gpu
def test_pytorchs_backward_pass_takes_our_log_sums(cuda_like, monkeypatch):
    """The first rows see no key."""
    monkeypatch.delitem(RULES, "aten._scaled_dot_product_efficient_attention_backward.default")
    operands, weights = causal_problem(cuda_like(), 200, 64, 2, 2)
    leaves = [*operands, torch.randn(1, 2, 200, 200, dtype=torch.float16, device="cuda")]
    hidden = torch.ones(200, 200, dtype=torch.bool, device="cuda").triu(-2)

    def attend(query, key, value, bias):
        return [F.scaled_dot_product_attention(query, key, value, bias.masked_fill(hidden, -torch.inf))]

    def dense(query, key, value, bias):
        return dense_attention(query, key, value, lambda s, b, h, q, k: s + bias[0, h], lambda b, h, q, k: q > k + 2)[
            :1
        ]

    compiled = torch.compile(attend, backend="tvm", options={"strict": True, "tune": "off"})
    with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.EFFICIENT_ATTENTION), observe() as compilations:
        run = Run(compiled, gradients(compiled, leaves, weights), compilations)
    assert run.kernels["hopper_attention"] == 1
    assert "aten._scaled_dot_product_efficient_attention_backward.default" in run.fallbacks
    assert_accurate(run.output, dense, leaves, weights)


def with_bias(query, key, value, bias):
    """The memory-efficient op, as PyTorch calls it on a GPU for a mask that needs a gradient."""
    mask = bias.expand(*query.shape[:3], key.shape[2])
    return torch.ops.aten._scaled_dot_product_efficient_attention(query, key, value, mask, True)[:1]


def dense_with_bias(query, key, value, bias):
    return [torch._safe_softmax(query @ key.mT * query.shape[3] ** -0.5 + bias, -1) @ value]


def bias_problem(device, axes, queries=70, keys=136, width=16, dtype=torch.float16):
    """The bias varies along these of the axes "bhqk". It hides some keys, and may hide all from the first query."""
    query, weight, key, value = (torch.randn(2, 3, n, width).to(device, dtype) for n in (queries, queries, keys, keys))
    bias = torch.randn([n if axis in axes else 1 for axis, n in zip("bhqk", (2, 3, queries, keys), strict=True)])
    bias[..., -9:] = bias[:, :, : "q" in axes] = -torch.inf
    return [query, key, value, bias.to(device, dtype)], [weight]


def stores_all_scores(run, leaves):
    count = math.prod(leaves[0].shape[:3]) * leaves[1].shape[2]
    return any(value.size == count for choice in run.choices for value in choice.step.writes())


@pytest.mark.parametrize(
    ("axes", "width"), [("hqk", 16), slow("bhqk", 64), slow("bqk", 128), slow("qk", 256), slow("bk", 32)]
)
def test_gradient_of_a_mask(cuda_like, axes, width):
    problem = bias_problem(cuda_like(), axes, width=width)
    run = train_on(HOPPER, with_bias, *problem)
    assert_accurate(run.output, dense_with_bias, *problem)
    assert stores_all_scores(run, problem[0]) == (axes == "bhqk")


@pytest.mark.slow
def test_gradient_of_a_mask_alone_under_deterministic_algorithms(cuda_like):
    (*operands, bias), weights = bias_problem(cuda_like(), "hqk", dtype=torch.bfloat16)
    torch.use_deterministic_algorithms(True)
    try:
        run = train_on(HOPPER, partial(with_bias, *operands), [bias], weights)
        assert torch.equal(*run.output, *gradients(run.function, [bias], weights))
    finally:
        torch.use_deterministic_algorithms(False)
    assert stores_all_scores(run, operands)
    assert_accurate(run.output, lambda bias: dense_with_bias(*(x.to(bias) for x in operands), bias), [bias], weights)


@pytest.mark.slow
def test_gradient_of_a_mask_that_is_also_read_whole(cuda_like):
    """Only one of its readers sums it."""
    (*operands, bias), weights = bias_problem(cuda_like(), "hqk")
    leaves = [*operands, bias, torch.zeros_like(bias).repeat(2, 1, 1, 1)]

    def added_to(function):
        return lambda query, key, value, shared, own: function(query, key, value, shared + own)

    run = train_on(HOPPER, added_to(with_bias), leaves, weights)
    assert_accurate(run.output, added_to(dense_with_bias), leaves, weights)


@pytest.mark.slow
def test_gradient_of_a_table_of_relative_positions_at_lengths_that_vary(cuda_like):
    device = cuda_like(cores=2)

    def from_table(function):
        def attend(query, key, value, table):
            at = torch.arange(query.shape[2], device=device)
            return function(query, key, value, table[:, (at[:, None] - at).clamp(-8, 7) + 8].to(query.dtype))

        return attend

    options = {"strict": True, "tune": "off"}
    compiled = torch.compile(from_table(with_bias), backend="tvm", options=options)
    with only_family(HOPPER, beside=FAMILIES.keys() - {UNFUSED, LIBRARY}), observe() as compilations:
        for length in (70, 99):
            (*operands, _), weights = bias_problem(device, "k", length, length)
            for each in operands:
                torch._dynamo.mark_dynamic(each, 2)
            leaves = [*operands, torch.randn(3, 16, device=device)]
            assert_accurate(gradients(compiled, leaves, weights), from_table(dense_with_bias), leaves, weights)
    assert_ran_on(HOPPER, Run(compiled, None, compilations))


@pytest.mark.gpu
@pytest.mark.parametrize("axes", ["hqk", "bhqk"])
def test_the_library_races_for_the_gradient_of_a_mask(cuda_like, axes):
    problem = bias_problem(cuda_like(cores=20), axes, 300, 520, 64, torch.bfloat16)
    compiled = torch.compile(lambda *x: [F.scaled_dot_product_attention(*x)], backend="tvm", options={"strict": True})
    with observe() as compilations:
        assert_accurate(gradients(compiled, *problem), dense_with_bias, *problem)
    trials = [trial for choice in compilations[1].choices for trial in choice.trials if not trial.error]
    assert {HOPPER, LIBRARY} <= {trial.family for trial in trials}


@pytest.mark.parametrize("dynamic", [False, slow(True)])
@pytest.mark.parametrize("kind", ["cudnn", slow("efficient"), slow("flash")])
def test_each_of_pytorchs_ops_is_lowered(cuda_like, kind, dynamic):
    """Called by name, they can be traced on the CPU too."""
    operands, weights = causal_problem(cuda_like(), 70, 16, 2, 2)
    op = getattr(torch.ops.aten, f"_scaled_dot_product_{kind}_attention")
    arguments = (0.0, True) if kind == "flash" else (None, True, 0.0, True)
    packed = torch.stack(operands)
    if dynamic:
        torch._dynamo.mark_dynamic(packed, 3)
    run = train_on(HOPPER, lambda packed: op(*packed.unbind(), *arguments)[:1], [packed], weights, dynamic=None)
    assert_accurate(run.output, lambda packed: dense_causal(*packed), [packed], weights)


def test_deterministic_algorithms_use_no_atomics(cuda_like):
    problem = causal_problem(cuda_like(), 140, 16)
    torch.use_deterministic_algorithms(True)
    try:
        run = train_on(HOPPER, causal, *problem)
        assert all(map(torch.equal, run.output, gradients(run.function, *problem)))
    finally:
        torch.use_deterministic_algorithms(False)
    assert [len(choice.winner.config["columns"]) for choice in run.choices if choice.winner.family == HOPPER] == [2]
    assert_accurate(run.output, dense_causal, *problem)


@pytest.mark.slow
def test_keys_and_values_that_need_no_gradient(cuda_like):
    (query, *others), weights = causal_problem(cuda_like(), 70, 16)
    run = train_on(HOPPER, lambda query: causal(query, *others), [query], weights)
    assert_accurate(
        run.output, lambda query: dense_causal(query, *(each.to(query) for each in others)), [query], weights
    )


@pytest.mark.parametrize(("family", "dtype"), [slow(HOPPER, torch.float16), (UNFUSED, torch.float32)])
def test_gradients_of_captured_tensors(cuda_like, family, dtype):
    """A table that is read twice, once at negative indices, and a slope for each head. The batch shares its keys."""
    device = cuda_like() if family == HOPPER else "cpu"
    (query, *others), (weight,) = causal_problem(device, 140, 16, dtype=dtype)
    leaves = [
        torch.cat([query, query.flip(2)]),
        *others,
        torch.randn(140, 2, device=device),
        torch.rand(2, device=device),
    ]
    blocks = flex.create_block_mask(lambda b, h, q, k: q >= k, 2, None, 140, 140, device)

    def score(table, slopes):
        return lambda s, b, h, q, k: s * slopes[h] + table[k - q, h] * table[q, b]

    def attend(query, key, value, *captured):
        return [flex.flex_attention(query, key, value, score(*captured), blocks, enable_gqa=True)]

    def dense(query, key, value, *captured):
        return dense_attention(query, key, value, score(*captured), blocks.mask_mod)[:1]

    weights = [torch.cat([weight, -weight])]
    assert_accurate(train_on(family, attend, leaves, weights).output, dense, leaves, weights)


@pytest.mark.parametrize("spelling", ["padding", slow("flex")])
def test_lengths_that_vary(cuda_like, spelling):
    device = cuda_like(cores=2)

    def request(length):
        operands, weights = causal_problem(device, length, 16, 2, 2)
        mask_mod = random_mask(
            "documents" if spelling == "flex" else "prefix", random.Random(0), 1, length, length, device
        )
        create = flex.create_block_mask if spelling == "flex" else flex.create_mask
        return operands, weights, create(mask_mod, 1, 1, length, length, device), mask_mod

    def attend(mask, *operands):
        return [
            flex.flex_attention(*operands, block_mask=mask)
            if spelling == "flex"
            else F.scaled_dot_product_attention(*operands, mask)
        ]

    compiled = torch.compile(attend, backend="tvm", options={"strict": True, "tune": "off", "background": False})
    with only_family(HOPPER, beside=FAMILIES.keys() - {UNFUSED, LIBRARY}), observe() as compilations:
        for length in (150, 129, 255):
            operands, weights, mask, mask_mod = request(length)
            for tensor, axes in [(each, [2]) for each in operands] + [(mask, [2, 3])] * (spelling != "flex"):
                torch._dynamo.maybe_mark_dynamic(tensor, axes)
            got = gradients(partial(compiled, mask), operands, weights)
            assert_accurate(
                got,
                partial(lambda mod, *operands: dense_attention(*operands, None, mod)[:1], mask_mod),
                operands,
                weights,
            )
    run = Run(compiled, None, compilations)
    assert_ran_on(HOPPER, run, 1 + (spelling == "flex"))  # whose mask has lengths that Dynamo first takes as fixed


def test_a_gradient_that_is_not_lowered_warns():
    problem = causal_problem("cpu", 20, 16, 1, 1, torch.float32)
    table = torch.randn(20, requires_grad=True)
    compiled = torch.compile(
        lambda *operands: flex.flex_attention(*operands, lambda s, b, h, q, k: s + table[q]), backend="tvm"
    )
    torch.use_deterministic_algorithms(True)
    try:
        with pytest.warns(FallbackWarning, match="flex_attention_backward runs in PyTorch"):
            compiled(*(each.requires_grad_() for each in problem[0])).sum().backward()
    finally:
        torch.use_deterministic_algorithms(False)
