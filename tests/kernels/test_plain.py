"""The kernels that export has for any conv or matmul."""

import random
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from support import assert_as_accurate_as_eager, compile_and_run, only_family, slow, slow_after
from torchvision.ops import deform_conv2d

from torch_tvm_backend.dispatch import candidates


@pytest.fixture(params=["cpu", "sm_75"])
def run_plainly(request, cuda_like, monkeypatch, without_tf32):
    device = "cpu" if request.param == "cpu" else cuda_like(request.param)

    def run(function, *args):
        args = [x.to(device) for x in args]
        monkeypatch.setitem(candidates.FAMILIES, "plain", replace(candidates.FAMILIES["plain"], last_resort=False))
        with only_family("plain"):
            done = compile_and_run(function, *args, tune="off")
        assert done.kernels["plain"] == 1 and not done.fallbacks
        assert_as_accurate_as_eager(done.output, function, *args)

    return run


@pytest.mark.parametrize("seed", slow_after(2, range(16)))
def test_random_convs(run_plainly, seed):
    rng, axes, transposed = random.Random(seed), 3 - seed // 2 % 2, seed % 2 == 1
    groups, channels, filters = rng.choice([1, 1, 2, 3]), rng.choice([1, 5, 8]), rng.choice([2, 8])
    taps, stride, padding, dilation = ([rng.randint(low, low + 1) for _ in range(axes)] for low in (2, 1, 0, 1))
    dtype = torch.float16 if seed % 8 in (4, 5) else torch.float32
    x = torch.randn(rng.randint(1, 2), groups * channels, *(rng.randint(5, 7) for _ in range(axes)))
    weight = torch.randn(*((groups * channels, filters) if transposed else (groups * filters, channels)), *taps)
    extra = [rng.randrange(step) if transposed else 0 for step in stride]

    def conv(x, weight, bias):
        return torch.convolution(x, weight, bias, stride, padding, dilation, transposed, extra, groups).relu()

    run_plainly(conv, x.to(dtype), weight.to(dtype), torch.randn(groups * filters, dtype=dtype))


@pytest.mark.parametrize(("groups", "sets", "masked"), [slow(2, 3, True), slow(1, 1, False), slow(4, 2, True)])
def test_deformable_convs(run_plainly, groups, sets, masked):
    def conv(x, offsets, weight, mask):
        return deform_conv2d(x, offsets, weight, None, (2, 1), (1, 0), (1, 2), mask if masked else None).relu()

    offsets, mask = torch.randn(2, sets * 12, 4, 7) * 3, torch.rand(2, sets * 6, 4, 7)
    run_plainly(conv, torch.randn(2, 12, 7, 9), offsets, torch.randn(8, 12 // groups, 3, 2), mask)


@pytest.mark.slow
def test_matmuls(run_plainly):
    run_plainly(lambda *args: F.linear(*args).relu(), torch.randn(70, 300), torch.randn(130, 300), torch.randn(130))


def test_torch_compile_is_never_offered_them():
    done = compile_and_run(F.conv3d, torch.randn(1, 5, 4, 4, 4), torch.randn(2, 5, 3, 3, 3), tune="off")
    assert [list(choice.task.configs) for choice in done.choices if choice.winner.family == "library"] == [["library"]]
