"""Decoders of other sizes than the field suite's, as in `torch-tvm bench benchmarks/decoders.py:narrow`.

They have the layers of Qwen2.5 0.5B and 1.5B, twelve of each.
"""

from __future__ import annotations

import torch
from torch import Tensor, nn

from torch_tvm_backend.tools.models.decoder import Decoder, mark_caches_static

Example = tuple[nn.Module, tuple[Tensor, ...]]


def _decoder(width: int, heads: int, hidden: int) -> Example:
    with torch.device("cuda" if torch.cuda.is_available() else "cpu"):  # drawing the weights is slow on a CPU
        model = Decoder(12, width, heads, kv_heads=2, hidden=hidden, vocabulary=151936).bfloat16()
    mark_caches_static(model)
    return model, (torch.randint(1000, (1, 1)), torch.tensor([511]))


def narrow() -> Example:
    return _decoder(896, 14, 4864)


def wide() -> Example:
    return _decoder(1536, 12, 8960)
