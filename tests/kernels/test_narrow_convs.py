"""Convs of few or ragged channels, which run on a copy of their input."""

import random

import pytest
import torch
from support import assert_as_accurate_as_eager, compile_and_run, only_family, slow, slow_after
from torch import nn

from torch_tvm_backend.kernels.gemm import packed
from torch_tvm_backend.kernels.gemm.sm90 import padded


class ChannelsLast(nn.Module):
    def forward(self, x):
        return x.movedim(1, -1).contiguous()


@pytest.mark.parametrize("seed", slow_after(2, range(10)))
def test_thin_convs_with_packed_taps(cuda_like, monkeypatch, seed):
    rng, arch = random.Random(seed), "sm_90" if seed % 4 < 3 else "sm_80"
    device, axes, inputs = cuda_like(arch), 3 - seed % 2, rng.randint(1, 3)
    monkeypatch.setattr(packed, "_LEAST_OUTPUTS", 0)
    taps, stride, dilation = ([rng.choice(among) for _ in range(axes)] for among in ((2, 3), (1, 2), (1, 1, 2)))
    layer = (nn.Conv3d if axes == 3 else nn.Conv2d)(inputs, 24, taps, stride, rng.randint(0, 2), dilation)
    model, choice = nn.Sequential(layer, nn.ReLU(), ChannelsLast()), rng.randrange(4)
    model, x = model.to(device, torch.float16), torch.randn(2, inputs, *[7] * axes).to(device, torch.float16)
    with only_family("packed", lambda configs: [configs[choice % len(configs)]]):
        run = compile_and_run(model, x, tune="off")
    assert run.kernels["packed"] == 1 and not run.fallbacks
    assert_as_accurate_as_eager(run.output, model, x)


@pytest.mark.parametrize(("channels", "stride"), [(24, 1), slow(40, 2)])
def test_ragged_channels_on_a_padded_copy(cuda_like, monkeypatch, channels, stride):
    device = cuda_like()
    monkeypatch.setattr(padded, "_LEAST_PIXELS", 0)
    model = nn.Conv2d(channels, 16, 3, stride, 1).to(device, torch.float16)
    x = torch.randn(2, channels, 7, 9).to(device, torch.float16)
    with only_family("hopper_padded"):
        run = compile_and_run(model, x, tune="off")
    assert run.kernels["hopper_padded"] == 1
    assert_as_accurate_as_eager(run.output, model, x)
