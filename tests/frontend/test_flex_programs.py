"""`flex_attention` as programs use it, against PyTorch's unfused form."""

import math
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from support import compile_and_run, slow
from torch import nn
from torch.nn.attention.experimental._paged_attention import PagedAttention
from torch.nn.attention.flex_attention import and_masks, create_block_mask, flex_attention, or_masks
from torch.testing import assert_close

import torch_tvm_backend
from torch_tvm_backend import compiler
from torch_tvm_backend.ir.size import highest

pytestmark = pytest.mark.filterwarnings(
    "error::torch_tvm_backend.errors.FallbackWarning", "ignore:flex_attention called"
)
CLOSE = {"rtol": 2e-5, "atol": 2e-5}


@pytest.fixture(autouse=True)
def _inference(without_tf32):
    with torch.no_grad():
        yield


def compiled(function, dynamic=None, **options):
    options = {"strict": True, "tune": "off", "background": False, **options}
    return torch.compile(function, backend="tvm", dynamic=dynamic, options=options)


def operands(device, queries=150, keys=None):
    return [torch.randn(2, 2, length, 16, device=device) for length in (queries, keys or queries, keys or queries)]


def causal(b, h, q, k):
    return q >= k


def assert_like_eager(function, *args, **kwargs):
    assert_close(function(*args, **kwargs), flex_attention(*args, **kwargs), **CLOSE)


