"""Which ops share a kernel."""

from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from support import assert_as_accurate_as_eager, compile_and_run, only_family
from torch import nn

from torch_tvm_backend.errors import CompileError
from torch_tvm_backend.ir.steps import Loop
from torch_tvm_backend.kernels.vendor import library
from torch_tvm_backend.ops.contraction import Conv, Matmul


def fused(function, *args, **options):
    """For each step that is run at every call, its kind and its ATen ops."""
    run = compile_and_run(function, *args, tune="off", **options)
    assert_as_accurate_as_eager(run.output, function, *args)
    assert not run.fallbacks
    steps = [choice.step for choice in run.choices if not all(value.static for value in choice.step.writes())]
    return [(type(step), {origin.op.split(".")[1] for origin in step.origins}) for step in steps]


def test_a_chain_with_shared_values_is_one_kernel(device):
    def chain(x, y):
        gate = torch.sigmoid(x.t() + y)
        return gate * gate.tanh() - gate

    x, y = torch.randn(19, 33, device=device), torch.randn(19, device=device)
    assert fused(chain, x, y) == [(Loop, {"add", "sigmoid", "tanh", "mul", "sub"})]


def test_a_handwritten_norm_is_one_kernel(device):
    def norm(x, weight):
        return x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-6) * weight

    x, weight = torch.randn(6, 40, device=device), torch.randn(40, device=device)
    assert fused(norm, x, weight) == [(Loop, {"pow", "mean", "add", "rsqrt", "mul"})]


def test_scaling_and_masking_join_a_softmax(device):
    def attend(scores, mask):
        return (scores / 8).masked_fill(mask, -1e9).softmax(-1)

    scores = torch.randn(3, 20, 20, device=device)
    assert fused(attend, scores, scores[0] > 1) == [(Loop, {"div", "masked_fill", "_softmax"})]


def test_a_scaled_softmax_of_huge_values_stays_finite(device):
    def attend(scores):
        return (scores * 0.3).softmax(-1), (scores * 0.7).log_softmax(-1).exp()

    scores = torch.randn(64, 40, device=device) * 1e12
    torch.testing.assert_close(compile_and_run(attend, scores).output, attend(scores))


def test_values_that_are_worked_out_again_still_equal_their_maximum(device):
    x, y = torch.randn(2, 50, 40, device=device)
    run = compile_and_run(lambda x, y: (x * x + y * y).argmax(-1), x, y)
    assert run.kernels.total() == 1 and torch.equal(run.output, (x * x + y * y).argmax(-1))


def test_a_linear_layer_takes_its_activation_and_residual(device):
    def layer(x, weight, bias):
        return F.gelu(F.linear(x, weight, bias)) + x

    args = [torch.randn(shape, device=device) for shape in ((2, 9, 32), (32, 32), (32,))]
    assert fused(layer, *args) == [(Matmul, {"addmm", "gelu", "add"})]


class Residual(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.norm = nn.Conv2d(16, 16, 3, padding=1), nn.BatchNorm2d(16)

    def forward(self, x):
        return torch.relu(self.norm(self.conv(x)) + x)


def test_a_conv_takes_its_norm_residual_and_activation(device):
    x = torch.randn(1, 16, 8, 8, device=device).contiguous(memory_format=torch.channels_last)
    ((kind, ops),) = fused(Residual().eval().to(device, memory_format=torch.channels_last), x)
    assert kind is Conv and {"convolution", "add", "relu"} < ops and any("batch_norm" in op for op in ops)


def test_convs_write_straight_into_a_concatenation_and_stay_channels_last(device):
    def block(x, left, right, last):
        return F.conv2d(torch.cat([F.conv2d(x, left).relu(), F.conv2d(x, right).tanh()], 1), last)

    args = [
        torch.randn(shape, device=device) for shape in ((1, 16, 6, 6), (16, 16, 1, 1), (16, 16, 1, 1), (8, 32, 1, 1))
    ]
    assert [kind for kind, _ in fused(block, *args)] == [Loop, Conv, Conv, Conv]


LIBRARY_OPS = {
    "sort": lambda x: x.sort().values,
    "argsort": lambda x: x.argsort(),
    "topk": lambda x: x.topk(4).values,
    "matmul": lambda x: x @ x,
    "conv": lambda x: F.conv2d(x, x[:, :, :1, :1]),
}


@pytest.mark.parametrize("name", LIBRARY_OPS)
def test_a_librarys_result_reaches_its_place_in_a_concatenation(device, without_tf32, name):
    def joined(x, y):
        return torch.cat([LIBRARY_OPS[name](x), LIBRARY_OPS[name](y)])

    x, y = torch.randn(2, 2, 2, 8, 8, device=device)
    with only_family("library"):
        run = compile_and_run(joined, x, y, tune="off")
    assert run.kernels["library"] == 2
    torch.testing.assert_close(run.output, joined(x, y))


def test_a_call_that_would_replace_a_whole_concatenation_is_refused(monkeypatch):
    monkeypatch.setattr(library, "into_own_buffers", lambda call, *outs: [replace(call, results=outs)])
    with pytest.raises(CompileError, match="part of a buffer"):
        compile_and_run(lambda x: torch.cat([x.sort().values, x]), torch.randn(4, 8))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_fusion_keeps_the_rounding_that_decides_a_result(device, dtype):
    def jumps(x, y):
        return x.to(dtype).float(), y * 3 == 0.3, (y * 1000).floor(), (y * 3).argmax(-1)

    x = torch.randn(4, 64, device=device)
    y = (0.1 + x / 4000).to(dtype)
    torch.testing.assert_close(compile_and_run(jumps, x, y).output, jumps(x, y), rtol=0, atol=0)
