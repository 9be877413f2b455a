"""Dropout in our kernels."""

import pytest
import torch
import torch.nn.functional as F
from any_size import compile_for
from support import compile_and_run
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from torch_tvm_backend.compiler import observe
from torch_tvm_backend.ir import expr as E
from torch_tvm_backend.ir.philox import philox, unsigned
from torch_tvm_backend.lowering import dropout


def test_philox_gives_the_published_words():
    """From Random123's known-answer tests."""
    words = [E.const(n, "int32") for n in (0x243F6A88, 0x85A308D3, 0x13198A2E, 0x03707344, 0xA4093822, 0x299F31D0)]
    results = [int(dropout.evaluate(unsigned(word), [0])[0]) for word in philox(words[:4], words[4:])]
    assert results == [0xD16CFE09, 0x94FDCCEB, 0x5001E420, 0x24126EA1]


def test_two_dropouts_read_the_generator_once(cuda_like, monkeypatch):
    device, offsets = cuda_like(), [0]

    def draw(_, advance):
        offsets.append(offsets[-1] + advance)
        return torch.tensor([-5, offsets[-2]], device=device)

    monkeypatch.setattr(dropout, "draw", draw)
    monkeypatch.setattr(dropout, "eager_pattern", lambda *_: dropout.Pattern(threads=64, run=8, advance=16))
    x = torch.rand(32, 64, device=device) + 1
    run = compile_and_run(lambda x: [torch.native_dropout(x * n, 0.25, True)[0] for n in (1, 2)], x, tune="off")
    assert [choice.step.name for choice in run.choices if not choice.winner] == ["generator_state"]
    results = [*run.output, *run.function(x)]
    assert offsets == [0, 32, 64]
    for number, result in enumerate(results):
        assert_close(result, x * (1 + number % 2) * (result != 0) / 0.75)
    kept = torch.stack(results).flatten(1) != 0
    assert (kept.float().mean(1) - 0.75).abs().max() < 0.04
    assert (kept.float().corrcoef() - torch.eye(4, device=device)).abs().max() < 0.1


