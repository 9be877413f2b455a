"""Convs on the GPU's scalar units, and the layouts that they let a race compare."""

import random

import pytest
import torch
import torch.nn.functional as F
from any_size import assert_like_eager
from support import assert_as_accurate_as_eager, compile_and_run, only_family, slow, slow_after
from torch import nn

from torch_tvm_backend.kernels.loops import simt_conv
from torch_tvm_backend.lowering import contractions

pytestmark = pytest.mark.usefixtures("without_tf32")


@pytest.fixture(autouse=True)
def _at_small_sizes(monkeypatch):
    monkeypatch.setattr(simt_conv, "_LEAST_OUTPUTS", 0)
    monkeypatch.setattr(contractions, "_LARGE_RESULT", 0)


def random_layer(rng, axes, transposed):
    groups = rng.choice((1, 1, 2, 3))
    taps, stride, dilation = ([rng.choice(n) for _ in range(axes)] for n in ((1, 2, 3, 5), (1, 2, 3, 4), (1, 1, 2, 3)))
    settings = {"padding": [rng.randint(0, n // 2) for n in taps], "dilation": dilation, "groups": groups}
    if transposed:
        settings["output_padding"] = [rng.randrange(n) for n in stride]
    kind = getattr(nn, f"Conv{'Transpose' * transposed}{axes}d")
    layer = kind(groups * rng.randint(2, 5), groups * rng.choice((1, 3, 8, 20)), taps, stride, **settings)
    sides = [rng.randint(2, 5) + (not transposed) * gap * (n + 2) for n, gap in zip(taps, dilation, strict=True)]
    return layer, torch.randn(rng.randint(1, 2), layer.in_channels, *sides)


@pytest.mark.parametrize("seed", slow_after(6, range(60)))
def test_random_convs(cuda_like, seed):
    rng, device = random.Random(seed), cuda_like("sm_80")
    layer, x = random_layer(rng, 1 + seed % 3, transposed=seed % 2 == 1)
    model, choice = nn.Sequential(layer, nn.Hardswish()).to(device), rng.randrange(3)
    x = x.movedim(1, -1).contiguous().movedim(-1, 1) if seed % 5 == 4 else x
    with only_family("simt_conv", lambda configs: [configs[choice % len(configs)]]):
        run = compile_and_run(model, x := x.to(device), tune="off")
    assert run.kernels["simt_conv"] == 1 and not run.fallbacks
    assert_as_accurate_as_eager(run.output, model, x)


@pytest.mark.parametrize("dtype", [torch.float16, slow(torch.bfloat16)])
def test_16_bit_operands_where_no_template_serves(cuda_like, dtype):
    device = cuda_like("sm_80")
    model, x = nn.ConvTranspose2d(24, 8, 3, 5, 1, dilation=2), torch.randn(2, 24, 5, 7)
    with only_family("simt_conv"):
        run = compile_and_run(model.to(device, dtype), x := x.to(device, dtype), tune="off")
    assert run.kernels["simt_conv"] == 1
    assert_as_accurate_as_eager(run.output, model, x)


def test_a_nan_reaches_only_the_outputs_that_read_it(cuda_like):
    device = cuda_like("sm_80")
    weight, x = torch.randn(4, 4, 3, 3), torch.randn(1, 4, 6, 6)
    x[0, 0, 2, 3] = torch.nan

    def function(x, weight):
        return F.conv_transpose2d(x, weight, stride=3, dilation=2, groups=2)

    with only_family("simt_conv"):
        run = compile_and_run(function, x.to(device), weight.to(device), tune="off")
    assert run.kernels["simt_conv"] == 1 and run.output.isnan().sum() == 4 * 9
    torch.testing.assert_close(run.output.cpu(), function(x, weight), equal_nan=True)


@pytest.mark.parametrize("transposed", [slow(False), True])
def test_sizes_that_vary(cuda_like, transposed):
    device = cuda_like("sm_80")
    layer = (nn.ConvTranspose2d if transposed else nn.Conv2d)(3, 8, 3, (2, 3), 1, dilation=(2, 1)).to(device)
    with only_family("simt_conv"):
        run = assert_like_eager(
            layer, lambda n, h, w: [torch.empty(n, 3, h, w, device=device).normal_()], [(2, 3), (9, 32), (9, 30)]
        )
    assert [each.winner.family for each in run.choices if each.winner] == ["simt_conv"] and not run.fallbacks


@pytest.mark.parametrize(
    ("layer", "width", "copies"),
    [
        (lambda: nn.Conv2d(8, 16, 3), 32, 0),
        (lambda: nn.ConvTranspose2d(24, 8, 3, 2, dilation=2), 32, 0),
        (lambda: nn.Conv2d(8, 16, 3), 31, 1),
        slow(lambda: nn.ConvTranspose2d(24, 8, 1, 2), 32, 1),
    ],
)
def test_an_nchw_input_is_left_to_the_candidates(cuda_like, layer, width, copies):
    device, model = cuda_like(), layer()
    x = torch.randn(1, model.in_channels, 4, width, device=device)
    with only_family("simt_conv"):
        run = compile_and_run(model.to(device), x, tune="off")
    assert run.kernels == {"simt_conv": 1} | ({"loop": copies} if copies else {})
    assert_as_accurate_as_eager(run.output, model, x)


@pytest.mark.parametrize(
    ("family", "layer"),
    [
        ("hopper", lambda: nn.Conv2d(8, 16, 3)),
        ("library", lambda: nn.ConvTranspose2d(8, 8, 3, 2, groups=2)),
        slow("hopper_volume", lambda: nn.Conv3d(8, 16, 3)),
        slow("mma", lambda: nn.Conv2d(32, 32, 3, groups=2)),
    ],
)
def test_the_other_candidates_copy_it(cuda_like, family, layer):
    device, model = cuda_like("sm_90" if "hopper" in family else "sm_80"), layer()
    x = torch.randn(2, model.in_channels, *[5] * (model.weight.dim() - 3), 33).to(device, torch.float16)
    with only_family(family):
        run = compile_and_run(model.to(device, torch.float16), x, tune="off")
    assert [each.winner.family for each in run.choices] == [family]
    assert_as_accurate_as_eager(run.output, model, x)
