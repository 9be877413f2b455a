"""Scatters behind a reduction, as where a norm's gradient goes into an embedding's."""

import pytest
import torch
import torch.nn.functional as F
from support import compile_and_run
from torch.testing import assert_close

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
