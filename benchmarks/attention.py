"""Races the attention kernels on a GPU, for docs/attention.md. Arguments pick cases by number."""

import sys
import tempfile

import torch
import torch.nn.functional as F

from torch_tvm_backend.compiler import observe
from torch_tvm_backend.ops.attention import Attention

# (batch, heads, heads of keys, queries, keys, features, mask)
CASES = [
    (1, 32, 8, 1, 1024, 64, "cache"),
    (16, 32, 8, 1, 1024, 64, "cache"),
    (1, 32, 8, 1, 8192, 128, "cache"),
    (1, 32, 8, 2048, 2048, 64, "causal"),
    (1, 32, 8, 4096, 4096, 128, "causal"),
    (1, 8, 4, 4096, 4096, 256, "causal"),
    (1, 32, 8, 4096, 4096, 64, "sliding"),
    (32, 12, 12, 384, 384, 64, "padding"),
    (32, 16, 16, 197, 197, 64, "none"),
    (1, 12, 12, 1500, 1500, 64, "none"),
    (2, 8, 8, 4096, 4096, 40, "none"),
    (1, 1, 1, 4096, 4096, 512, "none"),
    (8, 12, 12, 512, 512, 64, "bias"),
]


def attend(query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, given: torch.Tensor, kind: str) -> torch.Tensor:
    positions = torch.arange(key.shape[2], device=key.device)
    behind = torch.arange(query.shape[2], device=key.device)[:, None] - positions
    masks = {"causal": behind >= 0, "sliding": (behind >= 0) & (behind < 512), "bias": given, "none": None}
    mask = positions < given if kind in ("cache", "padding") else masks[kind]
    return F.scaled_dot_product_attention(query, key, value, mask, enable_gqa=key.shape[1] < query.shape[1])


def race(batch: int, heads: int, key_heads: int, queries: int, keys: int, features: int, kind: str) -> str:
    how = {"device": "cuda", "dtype": torch.bfloat16}
    query = torch.randn(batch, queries, heads, features, **how).transpose(1, 2)
    key, value = torch.randn(2, batch, key_heads, keys, features, **how)
    lengths = torch.full((batch, 1, 1, 1), keys // 2, device="cuda")
    given = torch.randn(1, heads, queries, keys, **how) if kind == "bias" else lengths
    torch._dynamo.reset()
    with tempfile.TemporaryDirectory() as cache, observe() as compilations, torch.no_grad():
        options = {"strict": True, "cache_dir": cache}
        torch.compile(attend, backend="tvm", options=options)(query, key, value, given, kind)
    trials = next(choice.trials for choice in compilations[0].choices if isinstance(choice.step, Attention))
    ours, library = (
        min(t.us for t in trials if t.us and (t.family == "library") == vendor) for vendor in (False, True)
    )
    return (
        f"| {batch} | {heads} / {key_heads} | {queries} x {keys} | {features} | {kind} | {library:.1f} | {ours:.1f} |"
    )


if __name__ == "__main__":
    print(torch.cuda.get_device_name())
    for number in map(int, sys.argv[1:]) if sys.argv[1:] else range(len(CASES)):
        print(race(*CASES[number]), flush=True)
