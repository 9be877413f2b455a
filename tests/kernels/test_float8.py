"""Loads, stores and casts of the float8 types, bit for bit against PyTorch."""

import pytest
import torch
from support import compile_and_run

FP8 = [torch.float8_e4m3fn, torch.float8_e5m2]


@pytest.fixture(params=["cpu", "sm_80", "sm_90"])
def place(request, cuda_like):
    return "cpu" if request.param == "cpu" else cuda_like(request.param)


def every_code(dtype):
    return torch.arange(256, dtype=torch.uint8).view(dtype)


def hard_cases(dtype):
    """Every value, every tie between two, their neighbours in float32, and what lies beyond the range."""
    values = every_code(dtype).float()
    values = values[values.isfinite()].sort().values
    beyond = torch.tensor([464, 480, 61440, 65536, 3e38, torch.inf, torch.nan, 1e-40])
    points = torch.cat([values, (values[1:] + values[:-1]) / 2, beyond, -beyond])
    points = torch.cat([points, points.nextafter(points * 2), points.nextafter(points / 2)])
    return torch.cat([points, points[: -len(points) % 16]])


def assert_same_values(got, want):
    assert got.dtype == want.dtype
    got, want = got.float().cpu(), want.float().cpu()
    torch.testing.assert_close(got, want, rtol=0, atol=0, equal_nan=True)
    assert torch.equal(got.signbit() | got.isnan(), want.signbit() | want.isnan())


@pytest.mark.parametrize("dtype", FP8, ids=str)
def test_casts_are_pytorchs(place, dtype):
    def casts(wide, narrow):
        return wide.to(dtype), wide[1:].to(dtype).float(), narrow.float(), narrow[1:].to(torch.bfloat16)

    inputs = hard_cases(dtype).to(place), every_code(dtype).to(place)
    run = compile_and_run(casts, *inputs, tune="off")
    assert not run.fallbacks
    for got, want in zip(run.output, casts(*inputs), strict=True):
        assert_same_values(got, want)


def test_float8_is_moved_filled_and_looked_up(device):
    def moves(x, rows):
        filled = torch.full((16, 2), 0.3, dtype=x.dtype, device=x.device)
        return torch.cat([x.t(), filled], 1), x[rows], x.to(torch.float8_e5m2), (x.bfloat16() * 3).to(x.dtype)

    inputs = every_code(FP8[0]).view(16, 16).to(device), torch.tensor([3, 15, 0], device=device)
    run = compile_and_run(moves, *inputs, tune="off")
    assert not run.fallbacks
    for got, want in zip(run.output, moves(*inputs), strict=True):
        assert_same_values(got, want)
