"""Linear attention: chains of small batched products and solves over chunks, and a recurrent step."""

import random

import pytest
import torch
from any_size import assert_like_eager
from fused_steps import fused_steps
from support import assert_as_accurate_as_eager, compile_and_run, only_family, slow, slow_after

from torch_tvm_backend.ops.chain import Chained
from torch_tvm_backend.ops.group import pattern_of
from torch_tvm_backend.ops.loop.state_update import StateUpdate


def lengths(steps):
    return [len(pattern.chain.links) for step in steps if (pattern := pattern_of(step, Chained))]


def recurrence(q, k, v, decay, state):
    """Over (batch, chunk, row, feature)."""
    out, k = torch.zeros_like(v), k * decay[..., None]
    for i in range(q.shape[1]):
        new = v[:, i] - q[:, i] @ state
        out[:, i] = new * 2
        state = state * decay[:, i, -1:, None] + k[:, i].mT @ new
    return out, state


def operands(batch, chunks, rows, depth, columns):
    q, k = torch.randn(2, chunks, rows, batch, depth).movedim(3, 1) / depth
    v, state = torch.randn(batch, chunks, rows, columns), torch.randn(batch, depth, columns)
    return q, k, v, torch.rand(batch, chunks, rows), state


@pytest.mark.parametrize("seed", slow_after(1, range(12)))
def test_random_recurrences(cuda_like, seed):
    rng, device = random.Random(seed), cuda_like("sm_80")
    torch.manual_seed(seed)
    rows, depth = (rng.choice((8, 24, 64, 72, 128) if seed else (24,)) for _ in range(2))
    chunks, columns = rng.randint(2, 4) if seed else 2, rng.choice((16, 48, 64, 128)) if seed else 32
    dtype = torch.bfloat16 if seed % 4 == 3 else torch.float32
    args = [each.to(device, dtype) for each in operands(rng.randint(4, 5), chunks, rows, depth, columns)]
    with only_family("chain", lambda configs: [configs[seed % len(configs)]]):
        run = compile_and_run(recurrence, *args, tune="off")
    assert lengths(choice.step for choice in run.choices) == [2 * chunks] and run.kernels["chain"] == 1
    assert_as_accurate_as_eager(run.output, recurrence, *args)


@pytest.mark.parametrize("seed", slow_after(1, range(8)))
def test_random_products_and_solves_with_their_neighbours(cuda_like, seed):
    rng, device = random.Random(seed), cuda_like("sm_80")
    torch.manual_seed(seed)
    rows, depth = (16, 64, 48, 32)[seed % 4], rng.choice((16, 32, 80))
    how = {"upper": rng.random() < 0.5, "unitriangular": rng.random() < 0.5}

    def function(k, v, scale, mask):
        k, v = k.transpose(1, 2), v.transpose(1, 2)
        system = (k * scale) @ k.mT * mask + torch.eye(rows, device=device)
        first = torch.linalg.solve_triangular(system, v * scale, **how)
        return first, torch.linalg.solve_triangular(system, first, **how).relu()

    k, v = torch.randn(2, 2, rows, 3, depth, device=device) / depth
    args = k, v, torch.rand(2, 3, rows, 1, device=device), torch.rand(3, rows, rows, device=device)
    with only_family("chain", lambda configs: [configs[seed % len(configs)]]):
        run = compile_and_run(function, *args, tune="off")
    assert lengths(choice.step for choice in run.choices) == [1, 2] and run.kernels["chain"] == 2
    assert_as_accurate_as_eager(run.output, function, *args)


@pytest.mark.slow
def test_a_batch_that_varies(cuda_like):
    def function(a, b):
        return a @ (a.mT @ b).relu() + b

    device = cuda_like("sm_80")
    run = assert_like_eager(function, lambda n: [torch.randn(n, 16, m, device=device) for m in (24, 32)], [(4, 9)])
    assert run.kernels == {"chain": 1}


@pytest.mark.slow
def test_a_state_that_is_updated_in_place(cuda_like):
    def function(q, k, v, decay, state):
        out, new = recurrence(q, k, v, decay, state)
        state.copy_(new)
        return out

    device = cuda_like("sm_80")
    *args, state = (each.to(device) for each in operands(4, 3, 16, 16, 64))
    run = compile_and_run(function, *args, ours := state.clone(), tune="off")
    assert run.kernels["chain"]
    torch.testing.assert_close((run.output, ours), recurrence(*args, state))


