"""The CPU's products of 8-bit integers, which are exact with every instruction."""

import random

import pytest
import torch
from support import compile_and_run, only_family, slow, slow_after

from torch_tvm_backend.kernels.gemm.cpu import dots, microkernel

SMALL = "small_cpu_gemm"
OTHER_CPUS = {"vnni": dots._VNNI, "sdot": dots._SDOT, "smlal": dots._SMLAL, "pmaddwd": dots._PMADDWD}


@pytest.fixture(params=["this cpu", *map(slow, OTHER_CPUS)])
def layout(request, monkeypatch):
    """Another CPU's operands are multiplied in plain arithmetic."""
    if request.param in OTHER_CPUS:
        monkeypatch.setattr(microkernel, "dot_of", lambda target: OTHER_CPUS[request.param])


def extremes(dtype, *shape):
    """Two products of such values overflow 16 bits."""
    return torch.tensor([torch.iinfo(dtype).min, torch.iinfo(dtype).max], dtype=dtype)[torch.randint(2, shape)]


def run(function, *args, **options):
    with only_family(SMALL, beside=["cpu_gemm"]):
        done = compile_and_run(function, *args, tune="off", **options)
    assert done.kernels[SMALL] + done.kernels["cpu_gemm"] == 1 and not done.fallbacks
    return done


@pytest.mark.parametrize("dtype", [torch.int8, torch.uint8])
def test_no_sum_saturates(layout, dtype):
    if dtype == torch.uint8 and torch.__version__ < "2.14":
        pytest.skip("PyTorch's product is of signed integers only")
    x, weight = extremes(dtype, 13, 1031), extremes(torch.int8, 1031, 37)
    x[0], weight[:, 0] = x.max() if dtype == torch.uint8 else -128, -128
    assert torch.equal(run(torch._int_mm, x, weight).output, x.int() @ weight.int())


@pytest.mark.slow
def test_sizes_that_vary_and_a_transposed_x(layout):
    sizes = (21, 64, 48), (19, 61, 45)
    calls = [(extremes(torch.int8, k, m).T, extremes(torch.int8, n, k).T) for m, k, n in sizes]
    done = run(torch._int_mm, *calls[0], dynamic=True)
    for x, weight in calls:
        with torch.no_grad():
            assert torch.equal(done.function(x, weight), x.int() @ weight.int())


@pytest.mark.parametrize("seed", slow_after(1, range(6)))
def test_random_convs(layout, seed):
    pytest.importorskip("torch.ao.quantization.fx._decomposed")
    rng, ops = random.Random(seed), torch.ops.quantized_decomposed
    (channels, groups), dtype = rng.choice([(3, 1), (7, 1), (18, 1), (32, 2)]), (torch.uint8, torch.int8)[seed % 2]
    zero_point, taps = rng.choice([0, 0, 17]), [rng.randint(1, 3) for _ in range(2)]
    geometry = [rng.randint(1, 2), 1], [rng.randint(0, n - 1) for n in taps], rng.randint(1, 1 + (channels > 4)), groups

    def conv(x, weight):
        x = ops.dequantize_per_tensor(x, 1.0, zero_point, torch.iinfo(dtype).min, torch.iinfo(dtype).max, dtype)
        return torch.conv2d(x, ops.dequantize_per_tensor(weight, 1.0, 0, -128, 127, torch.int8), None, *geometry)

    x = extremes(dtype, 2, channels, rng.randint(6, 12), rng.randint(6, 20))
    weight = extremes(torch.int8, groups * rng.randint(9, 40), channels // groups, *taps)
    want = torch.conv2d(x.double() - zero_point, weight.double(), None, *geometry)
    assert torch.equal(run(conv, x, weight).output.double(), want)  # the sums fit in float32's 24 bits
