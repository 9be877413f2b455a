"""Gradients and losses against eager's."""

import copy
from statistics import median

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from ranks import on_two_ranks
from support import relative_error, relative_errors
from torch import nn
from torch.testing import assert_close

from torch_tvm_backend.compiler import observe
from torch_tvm_backend.ir.steps import Call, Loop
from torch_tvm_backend.ops.contraction import Conv

_OPTIONS = {"strict": True, "tune": "off"}
_FLIPPED_RELU = 0.1  # the relative error that a few flips may cause in a gradient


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


def training_step(model, runner, x, autocast=False):
    """The loss and the buffers after it, and the gradients."""
    model.zero_grad()
    with torch.autocast(x.device.type, torch.bfloat16, enabled=autocast):
        loss = F.cross_entropy(runner(x), torch.arange(len(x), device=x.device))
    loss.backward()
    buffers = dict(model.named_buffers())
    statistics = [name for name, buffer in buffers.items() if buffer.is_floating_point()]
    if statistics and x.is_cuda and torch.backends.cudnn.allow_tf32:
        # We may use TF32 in a layer where cuDNN passes it up, so the bound is for all layers together.
        buffers["statistics"] = torch.cat([buffers.pop(name).flatten() for name in statistics])
    return {"loss": loss.detach(), **buffers}, {name: parameter.grad for name, parameter in model.named_parameters()}


def compiled(model):
    return torch.compile(model, backend="tvm", options=_OPTIONS)


def assert_trains_like_eager(make, device, *, autocast=False, wrap=lambda model: model):
    """The project's bound on accuracy, with eager in the same precision as the yardstick.

    Now and then a ReLU's input is within rounding of 0. Its gradient then flips, which changes the others by a few
    percent, and two runs drift apart. So eager and float64 take each step from our weights, and the bound is for each
    tensor's median over the steps.
    """
    model, batches = make()
    model, batches = model.to(device), batches.to(device)
    exact, eager = copy.deepcopy(model).double(), copy.deepcopy(model)
    run_exact, run_eager, run_ours = wrap(exact), wrap(eager), compiled(wrap(model))
    optimizer, our_errors, eager_errors = torch.optim.SGD(model.parameters(), lr=1e-4), [], []
    with observe() as seen:
        for x in batches:
            for follower in (exact, eager):
                follower.load_state_dict(model.state_dict())
            want = training_step(exact, run_exact, x.double() if x.is_floating_point() else x)
            eager_errors.append(relative_errors(training_step(eager, run_eager, x, autocast), want))
            our_errors.append(relative_errors(training_step(model, run_ours, x, autocast), want))
            optimizer.step()
    assert len(seen) >= 2 and all(any(choice.winner for choice in each.choices) for each in seen)
    forward, names = want[0], [*want[0], *want[1]]
    for name, ours, theirs in zip(names, zip(*our_errors, strict=True), zip(*eager_errors, strict=True), strict=True):
        assert median(ours) <= 2 * median(theirs) + 1e-6, name
        # A flip does not show in the forward pass, so there the worst step is bounded as tightly.
        assert max(ours) <= 2 * max(theirs) + (1e-6 if name in forward else _FLIPPED_RELU), name
    return seen


@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize("make", [transformer, resnet18])
def test_twenty_steps(device, make, autocast):
    if (make, device, autocast) == (resnet18, "cpu", True):
        make = residual_blocks  # eager's bfloat16 convs take minutes on a CPU without instructions for them
    assert_trains_like_eager(make, device, autocast=autocast)


def strided_block():
    resnet = pytest.importorskip("torchvision").models.resnet
    stem = nn.Conv2d(3, 8, 3, padding=1), nn.BatchNorm2d(8), nn.ReLU(), nn.MaxPool2d(3, 2, 1)
    block = resnet.BasicBlock(8, 16, 2, nn.Sequential(nn.Conv2d(8, 16, 1, 2, bias=False), nn.BatchNorm2d(16)))
    return Stack(*stem, block, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(16, 10)), torch.randn(2, 6, 3, 14, 14)


def steps_of(compilation):
    return [choice.step for choice in compilation.choices]


@pytest.mark.usefixtures("without_tf32")
def test_a_conv_net_stays_channels_last_on_our_gpu_kernels(cuda_like):
    forward, backward = assert_trains_like_eager(strided_block, cuda_like())
    assert not any(isinstance(step, Call) for step in steps_of(forward))
    assert [step.name for step in steps_of(backward) if isinstance(step, Call)] == ["convolution_weight_gradient"] * 4
    assert sum(isinstance(step, Conv) for step in steps_of(backward)) == 3
    loops = [choice for each in (forward, backward) for choice in each.choices if isinstance(choice.step, Loop)]
    assert {choice.winner.family for choice in loops} == {"loop", "reduce"}
    images = [choice.step for choice in loops if choice.step.out.rank == 4 and choice.step.shape[0] == 6]
    assert all(step.out.strides[1] == 1 for step in images)
    assert [step.shape for step in images if step.is_copy] == [(6, 3, 14, 14)], "only the input may be copied"
    assert "int16" in {step.out.dtype for step in images}, "the pooling indices should be saved narrow"


