"""Forward-mode AD, batched gradients and torch.func around a compiled function."""

import pytest
import torch
from torch.autograd import forward_ad
from torch.testing import assert_close

from torch_tvm_backend.compiler import observe


def function(x, weight):
    return (x.t() @ weight).tanh().reshape(-1) * x.sum()


@pytest.fixture(params=[False, True], ids=["fixed", "symbolic"])
def run(request):
    return torch.compile(function, backend="tvm", dynamic=request.param, options={"strict": True, "tune": "off"})


@pytest.fixture
def args(device):
    return torch.randn(4, 3, device=device), torch.randn(4, 2, device=device)


@pytest.mark.parametrize("grad", [False, True])
def test_a_tangent_reaches_the_result(run, args, grad):
    def tangent(function):
        with forward_ad.dual_level():
            return forward_ad.unpack_dual(function(forward_ad.make_dual(x, direction), weight)).tangent

    (x, weight), direction = args, torch.randn_like(args[0])
    weight.requires_grad_(grad)
    with observe() as seen:
        assert_close(run(x, weight), function(x, weight))
    assert seen
    assert_close(tangent(run), tangent(function))
    assert_close(run(x, weight), function(x, weight))


def test_batched_gradients(run, args):
    def jacobian(function):
        return torch.autograd.grad(function(*args), args, torch.eye(6, device=args[0].device), is_grads_batched=True)

    for arg in args:
        arg.requires_grad_()
    assert_close(jacobian(run), jacobian(function))
    assert_close(*(torch.autograd.grad(each(*args).sum(), args) for each in (run, function)))
    assert_close(jacobian(run), jacobian(function))


def test_a_dual_gradient_keeps_its_tangent(run, args):
    def tangent(function):
        y = function(*args)
        with forward_ad.dual_level():
            (gradient,) = torch.autograd.grad(y, args[0], forward_ad.make_dual(torch.ones_like(y), y.detach()))
            return forward_ad.unpack_dual(gradient).tangent

    args[0].requires_grad_()
    assert_close(tangent(run), tangent(function))


TRANSFORMS = {
    "vmap": lambda f, x, w: torch.vmap(f, (0, None))(torch.stack([x, x * 2]), w),
    "jvp": lambda f, x, w: torch.func.jvp(f, (x, w), (x.cos(), w.sin())),
    "grad": lambda f, x, w: torch.func.grad(lambda x: f(x, w).sum())(x),
}


@pytest.mark.parametrize("name", TRANSFORMS)
def test_torch_func(args, name):
    run = torch.compile(function, backend="tvm", options={"strict": True, "tune": "off"})
    run(*args)
    assert_close(TRANSFORMS[name](run, *args), TRANSFORMS[name](function, *args))
