"""The CPU's kernels at sizes that are known only when they run."""

import pytest
import torch
from any_size import compile_for
from torch.nn import functional as F
from torch.utils._pytree import tree_leaves


def check(function, make, ranges, points, family, weights=(), **options):
    run = compile_for(function, make, ranges, weights, **options)
    assert family in run.kernels and not run.fallbacks
    for sizes in points:
        ours = make(*sizes)
        theirs = [each.clone() for each in ours]
        got, want = run.at(sizes, ours), tree_leaves(function(*theirs))
        torch.testing.assert_close((got, list(ours)), (want, theirs), rtol=1e-4, atol=1e-4, msg=f"{sizes}: {{}}".format)
    return run


def matrix(rows, columns):
    return (torch.randn(rows, columns),)


def with_row(rows, columns):
    return torch.randn(rows, columns), torch.randn(columns)


def with_indices(rows, columns):
    return torch.randn(rows, columns), torch.randint(5, (rows,))


LOOPS = {
    "broadcast": (lambda x, row: (x + row).tanh(), with_row),
    "transpose": (lambda x: x.t().contiguous(), matrix),
    "softmax": (lambda x: x.softmax(1), matrix),
    "columns": (lambda x: x.sum(0), matrix),
    "both_axes": (lambda x, row: (x * row).mean(), with_row),
    "in_place": (lambda x, row: x.add_(row).sum(1), with_row),
    "padding": (lambda x: F.pad(x, (1, 2, 1, 0)) * 2, matrix),
    "pooling": (lambda x: F.max_pool2d(x[None, None], 3, 1, 1), matrix),
}


@pytest.mark.parametrize("name", LOOPS)
def test_a_loop_runs_below_at_and_beyond_a_vector(name):
    points = [(2, 2), (3, 7), (9, 8), (4, 15), (17, 16), (5, 17), (33, 33), (2, 2049), (40, 5000)]
    check(*LOOPS[name], [(2, 40), (2, 5000)], points, "cpu_loop")
