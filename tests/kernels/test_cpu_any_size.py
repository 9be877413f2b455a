"""The CPU's kernels at sizes that are known only when they run."""

from dataclasses import replace
from functools import partial

import pytest
import torch
from any_size import compile_for
from support import only_family
from torch.nn import functional as F
from torch.utils._pytree import tree_leaves

from torch_tvm_backend import compiler
from torch_tvm_backend.lowering import translate


def check(function, make, ranges, points, family, weights=(), **options):
    run = compile_for(function, make, ranges, weights, **options)
    assert family in run.kernels and not run.fallbacks
    for sizes in points:
        ours = make(*sizes)
        theirs = [each.clone() for each in ours]
        got, want = run.at(sizes, ours), tree_leaves(function(*theirs))
        torch.testing.assert_close(
            (got, list(ours)), (want, theirs), rtol=1e-4, atol=1e-4, equal_nan=True, msg=f"{sizes}: {{}}".format
        )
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
    "columns": (lambda x: x.amax(0), matrix),
    "both_axes": (lambda x, row: (x * row).mean(), with_row),
    "in_place": (lambda x, row: x.add_(row).sum(1), with_row),
    "gather": (lambda x, at: x[at % 2], with_indices),
    "scatter": (lambda x, at: x.new_zeros(5, x.shape[1]).index_add(0, at, x), with_indices),
    "padding": (lambda x: F.pad(x, (1, 2, 1, 0)) * 2, matrix),
    "pooling": (lambda x: F.max_pool2d(x[None, None], 3, 1, 1), matrix),
}


@pytest.mark.parametrize("name", LOOPS)
def test_a_loop_runs_below_at_and_beyond_a_vector(name):
    points = [(2, 2), (3, 7), (9, 8), (4, 15), (17, 16), (5, 17), (33, 33), (2, 2049), (40, 2100)]
    check(*LOOPS[name], [(2, 40), (2, 2100)], points, "staged" if name == "both_axes" else "cpu_loop")


def test_neighbouring_windows_share_loads_at_any_width():
    pool = lambda x: F.avg_pool2d(x.permute(2, 0, 1)[None], 3, 1, 1)  # noqa: E731
    run = check(pool, lambda n: [torch.randn(n, n, 8)], [(17, 40)], [(17,), (20,), (23,), (40,)], "cpu_loop")
    assert [choice.winner.config["rows"] for choice in run.choices] == [4]


@pytest.mark.parametrize("axis", [0, 1])
def test_prefix_sums(axis):
    check(lambda x: x.cumsum(axis), matrix, [(2, 40), (9, 70)], [(2, 9), (3, 16), (40, 17), (9, 70)], "scan")


def test_siblings_update_each_element_once(monkeypatch):
    monkeypatch.setattr(translate, "trains", lambda node: True)

    def update(weight, moment, gradient):
        moment.mul_(0.9).add_(gradient)
        return weight.sub_(moment * 0.1) * gradient

    check(
        update,
        lambda n: [torch.randn(n) for _ in range(3)],
        [(2, 70)],
        [(2,), (8,), (9,), (64,), (70,)],
        "cpu_siblings",
    )


@pytest.mark.parametrize("function", [lambda x: tuple(x.sort()), lambda x: tuple(x.topk(2))], ids=["sort", "topk"])
def test_sorting(function):
    with only_family("cpu_sort"):
        check(function, matrix, [(2, 8), (2, 300)], [(2, 2), (3, 3), (8, 64), (2, 65), (5, 300)], "cpu_sort")


def check_product(*args, **options):
    with only_family("small_cpu_gemm"):
        check(*args, "small_cpu_gemm", **options)


def test_a_linear_layer_takes_any_number_of_rows():
    weight, bias = torch.randn(43, 400) / 20, torch.randn(43)
    check_product(
        lambda x, state, weight, bias: state.add_(F.linear(x, weight, bias).relu()),
        lambda rows: (torch.randn(rows, 400), torch.randn(rows, 43), weight, bias),
        [(2, 500)],
        [(rows,) for rows in (*range(2, 32), 163, 331, 500)],
        weights=(2, 3),
        freeze=True,
    )


def test_every_size_of_a_batch_of_products_varies():
    check_product(
        lambda a, b: a @ b + 1,
        lambda m, k, n: (torch.randn(m, m, k) / 20, torch.randn(m, k, n)),
        [(2, 13), (2, 800), (9, 40)],
        [(2, 2, 9), (7, 384, 16), (13, 385, 17), (12, 771, 31), (3, 800, 40)],
    )


CONVS = {
    "padded": lambda x, weight: F.conv2d(x, weight, padding=1).relu(),
    "strided": lambda x, weight: F.conv2d(x, weight, stride=2),
    "pointwise": lambda x, weight: F.conv2d(x, weight[:, :, :1, :1]),
    "transposed": lambda x, weight: F.conv_transpose2d(x, weight[:, :, :2, :2], stride=2),
}


@pytest.mark.parametrize("name", CONVS)
def test_a_conv_takes_any_image(name):
    check_product(
        CONVS[name],
        lambda height, width: (torch.randn(2, 16, height, width), torch.randn(16, 16, 3, 3) / 9),
        [(5, 12), (5, 40)],
        [(5, 5), (6, 12), (7, 13), (12, 40)],
    )


def padding(queries, keys):
    """The second key, which holds a NaN, stays visible: padding is not read."""
    return (torch.arange(keys) < torch.tensor([[max(keys - 1, 2)], [0]]))[:, None, None]


ATTENTION = {
    "padding": (padding, {}, 2),
    "bias": (lambda queries, keys: torch.randn(1, 6, queries, keys), {"scale": -0.3}, 3),
    "causal": (None, {"is_causal": True}, 3),
}


@pytest.mark.parametrize("name", ATTENTION)
def test_attention_takes_any_queries_and_keys(name):
    mask, settings, vectors = ATTENTION[name]

    def make(queries, keys):
        query, key, value = torch.randn(2, 6, queries, 20), torch.randn(2, 2, keys, 20), torch.randn(2, 2, keys, 20)
        key[0, 1, 1, 3] = torch.nan
        return [query, key, value, *([mask(queries, keys)] if mask else [])]

    attend = partial(F.scaled_dot_product_attention, enable_gqa=True, **settings)
    points = [(2, 2), (16, 5), (17, 6), (24, 7), (25, 48), (49, 13), (200, 100)]
    with only_family("cpu_attention", lambda configs: [{"vectors": vectors}]):
        check(attend, make, [(2, 200), (2, 100)], points, "cpu_attention")


@pytest.mark.parametrize(("vector_bytes", "length"), [(16, 5), (64, 49)])
def test_attention_takes_any_batch_with_other_vectors(vector_bytes, length, monkeypatch):
    real = compiler.target_for(torch.device("cpu"))
    monkeypatch.setattr(compiler, "target_for", lambda _: replace(real, vector_bytes=vector_bytes, name="other"))
    make = lambda batch: [torch.randn(batch, 1, length, 24) for _ in range(3)]  # noqa: E731
    with only_family("cpu_attention", lambda configs: configs[1:]):
        check(F.scaled_dot_product_attention, make, [(2, 8)], [(2,), (5,), (8,)], "cpu_attention")
