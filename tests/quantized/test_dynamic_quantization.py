"""Models whose activations torchao quantizes at each call."""

import pytest
import torch
from dynamic_quantization import Block, assert_as_accurate_as_quantized_eager, quantized
from support import compile_and_run


@pytest.mark.parametrize("kind", ["fp8", pytest.param("int8", marks=pytest.mark.gpu)])
def test_a_block_is_three_quantizations_and_three_products(cuda_like, kind):
    device = cuda_like(cores=2)
    original, x = Block().to(device, torch.bfloat16), torch.randn(1, 136, 128).to(device, torch.bfloat16)
    model = quantized(original, kind)
    run = compile_and_run(model, x, tune="off", freeze=True)
    assert not run.fallbacks
    assert run.kernels["rows"] == 3
    assert run.kernels["hopper_large"] + run.kernels["hopper"] == 3
    assert_as_accurate_as_quantized_eager(run.output, model, original, x)