def test_dropouts_of_any_size_share_a_kernel_and_match_those_of_a_fixed_size(cuda_like, monkeypatch):
    device, advances = cuda_like(), []

    def pattern(_device, _dtype, count):
        threads = min(-(-count // 64), 3) * 64
        return dropout.Pattern(threads, run=8, advance=-(-count // (4 * threads)) * 4)

    def draw(_, advance):
        advances.append(advance)
        return torch.tensor([-5, 12], device=device)

    def masks(x):
        return [torch.native_dropout(x * n, 0.25, True)[1] for n in (1, 2, 3)]

    monkeypatch.setattr(dropout, "draw", draw)
    monkeypatch.setattr(dropout, "eager_pattern", pattern)
    run = compile_for(masks, lambda rows: [torch.ones(rows, 32, device=device)], [(2, 128)])
    assert [choice.step.name for choice in run.choices if not choice.winner] == ["generator_state"]
    plan = run.compilations[0].program.main.plan
    assert len({each.name for each in plan.instructions[1:]}) <= 2  # the first one adds nothing to the offset
    for rows in (3, 101):
        x = torch.ones(rows, 32, device=device)
        torch._dynamo.reset()
        assert_close(run.at([rows], [x]), compile_and_run(masks, x, tune="off").output)
        assert advances[-2] == advances[-1] == 3 * pattern(None, None, x.numel()).advance


def block(x, weight):
    x = F.dropout(x * weight, 0.3)
    return F.dropout((x + 1).transpose(0, 1), 0.1) * (torch.rand(1, device=x.device) > -1) + F.dropout(x.t(), 0.5)


def compiled(function):
    return torch.compile(function, backend="tvm", options={"strict": True, "tune": "off"})


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("shape", [(12, 21), (4096, 1536)], ids=str)
def test_masks_are_eagers_at_each_replay(shape, dtype):
    x = torch.rand(shape, device="cuda", dtype=dtype) + 1
    weight = torch.ones_like(x, requires_grad=True)

    def steps(function):
        torch.manual_seed(2**63 + 7)
        results = [function(x, weight) for _ in range(4)]
        return results, [torch.autograd.grad(each.sum(), weight) for each in results], torch.rand(3, device="cuda")

    with observe() as seen:
        got = steps(compiled(block))
    assert_close(got, steps(block), rtol=0.03, atol=0)
    calls = [[call.name for call in each.program.main.plan.calls().values()] for each in seen]
    assert calls == [["generator_state", "aten.rand.default", "generator_state"], []]
    assert all(each.program.replays for each in seen)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_masks_are_eagers_at_any_size(dtype):
    batches = [torch.rand(rows, 768, device="cuda", dtype=dtype) + 1 for rows in (5, 7, 600, 1999, 1411, 7, 1999)]
    weight = torch.ones(768, device="cuda", dtype=dtype, requires_grad=True)
    for x in batches:
        torch._dynamo.maybe_mark_dynamic(x, 0)

    def steps(function):
        torch.manual_seed(7)
        return [function(x, weight) for x in batches], torch.rand(3, device="cuda")

    with observe() as seen:
        assert_close(steps(compiled(block)), steps(block), rtol=0.03, atol=0)
    calls = {call.name for each in seen for call in each.program.main.plan.calls().values()}
    assert calls == {"generator_state", "aten.rand.default"}


@pytest.mark.gpu
@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpoint_around_a_compiled_function_recomputes_its_mask(reentrant):
    run, x = compiled(lambda x: F.dropout(x.exp(), 0.5).relu()), torch.randn(256, device="cuda", requires_grad=True)
    for _ in range(4):
        x.grad, result = None, checkpoint(run, x, use_reentrant=reentrant)
        result.sum().backward()
        assert_close(x.grad, result)


def checkpointed_dropout(x):
    return checkpoint(lambda v: F.dropout(v.exp(), 0.5).relu(), x, use_reentrant=False)


@pytest.mark.parametrize("reentrant", [False, True])
def test_nested_checkpoints_recompute_one_mask(device, reentrant):
    run, x = compiled(checkpointed_dropout), torch.randn(256, device=device, requires_grad=True)
    for _ in range(4):
        x.grad, result = None, checkpoint(run, x, use_reentrant=reentrant)
        result.sum().backward()
        assert_close(x.grad, result)


@pytest.mark.gpu
def test_a_checkpointed_dropout_follows_the_seed():
    def function(x):
        return F.dropout(checkpointed_dropout(F.dropout(x * 2, 0.25)) + 1, 0.25)

    def step(run, seed):
        torch.manual_seed(seed)
        return (result := run(x)), torch.autograd.grad(result.sum(), x), torch.rand(4, device="cuda")

    run, x = compiled(function), torch.randn(256, device="cuda", requires_grad=True)
    for seed in (0, 1, 0, 2):
        assert_close(step(run, seed), step(function, seed))


@pytest.mark.gpu
def test_the_users_own_cuda_graph_draws_anew():
    run, x, graph = compiled(lambda x: F.dropout(x * 2, 0.5)), torch.ones(256, device="cuda"), torch.cuda.CUDAGraph()
    run(x)
    with torch.cuda.graph(graph):
        result = run(x)
    draws = [graph.replay() or result.clone() for _ in range(2)]
    assert not torch.equal(*draws) and all(96 < each.count_nonzero() < 160 for each in draws)


LAYOUTS = {
    "slice": lambda x: (x * 2)[:, :128],
    "expanded": lambda x: (x * 2)[:1].expand(x.shape),
    "transposed slice": lambda x: (x * 2)[:, :64].t(),
    **{f"offset {n}": lambda x, n=n: (x * 2).flatten()[n : n + 512].view(8, 64).t() for n in (1, 2, 4)},
    "input": lambda x: x,
}


@pytest.mark.parametrize("name", LAYOUTS)
def test_masks_are_eagers_in_layouts_that_change_its_vectors(device, monkeypatch, name):
    """The input is unaligned in one call only. On the CPU a made-up pattern shows if our generator is used."""
    if device == "cpu":
        monkeypatch.setattr(dropout, "eager_pattern", lambda *_: dropout.Pattern(threads=64, run=8, advance=16))

    def drop(x):
        return torch.native_dropout(LAYOUTS[name](x), 0.5, True)

    def draws(function):
        torch.manual_seed(1)
        return [function(memory[start : start + 24 * 256].view(24, 256)) for start in (0, 0, 1, 0)]

    memory = torch.randn(25 * 256).to(device, torch.float16)
    assert_close(draws(compiled(drop)), draws(drop), rtol=0, atol=0)
