"""Norms of heads with their rotary embedding, in one pass that writes into the joined sequence."""

import pytest
import torch
import torch.nn.functional as F
from attention_support import optimized_steps
from support import assert_as_accurate_as_eager, compile_and_run, only_family

from torch_tvm_backend.ir.steps import Loop
from torch_tvm_backend.passes.fusion import head_norms


def interleaved(x, cos, sin):
    real, imaginary = x.unflatten(-1, (-1, 2)).unbind(-1)
    return (x.float() * cos + torch.stack([-imaginary, real], -1).flatten(-2).float() * sin).to(x.dtype)


def half_split(x, cos, sin):
    first, second = x.chunk(2, -1)
    return (x * cos + torch.cat([-second, first], -1) * sin).to(x.dtype)


def mixed(x, cos, sin):
    (first, second), cos, sin = x.chunk(2, -1), cos.chunk(2, -1)[0], sin.chunk(2, -1)[0]
    return torch.cat([first * cos - second * sin, second * cos + first * sin], -1).to(x.dtype)


def joined(rotate, norm):
    def function(text, image, weights, cos, sin):
        pieces = [norm(x, x.shape[-1:], weight) for x, weight in zip((text, image), weights, strict=True)]
        return rotate(torch.cat(pieces, 1), cos, sin)

    return function


def operands(device, width):
    text, image, weights = (torch.randn(shape) for shape in ((2, 5, 3, width), (2, 14, 3, width), (2, width)))
    angles = torch.randn(19, 1, width, device=device)
    return *(each.to(device, torch.float16) for each in (text, image, weights)), angles.cos(), angles.sin()


@pytest.fixture(autouse=True)
def _at_any_size(monkeypatch):
    monkeypatch.setattr(head_norms, "_LEAST_ELEMENTS", 0)


@pytest.mark.parametrize(
    ("rotate", "norm", "width", "choice"),
    [(interleaved, F.rms_norm, 128, 0), (half_split, F.rms_norm, 80, -1), (mixed, F.layer_norm, 64, 0)],
)
def test_each_piece_takes_one_pass(cuda_like, rotate, norm, width, choice):
    function, args = joined(rotate, norm), operands(cuda_like(cores=1), width)
    with only_family("reduce", lambda configs: [configs[choice]]):
        run = compile_and_run(function, *args, tune="off")
    assert run.kernels == {"reduce": 2}
    assert_as_accurate_as_eager(run.output, function, *args)


def test_a_loop_that_mixes_rows_stays_apart():
    def function(x):
        x = F.layer_norm(x, x.shape[-1:])
        return x * x.transpose(0, 1)

    steps = optimized_steps(function, torch.randn(8, 8, 4096))
    assert [isinstance(step, Loop) and bool(step.reduced) for step in steps] == [True, False]


def test_slices_that_are_joined_again_are_not_copied():
    def function(x, w):
        x = x @ w
        return torch.cat([x[:, :40], x[:, 40:]], 1) @ w

    assert len(optimized_steps(function, torch.randn(1, 100, 64), torch.randn(64, 64))) == 2


@pytest.mark.slow
def test_lengths_that_vary(cuda_like):
    function, args = joined(interleaved, F.rms_norm), operands(cuda_like(cores=1), 64)
    for each, axis in ((args[1], 1), (args[3], 0), (args[4], 0)):
        torch._dynamo.maybe_mark_dynamic(each, axis)
    run = compile_and_run(function, *args, tune="off")
    assert run.kernels == {"reduce": 2}
    assert_as_accurate_as_eager(run.output, function, *args)
