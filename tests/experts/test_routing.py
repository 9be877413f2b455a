"""The routing of experts: top-k of short rows with its neighbours, and the counting sort of what it picks."""

import random

import pytest
import torch
from any_size import assert_like_eager
from fused_steps import fused_steps
from support import compile_and_run, slow, slow_after

from torch_tvm_backend.ops.sort import CountingSort, Sort
from torch_tvm_backend.ops.sort.top_rows import TopRows


def histc(ids, experts):
    return torch.histc(ids.float() if ids.device.type == "cpu" else ids.int(), experts, 0, experts - 1)


def one_hot_sum(ids, experts):
    return (ids[:, None] == torch.arange(experts, device=ids.device)).sum(0)


def scattered(order):
    ranks = torch.empty_like(order)
    ranks[order] = torch.arange(order.shape[0], device=order.device)
    return ranks


def router(k, *, score=lambda x: x.softmax(-1, dtype=torch.float32), count=histc, invert=scattered, counts=False):
    def route(logits):
        weights, ids = score(logits).topk(k)
        weights = (weights / weights.sum(-1, keepdim=True)).to(logits.dtype)
        ordered, order = ids.flatten().sort(stable=True)
        sizes = count(ordered, logits.shape[-1])
        return weights, ordered, order, invert(order), sizes.cumsum(0, dtype=torch.int32), *[sizes] * counts

    return route


def distinct_logits(rows, experts):
    """With no ties, which eager may order otherwise."""
    return torch.rand(rows, experts).argsort(-1) / 64 - 2


def kinds(steps):
    return [type(step) for step in steps if getattr(step, "name", "") != "check_indices"]


@pytest.mark.parametrize("seed", slow_after(1, range(16)))
def test_random_routers_take_two_launches(cuda_like, seed):
    rng = random.Random(seed)
    torch.manual_seed(seed)
    experts, rows = (60, 2, 8, 512, 33, 256, 384, 128)[seed % 8], rng.choice((1, 5, 130, 700)) if seed else 90
    k, counts = min(experts, rng.choice((2, 8, 10, 32))), seed % 4 == 3
    score = rng.choice((lambda x: x.softmax(-1), torch.sigmoid))
    route = router(k, score=score, count=rng.choice((histc, one_hot_sum)), counts=counts)
    logits = distinct_logits(rows, experts)
    logits = logits[:1].repeat(rows, 1) if seed % 5 == 4 else logits  # most experts get no tokens
    logits = logits.to(cuda_like(rng.choice(("sm_75", "sm_90"))))
    run = compile_and_run(route, logits, tune="off")
    assert run.kernels["top_rows"] == run.kernels["radix_sort"] == 1 and run.kernels.total() == 2 + counts
    torch.testing.assert_close(run.output, route(logits))


@pytest.mark.slow
def test_a_router_at_sizes_that_vary(cuda_like):
    device = cuda_like()
    run = assert_like_eager(router(4), lambda n: [distinct_logits(n, 20).to(device)], [(2, 600)])
    assert run.kernels["top_rows"] == run.kernels["radix_sort"] == 1


@pytest.mark.slow
def test_each_row_is_counted_alone(cuda_like):
    def function(x):
        return x.topk(6).indices.clamp(max=9).int().view(3, -1).sort(stable=True)

    x = distinct_logits(30, 40).to(cuda_like())
    run = compile_and_run(function, x, tune="off")
    assert [choice.step.bound for choice in run.choices if isinstance(choice.step, CountingSort)] == [10]
    torch.testing.assert_close(run.output, function(x))


@pytest.mark.parametrize("dtype", [torch.bfloat16, slow(torch.float32), slow(torch.int16)], ids=str)
def test_top_k_of_short_rows_is_stable_and_puts_nan_first(cuda_like, dtype):
    x = (torch.randn(6, 70) * 3).round().to(dtype)
    x[1] = -torch.inf if dtype.is_floating_point else torch.iinfo(dtype).min
    x[0, 40:43] = torch.tensor([torch.nan, torch.inf, torch.nan]) if dtype.is_floating_point else 99
    run = compile_and_run(lambda x: x.topk(32), x.to(cuda_like()), tune="off")
    assert run.kernels == {"top_rows": 1}
    wanted = [each[:, :32] for each in x.sort(stable=True, descending=True)]
    torch.testing.assert_close([each.cpu() for each in run.output], wanted, rtol=0, atol=0, equal_nan=True)


@pytest.mark.slow
def test_weights_are_gathered_from_the_scores_in_the_same_kernel(cuda_like):
    def function(x, y):
        scores = x.softmax(-1)
        ids = scores.topk(4).indices
        return scores.gather(1, ids) * y.gather(1, ids), scores.flatten()[ids]

    x, y = (distinct_logits(9, 50).to(device := cuda_like()), torch.randn(9, 50, device=device))
    run = compile_and_run(function, x, y, tune="off")
    (group,) = (choice.step for choice in run.choices if isinstance(choice.step, TopRows))
    assert run.kernels == {"top_rows": 1, "loop": 1} and len(group.parts) > 2
    torch.testing.assert_close(run.output, function(x, y))


def test_a_second_sort_inverts_the_first():
    route = router(4, invert=torch.argsort, count=one_hot_sum)
    assert kinds(fused_steps(route, torch.randn(30, 16))) == [TopRows, CountingSort]


@pytest.mark.parametrize(
    "change", [lambda ids: ids - 1, slow(lambda ids: ids.clamp(min=600)), slow(torch.Tensor.float)]
)
def test_keys_of_no_small_known_range_keep_their_sort(change):
    found = kinds(fused_steps(lambda x: change(x.topk(4).indices.flatten()).sort(), torch.randn(30, 16)))
    assert Sort in found and CountingSort not in found


@pytest.mark.parametrize(
    ("count", "invert"),
    [
        (lambda ids, n: torch.histc(ids.float(), n, 0, 2 * n), lambda order: scattered(order.flip(0))),
        slow(lambda ids, n: histc(ids[1:], n), lambda order: order.scatter(0, order, order)),
        slow(lambda ids, n: one_hot_sum(ids + torch.arange(len(ids)), n), lambda order: order.argsort(descending=True)),
        slow(
            lambda ids, n: one_hot_sum(ids, n - 1), lambda order: order.scatter_add(0, order, torch.arange(len(order)))
        ),
    ],
)
def test_near_misses_of_the_histogram_and_the_inverse_stay_apart(count, invert):
    steps = fused_steps(router(4, count=count, invert=invert), torch.randn(30, 16))
    assert [(step.ranks, step.ends) for step in steps if isinstance(step, CountingSort)] == [(None, None)]


@pytest.mark.slow
def test_a_router_in_training(cuda_like):
    def function(logits):
        weights, _, order, ranks, ends = router(4)(logits)
        return (weights.flatten()[order] * ranks).sum() + ends.sum()

    logits = distinct_logits(40, 24).to(cuda_like()).requires_grad_()
    run = compile_and_run(function, logits, grad=True)
    assert {TopRows, CountingSort} <= {type(choice.step) for choice in run.choices}
    torch.testing.assert_close(*(torch.autograd.grad(loss, logits) for loss in (run.output, function(logits))))
