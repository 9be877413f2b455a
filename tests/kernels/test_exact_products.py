"""Float32 without TF32, on Hopper's tensor cores."""

import math

import pytest
import torch
import torch.nn.functional as F
from support import assert_as_accurate_as_eager, compile_and_run, only_family, slow_after
from torch import nn

pytestmark = pytest.mark.usefixtures("without_tf32")


def run_exactly(function, *args, number=0, **options):
    with only_family("hopper_exact", lambda configs: [configs[number % len(configs)]]):
        run = compile_and_run(function, *args, tune="off", **options)
    assert run.kernels["hopper_exact"] == 1
    return run.output


CASES = {
    "linear": lambda: (nn.Sequential(nn.Linear(132, 72), nn.GELU()), (230, 132)),
    "conv": lambda: (nn.Conv2d(20, 64, 3, 2, 1), (2, 20, 21, 19)),
    "deep": lambda: (nn.Linear(1536, 64), (64, 1536)),
    "wide": lambda: (nn.Linear(70, 300), (401, 70)),
}


@pytest.mark.parametrize("number", slow_after(1, range(6)))
@pytest.mark.parametrize("name", slow_after(2, CASES))
def test_it_has_float32s_accuracy(cuda_like, name, number):
    device, (model, shape) = cuda_like(cores=2 if number % 2 == 0 else 4), CASES[name]()
    model, x = model.to(device), torch.randn(shape, device=device)
    assert_as_accurate_as_eager(run_exactly(model, x, number=number, freeze=number % 3 == 1), model, x)


@pytest.mark.gpu
@pytest.mark.parametrize("number", range(3))
def test_a_long_sum_of_one_sign_gathers_no_bias(cuda_like, number):
    x, weight = torch.rand(2, 512, 16384, device=cuda_like(cores=132))
    assert_as_accurate_as_eager(run_exactly(F.linear, x, weight, number=number), F.linear, x, weight, slack=3e-7)


def test_small_integers_and_infinities_give_eagers_values(cuda_like):
    x, weight = torch.randint(-9, 10, (2, 128, 96), device=cuda_like(cores=2)).float()
    x[3, 5], x[4, 7], weight[9, 11], x[20, 0] = math.inf, -math.inf, math.inf, math.nan
    torch.testing.assert_close(run_exactly(F.linear, x, weight), F.linear(x, weight), rtol=0, atol=1e-9, equal_nan=True)
