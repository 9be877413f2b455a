"""Products whose rows pick their weights, in both spellings: seeded random shapes and routings against float64."""

import random

import pytest
import torch
import torch.nn.functional as F
from any_size import assert_like_eager
from emulator import small_gpu
from fused_steps import fused_steps
from support import assert_as_accurate_as_eager, compile_and_run, only_family, relative_error, slow_after
from torch.fx.experimental.proxy_tensor import make_fx

from torch_tvm_backend.dispatch.candidates import offered
from torch_tvm_backend.lowering import Settings, lower
from torch_tvm_backend.ops.contraction import Matmul
from torch_tvm_backend.ops.grouped_matmul import GroupedMatmul
from torch_tvm_backend.passes.fusion.gathered_weights import read_weights_in_place

EPILOGUES = [lambda y, bias: y, lambda y, bias: F.silu(y + bias), lambda y, bias: y.float() * 2]


def routings(rows, groups, device):
    """Balanced, all in one group, and with most groups empty."""
    picks = [torch.randint(groups, (rows,)), torch.randint(groups, ()).repeat(rows)]
    picks.append(torch.randint(groups, (2,))[torch.randint(2, (rows,))])
    return [each.sort()[0].to(device) for each in picks]


def ends_of(picks, groups):
    return picks.bincount(minlength=groups).cumsum(0).int()


def check_random_groups(device, family, seed, *, large=False):
    rng = random.Random(seed)
    torch.manual_seed(seed)
    groups = rng.choice((8, 64, 130) if large else (1, 3, 7))
    rows = rng.randint(1, 2 * groups) if family == "direct" else rng.choice((5, 61 * groups + 3))
    depth, columns = (rng.randint(1, 12 if large else 3) * unit for unit in (40, 96))
    dtype, finish = rng.choice((torch.bfloat16, torch.float16)), EPILOGUES[seed % len(EPILOGUES)]
    x, bias = torch.randn(rows, depth).to(device, dtype), torch.randn(columns).to(device, dtype)
    weight = (torch.randn(groups, columns, depth) / depth**0.5).to(device, dtype).mT
    weight, choice = weight.contiguous() if seed % 4 == 3 else weight, rng.randrange(60)
    if dtype == torch.bfloat16:
        multiply = torch._grouped_mm
    else:
        pytest.importorskip("transformers.integrations.moe")
        multiply = torch.ops.transformers.grouped_mm_fallback
    all_picks = routings(rows, groups, device)
    with only_family(family, lambda configs: [configs[choice % len(configs)]]):
        args = x, weight, bias, ends_of(all_picks[0], groups)
        run = compile_and_run(lambda x, w, bias, ends: finish(multiply(x, w, ends), bias), *args, tune="off")
    assert run.kernels == {family: 1}
    for picks in all_picks:
        exact = torch.cat([x[picks == n].double() @ weight[n].double() for n in range(groups)])
        with torch.no_grad():
            got = run.function(x, weight, bias, ends_of(picks, groups))
        want = finish(exact, bias.double())
        assert relative_error(got, want) <= 2 * relative_error(finish(exact.to(dtype), bias), want)


@pytest.mark.parametrize("seed", slow_after(3, range(16)))
def test_on_hopper(cuda_like, seed):
    check_random_groups(cuda_like(), "hopper_grouped", seed)


@pytest.mark.gpu
@pytest.mark.parametrize("seed", range(16, 22))
def test_larger_ones_on_hopper(cuda_like, seed):
    check_random_groups(cuda_like(cores=132), "hopper_grouped", seed, large=True)


@pytest.mark.parametrize("seed", slow_after(2, range(12)))
def test_on_the_cpu(seed):
    check_random_groups("cpu", "cpu_grouped", seed)


@pytest.mark.parametrize("family", ["direct", "grouped_library"])
@pytest.mark.parametrize("seed", slow_after(1, range(4)))
def test_without_a_template(device, family, seed):
    check_random_groups(device, family, seed)


def test_a_card_without_a_template_still_has_a_kernel(cuda_like):
    check_random_groups(cuda_like("sm_75"), "spare_grouped", 1)


def test_transformers_rows_beyond_the_last_group_are_zeros(device):
    pytest.importorskip("transformers.integrations.moe")
    x, weight = torch.randn(9, 8, device=device), torch.randn(2, 8, 16, device=device)
    x[6:] = torch.nan
    args = x, weight, torch.tensor([2, 6], device=device)
    run = compile_and_run(lambda *args: torch.ops.transformers.grouped_mm_fallback(*args), *args)
    assert not run.fallbacks
    torch.testing.assert_close(run.output, torch.ops.transformers.grouped_mm_fallback(*args))


SPELLINGS = {
    "weight first": lambda x, pool, ids: torch.bmm(pool[ids], x[..., None])[..., 0],
    "weight last": lambda x, pool, ids: (x[:, None] @ pool.mT[ids])[:, 0].relu(),
    "einsum": lambda x, pool, ids: torch.einsum("sk,snk->sn", x, pool.index_select(0, ids.abs())),
    "dequantized": lambda x, pool, ids: torch.bmm(pool[ids] * pool[ids, :, :1], x[..., None]),
}


