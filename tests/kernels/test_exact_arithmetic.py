"""Integers wrap around and products cancel as in eager, in every kind of kernel."""

import re

import emulator
import pytest
import torch
import torch.nn.functional as F
from support import compile_and_run, only_family
from torch import nn
from torch.testing import assert_close

from torch_tvm_backend.ir.steps import Launch
from torch_tvm_backend.toolchain.builds import KernelStore


@pytest.fixture(params=["fixed", "symbolic"])
def ours(request):
    """Runs a function on our kernels alone, for these very shapes or for any."""

    def output(function, *args):
        run = compile_and_run(function, *args, dynamic=request.param == "symbolic", tune="off")
        assert not run.fallbacks
        return run.output

    return output


def assert_identical(got, want):
    assert_close(got, want, rtol=0, atol=0, equal_nan=True)


def near_limits(dtype, shape, device):
    limits = torch.iinfo(dtype)
    values = torch.randint(limits.min, limits.max, shape, dtype=dtype)
    values[0, :6] = torch.tensor([limits.min, limits.max, limits.min + 1, limits.max - 1, 0, 1], dtype=dtype)
    return values.to(device)


def wrapping(x):
    facts = [x * x >= 0, x + 1 > x, x - 1 < x, x.abs() >= 0, (-x < 0) == (x > 0), x * 6 % 3 == 0, x * 7 // 7 == x]
    flags = sum(fact.to(x.dtype) * (1 << n) for n, fact in enumerate(facts))
    return flags, (x * 31).abs() % 100 + (x * 31 + 5).long() // 2 + (x**3).float().sign().long()


@pytest.mark.parametrize("dtype", [torch.int32, torch.int64], ids=str)
def test_integers_wrap_around(device, ours, dtype):
    x = near_limits(dtype, (5, 37), device)
    assert_identical(ours(wrapping, x), wrapping(x))


@pytest.mark.parametrize("dtype", [torch.int8, torch.uint8, torch.int16], ids=str)
def test_narrow_integers_wrap_around(device, dtype):
    x = near_limits(dtype, (5, 37), device)
    assert_identical(compile_and_run(wrapping, x, tune="off").output, wrapping(x))


def test_sums_and_products_of_integers_wrap_around(device, ours):
    def totals(x):
        return (x.abs().sum(1) >= 0).long() + ((x * x).sum(1) < 0) * 2 + (x | 1).prod(1) % 1009 * 4

    x = near_limits(torch.int64, (9, 37), device)
    assert_identical(ours(totals, x), totals(x))


def cancelling(a, b, square):
    """`a` equals `b`, and `square` is its square. Each term is 0 in eager, and huge or NaN after an FMA."""
    either = torch.where(a > 0, a * a, -(a * b)) - square * a.sign()
    return (a * a - b * b).sqrt() + (a * b - square) + (square + a * -b) + either + (a * 0.3 + b * -0.3)


def test_equal_products_cancel(device, ours):
    a = torch.randn(5, 37, device=device) * 1e10
    args = a, a.clone(), a * a
    assert_identical(ours(cancelling, *args), torch.zeros_like(a))


def test_a_product_is_the_same_number_in_every_sweep(device, ours):
    def softmin_and_least(x, y):
        energy = x * 0.37 + y * y
        weights = (energy.amin(-1, keepdim=True) - energy).exp()
        scaled = x * 0.7
        return weights / weights.sum(-1, keepdim=True), (scaled - scaled.amax(-1, keepdim=True) == 0).float()

    x, y = torch.randn(2, 50, 40, device=device) * torch.tensor([1e12, 1e6], device=device)[:, None, None]
    assert_identical(ours(softmin_and_least, x, y), softmin_and_least(x, y))


def test_a_product_cancels_the_peak_that_another_kernel_found(device, ours):
    def below_peak(x):
        peak = (x * 0.37).amax(-1, keepdim=True)
        return x * 0.37 - peak, peak

    x = torch.randn(50, 40, device=device) * 1e12
    assert_identical(ours(below_peak, x), below_peak(x))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_a_16_bit_product_is_rounded_before_it_cancels(device, ours, dtype):
    def residues(a, square):
        peak = (a * 0.37).amax(-1, keepdim=True)
        return (a * a - square).sqrt() + (-(a * a) + square), a * 0.37 - peak, peak

    a = (torch.randn(9, 40, device=device) * 30).to(dtype)
    assert_identical(ours(residues, a, a * a), residues(a, a * a))


def test_an_explicit_float32_product_of_16_bit_values_is_not_rounded(device):
    def residue(a, square):
        return (a.float() * a.float() - square.float()).half()

    a = torch.randn(9, 40, device=device).half() * 30
    assert_identical(compile_and_run(residue, a, a * a, tune="off").output, residue(a, a * a))


def test_cuda_source_leaves_the_compiler_no_choice(tmp_path, cuda_like):
    """The emulator neither contracts nor exploits an overflow, so without a GPU only the source can tell."""
    device = cuda_like("sm_80")
    x, ids = torch.randn(8, device=device), torch.arange(8, dtype=torch.int32, device=device)
    run = compile_and_run(lambda x, ids: torch.where(ids * ids < 9, x * x - x, x), x, ids, tune="off")
    assert_identical(run.output, torch.where(ids * ids < 9, x * x - x, x))
    (choice,) = run.choices
    _, source = emulator.cuda_source(KernelStore(tmp_path, choice.task.target).job(choice.steps[0]))
    assert "__fsub_rn(" in source and re.search(r"\(uint\)\w+\) \* \(\(uint\)", source)


def test_products_cancel_in_an_epilogue(cuda_like):
    def layer(x, weight, scale, same_scale):
        y = x @ weight
        return (y * scale - y * same_scale).float().sqrt()

    device = cuda_like("sm_80")
    x, weight, scale = (torch.randn(64, 64, device=device) for _ in range(3))
    with only_family("direct"):
        run = compile_and_run(layer, x, weight, scale, scale.clone(), tune="off")
    assert run.kernels == {"direct": 1} and not run.output.any()


def test_a_norm_after_a_conv_keeps_its_fma(tmp_path, cuda_like):
    device = cuda_like("sm_80")
    model = nn.Sequential(nn.Conv2d(16, 16, 3, bias=False), nn.BatchNorm2d(16)).to(device).half().eval()
    x = torch.randn(1, 16, 10, 10, device=device).half()
    with only_family("mma"):
        (choice,) = (c for c in compile_and_run(model, x, tune="off").choices if c.winner.family == "mma")
    (launch,) = (step for step in choice.steps if isinstance(step, Launch) and step.name.startswith("mma"))
    _, source = emulator.cuda_source(KernelStore(tmp_path, choice.task.target).job(launch))
    assert re.search(r"\bfmaf\(", source)


def test_exp_keeps_its_accuracy_on_the_cpu():
    x = torch.linspace(-80, 80, 4001)
    assert_close(compile_and_run(lambda x: F.relu(x.exp()), x).output.double(), x.double().exp(), rtol=2e-7, atol=0)
