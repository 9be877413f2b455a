"""Sampling's ops on a few long rows: radix sort, radix select, and reductions that a cluster shares."""

import random

import pytest
import torch
from any_size import assert_like_eager
from support import assert_as_accurate_as_eager, compile_and_run, only_family, slow, slow_after

from torch_tvm_backend.kernels.sorting import radix

DTYPES = (torch.bfloat16, torch.float32, torch.int64, torch.uint8, torch.float16, torch.int32, torch.int8, torch.int16)


def awkward_rows(rng, dtype, rows, length):
    """Every bit pattern may occur, among long runs of ties and the ends of the type's range."""
    x = torch.randint(256, (rows, length * dtype.itemsize), dtype=torch.uint8).view(dtype)
    if dtype.is_floating_point:
        special = torch.tensor([torch.nan, -torch.nan, 0.0, -0.0, torch.inf, -torch.inf, 1.5], dtype=dtype)
    else:
        special = torch.tensor([torch.iinfo(dtype).min, torch.iinfo(dtype).max, 0, 1], dtype=dtype)
    share = torch.tensor([[rng.choice((0.001, 0.3, 0.999))] for _ in range(rows)])
    return torch.where(torch.rand(x.shape) < share, special[torch.randint(len(special), x.shape)], x)


def assert_first_in_stable_order(output, x, descending):
    values, indices = (each.cpu() for each in output)
    assert torch.equal(indices, x.sort(stable=True, descending=descending).indices[:, : indices.shape[1]])
    wanted = x.gather(1, indices)
    torch.testing.assert_close(values, wanted, rtol=0, atol=0, equal_nan=True)
    assert torch.equal(values[wanted == 0].signbit(), wanted[wanted == 0].signbit())


@pytest.mark.parametrize("seed", slow_after(1, range(24)))
def test_random_radix_sorts(cuda_like, seed):
    rng, dtype = random.Random(seed), DTYPES[seed % len(DTYPES)]
    torch.manual_seed(seed)
    device, descending = cuda_like(rng.choice(("sm_75", "sm_80")), rng.choice((4, 64))), rng.random() < 0.5
    length = rng.choice((2, 33, 1500, 8200)) if dtype == torch.int64 else rng.choice((8193, 12288, 17011))
    x = awkward_rows(rng, dtype, rng.randint(1, 2), length)
    given = x.T.contiguous().T if seed % 3 == 2 else x
    with only_family("radix_sort", lambda configs: [configs[seed // 2 % len(configs)]]):
        run = compile_and_run(lambda x: x.sort(stable=True, descending=descending), given.to(device), tune="off")
    assert run.kernels["radix_sort"] == 1
    assert_first_in_stable_order(run.output, x, descending)


def test_a_radix_sort_of_many_tiles_keeps_the_first(cuda_like, monkeypatch):
    monkeypatch.setattr(radix, "_MAX_SUMMED_TILES", 2)
    x = awkward_rows(random.Random(0), torch.int8, 2, 9000)
    with only_family("radix_sort", lambda configs: [each for each in configs if "recount" not in each][:1]):
        run = compile_and_run(lambda x: x.topk(3000), x.to(cuda_like("sm_80")), tune="off")
    assert [step.name for step in run.choices[0].steps] == ["radix_count", "scan", "radix_sort"]
    assert_first_in_stable_order(run.output, x, True)


@pytest.mark.parametrize("seed", slow_after(1, range(21)))
def test_random_selections(cuda_like, seed):
    rng = random.Random(seed)
    torch.manual_seed(seed)
    dtype = [each for each in DTYPES if each != torch.int64][seed % 7]
    k, largest = (300, 1, 50, 1000, 2048)[seed % 5], rng.random() < 0.5
    x = awkward_rows(rng, dtype, rng.randint(1, 2), rng.choice((4097, 8192, 16390, 25001)) if seed else 24600)
    with only_family("select", lambda configs: [configs[seed % len(configs)]]):
        run = compile_and_run(lambda x: x.topk(k, largest=largest), x.to(cuda_like("sm_80")), tune="off")
    assert run.kernels["select"] == 1
    assert_first_in_stable_order(run.output, x, largest)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "function"), [("radix_sort", lambda x: x.sort(stable=True)), ("select", lambda x: x.topk(40).values)]
)
def test_rows_and_lengths_that_vary(cuda_like, family, function):
    device = cuda_like("sm_80")
    with only_family(family):
        run = assert_like_eager(function, lambda m, n: [torch.randn(m, n, device=device).half()], [(2, 3), (50, 9000)])
    assert run.kernels[family] == 1


@pytest.mark.parametrize(("rows", "length", "cores"), [(2, 16388, 4), slow(1, 70001, 8), slow(3, 20000, 12)])
def test_a_cluster_shares_a_long_row(cuda_like, rows, length, cores):
    def function(x):
        return x.softmax(-1), torch.nn.functional.layer_norm(x, (length,))

    x = torch.randn(rows, length, device=cuda_like(cores=cores))
    run = compile_and_run(function, x, tune="off")
    assert [choice.winner.config["cluster"] for choice in run.choices] == [cores // rows] * 2
    assert_as_accurate_as_eager(run.output, function, x)


@pytest.mark.slow
def test_a_cluster_at_sizes_that_vary(cuda_like):
    device = cuda_like(cores=16)
    run = assert_like_eager(
        lambda x: x.log_softmax(-1), lambda m, n: [torch.randn(m, n, device=device)], [(2, 3), (16385, 40000)]
    )
    assert "cluster" in run.choices[0].winner.config


@pytest.mark.gpu
@pytest.mark.parametrize("shape", [(16, 128256), (1, 3_000_001)])
def test_every_candidate_on_rows_of_a_vocabulary(shape):
    def function(x):
        return x.sort(stable=True), x.topk(50).values, x.softmax(-1)

    x = torch.randn(shape, device="cuda")
    run = compile_and_run(function, x)  # strict: a wrong candidate raises
    assert {trial.family for choice in run.choices for trial in choice.trials} >= {"radix_sort", "select"}
    torch.testing.assert_close(run.output, function(x))
