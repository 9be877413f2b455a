"""Python floats under `dynamic=True`, and 0-d CPU tensors, which are constants until they change."""

import math

import pytest
import torch
from support import Run, compile_and_run
from torch import nn
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing import assert_close

from torch_tvm_backend.compiler import observe
from torch_tvm_backend.frontend import scalars
from torch_tvm_backend.ir.steps import Loop
from torch_tvm_backend.lowering import Settings, lower

OFF = {"strict": True, "tune": "off"}


def fallbacks_of(compilation):
    return Run(None, None, [compilation]).fallbacks


class Norm(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight, self.eps, self.scale = nn.Parameter(torch.randn(8)), 1e-6, 0.3

    def forward(self, x):
        normed = x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + self.eps)
        return self.scale * normed * self.weight / (self.scale + 1)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_dynamic_graph_fuses_like_the_static_one(device, dtype, tmp_path):
    model, x = Norm().to(device, dtype), torch.randn(5, 8, device=device, dtype=dtype)
    static = compile_and_run(model, x, cache_dir=tmp_path)
    torch._dynamo.reset()
    dynamic = compile_and_run(model, x, dynamic=True, cache_dir=tmp_path)
    assert not dynamic.fallbacks and dynamic.kernels.total() == static.kernels.total()
    assert_close(dynamic.output, static.output)


def test_every_op_that_takes_a_float_is_ours(device):
    def program(x, f):
        return x + f, x - f, f * x, x / f, x.abs() ** f, x < f, x <= f, x > f, x >= f, x == f, x != f, x.int() * f

    x = torch.tensor([[-2.0, 0.0, 0.7], [0.5, 3.0, 9.0]], device=device)
    run = compile_and_run(program, x, 0.7, dynamic=True, tune="off")
    assert not run.fallbacks
    assert_close(run.output, program(x, 0.7))


def test_a_float_that_changes_is_followed_and_the_others_stay_constants(device):
    def program(x, steady, changing):
        return (x + steady).relu(), 1 / (x * changing)

    x = torch.rand(6, device=device) + 1
    steady, compiled = torch.tensor(0.25, dtype=torch.float64), torch.compile(program, backend="tvm", options=OFF)
    with observe() as seen:
        for value in (0.0, 0.0, -0.0, math.inf, 2.0, 0.0):
            changing = torch.tensor(value, dtype=torch.float64)
            assert_close(compiled(x, steady, changing), program(x, steady, changing), equal_nan=True)
    assert len(seen) == 2 and not fallbacks_of(seen[0]) and "aten.mul.Tensor" not in fallbacks_of(seen[1])


def test_a_gpu_gets_a_float_that_changes_before_its_first_kernel():
    with FakeTensorMode():
        args = torch.ones(4, device="cuda"), torch.ones((), dtype=torch.float64)
        module = make_fx(lambda x, f: ((x.sin() * (f + 1)).cos() < f,), tracing_mode="fake")(*args)
    scalars.read_on_device(module.graph, [1])
    module.graph.lint()
    steps = lower(module, Settings(args[0].device), []).steps
    assert [isinstance(step, Loop) for step in steps] == [False] * 7 + [True] * 4


def test_a_python_float_that_changes_is_cast_by_a_native_op(device):
    compiled, x = torch.compile(lambda x, f: x >= f, backend="tvm", dynamic=True, options=OFF), torch.rand(9).to(device)
    with observe() as seen:
        for value in (0.25, 0.5, 0.75):
            assert torch.equal(compiled(x, value), x >= value)
    left = fallbacks_of(seen[-1])
    assert left and not any("prims" in str(each) for each in left)


def test_floats_that_change_one_by_one_cost_few_compilations(device):
    def program(x, floats):
        return [x * each for each in floats]

    x, floats = torch.randn(6, device=device), [torch.tensor(math.nan, dtype=torch.float64) for _ in range(8)]
    compiled = torch.compile(program, backend="tvm", options=OFF)
    with observe() as seen:
        for n, each in enumerate([*floats, *floats]):
            for _ in range(2):
                assert_close(compiled(x, floats), program(x, floats), equal_nan=True)
            each.fill_(n)
    assert len(seen) == scalars._RETRIES + 2


def test_a_python_float_may_change_between_calls_at_any_shape(device):
    def program(x, f):
        return (x * f + 1).relu()

    compiled = torch.compile(program, backend="tvm", dynamic=True, options=OFF)
    with observe() as seen:
        for length, f in [(5, 0.5), (6, 0.5), (5, 1.5), *[(7, 0.1 * n) for n in range(12)], (5, 0.5)]:
            x = torch.randn(length, device=device)
            assert_close(compiled(x, f), program(x, f))
    assert [bool(fallbacks_of(each)) for each in seen] == [False, True]


def test_a_tensor_keeps_the_meaning_that_a_number_lacks(device):
    def program(x, f):
        point, counts = x[1], torch.arange(3, device=x.device)
        return point * f, counts + f, x.double() * f.float(), x * f.half(), torch.add(f, x, alpha=2), x ** (f * 5)

    x, f = torch.tensor([-math.inf, 3.0, 7.0], device=device), torch.tensor(0.1, dtype=torch.float64)
    run = compile_and_run(program, x, f, tune="off")
    assert_close(run.output, program(x, f), rtol=2e-7, atol=0, equal_nan=True)
    assert torch.equal(run.output[2], program(x, f)[2])


def test_gradients_follow_a_float(device):
    model = Norm().to(device)
    compiled = torch.compile(model, backend="tvm", dynamic=True, options=OFF)
    with observe() as seen:
        for model.scale in (0.3, 0.3, 0.9):
            x = torch.randn(5, 8, device=device, requires_grad=True)
            assert_close(*(torch.autograd.grad(f(x).sin().sum(), [x, model.weight]) for f in (compiled, model)))
    forward, backward, *_ = seen
    left = [
        choice.step for choice in forward.choices if not choice.winner
    ]  # the arithmetic of the floats that it saves
    assert all(getattr(operand, "numel", 1) == 1 for step in left for operand in step.operands())
    assert not fallbacks_of(backward)


def test_a_scalar_gets_its_own_gradient(device):
    def program(x, f):
        return (x * f).sin().sum()

    compiled, x = torch.compile(program, backend="tvm", options=OFF), torch.randn(6, device=device, requires_grad=True)
    for value in (0.5, 2.0):
        f = torch.tensor(value, dtype=torch.float64, requires_grad=True)
        got, want = (torch.autograd.grad(each(x, f), [x, f]) for each in (compiled, program))
        assert_close(got, want, rtol=1e-5, atol=1e-5)