@pytest.mark.parametrize("memory_format", [torch.contiguous_format, torch.channels_last], ids=["nchw", "nhwc"])
def test_batch_statistics_of_values_far_from_zero(cuda_like, memory_format):
    device = cuda_like()
    x = (torch.randn(3, 8, 37, 29, device=device) + 1000).contiguous(memory_format=memory_format)
    ours, exact = nn.BatchNorm2d(8, momentum=1).to(device), nn.BatchNorm2d(8, momentum=1).to(device).double()
    with observe() as seen:
        compiled(Stack(ours))(x)
    exact(x.double())
    reductions = [choice.winner.family for choice in seen[0].choices if choice.winner.family != "loop"]
    # In NCHW the sums take two stages, and the sweep only updates both running statistics.
    is_nhwc = memory_format == torch.channels_last
    assert reductions == (["sweep", "bundle"] if is_nhwc else ["reduce", "reduce", "sweep"])
    assert relative_error(ours.running_mean, exact.running_mean) < 2e-7
    assert relative_error(ours.running_var, exact.running_var) < 1e-5


@pytest.mark.usefixtures("without_tf32")
@pytest.mark.parametrize("dynamic", [False, True])
def test_activations_may_reach_the_backward_graph_in_any_layout(device, dynamic):
    """The flattening is a view only in eager's layout. With `dynamic`, the second shape is not compiled."""
    layers = nn.Conv2d(6, 8, 3), nn.ReLU(), nn.MaxPool2d(2), nn.Conv2d(8, 8, 1), nn.Tanh(), nn.Flatten(2)
    model = Stack(*layers, nn.Conv1d(8, 4, 1), nn.Flatten(), nn.Softmax(1)).to(device)
    runner = torch.compile(model, backend="tvm", dynamic=dynamic, options=_OPTIONS)

    def reversed_in_memory(tensor):
        order = list(range(tensor.dim()))[::-1]
        return tensor.permute(order).contiguous().permute(order)

    for batch, pack in [(3, torch.detach), (3, reversed_in_memory), (5 if dynamic else 3, reversed_in_memory)]:
        x, saved = torch.randn(batch, 6, 10, 12, device=device), []

        def keep(tensor, pack=pack, saved=saved):
            saved.append(tensor.stride())
            return pack(tensor)

        with torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor):
            result = runner(x)
        assert batch == 5 or (640, 1, 80, 8) in saved
        assert_close(gradients(result, model), gradients(model(x), model))


@pytest.mark.usefixtures("without_tf32")
def test_frozen_batch_norms(device):
    def make():
        model = Stack(nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8).eval(), nn.ReLU(), nn.Flatten(), nn.Linear(72, 10))
        model[1].running_mean.normal_()
        model[1].running_var.uniform_(0.5, 2)
        return model, torch.randn(2, 4, 3, 5, 5)

    seen = assert_trains_like_eager(make, device)
    calls = [step.name for each in seen for step in steps_of(each) if isinstance(step, Call)]
    assert any("batch_norm" in name for name in calls) == (device == "cpu")


@pytest.mark.parametrize("learns", [False, True])
def test_inputs_that_the_forward_pass_changes(device, learns):
    def program(x, a, b, count):
        result = (x * a.clone() + b).sin()
        kept = a.clone()
        a.copy_(b)
        b.copy_(kept)
        count[1:] += 1
        return result * b, a[1:]

    def run(function):
        torch.manual_seed(0)
        x, a, b = (torch.randn(5, device=device) for _ in range(3))
        count = torch.arange(3, device=device)
        result, view = function(x.requires_grad_(learns), a, b, count)
        assert view.data_ptr() == a[1:].data_ptr() and a._version and count._version
        return result, view, a, b, count, torch.autograd.grad(result.sum(), x) if learns else ()

    with observe() as seen:
        assert_close(run(compiled(program)), run(program))
    assert len(seen) == 1 + learns and not any(isinstance(step, Call) for each in seen for step in steps_of(each))


def test_checkpointing_recomputes_from_a_changed_inputs_old_value(device):
    def program(x, factor):
        result = torch.utils.checkpoint.checkpoint(lambda v: v * factor.square(), x, use_reentrant=False)
        factor.add_(1)
        return result

    x, factor = torch.randn(5, device=device, requires_grad=True), torch.full((5,), 2.0, device=device)
    compiled(program)(x, factor).sum().backward()
    assert x.grad.tolist() == [4] * 5 and factor.tolist() == [3] * 5


def _trains_in_buckets():
    def distributed(model):
        return nn.parallel.DistributedDataParallel(model, bucket_cap_mb=1)

    torch.manual_seed(dist.get_rank())
    seen = assert_trains_like_eager(lambda: transformer(4096), "cpu", wrap=distributed)
    assert len(seen) > 2, "Dynamo should have split the graph at the buckets"


def test_distributed_data_parallel():
    on_two_ranks(_trains_in_buckets)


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
