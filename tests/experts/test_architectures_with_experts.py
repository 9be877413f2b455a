"""transformers' mixtures of experts and hybrids, at small sizes and with their default settings."""

import pytest
import torch
from support import compile_and_run, slow_after

import torch_tvm_backend
from torch_tvm_backend.compiler import observe

transformers = pytest.importorskip("transformers")
pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning")

_COMMON = {"vocab_size": 128, "hidden_size": 64, "num_hidden_layers": 2, "initializer_range": 0.1}
_ATTENTION = {"intermediate_size": 64, "num_attention_heads": 4, "num_key_value_heads": 4, "num_experts_per_tok": 2}
_EXPERTS = {**_ATTENTION, "head_dim": 16, "num_experts": 8, "moe_intermediate_size": 32}
_LATENT = {"kv_lora_rank": 16, "q_lora_rank": 32, "qk_rope_head_dim": 8, "qk_nope_head_dim": 8, "v_head_dim": 16}
_ROUTER = {"first_k_dense_replace": 1, "n_routed_experts": 8, "n_group": 2, "topk_group": 1}
_LINEAR = {"linear_key_head_dim": 16, "linear_value_head_dim": 16, "linear_num_key_heads": 2}
_LAYERS = {"layer_types": ["linear_attention", "full_attention"], "linear_num_value_heads": 4}
SIZES = {
    "mixtral": {**_ATTENTION, "num_local_experts": 4},
    "qwen3_moe": _EXPERTS,
    "gpt_oss": {**_ATTENTION, "head_dim": 16, "num_local_experts": 4, "sliding_window": 8},
    "deepseek_v3": {**_ATTENTION, **_LATENT, **_ROUTER, "moe_intermediate_size": 32},
    "qwen3_next": {**_EXPERTS, **_LINEAR, **_LAYERS, "shared_expert_intermediate_size": 32},
    "mamba2": {"num_heads": 8, "head_dim": 16, "state_size": 16, "n_groups": 1, "chunk_size": 32},
}


def tiny(kind, device):
    config = transformers.AutoConfig.for_model(kind, tie_word_embeddings=False, **_COMMON | SIZES[kind])
    return transformers.AutoModelForCausalLM.from_config(config).eval().to(device)


class Logits(torch.nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, ids):
        return self.model(ids, use_cache=False).logits


@pytest.mark.parametrize("kind", slow_after(1, SIZES))
def test_a_prompt_leaves_no_op_to_pytorch(device, without_tf32, kind):
    model, ids = Logits(tiny(kind, device)), torch.randint(128, (1, 70), device=device)
    run = compile_and_run(model, ids, tune="off")
    assert not run.fallbacks
    torch.testing.assert_close(run.output, model(ids), rtol=1e-4, atol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("kind", SIZES)
def test_generation(device, without_tf32, kind):
    model, prompt = tiny(kind, device), torch.arange(3, 12, device=device)[None]
    settings = {"max_new_tokens": 6, "min_new_tokens": 6, "do_sample": False, "pad_token_id": 0}
    want = model.generate(prompt, **settings)
    options = {"strict": True, "tune": "off", "background": False}
    model.forward = torch.compile(model.forward, backend="tvm", options=options)
    with observe() as seen:
        assert torch.equal(model.generate(prompt, **settings), want)
    steps = [choice.step for each in seen for choice in each.choices]
    left = [step.name for step in steps if getattr(step, "fallback_reason", "")]
    uploads = kind == "gpt_oss" and device == "cuda"  # its cache moves the window's size there, in the prefill
    assert steps and left in ([], ["aten._to_copy.default"] * uploads)


@pytest.mark.slow
@pytest.mark.parametrize("kind", SIZES)
def test_export(device, without_tf32, tmp_path, kind):
    model, (example, ids) = Logits(tiny(kind, device)), torch.randint(128, (2, 1, 70), device=device)
    path = torch_tvm_backend.export(model, example, tmp_path / "model.so", {"tune": "off"})
    got = torch.from_dlpack(torch_tvm_backend.load(path, device)(ids))
    torch.testing.assert_close(got, model(ids), rtol=1e-4, atol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("spelling", ["grouped_mm", "batched_mm"])
@pytest.mark.parametrize("kind", ["qwen3_moe", "gpt_oss"])
def test_a_layer_of_experts_is_two_fused_products_on_hopper(cuda_like, kind, spelling):
    pytest.importorskip("transformers.integrations.moe")
    model = tiny(kind, device := cuda_like()).bfloat16()
    model.set_experts_implementation(spelling)
    experts, x = model.model.layers[0].mlp.experts, torch.randn(70, 64, device=device).bfloat16()
    for weight in experts.parameters():
        torch.nn.init.normal_(weight, std=0.1)
    weights, ids = torch.rand(70, 4, device=device).bfloat16().topk(2)
    run = compile_and_run(experts, x, ids, weights, tune="off")
    first, second = (
        choice.step for choice in run.choices if choice.winner and choice.winner.family == "hopper_grouped"
    )
    assert first.rows and first.gate and second.x.buffer is first.epilogue.out.buffer
    torch.testing.assert_close(run.output, experts(x, ids, weights), rtol=0.03, atol=0.03)
