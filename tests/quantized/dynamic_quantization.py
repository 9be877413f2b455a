"""Small models that torchao quantizes, wherever the tests run."""

import copy
import dataclasses
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from support import in_float64, relative_error
from torch import nn


class Block(nn.Module):
    """The products of a decoder layer."""

    def __init__(self, width=128, hidden=256):
        super().__init__()
        self.norm1, self.norm2 = nn.LayerNorm(width), nn.RMSNorm(width)
        self.q, self.k, self.v = (nn.Linear(width, width) for _ in range(3))
        self.gate, self.up = (nn.Linear(width, hidden, bias=False) for _ in range(2))
        self.down = nn.Linear(hidden, width, bias=False)

    def forward(self, x):
        h = self.norm1(x)
        x = x + (self.q(h) * self.k(h).sum(-1, keepdim=True) / 8 + self.v(h).flip(1))
        h = self.norm2(x)
        return x + self.down(F.silu(self.gate(h)) * self.up(h))


def quantized(model, kind):
    q = pytest.importorskip("torchao.quantization")
    config = {
        "fp8": q.Float8DynamicActivationFloat8WeightConfig(granularity=q.PerRow()),
        "fp8 per tensor": q.Float8DynamicActivationFloat8WeightConfig(),
        "int8": q.Int8DynamicActivationInt8WeightConfig(),
    }[kind]
    model = copy.deepcopy(model)
    with mock.patch.object(q.quant_api, "_check_hardware_support"):  # the same ops run on the CPU
        q.quantize_(model, dataclasses.replace(config, set_inductor_config=False))
    return model


def assert_as_accurate_as_quantized_eager(got, model, original, x):
    want = in_float64(original, x)
    with torch.no_grad():
        eager = model(x)
    assert got.dtype == eager.dtype
    assert relative_error(got, want) <= 1.2 * relative_error(eager, want)
