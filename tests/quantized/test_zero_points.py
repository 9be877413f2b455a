"""A program for symmetric weights serves only calls whose zero points are all 0."""

import pytest
import torch
from torch import nn
from torch.testing import assert_close
from torch.testing._internal.two_tensor import TwoTensor

import torch_tvm_backend
from torch_tvm_backend import compiler
from torch_tvm_backend.frontend import zero_points
from torch_tvm_backend.ops.contraction import Contraction
from torch_tvm_backend.runtime.frozen import follow_wrappers

pytest.importorskip("torch.ao.quantization.fx._decomposed")
ops = torch.ops.quantized_decomposed
pytestmark = pytest.mark.usefixtures("without_tf32")


class Layer(nn.Module):
    def __init__(self, zero):
        super().__init__()
        self.weight = nn.Buffer(torch.randint(-100, 100, (16, 64), dtype=torch.int8))
        self.scales, self.zeros = nn.Buffer(torch.full((16,), 0.01)), nn.Buffer(torch.full((16,), zero))

    def forward(self, x):
        x = ops.dequantize_per_tensor(x, 0.1, 3, 0, 255, torch.uint8)
        return x @ ops.dequantize_per_channel(self.weight, self.scales, self.zeros, 0, -128, 127, torch.int8).t()


def checked_call(device, dynamic=False, **options):
    options = {"strict": True, "tune": "off", **options}
    run = torch.compile(lambda layer, x: layer(x), backend="tvm", dynamic=dynamic, options=options)

    def check(layer, rows=16):
        x = torch.randint(256, (rows, 64), dtype=torch.uint8, device=device)
        for _ in range(3):
            assert_close(run(layer, x), layer(x), rtol=1e-4, atol=1e-2)

    return check


@pytest.mark.parametrize("freeze", [False, True])
@pytest.mark.parametrize("on_gpu", [False, True])
@torch.no_grad()
def test_other_zero_points_get_another_program(cuda_like, on_gpu, freeze):
    device = cuda_like("sm_80") if on_gpu else "cpu"
    layer, check = Layer(0).to(device), checked_call(device, freeze=freeze)
    with compiler.observe() as seen:
        check(layer)
        check(Layer(9).to(device))
        check(layer)
        layer.zeros[11] = -4
        check(layer)
        for zero in (0, 5):
            layer.load_state_dict(Layer(zero).state_dict())
            check(layer)
    on_integers = [c.step.is_quantized for each in seen for c in each.choices if isinstance(c.step, Contraction)]
    assert len(seen) == 2 and on_integers == [True, False]


def test_zero_points_without_a_version_counter(device):
    with torch.inference_mode():
        layer, check = Layer(0).to(device), checked_call(device)
        check(layer)
        layer.zeros[11] = 7
        check(layer)


@torch.no_grad()
def test_a_new_range_is_compiled_for_the_zero_points_of_its_request(in_background, monkeypatch):
    layer, check, jobs = Layer(3), checked_call("cpu", dynamic=True), []
    check(layer)
    monkeypatch.setattr(in_background, "submit", jobs.append)
    check(layer, 40)
    layer.zeros.zero_()
    jobs.pop()()
    layer.zeros.data[2] = 3
    check(layer, 40)


def test_a_gpus_zero_points_are_read_only_when_they_may_have_changed(device):
    guard = zero_points.ZeroPoints([0, 2], None, on_gpu=True)
    args = [torch.zeros(8, dtype=torch.int64, device=device), 7, torch.zeros(6, dtype=torch.int32, device=device)[::2]]
    assert guard.all_zeros(args) == (0, 2)
    args[2].data[1] = 1
    assert guard.all_zeros(args) == (0, 2), "nothing tells of this write, so they were read needlessly"
    torch_tvm_backend.refresh_weights()
    assert guard.all_zeros(args) == (0,)
    args[0][3] = 1
    assert guard.all_zeros(args) == ()
    for zero in (0, 1, 0, 1):  # the allocator gives each the address of the one before
        args[0] = None
        args[0] = torch.full((8,), zero, device=device)
        assert guard.all_zeros(args) == (() if zero else (0,))
    with torch.inference_mode():
        args[0] = torch.zeros(8, dtype=torch.int64, device=device)
        assert guard.all_zeros(args) == (0,)
        args[0][3] = 1
        assert guard.all_zeros(args) == ()


def test_following_a_wrapper_does_not_call_its_handler():
    """torchao's takes microseconds, for each weight in each call."""
    calls = []

    class Handled(TwoTensor):
        @classmethod
        def __torch_function__(cls, function, types, args=(), kwargs=None):
            calls.append(function)
            return super().__torch_function__(function, types, args, kwargs)

    weight = Handled(torch.zeros(8), torch.zeros(8))
    follow_wrappers([weight])
    calls.clear()
    follow_wrappers([weight])
    assert not calls


def test_a_write_through_a_wrapper_has_them_read_again(device):
    guard = zero_points.ZeroPoints([0], None, on_gpu=True)
    weight = TwoTensor(*(torch.zeros(8, dtype=torch.int64, device=device) for _ in range(2)))
    follow_wrappers([weight])
    assert guard.all_zeros([weight.a]) == (0,)
    weight.add_(1)
    assert guard.all_zeros([weight.a]) == (0,), "the inner tensor's version counter does not show that"
    follow_wrappers([weight])
    assert guard.all_zeros([weight.a]) == ()
