"""Gradients and losses against eager's."""

import contextlib
import copy
import os
import socket

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from support import relative_error
from torch import nn
from torch.testing import assert_close

from torch_tvm_backend.compiler import observe

_OPTIONS = {"strict": True, "tune": "off"}


class Stack(nn.Sequential):
    def forward(self, x):  # under DistributedDataParallel, Dynamo skips torch.nn's own frames
        return super().forward(x)


def transformer(width=64):
    layer = nn.TransformerEncoderLayer(32, 4, width, dropout=0, activation="gelu", batch_first=True)
    model = Stack(nn.Embedding(50, 32), nn.TransformerEncoder(layer, 2), nn.Flatten(), nn.Linear(32 * 6, 10))
    return model, torch.randint(50, (20, 8, 6))


def resnet18():
    return pytest.importorskip("torchvision").models.resnet18(num_classes=10), torch.randn(20, 8, 3, 32, 32)


def residual_blocks():
    blocks = [pytest.importorskip("torchvision").models.resnet.BasicBlock(8, 8) for _ in range(2)]
    layers = nn.Conv2d(3, 8, 3), nn.MaxPool2d(2), *blocks, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(8, 10)
    return nn.Sequential(*layers), torch.randn(20, 8, 3, 10, 10)


def train(model, batches, *, wrap=lambda model: model, autocast=False):
    """The first step's gradients and buffers, and the loss at each step."""
    runner, optimizer, losses = wrap(model), torch.optim.SGD(model.parameters(), lr=1e-4), []
    labels = torch.arange(batches.shape[1], device=batches.device)
    for x in batches:
        with torch.autocast(x.device.type, torch.bfloat16, enabled=autocast):
            losses.append(F.cross_entropy(runner(x), labels))
        optimizer.zero_grad()
        losses[-1].backward()
        if len(losses) == 1:
            first = [tensor.clone() for tensor in (*(p.grad for p in model.parameters()), *model.buffers())]
        optimizer.step()
    return first, torch.stack(losses).detach()


def compiled(model):
    return torch.compile(model, backend="tvm", options=_OPTIONS)


def assert_trains_like_eager(make, device, *, autocast=False, wrap=lambda model: model):
    """The project's bound on accuracy, with eager in the same precision as the yardstick."""
    model, batches = make()
    model, batches = model.to(device), batches.to(device)
    exact = train(
        copy.deepcopy(model).double(), batches.double() if batches.is_floating_point() else batches, wrap=wrap
    )
    eager = train(copy.deepcopy(model), batches, wrap=wrap, autocast=autocast)
    with observe() as seen:
        ours = train(model, batches, wrap=lambda model: compiled(wrap(model)), autocast=autocast)
    assert len(seen) >= 2 and all(any(choice.winner for choice in each.choices) for each in seen)
    for got, theirs, want in zip(ours, eager, exact, strict=True):
        assert relative_error(got, want) <= 2 * relative_error(theirs, want) + 1e-6
    return seen


@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize("make", [transformer, resnet18])
def test_twenty_steps(device, make, autocast):
    if (make, device, autocast) == (resnet18, "cpu", True):
        make = residual_blocks  # eager's bfloat16 convs take minutes on a CPU without instructions for them
    assert_trains_like_eager(make, device, autocast=autocast)


def _one_rank(rank, rendezvous):
    import torch_tvm_backend  # noqa: F401

    def distributed(model):
        return nn.parallel.DistributedDataParallel(model, bucket_cap_mb=1)

    os.environ["GLOO_SOCKET_IFNAME"] = next(name for _, name in socket.if_nameindex() if name.startswith("lo"))
    torch.set_num_threads(1)
    dist.init_process_group("gloo", init_method=f"file://{rendezvous}", rank=rank, world_size=2)
    with contextlib.ExitStack() as stack:
        stack.callback(dist.destroy_process_group)
        torch.manual_seed(rank)
        seen = assert_trains_like_eager(lambda: transformer(4096), "cpu", wrap=distributed)
        assert len(seen) > 2, "Dynamo should have split the graph at the buckets"


def test_distributed_data_parallel(tmp_path):
    torch.multiprocessing.spawn(_one_rank, (tmp_path / "rendezvous",), nprocs=2)


def small(device):
    model = nn.Sequential(nn.Linear(12, 20), nn.SiLU(), nn.Linear(20, 5), nn.Softmax(-1)).to(device)
    return model, torch.randn(7, 12, device=device)


def gradients(result, model, **how):
    return torch.autograd.grad(result.square().sum(), list(model.parameters()), **how)


def test_saved_tensors_may_come_back_with_other_strides(device):
    model, x = small(device)
    with torch.autograd.graph.saved_tensors_hooks(lambda t: t.t().contiguous().t(), lambda t: t):
        result = compiled(model)(x)
    assert_close(gradients(result, model), gradients(model(x), model))


def test_several_forward_passes_before_their_backward_passes(device):
    model, x = small(device)
    runner = compiled(model)
    results = [runner(x * n) for n in range(1, 5)]
    for n, result in enumerate(results, 1):
        with torch.autocast(device, torch.bfloat16, enabled=n == 2):
            got = gradients(result, model)
        assert_close(got, gradients(model(x * n), model))


def test_norms_with_float32_parameters_on_a_16_bit_input():
    """The first shape is compiled and the second runs in PyTorch. The statistics must be float32 in both."""
    model = nn.Sequential(nn.LayerNorm(8), nn.GroupNorm(2, 4))
    runner = torch.compile(model, backend="tvm", dynamic=True, options=_OPTIONS)
    for batch in (3, 5):
        x, weights = torch.randn(batch, 4, 8).bfloat16().requires_grad_(), torch.randn(batch, 4, 8)
        got, want = (torch.autograd.grad((each(x) * weights).sum(), x)[0] for each in (runner, model))
        assert relative_error(got, want) < 2 * torch.finfo(torch.bfloat16).eps


def test_checkpointing_redraws_the_same_dropout_mask(device):
    def program(x):
        return torch.utils.checkpoint.checkpoint(lambda v: F.dropout(v.exp(), 0.5).relu(), x, use_reentrant=False)

    x = torch.randn(200, device=device, requires_grad=True)
    result = compiled(program)(x)
    assert_close(torch.autograd.grad(result.sum(), x)[0], result)
