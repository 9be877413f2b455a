"""Models whose activations torchao quantizes at each call."""

import pytest
import torch
from dynamic_quantization import Block, assert_as_accurate_as_quantized_eager, quantized
from support import compile_and_run, in_float64, relative_error
from torch import nn

from torch_tvm_backend.ops.contraction import Matmul


@pytest.mark.parametrize("kind", ["fp8", pytest.param("int8", marks=pytest.mark.gpu)])
def test_a_block_is_three_quantizations_and_three_products(cuda_like, kind):
    device = cuda_like(cores=2)
    original, x = Block().to(device, torch.bfloat16), torch.randn(1, 136, 128).to(device, torch.bfloat16)
    model = quantized(original, kind)
    run = compile_and_run(model, x, tune="off", freeze=True)
    assert not run.fallbacks
    assert run.kernels["rows"] == 3
    assert run.kernels["hopper_large"] + run.kernels["hopper"] == 3
    if device == "cpu" and torch.__version__ < "2.14":
        pytest.skip("eager has no scales for each row on the CPU")
    assert_as_accurate_as_quantized_eager(run.output, model, original, x)


@pytest.mark.slow
def test_the_cpu_multiplies_integers_at_any_size():
    original, x = Block(), torch.randn(2, 19, 128)
    model = quantized(original, "int8")
    run = compile_and_run(model, x, tune="off", freeze=True, dynamic=True)
    assert not run.fallbacks and run.kernels["cpu_gemm"] + run.kernels["small_cpu_gemm"] == 6
    for each in (x, torch.randn(3, 23, 128)):
        with torch.no_grad():
            assert_as_accurate_as_quantized_eager(run.function(each), model, original, each)


def test_the_scale_of_a_whole_tensor_needs_no_fallback(device):
    if device == "cuda" and torch.cuda.get_device_capability() < (8, 9):
        pytest.skip("needs tensor cores for float8")
    original, x = (
        nn.Sequential(nn.Linear(256, 32)).to(device, torch.bfloat16),
        torch.randn(160, 256).to(device).bfloat16(),
    )
    model = quantized(original, "fp8 per tensor")
    run = compile_and_run(model, x, tune="off")
    assert not run.fallbacks
    assert_as_accurate_as_quantized_eager(run.output, model, original, x)


def test_fp8_precision_quantizes_large_linear_layers_only(cuda_like):
    device = cuda_like()
    model = nn.Sequential(nn.Linear(128, 128), nn.GELU(), nn.Linear(128, 16)).to(device, torch.bfloat16)
    x = torch.randn(130, 128).to(device, torch.bfloat16)
    x[5] = 0
    run = compile_and_run(model, x, tune="off", freeze=True, precision="fp8")
    assert [c.step.x.dtype for c in run.choices if isinstance(c.step, Matmul)] == ["float8_e4m3fn", "bfloat16"]
    assert 0.005 < relative_error(run.output, in_float64(model, x)) < 0.06


@pytest.mark.slow
def test_fp8_precision_merges_the_layers_that_share_an_input(cuda_like):
    device = cuda_like(cores=2)
    layers = torch.nn.ModuleList(torch.nn.Linear(128, 128) for _ in range(3)).to(device, torch.bfloat16)
    x = torch.randn(128, 128).to(device, torch.bfloat16)
    run = compile_and_run(lambda x: [layer(x) for layer in layers], x, precision="fp8", freeze=True, tune="off")
    assert run.kernels["hopper"] + run.kernels["hopper_large"] == 1
    for got, layer in zip(run.output, layers, strict=True):
        assert (got - layer(x)).norm() < 0.06 * layer(x).norm()
