"""Scatters that combine, or follow a reduction, as where a norm's gradient goes into an embedding's."""

import math
import random

import pytest
import torch
import torch.nn.functional as F
from support import compile_and_run, slow_after
from torch.testing import assert_close

from torch_tvm_backend.ops import pieces

PROGRAMS = {
    "added rows": lambda table, x, rows, columns: table.index_add_(0, rows, x * x.square().mean(1, keepdim=True)),
    "stored rows": lambda table, x, rows, columns: table.index_copy_(0, rows, F.layer_norm(x, (40,))),
    "along the reduction": lambda table, x, rows, columns: table.scatter_(1, columns, x.softmax(1)),
    "added sums": lambda table, x, rows, columns: table.index_add_(0, rows[:2], x.view(2, 3, 40).sum(1)),
}


@pytest.mark.parametrize("kernels", ["cpu", "gpu"])
@pytest.mark.parametrize("name", PROGRAMS)
def test_a_row_is_scattered_whole(cuda_like, kernels, name):
    device = cuda_like() if kernels == "gpu" else "cpu"
    table, x = torch.randn(9, 40, device=device), torch.randn(6, 40, device=device)
    args = x, torch.randperm(9, device=device)[:6], torch.rand_like(x).argsort(1)
    run = compile_and_run(PROGRAMS[name], state := table.clone(), *args, tune="off")
    assert not run.fallbacks
    assert_close(state, PROGRAMS[name](table, *args))


@pytest.mark.parametrize("kernels", ["cpu", "gpu"])
@pytest.mark.parametrize("seed", slow_after(1, range(16)))
def test_extremes_and_sums_at_repeated_indices(cuda_like, kernels, seed):
    rng, device = random.Random(seed), cuda_like() if kernels == "gpu" else "cpu"
    dtype = (torch.float32, torch.bfloat16, torch.int64, torch.float16, torch.int32)[seed % 5]
    reduce = "sum" if seed % 4 == 3 and dtype.itemsize > 2 else ("amax", "amin")[seed % 2]
    width = rng.choice((1, 3, 4, 8))
    table, x = ((torch.randn(n, width, device=device) * 9).round().to(dtype) for n in (9, 50))
    rows = torch.randint(7, (50, 1), device=device).expand(50, width)
    if dtype.is_floating_point:
        table[0, 0], x[0, 0], x[1, 0] = -math.nan, math.nan, -math.inf

    def both(table, x, rows):
        return [table.scatter_reduce(0, rows, x, reduce, include_self=each) for each in (True, False)]

    run = compile_and_run(both, table, x, rows, tune="off")
    assert not run.fallbacks
    assert_close(run.output, both(table.cpu(), x.cpu(), rows.cpu()), atol=0, rtol=0, equal_nan=True, check_device=False)


@pytest.mark.gpu
@pytest.mark.parametrize("reduce", ["amax", "amin"])
def test_float32_extremes_of_every_sign_and_nan(reduce):
    """Their atomics compare bits as integers, which the emulator does not."""
    special = torch.tensor([math.nan, math.inf, 2.5, 1.0, 1e-30, 0.0])
    table, *sources = torch.cartesian_prod(*[torch.cat([special, -special])] * 3).T.contiguous()
    args = table, torch.arange(len(table)).repeat(2), torch.cat(sources)

    def extremes(table, index, x):
        return table.scatter_reduce(0, index, x, reduce)

    run = compile_and_run(extremes, *(each.cuda() for each in args), tune="off")
    assert not run.fallbacks
    assert_close(run.output.cpu(), extremes(*args), atol=0, rtol=0, equal_nan=True)


def test_a_large_scatter_is_checked_in_pieces(cuda_like, monkeypatch):
    def sums(x, rows):
        return x.new_zeros(9, 8).index_add(0, rows, x * 2)

    monkeypatch.setattr(pieces, "PIECE", 64)
    x, rows = torch.randn(50, 8, device=(device := cuda_like())), torch.randint(9, (50,), device=device)
    run = compile_and_run(sums, x, rows, tune="off")
    assert not run.fallbacks
    assert_close(run.output, sums(x, rows))
