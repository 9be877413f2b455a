"""Models with PT2E's quantize and dequantize ops around their layers."""

import math
import random

import pytest
import torch
from dynamic_quantization import assert_as_accurate_as_quantized_eager
from static_quantization import converted
from support import compile_and_run, slow
from torch import nn

from torch_tvm_backend.ops.contraction import Contraction

ops = torch.ops.quantized_decomposed
pytestmark = [pytest.mark.filterwarnings("ignore"), pytest.mark.usefixtures("without_tf32")]


class Net(nn.Module):
    """A stem, pooling, a residual block, a padded conv after no ReLU, a depthwise conv and a linear layer."""

    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(nn.Conv2d(3, 32, 7, 2, 3), nn.BatchNorm2d(32), nn.ReLU(), nn.MaxPool2d(3, 2, 1))
        self.block = nn.Sequential(nn.Conv2d(32, 16, 1), nn.Conv2d(16, 32, 3, 1, 1))
        self.head = nn.Sequential(nn.Conv2d(32, 32, 3, 1, 1, groups=32), nn.ReLU(), nn.Flatten(), nn.Linear(1152, 24))

    def forward(self, x):
        x = self.stem(x)
        return self.head((self.block(x) + x).relu())


def products(run):
    return [choice.step for choice in run.choices if isinstance(choice.step, Contraction)]


@pytest.mark.parametrize(
    ("arch", "activations"),
    [("sm_90", "int8"), pytest.param("sm_80", "uint8", marks=pytest.mark.gpu), ("cpu", "uint8"), slow("cpu", "int8")],
)
def test_layers_run_on_the_integers(cuda_like, arch, activations):
    device = "cpu" if arch == "cpu" else cuda_like(arch)
    original, x = Net().to(device).eval(), torch.randn(2, 3, 23, 24, device=device)
    model = converted(original, x, activations)
    run = compile_and_run(model, x, tune="off", freeze=True)
    assert not run.fallbacks
    assert [step.is_quantized for step in products(run)] == [True] * 5
    assert [step.epilogue.out.itemsize for step in products(run)][:3] == [1, 1, 1]
    assert_as_accurate_as_quantized_eager(run.output, model, original, x)


@pytest.mark.parametrize("arch", [slow("cpu"), pytest.param("sm_80", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("seed", range(8))
def test_random_integer_convs(cuda_like, seed, arch):
    pytest.importorskip("torch.ao.quantization.fx._decomposed")
    rng, device = random.Random(seed), "cpu" if arch == "cpu" else cuda_like(arch)
    channels, groups = rng.choice([(1, 1), (3, 1), (3, 1), (24, 1), (64, 1), (64, 2), (200, 1), (40, 40)])
    filters, taps = groups * (8 * rng.randint(1, 9) if groups < 40 else 1), [rng.choice([1, 2, 3, 5]) for _ in range(2)]
    stride, padding = [rng.randint(1, 3) for _ in range(2)], [rng.randint(0, size // 2) for size in taps]
    zero_point, scale = rng.choice([0, 0, 117]), 4 * math.sqrt(channels // groups * math.prod(taps))

    def layer(x, weight, scales):
        x = ops.dequantize_per_tensor(x, 0.1, zero_point, 0, 255, torch.uint8)
        weight = ops.dequantize_per_channel(weight, scales, None, 0, -128, 127, torch.int8)
        y = nn.functional.conv2d(x, weight, None, stride, padding, 1, groups)
        return ops.quantize_per_tensor(y, scale, 5 * (seed % 2), -128, 127, torch.int8)

    x = torch.randint(256, (rng.randint(1, 5), channels, rng.randint(6, 40), rng.randint(6, 40)), dtype=torch.uint8)
    weight = torch.randint(-128, 128, (filters, channels // groups, *taps), dtype=torch.int8)
    inputs = [each.to(device) for each in (x, weight, torch.rand(filters) / 4)]
    run = compile_and_run(layer, *inputs, tune="off")
    assert [step.is_quantized for step in products(run)] == [True]
    difference = (run.output.int() - layer(*inputs).int()).abs()
    assert difference.max() <= 1 and difference.float().mean() < 0.01


def test_asymmetric_weights_stay_in_float(cuda_like):
    pytest.importorskip("torch.ao.quantization.fx._decomposed")
    device = cuda_like()

    def linear(x, weight, scales, zero_points):
        x = ops.dequantize_per_tensor(x, 0.1, 3, 0, 255, torch.uint8)
        return x @ ops.dequantize_per_channel(weight, scales, zero_points, 0, -128, 127, torch.int8).t()

    x, weight = torch.randint(256, (8, 32), dtype=torch.uint8), torch.randint(-128, 128, (16, 32), dtype=torch.int8)
    inputs = [each.to(device) for each in (x, weight, torch.rand(16), torch.randint(-9, 9, (16,)))]
    run = compile_and_run(linear, *inputs, tune="off")
    assert not run.fallbacks and not any(step.is_quantized for step in products(run))
    torch.testing.assert_close(run.output, linear(*inputs), rtol=1e-4, atol=1e-2)


@pytest.mark.parametrize(("dtype", "zero_point", "low", "high"), [(torch.uint8, 7, 0, 127), (torch.int8, 0, -128, 127)])
@pytest.mark.parametrize("on_gpu", [False, True])
def test_the_ops_alone_give_eagers_integers(cuda_like, on_gpu, dtype, zero_point, low, high):
    device = cuda_like() if on_gpu else "cpu"
    pytest.importorskip("torch.ao.quantization.fx._decomposed")

    def there_and_back(x, scales, zero_points):
        whole = ops.quantize_per_tensor(x, 0.5, zero_point, low, high, dtype)
        by_row = ops.quantize_per_channel(x, scales, zero_points, 0, low, high, dtype)
        back = ops.dequantize_per_tensor(whole, 0.5, zero_point, low, high, dtype)
        return whole, by_row, back, ops.dequantize_per_channel(by_row, scales, zero_points, 0, low, high, dtype)

    inputs = [each.to(device) for each in (torch.arange(-320, 320.0).view(8, 80) / 4, torch.rand(8), torch.arange(8))]
    run = compile_and_run(there_and_back, *inputs, tune="off")
    assert not run.fallbacks
    torch.testing.assert_close(run.output, there_and_back(*inputs), rtol=0, atol=0)
