"""The CPU's own sort, which exported modules use."""

import pytest
import torch
from support import compile_and_run, only_family


def sorted_by_us(function, x):
    with only_family("cpu_sort"):
        run = compile_and_run(function, x, tune="off")
    assert run.kernels["cpu_sort"] == 1 and not run.fallbacks
    return run.output


@pytest.mark.parametrize(("dtype", "descending", "length"), [(torch.bfloat16, True, 1500), (torch.int64, False, 2)])
def test_it_is_stable_and_nan_is_the_largest(dtype, descending, length):
    x = torch.randint(-9, 9, (3, length)).to(dtype)
    if dtype.is_floating_point:
        x[:, ::7], x[:, 1::50], x[:, 2::9] = torch.nan, -torch.inf, -0.0
    sort = lambda x: tuple(x.sort(descending=descending, stable=True))  # noqa: E731
    torch.testing.assert_close(sorted_by_us(sort, x), sort(x), rtol=0, atol=0, equal_nan=True)


def test_top_k():
    x = torch.randn(2, 1001)
    torch.testing.assert_close(sorted_by_us(lambda x: tuple(x.topk(5)), x), tuple(x.topk(5)), rtol=0, atol=0)
