"""TF32 is used no more freely than eager's own use of it allows."""

import pytest
import torch
from support import assert_as_accurate_as_eager, compile_and_run
from torch import nn
from torch.fx.experimental.proxy_tensor import make_fx

from torch_tvm_backend.checking import rounding
from torch_tvm_backend.frontend import switches
from torch_tvm_backend.ir import expr as E
from torch_tvm_backend.ir.graph import Graph
from torch_tvm_backend.ir.steps import Loop
from torch_tvm_backend.ir.view import allocate
from torch_tvm_backend.ops.contraction import Matmul


def product(rows):
    x, weight, out = (allocate("float32", (1, *shape)) for shape in ((rows, 256), (256, 256), (rows, 256)))
    return Matmul(x, weight, Loop(out, E.ACCUMULATOR), True)


@pytest.mark.parametrize(
    ("rounded_in_eager", "expected"),
    [((), ()), ((2,), (2, 6, 7)), ((1, 7), (1, 3, 4, 5, 6, 7)), ((5, 6, 7), range(1, 8))],
)
def test_the_heaviest_layers_keep_tf32(monkeypatch, rounded_in_eager, expected):
    monkeypatch.setattr(rounding, "eager_rounds", lambda step, device: step.x.shape[1] in rounded_in_eager)
    graph = Graph([], {}, [product(rows) for rows in range(1, 8)], [])
    rounding.follow_eager(graph, torch.device("cpu"))
    assert [step.x.shape[1] for step in graph.steps if step.tf32] == list(expected)


@pytest.mark.parametrize("allowed", [False, True])
def test_the_probe_sees_what_the_library_does(device, allowed):
    before, torch.backends.cuda.matmul.allow_tf32 = torch.backends.cuda.matmul.allow_tf32, allowed
    try:
        rounds = rounding.eager_rounds(product(512), torch.device(device))
    finally:
        torch.backends.cuda.matmul.allow_tf32 = before
    assert rounds == (allowed and device == "cuda" and torch.cuda.get_device_capability() >= (8, 0))


@pytest.mark.gpu
@pytest.mark.parametrize(("channels", "size"), [(3, 8), (8, 6), (16, 12), (64, 32)])
def test_small_convs_are_as_accurate_as_eager(channels, size):
    model = nn.Sequential(nn.Conv2d(channels, 8, 3), nn.ReLU(), nn.Conv2d(8, channels, 1)).cuda()
    x = torch.randn(1, channels, size, size, device="cuda")
    assert_as_accurate_as_eager(compile_and_run(model, x).output, model, x)


@pytest.mark.parametrize(
    ("function", "dtype", "expected"),
    [
        (lambda x: x @ x, torch.float32, True),
        (lambda x: x.float() @ x.float(), torch.float16, True),
        (lambda x: x @ x, torch.complex64, True),
        (lambda x: x @ x + x[0].float().sum().half(), torch.float16, False),
    ],
)
def test_which_graphs_follow_the_switches(function, dtype, expected):
    module = make_fx(function)(torch.ones(4, 4, dtype=dtype))
    assert (switches.switch_reader(module, torch.device("cuda")) is switches.tf32_switches) == expected
