"""A conv or a matmul together with a reader of its result, and the race against the parts."""

import copy
import math
import random
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from support import assert_as_accurate_as_eager, compile_and_run, relative_errors, slow_after
from torch import nn
from torchvision.ops import deform_conv2d

from torch_tvm_backend.compiler import observe
from torch_tvm_backend.dispatch import candidates
from torch_tvm_backend.dispatch.timing import Timer
from torch_tvm_backend.kernels.gemm import any_template, conv_readers
from torch_tvm_backend.kernels.gemm.sm90 import tf32x3
from torch_tvm_backend.kernels.vendor import library
from torch_tvm_backend.ops.contraction import Contraction
from torch_tvm_backend.ops.weight_gradient import WeightGradient

_PRODUCTS = Contraction | WeightGradient


@pytest.fixture
def racing(monkeypatch, tmp_path):
    """Runs a model with one config of each family, where the fused kernel takes as long as it is told to."""

    def run(family, number, model, x, fused_us=0.1, grad=False):
        def pick(offer):
            return lambda step, target: (configs := offer(step, target)) and [configs[number % len(configs)]]

        def time(self, executable, *_):
            name = next(iter(any_template._TEMPLATES)) if family == "matmul_outputs" else family
            return fused_us if any(name in each.name for each in executable.plan.instructions) else 1.0

        kept = [candidates.FAMILIES[name] for name in (family, "loop", "reduce", "staged", "sweep", "hopper_deform")]
        for name in candidates.FAMILIES.keys() - {each.name for each in kept} - {"bundle"}:
            monkeypatch.delitem(candidates.FAMILIES, name)
        for each in kept:
            monkeypatch.setitem(candidates.FAMILIES, each.name, replace(each, configs=pick(each.configs)))
        plain = replace(library.FAMILY, configs=lambda step, target: [{"kind": "plain"}] * isinstance(step, _PRODUCTS))
        monkeypatch.setitem(candidates.FAMILIES, "library", plain)
        monkeypatch.setattr(Timer, "__call__", time)
        monkeypatch.setattr(conv_readers, "_LEAST_BYTES", 0)
        monkeypatch.setattr(conv_readers, "_LEAST_BYTES_IN_TRAINING", 0)
        return compile_and_run(model, x, grad=grad, cache_dir=tmp_path)

    return run


def image(device, dtype, *shape):
    return torch.randn(shape).to(device, dtype).movedim(1, -1).contiguous().movedim(-1, 1)


class WithSkip(nn.Sequential):
    def forward(self, x):
        x = self[1](self[0](x))
        return x, self[2](x)


def random_window(rng, kind, channels):
    size, stride = rng.choice([(2, 2), (3, 2), (3, 1), ((2, 3), (1, 2))])
    padding = rng.randint(0, 1)
    if kind == "max":
        return nn.MaxPool2d(size, stride, padding, ceil_mode=rng.random() < 0.5)
    if kind == "mean":
        return nn.AvgPool2d(size, stride, padding, count_include_pad=rng.random() < 0.5)
    return nn.Sequential(nn.Conv2d(channels, channels, size, stride, padding, groups=channels), nn.ReLU6())


