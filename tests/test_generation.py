"""transformers' own decoders."""

import copy
from collections import Counter

import pytest
import torch
from fused_steps import fused_steps

from torch_tvm_backend.compiler import observe
from torch_tvm_backend.ir.steps import Call
from torch_tvm_backend.ir.view import Role
from torch_tvm_backend.ops.attention import Attention
from torch_tvm_backend.ops.group.bundle import Bundle
from torch_tvm_backend.ops.projections import Projections

transformers = pytest.importorskip("transformers")
pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning")
_LAYERS = 2
_KINDS = ["llama", "qwen2", "qwen3", "gemma", "gpt2"]


def tiny(kind, device, dtype):
    sizes = {"hidden_size": 128, "num_hidden_layers": _LAYERS, "num_attention_heads": 4, "vocab_size": 211}
    sizes |= {} if kind == "gpt2" else {"intermediate_size": 192, "num_key_value_heads": 2, "head_dim": 32}
    tokens = {"bos_token_id": 1, "eos_token_id": 2, "pad_token_id": 0}
    # Weights this large, and a head of its own, keep the model from just repeating its last token.
    config = transformers.AutoConfig.for_model(
        kind, initializer_range=0.1, tie_word_embeddings=False, **sizes, **tokens
    )
    return transformers.AutoModelForCausalLM.from_config(config).eval().to(device, dtype)


def launches(steps):
    """Apart from attention, and from the checks of indices that only the CPU has."""
    return Counter(type(getattr(step, "pattern", step)) for step in steps if not isinstance(step, Call | Attention))


def expected_launches(kind):
    """Four products a layer and the head. Qwen3's norms of each head take one more launch a layer."""
    return {Projections: 4 * _LAYERS + 1, Bundle: 1 + _LAYERS * (kind == "qwen3")}


def generate(model, **settings):
    prompt = torch.arange(3, 11, device=model.device).view(2, 4)
    usual = {"max_new_tokens": 8, "min_new_tokens": 8, "do_sample": False, "cache_implementation": "static"}
    results = {"return_dict_in_generate": True, "output_logits": True}
    return model.generate(prompt, attention_mask=torch.ones_like(prompt), **usual | results | settings)


@pytest.mark.parametrize("kind", _KINDS)
def test_kernels_of_a_decoding_step(kind):
    model = tiny(kind, "cpu", torch.bfloat16)
    cache, token = transformers.StaticCache(model.config, max_cache_len=16), torch.ones(1, 1, dtype=torch.long)
    with torch.no_grad():
        model(token, past_key_values=cache)
    assert launches(fused_steps(model, token, past_key_values=cache)) == expected_launches(kind)


def assert_same_text(got, want, tolerance):
    """Up to the first choice that eager itself makes by less than the tolerance."""
    prompt = want.sequences.shape[1] - len(want.logits)
    for position, (ours, theirs) in enumerate(zip(got.logits, want.logits, strict=True), prompt):
        torch.testing.assert_close(ours, theirs, atol=tolerance, rtol=0)
        if not torch.equal(got.sequences[:, position], want.sequences[:, position]):
            chosen = [theirs.gather(1, each.sequences[:, position, None]) for each in (got, want)]
            torch.testing.assert_close(*chosen, atol=2 * tolerance, rtol=0)
            assert position > prompt, "no decoding step was compared"
            return


@pytest.mark.gpu
@pytest.mark.parametrize(("kind", "through"), [*((kind, "config") for kind in _KINDS), ("llama", "forward")])
def test_generate_on_a_gpu(kind, through):
    model, options = tiny(kind, "cuda", torch.float16), {"strict": True, "tune": "off"}
    want = generate(copy.deepcopy(model), disable_compile=True)
    settings = {"compile_config": transformers.CompileConfig(backend="tvm", mode=None, options=options)}
    if through == "forward":
        model.forward = torch.compile(model.forward, backend="tvm", dynamic=False, options=options)
        settings = {"disable_compile": True}
    with observe() as compilations:
        assert_same_text(generate(model, **settings), want, tolerance=0.05)
    steps = [choice.step for choice in compilations[-1].choices]
    counts, listing = launches(steps), "\n".join(each.summary() for each in steps)
    assert counts[Projections] == expected_launches(kind)[Projections], listing
    assert counts.total() <= sum(expected_launches(kind).values()) + 1, (
        listing
    )  # releases build their masks differently


