"""The gradients of convs of each rank, and the template for their weights'."""

import copy
import random

import pytest
import torch
from support import only_family, relative_errors, slow_after
from torch import nn

from torch_tvm_backend.compiler import observe
from torch_tvm_backend.ir.steps import Call
from torch_tvm_backend.lowering import conv_gradients
from torch_tvm_backend.ops.contraction import Conv, Matmul
from torch_tvm_backend.ops.weight_gradient import WeightGradient

_FAMILY = "hopper_weight_gradient"


def gradients(conv, x, run=None, *, autocast=None):
    with torch.autocast(x.device.type, autocast, enabled=autocast is not None):
        result = (conv if run is None else run)(x)
    upstream = torch.linspace(-1, 2e3, result.numel(), device=x.device).sin().view(result.shape).bfloat16()
    return torch.autograd.grad(result, [*conv.parameters(), *[x] * x.requires_grad], upstream.to(result.dtype))


def backward_choices(conv, x, *, autocast=None, **options):
    """After holding the gradients to the project's bound."""
    with observe() as seen:
        run = torch.compile(conv, backend="tvm", options={"strict": True, **options})
        got = gradients(conv, x, run, autocast=autocast)
    want, eager = gradients(copy.deepcopy(conv).double(), x.double()), gradients(conv, x, autocast=autocast)
    assert [(each.dtype, each.stride()) for each in got] == [(each.dtype, each.stride()) for each in eager]
    for ours, theirs in zip(relative_errors(got, want), relative_errors(eager, want), strict=True):
        assert ours <= 2 * theirs + 1e-6
    return seen[1].choices


def random_conv(rng, rank, transposed):
    taps = [rng.choice((1, 2, 3, 3, 5)) for _ in range(rank)]
    stride, dilation = ([rng.choice((1, 1, 2)) for _ in range(rank)] for _ in range(2))
    kind = getattr(nn, f"Conv{'Transpose' * transposed}{rank}d")
    channels = rng.choice((8, 72, 136)), rng.choice((16, 72, 200))
    conv = kind(*channels, taps, stride, [rng.randrange(n) for n in taps], dilation=dilation, bias=False)
    return conv, torch.randn(rng.randint(1, 3), channels[0], *(rng.randint(9, 30 // rank + 2) for _ in range(rank)))


def with_config(pick):
    """The library runs the forward pass, which is not under test."""
    return only_family(_FAMILY, lambda configs: [pick(configs)], beside=["library"])


CASES = {
    "halo": lambda: (nn.Conv2d(16, 72, 3, padding=1, bias=False), torch.randn(3, 16, 7, 9)),
    "pointwise": lambda: (nn.Conv2d(136, 24, 1, bias=False), torch.randn(2, 136, 15, 14)),
    "strided volume": lambda: (nn.Conv3d(8, 8, (2, 1, 2), 2, (1, 0, 0), bias=False), torch.randn(2, 8, 5, 6, 7)),
    "transposed": lambda: (nn.ConvTranspose1d(8, 16, 3, 2, 1, 1, bias=False), torch.randn(2, 8, 21)),
}


@pytest.mark.parametrize("name", CASES)
def test_the_template_stores_a_weights_gradient_in_its_type_and_layout(cuda_like, name):
    device, (conv, x) = cuda_like(cores=6), CASES[name]()
    with with_config(lambda configs: max(configs, key=lambda each: (each["halo"], each["panels"], each["groups"]))):
        choices = backward_choices(conv.to(device), x.to(device), autocast=torch.bfloat16, tune="off")
    (choice,) = (each for each in choices if isinstance(each.step, WeightGradient))
    assert (choice.winner.family, choice.winner.config["halo"]) == (_FAMILY, name == "halo")
    assert choice.step.out.dtype == "float32" and choice is choices[-1]


@pytest.mark.gpu
@pytest.mark.parametrize("seed", slow_after(12, range(36)))
def test_the_template_on_random_convs(cuda_like, seed):
    rng = random.Random(seed)
    device, (conv, x) = cuda_like(cores=rng.choice((5, 132))), random_conv(rng, seed % 3 + 1, seed % 4 == 3)
    dtype = rng.choice((torch.float16, torch.bfloat16))
    with with_config(lambda configs: configs[seed % len(configs)]):
        choices = backward_choices(conv.to(device, dtype), x.to(device, dtype), tune="off")
    assert [each.winner.family for each in choices if isinstance(each.step, WeightGradient)] == [_FAMILY]


@pytest.mark.usefixtures("without_tf32")
@pytest.mark.parametrize("kind", [nn.Conv1d, nn.Conv3d, nn.ConvTranspose3d])
def test_only_the_weights_gradient_is_a_call(device, kind):
    conv = kind(6, 8, 3, 2, 1).to(device)
    x = torch.randn(2, 6, *[8] * len(conv.kernel_size), device=device, requires_grad=True)
    steps = [choice.step for choice in backward_choices(conv, x, tune="off")]
    assert [step.name for step in steps if isinstance(step, Call)] == ["convolution_weight_gradient"]
    assert sum(isinstance(step, Conv) for step in steps) == 1


@pytest.mark.parametrize("seed", slow_after(4, range(12)))
def test_on_a_cpu_a_weight_with_many_filters_gets_its_gradient_from_a_matmul(seed, monkeypatch):
    monkeypatch.setattr(conv_gradients, "_MANY_FILTERS", 1)
    monkeypatch.setattr(conv_gradients, "_MAX_PATCH_ELEMENTS", 2**28)
    conv, x = random_conv(random.Random(seed), seed % 3 + 1, seed % 4 == 3)
    steps = [choice.step for choice in backward_choices(conv, x, tune="off")]
    assert sum(isinstance(step, Matmul) for step in steps) == 1 and not any(isinstance(step, Call) for step in steps)