@pytest.mark.parametrize("seed", slow_after(3, range(18)))
def test_a_conv_and_its_windows_on_random_shapes(cuda_like, racing, seed):
    rng = random.Random(seed)
    device, dtype = cuda_like(cores=rng.choice((2, 132))), torch.float32 if seed % 5 == 4 else torch.float16
    inputs, channels, taps = rng.choice((8, 24)), rng.choice((16, 24, 72)), rng.choice((1, 3))
    conv = nn.Conv2d(inputs, channels, taps, rng.choice((1, 1, 2)), taps // 2)
    window = random_window(rng, ("max", "depthwise", "mean")[seed % 3], channels)
    model = nn.Sequential(conv, nn.LeakyReLU(), window).to(device, dtype)
    x = image(device, dtype, rng.randint(1, 2), inputs, rng.randint(9, 24), rng.randint(9, 24))
    run = racing("hopper_window", rng.randrange(12), model, x)
    assert run.kernels["hopper_window"] == 1 and "library" not in run.kernels
    if device == "cpu" and dtype == torch.float32:  # eager has no TF32 there
        torch.testing.assert_close(run.output, model(x), rtol=5e-3, atol=5e-3)
    else:
        assert_as_accurate_as_eager(run.output, model, x, slack=1e-3 if dtype == torch.float32 else 1e-6)


class Deformable(nn.Conv2d):
    def forward(self, x):
        shape = (x.shape[0], 18, *x.shape[2:])
        offsets = (torch.arange(math.prod(shape), device=x.device) % 7 / 4 - 0.75).view(shape).to(x.dtype)
        return deform_conv2d(x, offsets, self.weight, self.bias, padding=1).to(memory_format=torch.channels_last)


def random_conv(rng, template):
    """One that the template takes, and that keeps the image's size unless it has a stride."""
    channels, taps, stride = rng.choice((16, 24, 72)), rng.choice((1, 3)), rng.choice((1, 1, 2))
    if template == "stem":
        return nn.Conv2d(rng.randint(2, 4), channels, taps + 2, stride, taps // 2 + 1)
    if template == "hopper_large":
        return nn.Conv2d(rng.choice((32, 72)), rng.choice((96, 128, 256, 512)), 1)
    if template == "hopper_deform":
        return Deformable(rng.choice((40, 64)), channels, 3)
    return nn.Conv2d(rng.choice((32, 40)), 72 if template == "hopper_exact" else channels, taps, stride, taps // 2)


TEMPLATES = ["mma sm_75", "ampere sm_80", "stem sm_90", "hopper_deform sm_90", "stem sm_75", "mma sm_80"]


@pytest.mark.parametrize("seed", slow_after(1, range(6)))
@pytest.mark.parametrize("case", slow_after(4, ["hopper_exact sm_90", *TEMPLATES]))
def test_every_template_does_the_pooling(cuda_like, racing, monkeypatch, without_tf32, case, seed):
    rng, (template, arch) = random.Random(f"{case} {seed}"), case.split()
    monkeypatch.setattr(tf32x3, "_LEAST_FLOPS", 0)
    is_single = template == "hopper_exact" or (template in ("mma", "stem") and arch != "sm_75" and seed % 3 == 2)
    device, dtype = cuda_like(arch, rng.choice((2, 3))), torch.float32 if is_single else torch.float16
    conv, keeps_result = random_conv(rng, template), seed % 4 == 3
    window = random_window(rng, ("max", "depthwise", "mean")[seed % 3], conv.out_channels)
    layers = conv, nn.LeakyReLU(), nn.MaxPool2d(3, 2, 1) if keeps_result else window
    model = (WithSkip if keeps_result else nn.Sequential)(*layers).to(device, dtype)
    x = image(device, dtype, rng.randint(1, 2), conv.in_channels, rng.randint(15, 24), rng.randint(15, 24))
    run = racing(f"{template}_window", rng.randrange(12), model, x)
    assert run.kernels[f"{template}_window"] == 1 and "library" not in run.kernels
    assert_as_accurate_as_eager(run.output, model, x)


@pytest.mark.parametrize(("fused_us", "fuses"), [(1.9, True), (2.1, False)])
def test_a_fusion_must_beat_its_parts_together(cuda_like, racing, fused_us, fuses):
    device = cuda_like()
    model = WithSkip(nn.Conv2d(8, 16, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2)).to(device, torch.float16)
    x = image(device, torch.float16, 1, 8, 12, 16)
    run = racing("hopper_window", 0, model, x, fused_us)
    assert ("hopper_window" in run.kernels, "library" in run.kernels) == (fuses, not fuses)
    assert_as_accurate_as_eager(run.output, model, x)


def test_pixels_that_no_window_reads_are_still_stored(cuda_like, racing):
    device = cuda_like()
    model = WithSkip(nn.Conv2d(8, 16, 1), nn.ReLU(), nn.MaxPool2d(2)).to(device, torch.float16)
    x = image(device, torch.float16, 1, 8, 7, 8)
    run = racing("hopper_window", 0, model, x)
    assert "hopper_window" not in run.kernels
    assert_as_accurate_as_eager(run.output, model, x)


class Normed(nn.Module):
    def __init__(self, conv, norm):
        super().__init__()
        self.conv, self.norm = conv, norm
        nn.init.normal_(conv.bias, 4)
        nn.init.normal_(norm.weight), nn.init.normal_(norm.bias)

    def forward(self, x):
        return F.silu(self.norm(self.conv(x))).movedim(1, -1).contiguous()


NORMS = {
    "group": lambda: (nn.Conv2d(8, 24, 3, padding=1), nn.GroupNorm(4, 24), (2, 8, 21, 24)),
    "volume": lambda: (
        nn.Conv3d(8, 16, (1, 3, 1), padding=(0, 1, 0)),
        nn.InstanceNorm3d(16, affine=True),
        (1, 8, 7, 9, 16),
    ),
    "pointwise": lambda: (nn.Conv2d(8, 128, 1), nn.GroupNorm(32, 128), (2, 8, 32, 32)),
    "transposed": lambda: (nn.ConvTranspose2d(8, 32, 4, 2, 1), nn.GroupNorm(2, 32), (1, 8, 23, 24)),
    "instance": lambda: (nn.Conv2d(8, 32, 3), nn.InstanceNorm2d(32, affine=True), (3, 8, 30, 30)),
}


@pytest.mark.parametrize("number", slow_after(1, (0, 1, 3, 6)))
@pytest.mark.parametrize("name", slow_after(2, NORMS))
def test_a_norm_takes_its_statistics_from_the_conv(cuda_like, racing, name, number):
    device, (conv, norm, shape) = cuda_like(cores=2), NORMS[name]()
    model, x = Normed(conv, norm).to(device, torch.float16), image(device, torch.float16, *shape)
    run = racing("hopper_statistics", number, model, x)
    assert run.kernels["hopper_statistics"] == 1 and "library" not in run.kernels
    assert_as_accurate_as_eager(run.output, model, x)


@pytest.mark.parametrize("seed", slow_after(1, range(6)))
@pytest.mark.parametrize("case", slow_after(4, ["hopper_large sm_90", *TEMPLATES]))
def test_every_template_takes_the_statistics(cuda_like, racing, case, seed):
    """Several images need tiles that keep to one of them. A single one may have any size."""
    rng, (template, arch) = random.Random(f"{case} {seed}"), case.split()
    device, conv, images = cuda_like(arch, 4 if "large" in case else 2), random_conv(rng, template), (2, 1, 3)[seed % 3]
    images += images == 2 and template == "hopper_deform"  # its only box would span both
    sides = (32, 32) if images > 1 else (rng.randint(23, 31), rng.randint(23, 31))
    model = Normed(conv, nn.GroupNorm(4, conv.out_channels)).to(device, torch.float16)
    x = image(device, torch.float16, images, conv.in_channels, *(side * conv.stride[0] for side in sides))
    run = racing(f"{template}_statistics", rng.randrange(12), model, x)
    assert run.kernels[f"{template}_statistics"] == 1 and "library" not in run.kernels
    assert_as_accurate_as_eager(run.output, model, x)


def test_no_sums_are_taken_from_a_tile_of_two_images(cuda_like, racing):
    device = cuda_like("sm_80", cores=2)
    model = Normed(nn.Conv2d(8, 16, 1), nn.GroupNorm(4, 16)).to(device, torch.float16)
    x = image(device, torch.float16, 2, 8, 21, 23)
    run = racing("mma_statistics", 0, model, x)
    assert "mma_statistics" not in run.kernels
    assert_as_accurate_as_eager(run.output, model, x)


BATCHES = {
    "strided": lambda: (nn.Conv2d(8, 24, 3, padding=1), nn.Conv2d(24, 8, 3, 2, 1), (3, 8, 20, 22)),
    "pointwise": lambda: (nn.Conv2d(8, 128, 1), nn.Conv2d(128, 16, 1), (5, 8, 15, 17)),
    "volume": lambda: (nn.Conv3d(8, 16, (1, 3, 1)), nn.Conv3d(16, 8, 1), (2, 8, 7, 11, 9)),
}


@pytest.mark.parametrize("number", slow_after(1, (0, 1, 3, 6)))
@pytest.mark.parametrize(
    "case", slow_after(1, [*(f"hopper {name}" for name in BATCHES), "mma strided", "hopper_large pointwise"])
)
def test_a_batch_norm_and_its_gradient_take_their_sums_from_the_convs(cuda_like, racing, case, number):
    template, name = case.split()
    device, (first, last, shape), family = cuda_like(cores=2), BATCHES[name](), f"{template}_statistics"
    nn.init.normal_(first.bias.requires_grad_(False), 4)  # its gradient would be nothing but rounding errors
    norm = (nn.BatchNorm3d if len(shape) == 5 else nn.BatchNorm2d)(first.out_channels, momentum=0.9)
    model = nn.Sequential(first, norm, nn.Softsign(), last).to(device, torch.float16)
    x, eager, exact = image(device, torch.float16, *shape), copy.deepcopy(model), copy.deepcopy(model).double()

    def results(module, output):
        upstream = torch.linspace(0, 2e3, output.numel(), device=device).sin().view(output.shape).half()
        weights = [weight for weight in module.parameters() if weight.requires_grad]
        gradients = torch.autograd.grad(output, weights, upstream.to(output.dtype))
        return output.detach(), module[1].running_mean, module[1].running_var, *gradients

    with observe() as seen:
        got = results(model, racing(family, number, model, x, grad=True).output)
    families = [[choice.winner.family for choice in each.choices] for each in seen]
    assert [each.count(family) for each in families] == [1, 1]
    want = results(exact, exact(x.double()))
    for ours, theirs in zip(relative_errors(got, want), relative_errors(results(eager, eager(x)), want), strict=True):
        assert ours <= 2 * theirs + 1e-6


def gated(x, gate, up, down):
    return F.linear(F.silu(F.linear(x, gate)) * F.linear(x, up), down)


def with_gelu(x, bias, up, down):
    return F.linear(F.gelu(F.linear(x, up, bias[:, 0].contiguous())), down)


@pytest.mark.parametrize("number", slow_after(1, range(0, 12, 2)))
@pytest.mark.parametrize(("block", "fusions"), [(gated, [1, 1]), (with_gelu, [1, 0])])
@pytest.mark.parametrize("template", slow_after(2, ["large", "hopper", "ampere", "mma"]))
def test_a_matmul_in_training_stores_several_results(cuda_like, racing, monkeypatch, template, block, fusions, number):
    """The activation's operand with its result, or both gradients of a gated unit."""
    family = "hopper_sequels" if template == "large" else "matmul_outputs"
    monkeypatch.setattr(any_template, "_TEMPLATES", {template: any_template._TEMPLATES.get(template)})
    device, shapes = cuda_like(cores=2), ((2, 100, 64), (288, 64), (288, 64), (64, 288))
    tensors = [(torch.randn(shape, device=device) / 3).bfloat16() for shape in shapes]

    def results(run, dtype=torch.bfloat16):
        leaves = [tensor.to(dtype).detach().requires_grad_() for tensor in tensors]
        output = run(leaves)
        upstream = torch.linspace(0, 2e3, output.numel(), device=device).sin().view(output.shape).bfloat16()
        return output.detach(), *torch.autograd.grad(output, leaves, upstream.to(dtype))

    def plain(leaves):
        return block(*leaves)

    with observe() as seen:
        got = results(lambda leaves: racing(family, number, plain, leaves, grad=True).output)
    assert [[choice.winner.family for choice in each.choices].count(family) for each in seen] == fusions
    want = results(plain, torch.float64)
    for ours, theirs in zip(relative_errors(got, want), relative_errors(results(plain), want), strict=True):
        assert ours <= 2 * theirs + 1e-6
