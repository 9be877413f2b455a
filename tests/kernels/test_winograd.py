"""Winograd's 3x3 convs on the CPU."""

import math
import random

import pytest
import torch
from support import assert_as_accurate_as_eager, compile_and_run, only_family, slow, slow_after
from torch import nn
from torch.func import functional_call
from torch.fx.experimental.proxy_tensor import make_fx

from torch_tvm_backend import stages
from torch_tvm_backend.dispatch.candidates import offered
from torch_tvm_backend.kernels.gemm.cpu import microkernel
from torch_tvm_backend.ops.contraction import Conv
from torch_tvm_backend.options import parse_options
from torch_tvm_backend.toolchain.machine import target_for

NAME = "cpu_winograd"


@pytest.fixture
def any_size(monkeypatch):
    monkeypatch.setattr(microkernel, "_RACED_FLOPS", 0)


def run(model, *args, side, count=1, **options):
    with only_family(NAME, lambda configs: [each for each in configs if each["side"] == side]):
        done = compile_and_run(model, *args, tune="off", freeze=True, **options)
    assert done.kernels[NAME] == count and not done.fallbacks
    return done


class Residual(nn.Conv2d):
    def forward(self, x, skip):
        return (super().forward(x) + skip).relu()


@pytest.mark.parametrize("seed", slow_after(1, range(8)))
def test_random_convs_are_accurate_and_keep_infinities_in_place(any_size, seed):
    rng, side = random.Random(seed), (4, 2)[seed % 2]
    model = Residual(32 * side + rng.choice([0, 5, 32]), 16 * rng.randint(1, 3), 3, 1, (rng.randint(0, 2), 1))
    x = torch.randn(rng.randint(1, 3), model.in_channels, rng.randint(5, 14), rng.randint(5, 14))
    x = x.contiguous(memory_format=rng.choice([torch.channels_last, torch.contiguous_format]))
    skip = torch.randn_like(nn.Conv2d.forward(model, x)).detach()
    done = run(model, x, skip, side=side)
    assert_as_accurate_as_eager(done.output, model, x, skip)
    x[0, 1, 0, 0], x[0, 2, 3, 3], x[-1, 3, -1, -2], x[-1, 4, 2, -1] = math.inf, -math.inf, math.nan, 3e38
    with torch.no_grad():
        got, want = done.function(x, skip), model(x, skip)
    assert want.isinf().any() and want.isnan().any()
    for kind in (torch.isnan, torch.isinf):
        assert torch.equal(kind(got), kind(want))
    torch.testing.assert_close(got[0, :, :3, :2], want[0, :, :3, :2], rtol=1e-4, atol=1e-4, equal_nan=True)


@pytest.mark.slow
def test_weights_that_are_not_finite(any_size):
    model, x = nn.Conv2d(32, 32, 3).requires_grad_(False), torch.randn(1, 32, 7, 7)
    model.weight[0, 0, 1, 1], model.weight[17, 3, 0, 2] = math.nan, math.inf
    torch.testing.assert_close(run(model, x, side=2).output, model(x), equal_nan=True)


@pytest.mark.parametrize(("side", "channels"), [slow(2, 32), slow(4, 128)])
def test_the_error_of_a_deep_stack_stays_in_the_bound(any_size, side, channels):
    convs = [nn.Conv2d(channels, channels, 3, padding=1, bias=False) for _ in range(24)]
    for conv in convs:
        nn.init.kaiming_normal_(conv.weight)
    model, x = nn.Sequential(*(each for conv in convs for each in (conv, nn.ReLU()))), torch.randn(1, channels, 20, 20)
    assert_as_accurate_as_eager(run(model, x, side=side, count=24).output, model, x)


@pytest.mark.slow
def test_sizes_that_vary(any_size):
    model, x = nn.Conv2d(128, 16, 3, padding=1), torch.randn(3, 128, 11, 14)
    done = run(model, x, side=4, dynamic=True)
    for each in (x, torch.randn(4, 128, 13, 9)):
        with torch.no_grad():
            assert_as_accurate_as_eager(done.function(each), model, each)


@pytest.mark.parametrize(
    ("make", "sides"),
    [
        (lambda: nn.Conv2d(128, 32, 3), {2, 4}),
        (lambda: nn.Conv2d(64, 64, 3), {2}),
        (lambda: nn.Conv2d(16, 256, 3), set()),
        (lambda: nn.Conv2d(128, 33, 3), set()),
        (lambda: nn.Conv2d(128, 128, 3, stride=2), set()),
        (lambda: nn.Conv2d(128, 64, 3, dilation=2), set()),
        (lambda: nn.Conv2d(128, 64, 3, groups=2), set()),
        (lambda: nn.Conv2d(128, 64, (3, 2)), set()),
        (lambda: nn.ConvTranspose2d(128, 32, 3), set()),
        (lambda: nn.Conv2d(128, 32, 3).bfloat16(), set()),
    ],
)
def test_which_convs_race_with_it(make, sides):
    model = make()
    x = torch.randn(1, model.in_channels, 20, 20, dtype=model.weight.dtype)
    trace = make_fx(lambda x, weight: [functional_call(model, {"weight": weight, "bias": None}, x)], {}, "fake")
    module, cpu = trace(x, model.weight.detach()), x.device
    graph = stages.optimized(module, cpu, target_for(cpu), parse_options(None), [1])
    (conv,) = (step for step in graph.steps if isinstance(step, Conv))
    offers = offered(conv, target_for(cpu))
    assert {each["side"] for each in offers.get(NAME, ())} == sides and next(iter(offers)) != NAME
