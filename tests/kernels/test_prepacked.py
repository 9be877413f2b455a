"""Matmuls on weights that oneDNN or MKL has packed, on the CPU."""

import pytest
import torch
from support import compile_and_run, only_family
from torch import nn

pytestmark = pytest.mark.parametrize(
    "kind",
    [
        pytest.param(kind, marks=pytest.mark.skipif(not library.is_available(), reason=f"PyTorch has no {kind}"))
        for kind, library in (("onednn", torch.backends.mkldnn), ("mkl", torch.backends.mkl))
    ],
)


class RowMajor(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(40, 24) / 8)

    def forward(self, x):
        return x @ self.weight


def only_kind(kind):
    return only_family("library", lambda configs: [config for config in configs if config["kind"] == kind])


def run_packed(kind, model, x, **options):
    with only_kind(kind):
        run = compile_and_run(model, x, tune="off", **options)
    assert [c.winner.config for c in run.choices if c.winner and c.winner.family == "library"] == [{"kind": kind}]
    return run


@pytest.mark.parametrize(
    ("build", "example"),
    [
        pytest.param(lambda: nn.Linear(37, 19), lambda: torch.randn(1, 37), id="one row"),
        pytest.param(lambda: nn.Linear(37, 1), lambda: torch.randn(5, 37), id="one column"),
        pytest.param(lambda: nn.Sequential(nn.Linear(64, 48), nn.GELU()), lambda: torch.randn(2, 9, 64), id="tokens"),
        pytest.param(RowMajor, lambda: torch.randn(40, 13).t(), id="both transposed"),
    ],
)
def test_matches_eager(kind, build, example):
    model, x = build(), example()
    torch.testing.assert_close(run_packed(kind, model, x, freeze=True).output, model(x))


@torch.no_grad()
def test_weights_are_packed_anew_without_freeze(kind):
    model, x = nn.Linear(32, 16), torch.randn(8, 32)
    run = run_packed(kind, model, x)
    model.weight.data.mul_(-2)
    torch.testing.assert_close(run.function(x), model(x))


@torch.no_grad()
def test_nan_stays_in_its_row(kind):
    model, x = nn.Sequential(nn.Linear(32, 16), nn.ReLU()), torch.randn(8, 32)
    x[3, 5] = torch.nan
    torch.testing.assert_close(run_packed(kind, model, x, freeze=True).output, model(x), equal_nan=True)


@torch.no_grad()
def test_the_number_of_threads_may_change_between_calls(kind):
    model, x, threads = nn.Linear(512, 384), torch.randn(96, 512), torch.get_num_threads()
    with only_kind(kind):
        run = run_packed(kind, model, x, freeze=True)
        try:
            for count in (1, 3):
                torch.set_num_threads(count)
                torch.testing.assert_close(run.function(x), model(x))
        finally:
            torch.set_num_threads(threads)