class Layer(nn.Module):
    def __init__(self, device):
        super().__init__()
        self.linear, self.slopes = nn.Linear(32, 96), nn.Parameter(torch.randn(2))
        self.document = nn.Buffer(torch.zeros(150, dtype=torch.int64))
        self.to(device).pack(40)

    def pack(self, length):
        self.document.copy_(torch.arange(150) // length)

        def visible(b, h, q, k):
            return self.document[q] == self.document[k]

        self.blocks = create_block_mask(visible, None, None, 150, 150, self.document.device, BLOCK_SIZE=32)

    def forward(self, x):
        heads = self.linear(x).unflatten(2, (3, 2, 16)).permute(2, 0, 3, 1, 4)
        return flex_attention(*heads, lambda s, b, h, q, k: s + self.slopes[h] * (q - k) / 50, self.blocks)


def test_windows_and_tables(device):
    ranks, allowed = torch.randint(-3, 3, (2, 12, 12), dtype=torch.int8), torch.rand(2, 144, 144) > 0.1
    ranks, allowed = ranks.to(device), allowed.to(device)

    def neighbours(b, h, q, k):
        return (((q // 12).clamp(2, 9) - k // 12).abs() <= 2) & (((q % 12).clamp(2, 9) - k % 12).abs() <= 2)

    def score_mod(score, b, h, q, k):
        return score + (k - q) * torch.exp2(-4.0 * (h + 1)) + ranks[h, q // 12, k % 12] + ((q >> 2) ^ (k << 1)) / 99

    dilated = and_masks(causal, lambda b, h, q, k: ((q - k) % 3 == 0) & allowed[b][q, k])
    blocks = create_block_mask(or_masks(neighbours, dilated), 2, None, 144, 144, device, BLOCK_SIZE=32)
    assert_like_eager(compiled(flex_attention), *operands(device, 144), score_mod, blocks)


@pytest.mark.parametrize("dynamic", [None, slow(True)])
def test_python_floats_that_vary(device, dynamic):
    attend = compiled(flex_attention, dynamic)
    for cap in (5.0, 2.5, 1.25, 7.5):
        assert_like_eager(attend, *operands(device), lambda s, *_: 2 * cap * torch.tanh(s / cap + math.sqrt(cap)))  # noqa: B023


@pytest.mark.slow
@pytest.mark.parametrize("kind", [int, torch.tensor])
def test_decoding_with_slices_of_a_mask(device, kind):
    attend, (query, *cache) = compiled(flex_attention), operands(device, 1, 512)
    whole = create_block_mask(causal, None, None, 512, 512, device)
    for position in (3, 200, 400, 511):
        blocks, offset = whole[:, :, position // 128], position if kind is int else kind(position, device=device)
        blocks.mask_mod, blocks.seq_lengths = lambda b, h, q, k: q + offset >= k, (1, 512)  # noqa: B023
        want = F.scaled_dot_product_attention(query, *(each[:, :, : position + 1] for each in cache))
        assert_close(attend(query, *cache, block_mask=blocks), want, **CLOSE)


@pytest.mark.slow
def test_tables_whose_lengths_are_symbols_of_their_own(device):
    attend = compiled(flex_attention)
    for length in (150, 200, 250):
        bias = torch.randn(2 * length, device=device)
        assert_like_eager(attend, *operands(device, length), lambda s, b, h, q, k: s + bias[q - k + length])  # noqa: B023


@pytest.mark.parametrize("on_gpu", [False, True], ids=["cpu", "cuda_like"])
@pytest.mark.parametrize("length", [1000, slow(1024)])
def test_a_block_mask_is_made_without_the_whole_mask(request, on_gpu, length):
    device = request.getfixturevalue("cuda_like")(cores=132) if on_gpu else "cpu"
    document = torch.arange(length, device=device) // 170
    arguments = and_masks(causal, lambda b, h, q, k: document[q] == document[k]), None, None, length, length, device
    run = compile_and_run(create_block_mask, *arguments, tune="off")
    assert not run.fallbacks
    assert max(highest(buffer.size) for choice in run.choices for buffer in choice.step.writes()) <= length
    for ours, theirs in zip(run.output.as_tuple(), create_block_mask(*arguments).as_tuple(), strict=True):
        assert not isinstance(theirs, torch.Tensor) or torch.equal(ours, theirs)


@pytest.mark.slow
def test_pytorchs_paged_attention_with_keys_shared_by_the_batch(device):
    cache, (query, key, value) = PagedAttention(12, 32, 2, device), operands(device, 128)
    pools, entries = torch.zeros(2, 1, 2, 12 * 32, 16, device=device), torch.arange(2, device=device)
    for length, entry in ((64, 1), (64, 0), (128, 1), (128, 0)):
        cache.reserve(entries[entry], torch.tensor(length, device=device))
    cache.assign(entries, torch.arange(128, device=device).expand(2, -1), key, value, *pools)
    blocks = create_block_mask(causal, 2, None, 128, 128, device, BLOCK_SIZE=32)
    got = compiled(flex_attention)(query, *pools, cache.get_score_mod(None), cache.convert_logical_block_mask(blocks))
    assert_close(got, F.scaled_dot_product_attention(query, key, value, is_causal=True), **CLOSE)


@pytest.mark.parametrize("option", ["freeze", slow("verify")])
def test_captured_weights_and_masks_that_change(device, option):
    layer, x = Layer(device), torch.randn(2, 150, 32, device=device)
    run = compiled(layer, **{option: True})
    for change in (lambda: None, layer.slopes.neg_, lambda: layer.pack(70)):
        change()
        assert_close(run(x), layer(x), **CLOSE)


def test_a_saved_graph_serves_only_its_own_score_and_mask(monkeypatch, tmp_path):
    monkeypatch.setenv("TORCH_TVM_SAVED_GRAPHS", "1")
    monkeypatch.setenv("TORCH_TVM_CACHE_DIR", str(tmp_path))

    def compilations(slope, reach):
        torch._dynamo.reset()
        blocks = create_block_mask(lambda b, h, q, k: q - k < reach, None, None, 150, 150, "cpu")
        with mock.patch.object(compiler, "_attempt", wraps=compiler._attempt) as attempt:
            assert_like_eager(compiled(flex_attention, False), *operands("cpu"), lambda s, *_: s * slope, blocks)
        return attempt.call_count

    assert [compilations(*each) for each in ((2, 9), (2, 9), (3, 9), (2, 8))] == [1, 0, 1, 1]


@pytest.mark.slow
def test_export(device, tmp_path):
    layer, x = Layer(device), torch.randn(2, 150, 32, device=device)
    torch_tvm_backend.export(layer, (x,), tmp_path / "layer.so")
    assert_close(torch.from_dlpack(torch_tvm_backend.load(tmp_path / "layer.so", device)(x)), layer(x), **CLOSE)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["Llama", "Gemma2"])
def test_transformers(device, kind):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 64, "intermediate_size": 64, "num_attention_heads": 4, "num_key_value_heads": 2}
    config = getattr(transformers, f"{kind}Config")(
        vocab_size=99, num_hidden_layers=2, head_dim=16, sliding_window=20, use_cache=False, **sizes
    )
    model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager").to(device).eval()
    ids, mask = torch.randint(99, (2, 50)).to(device), (torch.arange(50) < torch.tensor([[40], [50]])).to(device)
    want = model(ids, mask).logits
    model.set_attn_implementation("flex_attention")
    assert_close(compiled(model)(ids, mask).logits, want, rtol=1e-4, atol=1e-4)
