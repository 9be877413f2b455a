"""Attention over a paged cache, spelled in plain PyTorch, with seeded random tables."""

import random

import pytest
import torch
import torch.nn.functional as F
from attention_support import attention_steps, optimized_steps, run_on
from support import assert_as_accurate_as_eager, compile_and_run, slow_after

import torch_tvm_backend

SPELLINGS = {
    "rows first": lambda pool, table: pool[table].flatten(1, 2).transpose(1, 2),
    "heads first": lambda pool, table: pool.transpose(1, 2)[table].transpose(1, 2).flatten(2, 3),
    "index_select": lambda pool, table: (
        pool.index_select(0, table.flatten().abs()).view(len(table), -1, *pool.shape[2:]).transpose(1, 2)
    ),
}


def paged_attention(gather, sharing):
    def attend(query, keys, values, table, lengths):
        keys, values = (
            gather(pool, table)[:, :, None].expand(-1, -1, sharing, -1, -1).flatten(1, 2) for pool in (keys, values)
        )
        mask = torch.arange(keys.shape[2], device=query.device) < lengths[:, None, None, None]
        return F.scaled_dot_product_attention(query, keys, values, mask)

    return attend


def operands(device, dtype, batch, heads, sharing, page, places, width=16, queries=1):
    """Places beyond a sequence's end hold -1, and a sequence may be empty."""
    lengths = torch.randint(places * page + 1, (batch,))
    table = torch.randperm(batch * places + 3)[: batch * places].view(batch, places)
    table[torch.arange(places) * page >= lengths[:, None]] = -1
    keys, values = (torch.randn(batch * places + 3, page, heads, width).to(dtype) for _ in range(2))
    query = torch.randn(batch, heads * sharing, queries, width).to(dtype)
    return [each.to(device) for each in (query, keys, values, table, lengths)]


def check_random_table(device, family, seed, *, large):
    rng, on_cpu = random.Random(seed), family == "cpu_attention"
    torch.manual_seed(seed)
    page, sharing, choice = (16, 1, 24, 64, 4, 256)[seed % 6], rng.choice((1, 4)), rng.randrange(60)
    places = rng.randint(2, (5000 if large else 300) // page + 2)
    shape = (
        rng.randint(2, 9 if large else 3),
        rng.randint(1, 2),
        sharing,
        page,
        places,
        rng.choice((16, 64)),
        rng.choice((1, 2)),
    )
    args = operands(device, rng.choice((torch.float16, torch.bfloat16, *[torch.float32] * 2 * on_cpu)), *shape)
    attend = paged_attention(list(SPELLINGS.values())[seed % len(SPELLINGS)], sharing)
    run = run_on(family, attend, *args, pick=lambda configs: [configs[choice % len(configs)]])
    (step,) = attention_steps(choice.step for choice in run.compilations[0].choices)
    assert step.pages and step.key.buffer.size == args[1].numel()
    assert_as_accurate_as_eager(run.output, attend, *args)


@pytest.mark.parametrize("seed", slow_after(3, range(12)))
def test_random_tables(cuda_like, seed):
    check_random_table(cuda_like(), "split_attention", seed, large=False)


@pytest.mark.parametrize("seed", slow_after(2, range(12)))
def test_random_tables_on_the_cpu(seed):
    check_random_table("cpu", "cpu_attention", seed, large=seed % 2)


def test_the_cpu_reads_only_a_sequences_own_pages():
    attend, args = paged_attention(SPELLINGS["rows first"], 2), operands("cpu", torch.float32, 2, 1, 2, 8, 4)
    args[3][:], args[4][:] = torch.tensor([[3, 0, 0, 0], [1, 2, 0, 0]]), torch.tensor([5, 16])
    want, args[2][0] = attend(*args), torch.nan
    torch.testing.assert_close(run_on("cpu_attention", attend, *args).output, want)
    args[3][0, 0] = len(args[1])
    with pytest.raises(IndexError, match="out of bounds"):
        run_on("cpu_attention", lambda *args: attend(*args), *args)


@pytest.mark.slow
def test_export(device, tmp_path):
    class Model(torch.nn.Module):
        forward = staticmethod(paged_attention(SPELLINGS["rows first"], 2))

    args = operands(device, torch.float16, 3, 2, 2, 16, 5)
    torch_tvm_backend.export(Model(), tuple(args), tmp_path / "model.so")
    got = torch.from_dlpack(torch_tvm_backend.load(tmp_path / "model.so", device)(*args))
    torch.testing.assert_close(got, Model()(*args), rtol=2e-3, atol=2e-3)


@pytest.mark.gpu
@pytest.mark.parametrize("seed", range(12, 24))
def test_larger_random_tables(cuda_like, seed):
    check_random_table(cuda_like(), "split_attention", seed, large=True)


@pytest.mark.parametrize("written", ["before", "after"])
def test_a_pool_that_is_written_in_the_same_call(cuda_like, written):
    attend = paged_attention(SPELLINGS["rows first"], 2)

    def step(query, keys, values, table, lengths):
        result = attend(query, keys, values, table, lengths) if written == "after" else None
        keys[table[:, 0], 0], values[table[:, 0], 0] = query[:, :1, 0] * 3, query[:, 1:, 0]
        return attend(query, keys, values, table, lengths) if result is None else result

    args = operands(cuda_like(), torch.float16, 3, 1, 2, 8, 4)
    args[3][:, 0], args[4][:] = torch.arange(3), args[4].clamp(min=2)
    theirs = [each.clone() for each in args]
    run = run_on("split_attention", step, *args)
    assert attention_steps(choice.step for choice in run.compilations[0].choices)[0].pages
    torch.testing.assert_close([run.output, *args], [step(*theirs), *theirs], rtol=2e-3, atol=2e-3)


def test_batches_and_tables_that_vary(cuda_like):
    device, attend = cuda_like(), paged_attention(SPELLINGS["rows first"], 2)

    def request(batch, places):
        query, _, _, table, lengths = operands(device, torch.float16, batch, 1, 2, 16, places)
        for tensor, axes in ((query, [0]), (table, [0, 1]), (lengths, [0])):
            torch._dynamo.maybe_mark_dynamic(tensor, axes)
        return query, *pools, table, lengths

    pools = operands(device, torch.float16, 4, 1, 2, 16, 8)[1:3]
    run = compile_and_run(attend, *request(3, 6), dynamic=None, tune="off", background=False)
    assert attention_steps(choice.step for choice in run.compilations[0].choices)[0].pages
    with torch.no_grad():
        assert_as_accurate_as_eager(run.function(*(args := request(4, 7))), attend, *args)


@pytest.mark.parametrize("miss", ["other tables", "scaled keys", "a table for each head"])
def test_near_misses_keep_their_gathers(miss):
    query, keys, values, table, _ = operands("cpu", torch.float16, 2, 2, 1, 16, 4)
    gather = SPELLINGS["rows first"]

    def attend(query, keys, values, table):
        if miss == "a table for each head":
            tables = torch.stack([table, table.flip(1)], 1)
            return F.scaled_dot_product_attention(
                query, *(pool[:, :, 0][tables].flatten(2, 3) for pool in (keys, values))
            )
        keys = gather(keys, table.flip(1)) if miss == "other tables" else gather(keys, table) * 2
        return F.scaled_dot_product_attention(query, keys, gather(values, table))

    (step,) = attention_steps(optimized_steps(attend, query, keys, values, table))
    assert step.pages is None
