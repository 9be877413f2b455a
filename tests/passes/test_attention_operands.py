"""Masks and repeated keys, as transformers and hand-written models build them."""

import pytest
import torch
import torch.nn.functional as F
from attention_support import attention_steps, optimized_steps, run_on
from support import assert_as_accurate_as_eager, compile_and_run

from torch_tvm_backend.ir.steps import Call
from torch_tvm_backend.ops.contraction import Matmul

SIZES = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4, "vocab_size": 99}
LENGTH = 20
IDS = torch.zeros(2, LENGTH, dtype=torch.long)


def model_of(kind, **changes):
    transformers = pytest.importorskip("transformers")
    config = getattr(transformers, f"{kind}Config")(**SIZES | changes)
    return getattr(transformers, f"{kind}Model")(config).eval().half()


def test_llamas_mask_becomes_the_causal_flag_and_is_never_built():
    steps = optimized_steps(model_of("Llama", num_key_value_heads=2), IDS, use_cache=False)
    assert [(step.causal, step.mask, step.key.shape[1]) for step in attention_steps(steps)] == [(True, None, 2)] * 2
    steps = [step for step in steps if step.outputs()]  # only the CPU checks indices in a step of its own
    assert [step.summary() for step in steps if isinstance(step, Call) or step.outputs()[0].dtype == "bool"] == []


def test_a_sliding_window_becomes_a_band_and_layers_share_one_row_of_padding():
    model = model_of("Mistral", num_key_value_heads=1, sliding_window=9)
    first, second = attention_steps(optimized_steps(model, IDS, IDS + 1, use_cache=False))
    assert first.band == second.band == (-8, 0) and first.key.shape[1] == 1
    assert first.mask == second.mask and first.mask.without_repeats().shape == (2, 1, 1, LENGTH) and first.boolean


def test_a_static_cache_is_read_in_place():
    model = model_of("Llama", num_key_value_heads=2)
    cache = pytest.importorskip("transformers").StaticCache(model.config, max_cache_len=64)
    with torch.no_grad():
        model(IDS, past_key_values=cache)
    first, second = attention_steps(optimized_steps(model, IDS[:, :1], past_key_values=cache))
    assert first.key.shape == first.value.shape == (2, 2, 64, 16) and first.mask == second.mask


def distance():
    return torch.arange(LENGTH) - torch.arange(LENGTH)[:, None]


def with_one_hole():
    return (distance() <= 0) & ((distance() != -3) | (torch.arange(LENGTH) != 5))


def lowest_above(diagonal):
    return torch.full((LENGTH, LENGTH), torch.finfo(torch.float16).min).half().triu(diagonal)


@pytest.mark.parametrize(
    ("build", "diagonals"),
    [
        (lambda: torch.ones(LENGTH, LENGTH, dtype=torch.bool).tril(), (1 - LENGTH, 0)),
        (lambda: distance().abs() <= 4, (-4, 4)),
        (lambda: distance() < LENGTH, (1 - LENGTH, LENGTH - 1)),
        (lambda: lowest_above(1), (1 - LENGTH, 0)),
        (lambda: F.pad((distance() <= 2).half().log(), (0, 4))[:, :LENGTH], (1 - LENGTH, 2)),
        (lambda: torch.where(distance() > 0, -65504.0, 0.0).half(), (1 - LENGTH, 0)),
        (lambda: lowest_above(0), None),  # the first query sees no key, and so averages them all
        (with_one_hole, None),
        (lambda: torch.stack([distance() <= 0, distance() <= 1])[None], None),
        (lambda: torch.rand(LENGTH, LENGTH) < 2, None),
        (lambda: (distance() > 0).half() * -3, None),
    ],
)
def test_only_a_known_mask_that_is_exactly_a_band_is_dropped(build, diagonals):
    def attend(x):
        return F.scaled_dot_product_attention(x, x, x, build())

    (step,) = attention_steps(optimized_steps(attend, torch.randn(1, 2, LENGTH, 16).half()))
    assert (None if step.mask else step.diagonals) == diagonals


