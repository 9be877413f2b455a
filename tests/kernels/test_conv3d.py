"""3-d convs: the Hopper template and the library, on seeded random shapes."""

import random

import emulator
import pytest
import torch
from support import assert_as_accurate_as_eager, compile_and_run, only_family, slow_after
from torch import nn

from torch_tvm_backend.dispatch.candidates import offered
from torch_tvm_backend.ir import expr as E
from torch_tvm_backend.ir.steps import Loop
from torch_tvm_backend.ir.view import allocate, channels_last
from torch_tvm_backend.ops.contraction import Conv
from torch_tvm_backend.toolchain.machine import target_for


def random_layer(rng, *, transposed, large):
    inputs, outputs = (rng.choice((1, 8, 20, 64, 136) if large else (1, 8, 20)) for _ in range(2))
    taps = [rng.randint(1, 3) for _ in range(3)]
    if transposed:
        return nn.ConvTranspose3d(inputs, outputs, taps, taps)
    stride, dilation = ([rng.choice((1, 1, 1, 2)) for _ in range(3)] for _ in range(2))
    return nn.Conv3d(inputs, outputs, taps, stride, [rng.randint(0, 1) for _ in range(3)], dilation)


@pytest.mark.parametrize("seed", [*range(4), *(pytest.param(seed, marks=pytest.mark.gpu) for seed in range(4, 8))])
def test_the_template_on_random_shapes(cuda_like, seed):
    rng, large = random.Random(seed), seed >= 4
    device, dtype = cuda_like("sm_90", cores=rng.choice((2, 132))), rng.choice((torch.float16, torch.bfloat16))
    layer = random_layer(rng, transposed=seed % 4 == 3, large=large)
    model = nn.Sequential(layer, nn.ReLU()).to(device, dtype)
    sizes = [rng.randint(5, 30 if large else 6) for _ in range(3)]
    x, choice = torch.randn(rng.randint(1, 2), layer.in_channels, *sizes).to(device, dtype), rng.randrange(12)
    with only_family("hopper_volume", lambda configs: [configs[choice % len(configs)]]):
        run = compile_and_run(model, x, tune="off")
    assert run.kernels["hopper_volume"] == 1 and not run.fallbacks
    assert_as_accurate_as_eager(run.output, model, x)


@pytest.mark.parametrize("seed", slow_after(1, range(10)))
def test_a_transposed_conv_is_a_launch_for_each_phase(cuda_like, seed):
    rng, device = random.Random(seed), cuda_like("sm_90", cores=4)
    stride = [rng.choice((1, 1, 2)) for _ in range(3)]
    taps, padding = [rng.randint(each + 1, 4) for each in stride], [rng.randint(0, 2) for _ in stride]
    layer = nn.ConvTranspose3d(rng.choice((3, 8, 40)), 12, taps, stride, padding, [rng.randrange(n) for n in stride])
    model, x = nn.Sequential(layer, nn.ReLU()).to(device).half(), torch.randn(2, layer.in_channels, 4, 5, 7)
    with only_family("hopper_volume", lambda configs: [next(c for c in configs if c["halo"] == (seed % 2 == 0))]):
        run = compile_and_run(model, x := x.to(device).half(), tune="off")
    assert run.kernels["hopper_volume"] == 1 and not run.fallbacks
    assert_as_accurate_as_eager(run.output, model, x)


@pytest.mark.usefixtures("without_tf32")
def test_a_network_stays_channels_last_between_library_calls(device):
    model = nn.Sequential(
        *(nn.Conv3d(2, 8, 3, padding=1), nn.BatchNorm3d(8), nn.ReLU()),
        *(nn.Conv3d(8, 8, 3, (1, 2, 2), groups=2), nn.Tanh()),
        nn.ConvTranspose3d(8, 6, 3, 2, 1, output_padding=(1, 0, 1)),
    )
    model, x = model.eval().to(device), torch.randn(2, 2, 9, 10, 11, device=device)
    with only_family("library"):
        run = compile_and_run(model, x, tune="off", freeze=True)
    assert run.kernels["library"] == 3 and not run.fallbacks
    assert all(choice.step.out.numel <= 8 for choice in run.choices if choice.winner.family != "library")
    assert_as_accurate_as_eager(run.output, model, x)


@pytest.mark.parametrize("groups", [1, 32])
@pytest.mark.parametrize("taps", [1, 3])
def test_no_family_takes_it_for_a_2d_conv(groups, taps):
    x, out = (allocate("float16", (1, 32, 8, 8, 8), channels_last(5)) for _ in range(2))
    weight = allocate("float16", (32, 32 // groups, taps, taps, taps))
    conv = Conv(x, weight, Loop(out, E.ACCUMULATOR), False, (1, 1, 1), (taps // 2,) * 3, (1, 1, 1), groups)
    assert set(offered(conv, emulator.small_gpu())) == {"library", "simt_conv" if groups > 1 else "hopper_volume"}
    assert set(offered(conv, emulator.small_gpu("sm_86"))) == ({"library", "simt_conv"} if groups > 1 else {"library"})
    assert set(offered(conv, target_for(torch.device("cpu")))) == {"library"}
