"""One decoding step of a Llama-shaped language model, which keeps its KV cache in buffers."""

import torch
from torch import Tensor, nn
from torch.nn import functional


class DecoderLayer(nn.Module):
    keys: Tensor
    values: Tensor

    def __init__(self, width: int, heads: int, kv_heads: int, hidden: int, batch: int, cache_length: int) -> None:
        super().__init__()
        self.head_size = width // heads
        self.norm1, self.norm2 = nn.RMSNorm(width, 1e-5), nn.RMSNorm(width, 1e-5)
        self.q, self.o = nn.Linear(width, width, bias=False), nn.Linear(width, width, bias=False)
        self.k, self.v = (nn.Linear(width, kv_heads * self.head_size, bias=False) for _ in range(2))
        self.gate, self.up = (nn.Linear(width, hidden, bias=False) for _ in range(2))
        self.down = nn.Linear(hidden, width, bias=False)
        self.register_buffer("keys", torch.randn(batch, kv_heads, cache_length, self.head_size))
        self.register_buffer("values", torch.randn(batch, kv_heads, cache_length, self.head_size))

    def forward(self, x: Tensor, position: Tensor, cos: Tensor, sin: Tensor, mask: Tensor) -> Tensor:
        def rotate(heads: Tensor) -> Tensor:
            a, b = heads.chunk(2, -1)
            return torch.cat([a * cos - b * sin, a * sin + b * cos], -1)

        h = self.norm1(x)
        q, k, v = (layer(h).unflatten(-1, (-1, self.head_size)).transpose(1, 2) for layer in (self.q, self.k, self.v))
        self.keys.index_copy_(2, position, rotate(k))
        self.values.index_copy_(2, position, v)
        h = functional.scaled_dot_product_attention(rotate(q), self.keys, self.values, mask, enable_gqa=True)
        x = x + self.o(h.transpose(1, 2).flatten(2))
        h = self.norm2(x)
        return x + self.down(functional.silu(self.gate(h)) * self.up(h))


class Decoder(nn.Module):
    """The default sizes are those of Llama 3.2 1B."""

    cos: Tensor
    sin: Tensor

    def __init__(
        self,
        layers: int = 16,
        width: int = 2048,
        heads: int = 32,
        kv_heads: int = 8,
        hidden: int = 8192,
        vocabulary: int = 128256,
        batch: int = 1,
        cache_length: int = 1024,
    ) -> None:
        super().__init__()
        self.embed, self.norm = nn.Embedding(vocabulary, width), nn.RMSNorm(width, 1e-5)
        self.layers = nn.ModuleList(
            DecoderLayer(width, heads, kv_heads, hidden, batch, cache_length) for _ in range(layers)
        )
        self.logits = nn.Linear(width, vocabulary, bias=False)
        pairs = width // heads // 2
        angles = torch.arange(cache_length)[:, None] * 500000.0 ** (-torch.arange(pairs) / pairs)
        self.register_buffer("cos", angles.cos())
        self.register_buffer("sin", angles.sin())

    def forward(self, token: Tensor, position: Tensor) -> Tensor:
        x, cos, sin = self.embed(token), self.cos[position], self.sin[position]
        mask = (torch.arange(len(self.cos), device=x.device) <= position[:, None])[None, None]
        for layer in self.layers:
            x = layer(x, position, cos, sin, mask)
        return self.logits(self.norm(x))


def mark_caches_static(module: nn.Module) -> None:
    """Inductor gives up its CUDA graph for a mutated input whose address may change. The mark survives `deepcopy`."""
    for layer in module.modules():
        if isinstance(layer, DecoderLayer):
            torch._dynamo.mark_static_address(layer.keys)
            torch._dynamo.mark_static_address(layer.values)
