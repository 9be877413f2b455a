"""Writes to inputs and buffers change only the elements that they should, in our kernels, with eager's semantics."""

import time
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from support import compile_and_run
from torch import nn
from torch.testing import assert_close

from torch_tvm_backend.ir.steps import Loop, Step
from torch_tvm_backend.ir.view import Role
from torch_tvm_backend.ops.contraction import Contraction

ROWS = 50


def index_copy(cache, at, new):
    cache.index_copy_(1, at, new * 2)


def index_put(cache, at, new):
    cache[:, at - ROWS] = new.cos()


def two_indices(cache, at, new):
    cache[torch.arange(2, device=at.device), at] = new[0]


def accumulate(cache, at, new):
    cache[1].index_put_((at // ROWS,), new[0], accumulate=True)


def index_add(cache, at, new):
    cache.index_add_(1, at * 0 + 7, new, alpha=2)


def index_fill(cache, at, new):
    cache.index_fill_(1, at, 0.3)


def scatter(cache, at, new):
    cache.scatter_(1, at[None, :, None].expand(new.shape), new)


def scatter_add(cache, at, new):
    cache.scatter_add_(2, (new > 0).long(), new)


def assign_slice(cache, at, new):
    cache[:, 5:9:2] = new + 1


def assign_nested(cache, at, new):
    cache[2, 7, 3:].fill_(4)
    cache[1][:, :4].index_copy_(0, at, new[0, :, :4])


def through_views(cache, at, new):
    cache.view(-1, 19).t().index_copy_(1, at + ROWS, new[0].t())


def add_to_slice(cache, at, new):
    cache[:, 3:5] += new


def add_at_indices(cache, at, new):
    cache[:, at] += new


def read_before_write(cache, at, new):
    old = cache[:, at].clone()
    cache[:, at] = new
    return old + cache[:, at]


def shift(cache, at, new):
    cache[0, 1:4] = cache[0, :3].clone()
    return cache[0]


PARTIAL_WRITES = [
    *(index_copy, index_put, two_indices, accumulate, index_add, index_fill, scatter, scatter_add, assign_slice),
    *(assign_nested, through_views, add_to_slice, add_at_indices, read_before_write, shift),
]


def arguments(device, dtype=torch.float32):
    cache, new = (torch.randn(3, rows, 19, device=device).to(dtype) for rows in (ROWS, 2))
    return cache, torch.randperm(ROWS, device=device)[:2], new


def assert_like_eager(function, make, calls=4, **options):
    """Gives the run. The first argument lives on from call to call."""
    ours, run = make(), None
    theirs = ours[0].clone()
    for _ in range(calls):
        ours = (ours[0], *make()[1:])
        others = [each.clone() for each in ours[1:]]
        run = run or compile_and_run(function, *(each.clone() for each in ours), tune="off", **options)
        with torch.no_grad():
            assert_close((run.function(*ours), *ours), (function(theirs, *others), theirs, *others))
    assert not run.fallbacks
    return run


def loops_of(run):
    steps = (choice.step.epilogue if isinstance(choice.step, Contraction) else choice.step for choice in run.choices)
    return [step for step in steps if isinstance(step, Loop)]


@pytest.mark.parametrize("function", PARTIAL_WRITES)
def test_only_what_changes_is_written(device, function):
    run = assert_like_eager(function, lambda: arguments(device))
    assert any(loop.out.buffer.role is Role.STATE for loop in loops_of(run))
    assert max(loop.out.numel for loop in loops_of(run)) <= 3 * 2 * 19
    assert len(run.compilations[0].program.replays) == (device == "cuda")


@pytest.mark.parametrize(("function", "dtype"), [(index_copy, torch.bfloat16), (scatter_add, torch.float32)])
def test_the_gpus_kernels(cuda_like, function, dtype):
    device = cuda_like()
    assert "loop" in assert_like_eager(function, lambda: arguments(device, dtype)).kernels


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.int32, torch.int64], ids=str)
def test_repeated_indices_add_up(device, dtype):
    def count(totals, at):
        totals.index_put_((at,), torch.ones_like(at, dtype=dtype), accumulate=True)

    assert_like_eager(
        count, lambda: (torch.zeros(9, dtype=dtype, device=device), torch.randint(3, (40,), device=device))
    )


def test_a_product_stores_straight_into_the_cache(cuda_like):
    def project(cache, at, x, weight):
        cache.index_copy_(0, at, F.linear(x, weight))

    def make():
        cache, x, weight = (torch.randint(4, (n, 64), device=device).half() for n in (ROWS, 40, 64))
        return cache, torch.randperm(ROWS, device=device)[:40], x, weight

    device = cuda_like()
    (choice,) = (choice for choice in assert_like_eager(project, make, calls=2).choices if choice.winner)
    assert choice.winner.family == "hopper" and len(choice.steps) == 1


def scale(x, y):
    x.mul_(y).add_(1)


def swap(x, y):
    old = x.clone()
    x.copy_(y)
    y.copy_(old)


def old_and_new(x, y):
    old = x.cos()
    x += y
    return old * x


