"""The pipelined mma.sync template, and the switch that limits a card to an older architecture's kernels."""

import random
from types import SimpleNamespace

import pytest
import torch
from support import assert_as_accurate_as_eager, compile_and_run, only_family
from torch import nn

from torch_tvm_backend.toolchain.machine import target_for


def random_layer(rng, kind, large):
    inputs, outputs = (
        rng.choice((32, 40, 64, 320) if large else (32, 40)),
        rng.choice((8, 72, 264) if large else (8, 40)),
    )
    size = rng.randint(5, 40 if large else 6)
    if kind == "linear":
        inputs *= 12
        return nn.Linear(inputs, outputs), (size**2, inputs)
    if kind == "transposed":
        return nn.ConvTranspose2d(inputs, outputs, *rng.choice([(2, 2), (3, 2, 1)])), (1, inputs, size, size)
    taps = (3, 3) if kind == "split" else (rng.randint(1, 3), rng.randint(1, 3))
    geometry = rng.randint(1, 2), (rng.randint(0, 2), rng.randint(0, 1)), rng.randint(1, 2)
    return nn.Conv2d(inputs * 2, outputs, taps, *geometry, groups=2 if kind == "grouped" else 1), (
        2,
        inputs * 2,
        size,
        size,
    )


@pytest.mark.parametrize("seed", [*range(4), *(pytest.param(seed, marks=pytest.mark.gpu) for seed in range(4, 8))])
def test_random_shapes(cuda_like, seed):
    rng, kind = random.Random(seed), ("linear", "grouped", "transposed", "split")[seed % 4]
    device, dtype = cuda_like("sm_86", cores=40), rng.choice((torch.float16, torch.bfloat16))
    layer, shape = random_layer(rng, kind, large=seed >= 4)
    model, x = nn.Sequential(layer, nn.ReLU()).to(device, dtype), torch.randn(shape).to(device, dtype)
    choice, changes = rng.randrange(60), {"split": 3} if kind == "split" else {}

    def pick(configs):
        by_tap = [config for config in configs if "halo" not in config]
        return [by_tap[choice % len(by_tap)] | changes]

    with only_family("ampere", pick):
        run = compile_and_run(model, x, tune="off")
    assert run.kernels["ampere"] == 1 and not run.fallbacks
    assert_as_accurate_as_eager(run.output, model, x)


@pytest.fixture
def hopper(monkeypatch):
    card = SimpleNamespace(name="A card", major=9, minor=0, multi_processor_count=132)
    card.shared_memory_per_block_optin = 232448
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device: card)
    return torch.device("cuda", 0)


def test_the_switch_limits_kernels_and_shared_memory_but_builds_for_the_card(hopper, monkeypatch):
    plain = target_for(hopper)
    monkeypatch.setenv("TORCH_TVM_CUDA_ARCH", "sm_86")
    limited = target_for(hopper)
    assert (limited.capability, limited.shared_memory, limited.arch) == (86, 101376, "sm_90")
    assert plain.capability == 90 and limited.name != plain.name  # so that their records stay apart


@pytest.mark.parametrize("value", ["sm_120", "86"])
def test_the_switch_refuses_other_values(hopper, monkeypatch, value):
    monkeypatch.setenv("TORCH_TVM_CUDA_ARCH", value)
    with pytest.raises(ValueError, match="TORCH_TVM_CUDA_ARCH"):
        target_for(hopper)
