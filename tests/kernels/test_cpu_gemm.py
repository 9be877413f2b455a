"""The CPU's own convs and matmuls."""

from dataclasses import replace

import pytest
import torch
from support import assert_as_accurate_as_eager, compile_and_run, only_family
from torch import nn

from torch_tvm_backend import compiler

SMALL = "small_cpu_gemm"


def check(function, *args, family=SMALL, pick=None, **options):
    with only_family(family, pick):
        run = compile_and_run(function, *args, tune="off", **options)
    assert run.kernels[family] >= 1 and not run.fallbacks
    assert_as_accurate_as_eager(run.output, function, *args)


class Residual(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.norm = nn.Conv2d(48, 48, 3, padding=1), nn.BatchNorm2d(48)

    def forward(self, x):
        return (self.norm(self.conv(x)) + x).relu()


CONVS = {
    "residual": (Residual, (2, 48, 5, 17)),
    "stem": (lambda: nn.Conv2d(3, 20, 7, 2, 3), (1, 3, 21, 30)),
    "grouped and dilated": (lambda: nn.Conv2d(12, 18, (3, 2), (1, 2), (2, 0), 2, groups=3), (2, 12, 7, 9)),
    "transposed in blocks": (lambda: nn.ConvTranspose2d(8, 20, 2, 2), (1, 8, 3, 5)),
    "transposed in phases": (lambda: nn.ConvTranspose2d(6, 16, (3, 1), (2, 1), (1, 0), (1, 0)), (1, 6, 4, 5)),
}


@pytest.mark.parametrize("name", CONVS)
def test_convs(name):
    make, shape = CONVS[name]
    check(make().eval(), torch.randn(shape), freeze=True)


@pytest.mark.parametrize(("vector_bytes", "dtype"), [(16, torch.float32), (32, torch.bfloat16)])
def test_ragged_tiles_and_a_long_sum(vector_bytes, dtype, monkeypatch):
    real = compiler.target_for(torch.device("cpu"))
    monkeypatch.setattr(compiler, "target_for", lambda _: replace(real, vector_bytes=vector_bytes, name="narrow"))
    check(nn.Sequential(nn.Linear(1009, 75), nn.GELU()).to(dtype), torch.randn(29, 1009, dtype=dtype))


def test_a_product_that_is_added_in_place_visits_each_element_once():
    state, x, weight = torch.randn(31, 83), torch.randn(31, 8), torch.randn(8, 83)
    want = state + x @ weight
    with only_family(SMALL):
        run = compile_and_run(lambda state, x, weight: state.add_(x @ weight), state, x, weight, tune="off")
    assert run.kernels == {SMALL: 1}
    torch.testing.assert_close(state, want)


def test_batches_of_products():
    check(lambda a, b, c: (a @ b) @ c.mT, torch.randn(3, 9, 5), torch.randn(3, 5, 32), torch.randn(3, 7, 32))


def test_a_large_product_races_with_the_libraries():
    layer, x = nn.Linear(2048, 64), torch.randn(70, 2048)
    run = compile_and_run(layer, x, freeze=True)
    (choice,) = run.choices
    assert {"cpu_gemm", "library"} <= {trial.family for trial in choice.trials if trial.us and not trial.error}
    check(layer, x, family="cpu_gemm")
