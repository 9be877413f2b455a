"""Models whose training step is measured, as in `torch-tvm bench --train benchmarks/training.py:gpt2`."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn

Example = tuple[nn.Module, tuple[Tensor, ...]]


class NextTokenLoss(nn.Module):
    def __init__(self, model: Any) -> None:
        super().__init__()
        model.loss_type = "ForCausalLM"  # else transformers warns in the forward pass, which breaks the graph
        self.model = model

    def forward(self, tokens: Tensor) -> Tensor:
        return self.model(tokens, labels=tokens, use_cache=False).loss


class LowRankAdapted(nn.Module):
    """LoRA: a frozen linear layer, plus the product of two thin ones that are trained."""

    def __init__(self, frozen: nn.Linear, rank: int = 16) -> None:
        super().__init__()
        self.frozen = frozen
        self.down = nn.Linear(frozen.in_features, rank, bias=False)
        self.up = nn.Linear(rank, frozen.out_features, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        return self.frozen(x) + self.up(self.down(x)) * 2


def resnet50() -> Example:
    """With its residual branches at full scale, rounding to bfloat16 would leave nothing of the gradients to check."""
    from torchvision import models

    model = models.resnet50()
    for block in model.modules():
        if isinstance(block, models.resnet.Bottleneck):
            nn.init.constant_(block.bn3.weight, 0.05)
    return model, (torch.randn(64, 3, 224, 224),)


def _gpt2(dropout: float) -> Example:
    from transformers import GPT2Config, GPT2LMHeadModel

    config = GPT2Config(resid_pdrop=dropout, embd_pdrop=dropout, attn_pdrop=dropout)
    return NextTokenLoss(GPT2LMHeadModel(config)), (torch.randint(config.vocab_size, (8, 1024)),)


def gpt2() -> Example:
    return _gpt2(0.0)


def gpt2_dropout() -> Example:
    return _gpt2(0.1)


def llama_lora() -> Example:
    """The field suite's Llama in bfloat16, with adapters on its queries and values."""
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes = {"hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 16, "vocab_size": 128256}
    config = LlamaConfig(**sizes, num_attention_heads=32, num_key_value_heads=8, tie_word_embeddings=True)
    with torch.device("cuda" if torch.cuda.is_available() else "cpu"):  # drawing the weights is slow on a CPU
        model = LlamaForCausalLM(config).bfloat16().requires_grad_(False)
        for attention in (layer.self_attn for layer in model.model.layers):
            attention.q_proj, attention.v_proj = LowRankAdapted(attention.q_proj), LowRankAdapted(attention.v_proj)
    return NextTokenLoss(model), (torch.randint(config.vocab_size, (4, 1024)),)