@pytest.mark.parametrize("kind", ["llama", pytest.param("gpt2", marks=pytest.mark.slow)])
def test_generate_with_a_growing_cache(kind, device, without_tf32):
    model = tiny(kind, device, torch.float32)
    settings = {"cache_implementation": None, "max_new_tokens": 14, "min_new_tokens": 14}
    want = generate(model, **settings)
    model.forward = torch.compile(model.forward, backend="tvm", options={"strict": True, "tune": "off"})
    with observe() as seen:
        runs = [generate(model, **settings) for _ in range(4)]
    for got in runs:
        assert torch.equal(got.sequences, want.sequences)
        torch.testing.assert_close(got.logits, want.logits, rtol=1e-3, atol=1e-3)
    ranges = [{(each.low, each.high) for each in compilation.graph.symbols} for compilation in seen]
    if device == "cpu":  # on a GPU, PyTorch's attention may guard on the alignment of the mask
        assert ranges == [set(), set(), {(2, 8)}, {(9, 32)}], "the prefill, Dynamo's first step, and two ranges"
    assert len(ranges) <= 6 and ranges[-1]
    left = {choice.step.name for choice in seen[-1].choices if choice.reason == "fallback"}
    assert left <= {"check_indices"}


@pytest.mark.parametrize("kind", ["llama", "gpt2"])
def test_a_growing_cache_costs_a_step_only_its_copies(kind):
    model = tiny(kind, "cpu", torch.bfloat16)
    cache, tokens = transformers.DynamicCache(config=model.config), torch.ones(1, 11, dtype=torch.long)
    with torch.no_grad():
        model(tokens, past_key_values=cache)
    for layer in cache.layers:
        torch._dynamo.mark_dynamic(layer.keys, 2)
        torch._dynamo.mark_dynamic(layer.values, 2)
    steps = fused_steps(model, tokens[:, :1].clone(), past_key_values=cache)
    assert launches(steps)[Projections] == expected_launches(kind)[Projections]
    assert launches(steps).total() <= sum(expected_launches(kind).values()) + 2 * _LAYERS
    assert [type(step) for step in steps].count(Attention) == _LAYERS


def test_generate_with_int8_weights_on_the_cpu():
    quantization = pytest.importorskip("torchao.quantization")
    model = tiny("llama", "cpu", torch.float32)
    quantization.quantize_(model, quantization.Int8WeightOnlyConfig(set_inductor_config=False))
    want, config = generate(model), transformers.CompileConfig(backend="tvm", mode="freeze")
    config._compile_all_devices = True
    with observe() as compilations:
        got = generate(model, compile_config=config)
    (compilation,) = compilations
    assert compilation.options.freeze and compilation.program.prepare is None, "a widened weight was kept"
    assert torch.equal(got.sequences, want.sequences)
    torch.testing.assert_close(got.logits, want.logits, atol=1e-4, rtol=0)


@torch.no_grad()
def test_a_model_with_short_convs_and_their_state(device, without_tf32):
    sizes = {"hidden_size": 64, "intermediate_size": 96, "num_attention_heads": 4, "num_key_value_heads": 2}
    layers = {"num_hidden_layers": 3, "layer_types": ["conv", "full_attention", "conv"], "vocab_size": 211}
    config = transformers.Lfm2Config(initializer_range=0.1, tie_word_embeddings=False, **sizes, **layers)
    model = transformers.Lfm2ForCausalLM(config).eval().to(device)
    want = generate(model, cache_implementation=None)
    model.forward = torch.compile(model.forward, backend="tvm", options={"strict": True, "tune": "off"})
    with observe() as seen:
        got = generate(model, cache_implementation=None)
    assert any(value.role is Role.STATE for each in seen for step in each.graph.steps for value in step.writes())
    assert torch.equal(got.sequences, want.sequences)
    torch.testing.assert_close(got.logits, want.logits, rtol=1e-3, atol=1e-3)
