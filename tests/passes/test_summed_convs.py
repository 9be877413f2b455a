"""Two 1x1 convs whose results are added become one."""

import random

import pytest
import torch
import torch.nn.functional as F
from any_size import assert_like_eager
from support import assert_as_accurate_as_eager, compile_and_run, only_family, slow_after
from torch import nn

from torch_tvm_backend.ops.contraction import Conv
from torch_tvm_backend.passes.fusion import summed_convs


@pytest.fixture
def device(cuda_like, monkeypatch):
    """Tiny tensors count as large."""
    monkeypatch.setattr(summed_convs, "_LEAST_SAVED", -(2**20))
    return cuda_like("sm_80")


class Block(nn.Module):
    def __init__(self, join, stride=1, bias=False, width=32, taps=1):
        super().__init__()
        self.join, self.first, self.middle = join, nn.Conv2d(8, 16, 1), nn.Conv2d(16, 8, 3, stride, 1)
        self.main = nn.Sequential(nn.Conv2d(8, width, 1, bias=bias), nn.BatchNorm2d(width))
        self.shortcut = nn.Sequential(nn.Conv2d(16, width, taps, stride, taps // 2, bias=bias), nn.BatchNorm2d(width))
        for norm in (self.main[1], self.shortcut[1]):
            for tensor in (norm.weight.data, norm.bias.data, norm.running_mean):
                tensor.normal_()
            norm.running_var.uniform_(0.5, 2)
        self.main[1].weight.data[0] = 0

    def forward(self, x):
        x = self.first(x).relu()
        return self.join(self.main(self.middle(x).relu()), self.shortcut(x))


JOINED = (
    lambda a, b: (a + b).relu(),
    lambda a, b: F.silu(b * 0.5 + (a + 1) * 3),
    lambda a, b: a + b,
)
NEAR_MISSES = (
    lambda a, b: a + b.relu(),
    lambda a, b: a.relu() + b,
    lambda a, b: a * b,
    lambda a, b: (a + b).relu() + b,
    lambda a, b: (a + b, b),
    lambda a, b: a + b.flip(1),
    lambda a, b: a + b.transpose(2, 3),
    lambda a, b: a + b * torch.arange(b.shape[3], device=b.device),
)


def convs_in(run):
    return sum(isinstance(step, Conv) for choice in run.choices for step in choice.step.members)


def check(model, device, dtype, side, convs):
    model = model.eval().to(device, dtype)
    x = torch.randn(2, 8, side, side).to(device, dtype, memory_format=torch.channels_last)
    with only_family("mma"):
        run = compile_and_run(model, x, tune="off")
    assert convs_in(run) == convs and not run.fallbacks
    assert_as_accurate_as_eager(run.output, model, x)
    return run


@pytest.mark.parametrize("seed", slow_after(2, range(12)))
def test_random_blocks(device, without_tf32, seed):
    rng, stride = random.Random(seed), 1 + seed % 2
    model = Block(JOINED[seed % 3], stride, bias=rng.random() < 0.5)
    run = check(model, device, rng.choice((torch.float16, torch.bfloat16, torch.float32)), rng.randint(3, 9), 3)
    copies = [each.step for each in run.choices if getattr(each.step, "is_copy", False)]
    assert sum(not step.out.buffer.static for step in copies) == stride - 1


def test_float16_weights_keep_their_precision_under_small_scales(device):
    model = Block(JOINED[0])
    model.first.weight.data *= 16000
    for conv, norm in (model.main, model.shortcut):
        conv.weight.data /= 8
        norm.weight.data /= 2000
        norm.running_mean.zero_(), norm.bias.data.zero_()
    check(model, device, torch.float16, 5, 3)


@pytest.mark.parametrize("join", slow_after(1, NEAR_MISSES))
def test_near_misses(device, join):
    check(Block(join), device, torch.float16, 5, 4)


@pytest.mark.slow
@pytest.mark.parametrize("how", [{"taps": 3}, {"width": 16}])
def test_wider_filters_and_narrow_results_stay_apart(device, how):
    check(Block(JOINED[0], **how), device, torch.float16, 5, 4)


@pytest.mark.slow
@pytest.mark.usefixtures("without_tf32")
def test_sizes_that_vary(device):
    def make(batch, side):
        return [torch.randn(batch, 8, side, 6).to(device, memory_format=torch.channels_last)]

    with only_family("mma"):
        run = assert_like_eager(Block(JOINED[0], 2).eval().to(device), make, [(2, 8), (9, 32)])
    assert convs_in(run) == 3
