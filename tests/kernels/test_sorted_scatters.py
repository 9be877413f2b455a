"""Sums of many rows into few, which are sorted by their destinations first."""

import random
from dataclasses import replace

import pytest
import torch
from any_size import assert_like_eager
from support import compile_and_run, slow_after

from torch_tvm_backend.dispatch import candidates
from torch_tvm_backend.ir.steps import Launch
from torch_tvm_backend.kernels.loops import scan
from torch_tvm_backend.kernels.sorting import radix, sorted_scatter


@pytest.fixture
def prefer(cuda_like, monkeypatch):
    """Puts one config of the family ahead of the plain loop, at any size, and gives the device."""

    def choose(number=0):
        def configs(step, target):
            return (offered := sorted_scatter.configs(step, target)) and [offered[number % len(offered)]]

        monkeypatch.setattr(sorted_scatter, "_LEAST_POINTS", 0)
        family = replace(sorted_scatter.FAMILY, configs=configs, priority=lambda *_: -1)
        monkeypatch.setitem(candidates.FAMILIES, family.name, family)
        return cuda_like("sm_80")

    return choose


def messages(x, weights, source, target):
    return torch.ones_like(x).index_add(0, target, x[source] * weights[..., None])


SPELLINGS = (
    messages,
    lambda x, w, source, target: x.index_put((target - len(x),), x[source] - w[..., None], accumulate=True),
    lambda x, w, source, target: x.scatter_add(0, target[:, None, None].expand(-1, *x.shape[1:]), x[source]),
    lambda x, w, source, target: (x.flip(0).index_add(0, target, x[source]).flatten(1).relu() - x.flatten(1)).half(),
)


