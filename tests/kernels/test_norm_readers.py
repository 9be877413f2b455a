"""A norm whose result is never stored, because its reader normalizes as it loads."""

import random
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from any_size import assert_like_eager
from support import assert_as_accurate_as_eager, compile_and_run, only_family, slow_after

from torch_tvm_backend.dispatch import candidates
from torch_tvm_backend.dispatch.timing import Timer
from torch_tvm_backend.ir.size import hint
from torch_tvm_backend.kernels.loops import norm_readers


@pytest.fixture
def device(cuda_like, monkeypatch):
    """Every candidate takes as long as any other, so a pair beats the sum of its parts."""
    monkeypatch.setattr(Timer, "__call__", lambda *_: 1.0)
    monkeypatch.setattr(norm_readers, "_LEAST_BYTES", 0)
    for name in ("loop", "reduce", "staged"):
        family = candidates.FAMILIES[name]
        first = replace(family, configs=lambda step, target, offer=family.configs: offer(step, target)[:1])
        monkeypatch.setitem(candidates.FAMILIES, name, first)
    return cuda_like(cores=2)


def image(device, *shape, dtype=torch.float32):
    return (torch.randn(shape) + 3).to(device, dtype).contiguous(memory_format=torch.channels_last)


def race(function, *args, number=0, cache_dir):
    with only_family("norm_reader", lambda configs: [configs[number % len(configs)]]):
        return compile_and_run(function, *args, tune="quick", cache_dir=cache_dir)


READERS = {
    "logsumexp": lambda y, x: (x + F.hardswish(y.tanh())).logsumexp(1, keepdim=True),
    "max_pool": lambda y, x: F.max_pool2d(F.silu(y), 4).clamp(max=2).flatten(1),
    "mean": lambda y, x: (y * x).mean((2, 3)),
    "avg_pool": lambda y, x: F.avg_pool2d(y, (2, 3)).flatten(1),
    "softmax": lambda y, x: y.softmax(1),
    "crop": lambda y, x: y[:, 4:, 1::2].exp().amax(1),
}


@pytest.mark.parametrize("seed", slow_after(1, range(5)))
@pytest.mark.parametrize("name", slow_after(2, READERS))
def test_a_reader_normalizes_as_it_loads(device, tmp_path, name, seed):
    rng = random.Random(f"{name} {seed}")
    dtype, groups = (torch.float32, torch.float16, torch.bfloat16)[seed % 3], rng.choice((2, 4))
    x = image(device, 2, 16, rng.randint(46, 52), rng.randint(46, 52), dtype=dtype)
    weight, bias = torch.randn(2, 16).to(device, dtype)

    def function(x, weight, bias):
        return READERS[name](F.group_norm(x, groups, weight, bias), x)

    run = race(function, x, weight.clone(), bias.clone(), number=rng.randrange(12), cache_dir=tmp_path)
    assert run.kernels["norm_reader"] == 1 and not run.fallbacks
    stored = [out.buffer for each in run.choices for step in each.steps for out in step.outputs()]
    assert sum(hint(buffer.size) >= x.numel() for buffer in set(stored)) == (name == "softmax")
    assert_as_accurate_as_eager(run.output, function, x, weight, bias)


NEAR_MISSES = {
    "padded": lambda y, x: F.max_pool2d(y, 2, padding=1),
    "returned": lambda y, x: (y, y.amax(1)),
    "overwritten": lambda y, x: (x.neg_(), y.amax(1)),
    "overlapping": lambda y, x: F.avg_pool2d(y, 3, 1),
    "two_readers": lambda y, x: (y.amax(1), y.mean(2)),
}


@pytest.mark.parametrize("name", slow_after(2, NEAR_MISSES))
def test_near_misses_have_eagers_results(device, tmp_path, name):
    def function(x):
        return NEAR_MISSES[name](F.group_norm(x, 2), x)

    ours = image(device, 2, 16, 48, 48)
    theirs = ours.clone()
    run = race(function, ours, cache_dir=tmp_path)
    assert name == "overwritten" or "norm_reader" not in run.kernels
    torch.testing.assert_close((run.output, ours), (function(theirs), theirs), rtol=1e-4, atol=1e-4)


@pytest.mark.slow
def test_at_any_size(device, tmp_path):
    def function(x):
        return F.group_norm(x, 2).logsumexp(1)

    def make(images, height):
        return [torch.randn(images, height, 8, 16, device=device).movedim(-1, 1)]

    with only_family("norm_reader", lambda configs: configs[:1]):
        run = assert_like_eager(function, make, [(2, 3), (130, 300)], tune="quick", cache_dir=tmp_path)
    assert run.kernels["norm_reader"] == 1