@pytest.mark.slow
def test_a_long_recurrence_is_cut():
    assert lengths(fused_steps(recurrence, *operands(4, 20, 8, 8, 16))) == [32, 8]


@pytest.mark.parametrize(
    "function",
    [
        lambda a, b: (a @ b) @ b,
        lambda a, b: a @ (a @ b).mT,
        slow(lambda a, b: a @ (a @ b).softmax(-1)),
        slow(lambda a, b: (c := a @ b).mT + a @ c),
        slow(lambda a, b: a @ (a @ b).roll(1, 0)),
        slow(lambda a, b: a[:, :12, :12] @ (a[:, :12] @ b)),
    ],
)
def test_a_product_that_needs_other_columns_starts_no_chain(function):
    assert max(lengths(fused_steps(function, *torch.randn(2, 4, 16, 16))), default=1) == 1


def recurrent_step(q, k, v, decay, state, axis):
    new = state * decay
    new = new + k * (v - (new * k).sum(axis, keepdim=True))
    state.copy_(new)
    return (new * q).sum(axis)


@pytest.mark.parametrize("seed", slow_after(1, range(10)))
def test_a_recurrent_step_is_one_pass_over_its_state(cuda_like, seed):
    rng, device, axis = random.Random(seed), cuda_like("sm_80"), (2, 3)[seed % 3 == 2]
    torch.manual_seed(seed)
    shape = [rng.randint(1, 3), 3, *(rng.choice((5, 24, 70, 128)) for _ in range(2))]
    q, k, v = (torch.randn(*shape[:d], 1, *shape[d + 1 :], device=device) / 4 for d in (5 - axis, 5 - axis, axis))
    decay, state = torch.rand(*shape[:2], 1, 1, device=device), torch.randn(shape, device=device)
    with only_family("state_update", lambda configs: [configs[seed % len(configs)]]):
        run = compile_and_run(recurrent_step, q, k, v, decay, ours := state.clone(), axis, tune="off")
    assert run.kernels == {"state_update": 1}
    torch.testing.assert_close((run.output, ours), (recurrent_step(q, k, v, decay, state, axis), state))


@pytest.mark.parametrize(
    ("term", "result"),
    [
        (lambda state: state.mT, lambda new, state: new.sum(1)),
        slow(lambda state: state, lambda new, state: new.sum(2)),
        slow(lambda state: state, lambda new, state: (new * state.mT).sum(1)),
        slow(lambda state: state, lambda new, state: new),
    ],
)
def test_a_step_that_mixes_the_rows_of_its_state_stays_apart(term, result):
    def function(state):
        new = state + (term(state) * 2).sum(1, keepdim=True)
        out = result(new, state)
        state.copy_(new)
        return out

    assert not any(pattern_of(step, StateUpdate) for step in fused_steps(function, torch.randn(4, 16, 16)))


@pytest.mark.parametrize("seed", slow_after(2, range(12)))
def test_a_tensor_that_is_filled_slice_by_slice(device, seed):
    rng = random.Random(seed)
    axis, order = rng.randrange(3), rng.sample(range(4), 4)
    order = (order, order[1:], [*order, order[1]], order)[seed % 4]  # with a gap, or with one slice written twice

    def function(x):
        out = x.cos()
        for number, index in enumerate(order):
            earlier = out.select(axis, order[0]) if seed % 4 == 3 else 1
            out[(*[slice(None)] * axis, index)] = x.select(axis, 0) * number + earlier
        return out

    x = torch.randn(4, 4, 4, 1024, device=device)
    run = compile_and_run(function, x, tune="off")
    assert seed % 4 or [choice.step.out.numel for choice in run.choices] == [x.numel() // 4] * 4
    assert_as_accurate_as_eager(run.output, function, x)


@pytest.mark.slow
def test_every_candidate_for_a_recurrence(cuda_like):
    device = cuda_like()
    args = [each.to(device) for each in operands(*((32, 8, 64, 128, 128) if device == "cuda" else (4, 2, 16, 16, 32)))]
    run = compile_and_run(recurrence, *args)
    (trials,) = (choice.trials for choice in run.choices if pattern_of(choice.step, Chained))
    assert {trial.family for trial in trials} == {"chain", "apart"} and not any(trial.error for trial in trials)
    assert_as_accurate_as_eager(run.output, recurrence, *args)