@pytest.mark.parametrize("seed", slow_after(1, range(1, 25)))
def test_random_graphs(prefer, seed):
    """Sums of small integers are exact in any order."""
    rng, device = random.Random(seed), prefer(seed // 4)
    nodes, heads, width = rng.choice((2, 37, 513, 1100)), rng.randint(1, 3), rng.choice((16, 17, 18, 20))
    edges = 2 * nodes + rng.randint(0, 300)
    x, weights = (torch.randint(-9, 9, shape).float() for shape in ((nodes, heads, width), (edges, heads)))
    source, target = torch.randint(nodes, (2, edges))
    target[torch.rand(edges) < rng.choice((0, 0.9))] = nodes - 1
    x[source[-1], 0, 1], x[source[0], 0, 2] = torch.inf, torch.nan
    args = [each.to(device) for each in (x, weights, source, target)]
    run = compile_and_run(function := SPELLINGS[seed % 4], *args, tune="off")
    assert run.kernels["sorted_scatter"] == 1
    torch.testing.assert_close(run.output, function(*args), rtol=0, atol=0, equal_nan=True)


def _overwriting(x, source, target):
    return x.copy_(torch.zeros_like(x).index_add(0, target, x[source]).relu())


def _starting_from_what_it_overwrites(x, source, target):
    return x.copy_(x.flip(0).index_add(0, target, source[:, None].expand(-1, 16).float()).relu())


def _read_twice(x, source, target):
    sums = torch.zeros_like(x).index_add(0, target, x[source])
    return sums.relu(), sums


def _added_twice(x, source, target):
    return (x * 2).index_add(0, target, x[source]).index_add(0, source, x[target]).relu()


@pytest.mark.parametrize(
    ("function", "parts"),
    [
        (lambda x, source, target: torch.zeros_like(x).index_add(0, target, x[source]).relu() + x, [3]),
        (lambda x, source, target: x.index_add(0, target, x[source]).sum(0), [2]),
        (lambda x, source, target: x.index_add_(0, target, source[:, None].expand(-1, 16).float()), [1]),
        (_overwriting, [2]),
        (_starting_from_what_it_overwrites, [2]),
        (_read_twice, [2]),
        (_added_twice, [1, 1]),
    ],
)
def test_what_joins_the_sum(prefer, function, parts):
    """Runs start and end on each side of a chunk's edges, and some destinations have none."""
    device, runs = prefer(), torch.tensor([0, 64, 1, 63, 0, 0, 65, 127, 3, 200, 62, 128, 0])
    target = torch.arange(len(runs)).repeat_interleave(runs)[torch.randperm(int(runs.sum()))].to(device)
    x, source = torch.randint(-9, 9, (len(runs), 16)).float().to(device), torch.randint_like(target, len(runs))
    wanted = function(expected_x := x.clone(), source, target)
    run = compile_and_run(function, x, source, target, tune="off")
    sums = [each for each in run.compilations[0].choices if each.winner and each.winner.family == "sorted_scatter"]
    assert [len(each.step.members) for each in sums] == parts
    torch.testing.assert_close((run.output, x), (wanted, expected_x), rtol=0, atol=0)


@pytest.mark.gpu
@pytest.mark.parametrize(("number", "nodes"), [(0, 65536), (1, 65537), (2, 300_001)])
def test_large_graphs(prefer, number, nodes):
    device = prefer(number)
    x, weights = (torch.randint(-9, 9, shape, device=device).float() for shape in ((nodes, 2, 8), (3 * nodes, 2)))
    args = x, weights, *torch.randint(nodes, (2, 3 * nodes), device=device)
    run = compile_and_run(messages, *args, tune="off")
    assert run.kernels["sorted_scatter"] == 1 and torch.equal(run.output, messages(*args))


def test_layers_share_the_sort_of_equal_indices_only(prefer):
    def layers(x, weights, source, target):
        return messages(
            messages(messages(x, weights, source, target), weights, source, target), weights, target, source
        )

    device = prefer()
    args = torch.randn(20, 1, 16), torch.randn(50, 1), *torch.randint(20, (2, 50))
    run = compile_and_run(layers, *(args := [each.to(device) for each in args]), tune="off")
    names = [step.name for step in run.compilations[0].graph.steps if isinstance(step, Launch)]
    assert (names.count("sorted_scatter"), names.count("radix_sort")) == (3, 2)
    torch.testing.assert_close(run.output, layers(*args), rtol=1e-4, atol=1e-4)


def test_layers_share_a_sort_whose_counts_are_scanned_in_parts(prefer, monkeypatch):
    def layers(x, weights, source, target):
        return messages(messages(x, weights, source, target), weights, source, target)

    monkeypatch.setattr(radix, "_MAX_SUMMED_TILES", 0)
    monkeypatch.setattr(radix, "configs", lambda *_: [{"threads": 128, "items": 4}])
    monkeypatch.setattr(scan, "configs", lambda *_: [{"team": 1, "part": 2}])
    device = prefer()
    args = torch.randint(-3, 3, (20, 1, 16)).float(), torch.ones(2100, 1), *torch.randint(20, (2, 2100))
    run = compile_and_run(layers, *(args := [each.to(device) for each in args]), tune="off")
    names = [step.name for step in run.compilations[0].graph.steps if isinstance(step, Launch)]
    assert [names.count(name) for name in ("sorted_scatter", "radix_sort", "scan")] == [2, 1, 2]
    assert torch.equal(run.output, layers(*args))


@pytest.mark.slow
def test_nodes_and_edges_that_vary(prefer):
    def make(nodes, edges):
        args = torch.randn(nodes, 1, 16), torch.randn(edges, 1), *(torch.randint(nodes, (edges,)) for _ in range(2))
        return [each.to(device) for each in args]

    device = prefer()
    run = assert_like_eager(messages, make, [(129, 700), (2049, 5000)])
    assert run.kernels["sorted_scatter"] == 1


@pytest.mark.parametrize(
    "function",
    [
        lambda x, rows, index: x.index_add(0, index[:30], rows[:30]),
        lambda x, rows, index: x[:, :8].index_add(0, index, rows[:, :8]),
        lambda x, rows, index: x.scatter_add(0, (index[:, None] + torch.arange(16, device=x.device)) % 20, rows),
        lambda x, rows, index: x.scatter_reduce(0, index[:, None].expand_as(rows), rows, "amax"),
    ],
    ids=["short runs", "short rows", "an index for each element", "maxima"],
)
@pytest.mark.slow
def test_near_misses(prefer, function):
    device = prefer()
    args = [each.to(device) for each in (torch.randn(20, 16), torch.randn(50, 16), torch.randint(20, (50,)))]
    run = compile_and_run(function, *args, tune="off")
    assert "sorted_scatter" not in run.kernels and not run.fallbacks
    torch.testing.assert_close(run.output, function(*args))
