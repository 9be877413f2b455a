"""The mma.sync template's configs that load a tile's input patch once for all taps."""

import emulator
import pytest
import torch
from support import assert_as_accurate_as_eager, compile_and_run, only_family
from torch import nn

from torch_tvm_backend.dispatch.candidates import shortlist
from torch_tvm_backend.ir import expr as E
from torch_tvm_backend.ir.steps import Loop
from torch_tvm_backend.ir.view import allocate, channels_last
from torch_tvm_backend.kernels.gemm.sm80 import ampere
from torch_tvm_backend.ops.contraction import Conv

SM_86 = emulator.small_gpu("sm_86", cores=84)
SMALL, NARROW, TALL, SQUARE, WIDE = (
    [64, 64, 32, 32],
    [128, 32, 32, 32],
    [256, 64, 64, 64],
    [128, 128, 64, 64],
    [128, 256, 64, 64],
)
# name: the layer, its (images, height, width), and the config's tile, vectors, split and box
CASES = {
    "three chunks, the last partial": (lambda: nn.Conv2d(72, 40, 3, padding=1), (2, 9, 7), SMALL, 4, 1, [1, 8, 8]),
    "no padding, one partial chunk": (lambda: nn.Conv2d(56, 24, 3), (1, 9, 21), NARROW, 8, 1, [1, 8, 16]),
    "images share a tile": (lambda: nn.Conv2d(40, 40, 3, padding=1), (3, 7, 6), TALL, 4, 1, [4, 8, 8]),
    "split": (lambda: nn.Conv2d(120, 8, 3, padding=1), (1, 3, 27), NARROW, 4, 2, [1, 4, 32]),
    "three taps, groups": (lambda: nn.Conv2d(192, 80, (1, 3), 1, (0, 2), 2, 2), (1, 3, 13), SMALL, 4, 1, [1, 4, 16]),
    "transposed": (lambda: nn.ConvTranspose2d(40, 40, (3, 2)), (1, 5, 6), SMALL, 4, 1, [1, 8, 8]),
    "5x5": (lambda: nn.Conv2d(40, 24, 5, padding=2), (1, 7, 15), NARROW, 4, 1, [1, 8, 16]),
    "square tile": (lambda: nn.Conv2d(192, 136, 3, padding=1), (2, 15, 30), SQUARE, 8, 1, [1, 8, 16]),
    "wide tile": (lambda: nn.Conv2d(328, 264, 3), (3, 33, 49), WIDE, 4, 1, [1, 8, 16]),
}
_LARGE = ("square tile", "wide tile")


def check(device, dtype, make, pixels, tile, vectors, split, box):
    layer, wanted = make(), {"tile": tile, "vectors": vectors, "split": split, "halo": box}
    model = nn.Sequential(layer, nn.ReLU()).to(device, dtype)
    x = torch.randn(pixels[0], layer.in_channels, *pixels[1:]).to(device, dtype)

    def pick(configs):
        return [c | wanted for c in configs if "halo" in c and (c["tile"], c["vectors"]) == (tile, vectors)]

    with only_family("ampere", pick):
        run = compile_and_run(model, x, tune="off")
    (config,) = (choice.winner.config for choice in run.choices if choice.winner and choice.winner.family == "ampere")
    assert config.items() >= wanted.items() and not run.fallbacks
    assert_as_accurate_as_eager(run.output, model, x)


@pytest.mark.parametrize("name", [pytest.param(n, marks=pytest.mark.gpu) if n in _LARGE else n for n in CASES])
def test_halo_configs(cuda_like, name):
    check(cuda_like("sm_86"), torch.bfloat16 if name == "split" else torch.float16, *CASES[name])


def conv(images, inputs, outputs, size, taps=3, stride=1, dilation=1):
    x = allocate("float16", (images, inputs, size * stride, size * stride), channels_last(4))
    weight = allocate("float16", (outputs, inputs, taps, taps), channels_last(4))
    epilogue = Loop(allocate("float16", (images, outputs, size, size), channels_last(4)), E.ACCUMULATOR)
    return Conv(x, weight, epilogue, False, (stride,) * 2, (taps // 2 * dilation,) * 2, (dilation,) * 2, 1)


@pytest.mark.parametrize("shape", [(1, 64, 64, 256), (1, 1024, 512, 32), (1, 128, 128, 28), (32, 512, 512, 7)])
def test_a_quick_race_has_both_kinds(shape):
    options = shortlist({"ampere": ampere.configs(conv(*shape), SM_86)}, "quick")
    assert {"halo" in config for _, config in options} == {False, True}


@pytest.mark.parametrize("geometry", [{"taps": 1}, {"stride": 2}, {"dilation": 12}])
def test_no_halo_where_taps_share_little(geometry):
    configs = ampere.configs(conv(2, 128, 128, 32, **geometry), SM_86)
    assert configs and not any("halo" in config for config in configs)


def test_halo_configs_fit_shared_memory():
    step = conv(8, 256, 256, 28)
    configs = [config for config in ampere.configs(step, SM_86) if "halo" in config]
    launches = [ampere.expand(step, config, SM_86)[0] for config in configs]
    largest = max(launch.generate(launch.op, launch.config, SM_86).shared_bytes for launch in launches)
    assert SM_86.shared_memory / 2 < largest <= SM_86.shared_memory


def test_recorded_configs_are_still_offered():
    configs = ampere.configs(conv(1, 256, 256, 64), SM_86)
    assert configs[0] == {"tile": SQUARE, "vectors": 8, "stages": 3, "split": 1}
    assert {"tile": TALL, "vectors": 4, "stages": 4, "split": 1} in configs
