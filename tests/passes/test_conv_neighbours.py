"""Upsampling and squeeze-and-excitation, folded into the convs beside them."""

import emulator
import pytest
import torch
import torch.nn.functional as F
from support import assert_as_accurate_as_eager, compile_and_run, only_family
from torch import nn

from torch_tvm_backend.ir import expr as E
from torch_tvm_backend.ir.steps import Loop
from torch_tvm_backend.ir.view import allocate
from torch_tvm_backend.kernels.loops import depthwise
from torch_tvm_backend.kernels.vendor import library
from torch_tvm_backend.ops.contraction import Conv, Matmul
from torch_tvm_backend.passes.fusion import conv_neighbours


@pytest.fixture
def device(cuda_like, monkeypatch):
    """Tiny tensors count as large."""
    for name in ("_LEAST_PHASE_FLOPS", "_LEAST_PHASE_PIXELS", "_LEAST_SCALED"):
        monkeypatch.setattr(conv_neighbours, name, 0)
    monkeypatch.setattr(depthwise, "_LEAST_OUTPUTS", 0)
    return cuda_like()


def image(device, *shape):
    return torch.randn(shape).to(device, torch.float16, memory_format=torch.channels_last)


@pytest.mark.parametrize(
    ("factor", "mode", "padding", "folds"),
    [(2, "nearest", 1, True), ((3, 2), "nearest-exact", (0, 2), True), (2.25, "nearest", 1, False)],
)
def test_upsampling_and_a_conv_are_a_transposed_conv(device, factor, mode, padding, folds):
    model = nn.Sequential(nn.Upsample(scale_factor=factor, mode=mode), nn.Conv2d(8, 16, 3, padding=padding))
    model, x = model.to(device, torch.float16), image(device, 2, 8, 4, 8)
    with only_family("mma"):
        run = compile_and_run(model, x, tune="off")
    assert [choice.step.transposed for choice in run.choices if isinstance(choice.step, Conv)] == [folds]
    assert_as_accurate_as_eager(run.output, model, x)


class Excited(nn.Module):
    def __init__(self, channels):
        super().__init__()
        self.depthwise = nn.Conv2d(channels, channels, 3, padding=1, groups=channels)
        self.project = nn.Conv2d(channels, 8, 1)

    def forward(self, x):
        y = F.silu(self.depthwise(x))
        return self.project(y * F.hardsigmoid(4 * F.adaptive_avg_pool2d(y, 1)))


@pytest.mark.parametrize("shares", [1, 2])
def test_squeeze_and_excitation_has_no_pass_of_its_own(device, shares, monkeypatch):
    config = {"width": 4, "patch": [3, 2], "lanes": 3, "workers": 5, "shares": shares, "resident": 512}
    monkeypatch.setattr(depthwise, "arranged", lambda *_: config)
    monkeypatch.setattr(depthwise, "_LEAST_LANES", 0)
    model, x = Excited(24).to(device, torch.float16), image(device, 2, 24, 7, 7)
    run = compile_and_run(model, x, tune="off")
    reductions = [choice.step for choice in run.choices if getattr(choice.step, "reduced", ())]
    assert run.kernels["depthwise"] == 1 and all(step.out.buffer.static for step in reductions)
    assert sum(isinstance(choice.step, Matmul) for choice in run.choices) == 1
    assert_as_accurate_as_eager(run.output, model, x)


def test_a_strided_and_dilated_depthwise_conv_with_a_residual(device):
    def function(x, weight, residual):
        return F.conv2d(x, weight, None, (2, 1), (2, 3), (1, 2), groups=16) + residual

    arguments = image(device, 1, 16, 9, 7), image(device, 16, 1, 5, 3), image(device, 1, 16, 5, 9)
    run = compile_and_run(function, *arguments, tune="off")
    assert run.kernels == {"depthwise": 1}
    assert_as_accurate_as_eager(run.output, function, *arguments)


def test_upsampling_folds_behind_a_conv_too(device):
    model = nn.Sequential(nn.Conv2d(8, 8, 1), nn.Upsample(scale_factor=2), nn.Conv2d(8, 16, 3, padding=1))
    model, x = model.to(device, torch.float16), image(device, 1, 8, 4, 8)
    with only_family("mma"):
        run = compile_and_run(model, x, tune="off")
    assert [choice.step.transposed for choice in run.choices if isinstance(choice.step, Conv)] == [False, True]
    assert_as_accurate_as_eager(run.output, model, x)


@pytest.mark.parametrize("freeze", [False, True])
def test_float16_weights_keep_their_precision_under_a_small_scale(device, freeze):
    conv = nn.Conv2d(64, 8, 1, bias=False).to(device, torch.float16)
    conv.weight.data /= 16
    conv.weight.data[0] = 0
    x, scale = image(device, 2, 64, 5, 5) * 4000, (torch.rand(2, 64, 1, 1) / 2000).to(device, torch.float16)

    def function(x, scale):
        return F.conv2d(x * scale, conv.weight.to(x.dtype))

    run = compile_and_run(function, x, scale, tune="off", freeze=freeze)
    assert sum(isinstance(choice.step, Matmul) for choice in run.choices) == 1
    assert_as_accurate_as_eager(run.output, function, x, scale)
    with torch.no_grad():
        conv.weight.data *= 2**-3
        assert_as_accurate_as_eager(run.function(x, scale), function, x, scale)


@pytest.mark.skipif(not torch.backends.cudnn.is_available(), reason="needs a CUDA build of PyTorch")
@pytest.mark.parametrize(("dtype", "folds"), [("float16", False), ("bfloat16", True)])
def test_the_library_gets_no_scale_in_float16_weights(dtype, folds):
    x, weight, out, scale = (allocate(dtype, shape) for shape in ((2, 8, 4, 4), (8, 8, 1, 1), (2, 8, 4, 4), (8, 1, 1)))
    epilogue = Loop(out, E.apply("max", E.ACCUMULATOR * E.load(scale.expand(out.shape)), 0))
    conv = Conv(x, weight, epilogue, False, (1, 1), (0, 0), (1, 1), 1)
    assert ({"kind": "cudnn_relu"} in library.configs(conv, emulator.small_gpu())) == folds