def transposed(x, y):
    x.copy_(x.t() + y)


def masked(x, y):
    x[y > 0] = 3


def returns_the_new_value(x, y):
    new = x * y
    x.copy_(new)
    return new


@pytest.mark.parametrize("function", [scale, swap, old_and_new, transposed, masked, returns_the_new_value])
def test_whole_inputs(device, function):
    run = assert_like_eager(function, lambda: tuple(torch.randn(21, 21, device=device) for _ in range(2)))
    assert function is not scale or len(run.choices) == 1


def streaming_conv(tail, x, weight):
    padded = torch.cat([tail, x], -1)
    tail.copy_(padded[..., -4:])
    return F.conv1d(padded, weight)


def recent_inputs(memory, x, weight):
    both = torch.stack([memory, x[..., :4]])
    memory.copy_(x[..., 4:8])
    return both @ weight[0, :4]


@pytest.mark.parametrize("function", [streaming_conv, recent_inputs])
def test_state_that_is_concatenated_and_then_overwritten(device, without_tf32, function):
    shapes = (1, 8, 4), (1, 8, 16), (8, 8, 5)
    assert_like_eager(function, lambda: tuple(torch.randint(5, shape, device=device).float() for shape in shapes))


def test_compiling_many_writes_takes_linear_work():
    def rewrites(count):
        def fill(state, x):
            for row in range(count):
                state[row] = x

        with mock.patch.object(Step, "map_views", autospec=True, side_effect=Step.map_views) as counted:
            run = assert_like_eager(fill, lambda: (torch.zeros(count, 16), torch.randn(16)), calls=1)
        assert len(run.choices) == count
        return counted.call_count

    assert rewrites(100) <= 11 * rewrites(10)


def test_the_gaps_of_a_strided_unaligned_input_are_left_alone(device):
    ours, y = torch.randn(9, 30, device=device), torch.randn(9, 11, device=device)
    theirs, run = ours.clone(), compile_and_run(scale, ours.clone()[:, 1:12], y)
    for _ in range(4):
        with torch.no_grad():
            run.function(ours[:, 1:12], y), scale(theirs[:, 1:12], y)
        assert_close(ours, theirs)


def test_an_input_that_only_pytorch_handles(device):
    ours, theirs = ([torch.full((5,), n, dtype=torch.float64, device=device) for n in (1, 2)] for _ in range(2))
    run = compile_and_run(swap, *ours)
    swap(*theirs)
    assert_close(ours, theirs)
    assert "aten.copy_.default" in run.fallbacks


def test_an_update_of_a_temporary_leaves_the_input_alone(device):
    def function(cache, at, new):
        doubled = cache * 2
        return cache.index_copy(1, at, new), doubled.index_add(1, at, new) + doubled

    assert_like_eager(function, lambda: arguments(device))


@pytest.mark.parametrize("mode", [torch.no_grad, torch.enable_grad])
def test_version_counters_advance(device, mode):
    cache, at, new = arguments(device)
    compiled = torch.compile(index_copy, backend="tvm", options={"strict": True})
    for _ in range(4):
        before = cache._version, new._version
        with mode():
            compiled(cache, at, new)
        assert cache._version > before[0] and new._version == before[1]


def test_a_bad_index_raises_and_writes_nothing():
    cache, at, new = arguments("cpu")
    run, before = compile_and_run(index_copy, cache, at, new), cache.clone()
    with torch.no_grad(), pytest.raises(IndexError, match=str(ROWS)):
        run.function(cache, torch.tensor([0, ROWS]), new)
    assert_close(cache, before)


def test_verify_sees_the_values_from_before_the_write(device):
    for function in (accumulate, add_to_slice):
        assert_like_eager(function, lambda: arguments(device), calls=1, verify=True)


class Clock(nn.Module):
    def __init__(self, device):
        super().__init__()
        self.register_buffer("now", torch.zeros((), dtype=torch.long, device=device))
        self.register_buffer("log", torch.zeros(8, 6, device=device))

    def forward(self, x):
        y = x + (self.now * 0.5).cos()
        self.log[self.now[None]] = y
        self.now += 1
        return y + self.log.sum(0)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_state_is_never_frozen(device, mode):
    with mode():
        ours, theirs, x = Clock(device), Clock(device), torch.randn(6, device=device)
        compiled = torch.compile(ours, backend="tvm", options={"strict": True, "freeze": True})
        for _ in range(6):
            assert_close(compiled(x), theirs(x))
        assert_close(dict(ours.named_buffers()), dict(theirs.named_buffers()))


@torch.no_grad()
def test_the_time_of_a_write_does_not_grow_with_the_cache():
    def fastest(rows):
        args = torch.zeros(8, rows, 64), torch.tensor([3]), torch.randn(8, 1, 64)
        function, times = compile_and_run(index_copy, *args, tune="off").function, []
        for _ in range(300):
            start = time.perf_counter()
            function(*args)
            times.append(time.perf_counter() - start)
        return min(times)

    assert fastest(32768) < 3 * fastest(64)