@pytest.mark.parametrize("queries", [1, LENGTH])
def test_a_finite_mask_as_pytorch_makes_for_cudnn(cuda_like, queries):
    device = cuda_like()

    def attend(query, key, value, real):
        causal = torch.arange(300, device=device) <= torch.arange(queries, device=device)[:, None] + 9
        mask = torch.where(~(causal & real[:, None, None]), -65504.0, query.new_zeros(()))
        return F.scaled_dot_product_attention(query, key, value, mask)

    query, key, value = (torch.randn(2, 1, length, 16).to(device, torch.bfloat16) for length in (queries, 300, 300))
    real = torch.arange(300, device=device) >= torch.tensor([[0], [12]], device=device)  # some rows see no key
    want = attend(query.float(), key.float(), value.float(), real)
    value[0, :, 200:] = torch.nan  # which must be skipped
    got = run_on("split_attention" if queries == 1 else "attention", attend, query, key, value, real).output
    torch.testing.assert_close(got.float(), want, rtol=0.016, atol=0.01)


def test_keys_that_are_tiled_and_not_interleaved_keep_their_copy():
    def attend(query, key):
        return F.scaled_dot_product_attention(query, key.repeat(1, 2, 1, 1), key.repeat(1, 2, 1, 1))

    args = (torch.randn(1, heads, LENGTH, 16).half() for heads in (4, 2))
    assert attention_steps(optimized_steps(attend, *args))[0].key.shape[1] == 4


def test_layers_share_the_survey_of_their_mask(cuda_like):
    device = cuda_like()

    def layers(query, key, real):
        for _ in range(3):
            query = F.scaled_dot_product_attention(query, key, key, real)
        return query

    query, key = (torch.randn(1, 1, length, 16).to(device, torch.float16) for length in (20, 160))
    args = query, key, torch.arange(160, device=device)[None] < 50
    run = run_on("attention", layers, *args)
    _mask, *others = run.compilations[0].graph.steps
    assert [step.name for step in others] == ["reduce", *["attention"] * 3]
    assert_as_accurate_as_eager(run.output, layers, *args)


@pytest.mark.gpu
def test_shared_heads_with_a_mask_stay_fused_without_cudnn():
    def attend(query, key, value, position):
        mask = torch.arange(256, device="cuda") <= position
        return F.scaled_dot_product_attention(query, key, value, mask, enable_gqa=True)

    query, key, value = (torch.randn(2, *shape, 64).cuda().half() for shape in ((8, 1), (2, 256), (2, 256)))
    args, backends = (query, key, value, torch.tensor([[99]]).cuda()), torch.nn.attention.SDPBackend
    with torch.nn.attention.sdpa_kernel([backends.EFFICIENT_ATTENTION, backends.MATH]):
        run = run_on("split_attention", attend, *args)
    _mask, attention = run.compilations[0].graph.steps
    assert attention.name == "split_attention"
    assert_as_accurate_as_eager(run.output, attend, *args)


class LikeWhisper(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.q, self.k, self.v = (torch.nn.Linear(32, 32, bias=bias) for bias in (True, False, True))

    def forward(self, x):
        parts = self.q(x) * 0.3, self.k(x), self.v(x)
        heads = (part.unflatten(-1, (2, 16)).transpose(1, 2).contiguous() for part in parts)
        return F.scaled_dot_product_attention(*heads, scale=1.0)


def test_a_scaled_query_and_a_missing_bias_leave_one_projection(cuda_like):
    device = cuda_like()
    model, x = LikeWhisper().to(device, torch.float16), torch.randn(1, 40, 32).to(device, torch.float16)
    run = compile_and_run(model, x, freeze=True, tune="off")
    steps = [choice.step for choice in run.choices]
    assert [step.scale for step in attention_steps(steps)] == [0.3]
    assert [step.columns for step in steps if isinstance(step, Matmul)] == [96]
    assert_as_accurate_as_eager(run.output, model, x)