def gathered_operands(rows, groups=6, device="cpu", dtype=torch.float32):
    x, pool = torch.randn(rows, 40).to(device, dtype), torch.randn(groups, 32, 40).to(device, dtype)
    return x, pool, torch.randint(1 - groups, groups, (rows,), device=device)


@pytest.mark.parametrize("rows", [2, 19])
@pytest.mark.parametrize("spelling", slow_after(2, SPELLINGS))
def test_gathered_weights_are_never_copied(device, spelling, rows):
    function, args = SPELLINGS[spelling], gathered_operands(rows, device=device)
    run = compile_and_run(function, *args, tune="off")
    steps = [part for choice in run.choices for part in choice.step.members]
    assert any(isinstance(step, GroupedMatmul) for step in steps) == (rows > 3 and spelling != "dequantized")
    assert all(value.size < rows * 32 * 40 for step in steps for value in step.writes())
    assert_as_accurate_as_eager(run.output, function, *args)


def test_two_products_share_their_sorting():
    def experts(x, pool, ids):
        return torch.bmm(torch.bmm(pool[ids], x[..., None]).mT.relu(), pool[ids])

    steps = fused_steps(experts, *gathered_operands(19, dtype=torch.bfloat16))
    first, second = (step for step in steps if isinstance(step, GroupedMatmul))
    assert first.ends == second.ends


@pytest.mark.parametrize(
    "function",
    [
        lambda x, pool, ids: torch.bmm(pool[ids], torch.stack([x, -x], 2)),
        lambda x, pool, ids: torch.bmm(pool[:5], x[..., None]),
        lambda x, pool, ids: torch.bmm(pool[:5][:, ids.repeat(7)], x[..., None]),
    ],
    ids=["two rows", "no gather", "a gather of rows"],
)
def test_near_misses_stay_matmuls(function):
    steps = [part for step in fused_steps(function, *gathered_operands(5)) for part in step.members]
    assert any(isinstance(step, Matmul) for step in steps)


def test_many_rows_with_small_weights_are_not_sorted():
    (step,) = fused_steps(SPELLINGS["weight first"], *gathered_operands(4000))[-1:]
    assert step.reduced and step.shape == (4000, 32, 40)


def test_gathered_weights_never_make_the_host_wait_for_the_gpu():
    (step,) = (
        s for s in fused_steps(SPELLINGS["weight first"], *gathered_operands(19)) if isinstance(s, GroupedMatmul)
    )
    assert list(offered(step, small_gpu())) == ["spare_grouped"]


def test_a_long_recurrence_before_a_product():
    def function(state, x):
        for _ in range(400):
            state = -state
        return [torch.bmm(state, x)]

    args = torch.randn(2, 32, 32), torch.randn(2, 32, 1)
    graph = lower(make_fx(function, tracing_mode="fake")(*args), Settings(args[0].device), [])
    before = list(graph.steps)
    read_weights_in_place(graph, on_gpu=False)
    assert graph.steps == before


def test_an_index_out_of_range_is_an_error():
    x, pool, ids = gathered_operands(19)
    with pytest.raises(IndexError, match="6 is out of bounds"):
        compile_and_run(SPELLINGS["weight first"], x, pool, ids.index_fill(0, torch.tensor(3), 6), tune="off")


@pytest.mark.parametrize("family", ["hopper_grouped", "cpu_grouped"])
def test_rows_that_vary(request, family):
    device = request.getfixturevalue("cuda_like")() if family == "hopper_grouped" else "cpu"
    pool = (torch.randn(6, 32, 40) / 6).half().to(device)

    def make(rows):
        return torch.randn(rows, 40).half().to(device), pool, torch.randint(6, (rows,), device=device)

    with only_family(family, beside=["radix_sort"]):
        run = assert_like_eager(SPELLINGS["weight first"], make, [(9, 150)], tolerance=1e-2)
    assert run.kernels[family] == 1


@pytest.mark.parametrize(("bins", "low", "high"), [(8, 0, 7), (129, 0, 128), (7, -3, 11)])
def test_histograms_of_values_on_the_edges(device, bins, low, high):
    edges = torch.linspace(low, high, bins + 1)
    x = torch.cat(
        [torch.arange(low - 2.0, high + 3), edges, edges.nextafter(edges + 1), torch.tensor([torch.nan, torch.inf])]
    )
    for each in [x.to(device)] + [x[:-2].int().to(device)] * (device == "cuda"):
        run = compile_and_run(lambda x: x.histc(bins, low, high), each, tune="off")
        assert not run.fallbacks and torch.equal(run.output, each.histc(bins, low, high))


def test_a_histogram_whose_ends_float32_would_round(device):
    x = torch.arange(2**24, 2**24 + 10, 2.0, device=device)
    run = compile_and_run(lambda x: x.histc(3, 2**24 + 1, 2**24 + 7), x, tune="off")
    assert run.fallbacks and torch.equal(run.output, x.histc(3, 2**24 + 1, 2**24 + 7))
