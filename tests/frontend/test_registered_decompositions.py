"""`register_decomposition`."""

import pytest
import torch
from support import compile_and_run
from torch import nn
from torch.testing import assert_close

import torch_tvm_backend
from torch_tvm_backend import decompositions, register_decomposition
from torch_tvm_backend.errors import ExportError
from torch_tvm_backend.frontend.graph_cache import keys


@pytest.fixture(autouse=True)
def _none_registered():
    yield
    decompositions.REGISTERED.clear()


@torch.library.custom_op("decomposed::steps", mutates_args=())
def steps(x: torch.Tensor, count: int) -> torch.Tensor:
    return torch.from_numpy((x.detach().numpy() * count).round() / count).contiguous()


@torch.library.custom_op("decomposed::bump", mutates_args=["x"])
def bump(x: torch.Tensor) -> None:
    x.add_(1)


steps.register_fake(lambda x, count: x.new_empty(x.shape))
steps.register_autograd(lambda ctx, grad: (grad * 3, None))


def in_place(x, count):
    return (x * count).round_().div_(count)


class Model(nn.Module):
    def forward(self, x):
        return steps(x.T.relu(), 4).view(-1) + 1  # the view needs the op's own strides


def test_it_fuses_at_any_size():
    x = torch.randn(5, 7)
    assert compile_and_run(Model(), x).fallbacks == ["decomposed.steps.default"]
    torch._dynamo.reset()
    assert register_decomposition(steps)(in_place) is in_place
    done = compile_and_run(Model(), x, dynamic=True)
    assert not done.fallbacks and done.kernels.total() <= 2
    assert_close(done.output, Model()(x))
    with torch.no_grad():
        assert_close(done.function(x := torch.randn(6, 8)), Model()(x))


def test_it_exports(tmp_path):
    x, path = torch.randn(5, 7), tmp_path / "model.so"
    with pytest.raises(ExportError, match=r"decomposed.steps.default \(.*register_decomposition"):
        torch_tvm_backend.export(Model().eval(), x, path)
    register_decomposition(torch.ops.decomposed.steps)(in_place)
    assert_close(torch_tvm_backend.load(torch_tvm_backend.export(Model(), x, path, {"tune": "off"}))(x), Model()(x))


def test_the_op_keeps_its_own_gradient():
    register_decomposition(steps)(in_place)
    done = compile_and_run(lambda x: steps(x, 4).sum(), x := torch.randn(6, requires_grad=True), grad=True)
    done.output.backward()
    assert not done.fallbacks and x.grad.eq(3).all()


def test_the_result_is_new_and_a_call_may_be_declined():
    register_decomposition(steps)(lambda x, count: x if count == 1 else NotImplemented)
    done = compile_and_run(lambda x: (steps(x, 1), steps(x, 2)), x := torch.arange(6.0))
    assert len(done.fallbacks) == 1 and done.output[0].data_ptr() != x.data_ptr()
    assert_close(done.output, (x, x))


def test_a_wrong_shape_is_an_error():
    register_decomposition(steps)(lambda x, count: x[1:])
    with pytest.raises(Exception, match=r"returns torch.float32\[5\] on cpu, and the op torch.float32\[6\]"):
        compile_and_run(lambda x: steps(x, 1), torch.ones(6))


@pytest.mark.parametrize(
    ("op", "error", "message"),
    [
        (torch.relu, TypeError, "must be from torch.ops"),
        (bump, ValueError, "writes or views"),
        (torch.ops.aten.linear.default, ValueError, "already replaces"),
    ],
)
def test_ops_that_cannot_have_one(op, error, message):
    with pytest.raises(error, match=message):
        register_decomposition(op)


def test_no_saved_graph_can_hide_one(monkeypatch):
    found, graph_key = [], keys.graph_key
    monkeypatch.setenv("TORCH_TVM_SAVED_GRAPHS", "1")
    monkeypatch.setattr(keys, "graph_key", lambda *args: found.append(graph_key(*args)) or found[-1])

    def run(function):
        torch._dynamo.reset()
        with torch.no_grad():
            return torch.compile(function, backend="tvm", options={"strict": True})(torch.ones(3))

    register_decomposition(steps)(in_place)
    run(lambda x: steps(x, 2))
    assert run(torch.lgamma).eq(0).all()
    register_decomposition(torch.ops.aten.lgamma)(lambda x: x + 4)
    assert run(torch.lgamma).eq(5).all()
    assert [key is not None for key in found] == [False, True, False]
