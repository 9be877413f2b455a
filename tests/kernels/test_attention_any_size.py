"""Each attention kernel, built once for ranges of batch, queries and keys that cross its tiles' edges."""

import pytest
import torch
import torch.nn.functional as F
from any_size import assert_like_eager
from attention_support import attention_steps
from support import only_family
from torch.nn.attention import SDPBackend, sdpa_kernel

from torch_tvm_backend import compiler
from torch_tvm_backend.ir.instances import symbols_of


def heads(batch, length, count, device, dtype=torch.float16, width=16):
    return torch.randn(batch, length, count, width).to(device, dtype).transpose(1, 2)


def real_tokens(batch, length, device):
    """Padded on either side."""
    starts, ends = torch.randint((length + 1) // 2, (2, batch, 1))
    return ((torch.arange(length) >= starts) & (torch.arange(length) < length - ends)).to(device)


def shared(x):
    return x[:, :, None].expand(-1, -1, 2, -1, -1).flatten(1, 2)


def padded_texts(device, dtype=torch.float16):
    def attend(query, key, value, real):
        return F.scaled_dot_product_attention(query, key, value, real[:, None, None])

    return attend, lambda b, n: [*(heads(b, n, 2, device, dtype) for _ in range(3)), real_tokens(b, n, device)]


def prompts(device, dtype=torch.float16):
    def attend(query, key, value):
        return F.scaled_dot_product_attention(query, shared(key), shared(value), is_causal=True)

    return attend, lambda n: [heads(1, n, count, device, dtype) for count in (4, 2, 2)]


def biased(device, dtype=torch.float16):
    """The mask's pitch is the number of keys, so its rows are unaligned."""

    def attend(query, key, bias):
        return F.scaled_dot_product_attention(query, key, key, bias)

    def make(queries, keys):
        bias = torch.randn(1, 2, queries, keys).to(device, dtype)
        return [heads(1, queries, 2, device, dtype), heads(1, keys, 2, device, dtype), bias]

    return attend, make


def after_a_cache(device, dtype=torch.float16):
    """A band whose edge varies."""

    def attend(new, past):
        key, positions = torch.cat([past, new], 2), torch.arange(new.shape[2], device=device) + past.shape[2]
        visible = torch.arange(key.shape[2], device=device) <= positions[:, None]
        return F.scaled_dot_product_attention(shared(new), shared(key), shared(key), visible)

    return attend, lambda new, past: [heads(1, length, 2, device, dtype) for length in (new, past)]


def decoding(device, dtype=torch.float16):
    def attend(query, key, value, real):
        return F.scaled_dot_product_attention(query, shared(key), shared(value), real[:, None, None])

    def make(b, n):
        key, value = (heads(b, n, 1, device, dtype) for _ in range(2))
        return [heads(b, 1, 2, device, dtype), key, value, real_tokens(b, n, device)]

    return attend, make


def unmasked_decoding(device, dtype=torch.float16):
    def attend(query, key):
        return F.scaled_dot_product_attention(query, key, key)

    return attend, lambda n: [heads(1, 1, 1, device, dtype), heads(1, n, 1, device, dtype)]


def check(family, case, ranges, config=0, tolerance=4e-3):
    with only_family(family, lambda configs: [configs[config % len(configs)]]):
        run = assert_like_eager(*case, ranges, tolerance=tolerance)
    assert run.kernels[family] == 1 and not run.fallbacks, (run.kernels, run.fallbacks)


slow = pytest.mark.slow
TILED = [
    (padded_texts, [(2, 3), (9, 100)]),
    (prompts, [(33, 290)]),
    pytest.param(padded_texts, [(2, 3), (120, 270)], marks=slow),  # where each row's range of keys is found first
    pytest.param(biased, [(2, 70), (9, 141)], marks=slow),
    pytest.param(after_a_cache, [(9, 140), (2, 130)], marks=slow),
]


@pytest.mark.parametrize("config", [0, pytest.param(1, marks=slow), pytest.param(-1, marks=slow)])
@pytest.mark.parametrize(("case", "ranges"), TILED)
@pytest.mark.parametrize("family", ["hopper_attention", "attention"])
def test_many_queries(cuda_like, family, case, ranges, config):
    check(family, case(cuda_like(cores=5)), ranges, config)


@pytest.mark.parametrize("config", [0, *(pytest.param(n, marks=slow) for n in (1, 2, -1))])
@pytest.mark.parametrize(
    ("case", "ranges"),
    [
        (decoding, [(2, 3), (9, 600)]),
        (biased, [(2, 11), (9, 70)]),
        pytest.param(unmasked_decoding, [(2, 2100)], marks=slow),
        pytest.param(after_a_cache, [(2, 3), (9, 70)], marks=slow),
    ],
)
def test_few_queries(cuda_like, case, ranges, config):
    check("split_attention", case(cuda_like(cores=16)), ranges, config)


@pytest.mark.parametrize(
    ("case", "ranges"), [(prompts, [(9, 70)]), (decoding, [(2, 3), (9, 70)]), (biased, [(2, 11), (9, 70)])]
)
def test_the_library_on_a_gpu(cuda_like, case, ranges):
    check("library", case(cuda_like()), ranges)


@pytest.mark.parametrize(
    ("family", "case", "ranges"),
    [
        ("library", decoding, [(2, 3), (9, 40)]),
        ("library", padded_texts, [(2, 3), (9, 40)]),
        ("spare_attention", padded_texts, [(2, 3), (9, 40)]),
        pytest.param("unfused_attention", prompts, [(250, 600)], marks=slow),
    ],
)
def test_float32(device, family, case, ranges):
    check(family, case(device, torch.float32), ranges, tolerance=1e-4)


def test_the_cpu_kernel_follows_a_band():
    check("cpu_attention", after_a_cache("cpu", torch.float32), [(9, 140), (2, 130)], tolerance=1e-5)


@pytest.mark.gpu
def test_shared_heads_with_a_mask_stay_fused_without_cudnn():
    def attend(query, key, value, real):
        return F.scaled_dot_product_attention(query, key, value, real[:, None, None], enable_gqa=True)

    compiled = torch.compile(attend, backend="tvm", options={"strict": True, "tune": "off"})
    backends = [SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
    with torch.no_grad(), sdpa_kernel(backends), compiler.observe() as seen:
        for length in (41, 64, 127):
            key, value = torch.randn(2, 2, 2, length, 16, device="cuda").half()
            args = heads(2, 1, 8, "cuda").contiguous(), key.clone(), value.clone(), real_tokens(2, length, "cuda")
            for tensor, axis in zip(args[1:], (2, 2, 1), strict=True):
                torch._dynamo.maybe_mark_dynamic(tensor, axis)
            torch.testing.assert_close(compiled(*args), attend(*args), rtol=4e-3, atol=4e-3)
    (run,) = seen
    (step,) = attention_steps(choice.step for choice in run.choices)
    assert step.key.shape[1] == 2 and symbols_of(step)
