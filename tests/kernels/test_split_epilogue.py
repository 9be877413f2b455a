"""Templates that leave their epilogue to a loop."""

import random

import pytest
import torch
from any_size import assert_like_eager
from support import assert_as_accurate_as_eager, compile_and_run, only_family, slow, slow_after
from torch import nn

from torch_tvm_backend.kernels.gemm import split_epilogue
from torch_tvm_backend.kernels.gemm.sm90 import tf32x3
from torch_tvm_backend.ops.contraction import Contraction


@pytest.fixture(autouse=True)
def _at_small_sizes(monkeypatch):
    monkeypatch.setattr(split_epilogue, "_LEAST_OUTPUTS", 0)
    monkeypatch.setattr(tf32x3, "_LEAST_FLOPS", 0)
    monkeypatch.setattr(tf32x3, "_LEAST_SIDE", 0)


def families(run):
    return [each.winner.family for each in run.choices if isinstance(each.step, Contraction)]


@pytest.mark.parametrize("seed", slow_after(2, range(24)))
def test_random_transposed_convs_whose_taps_leave_gaps(cuda_like, seed):
    rng, axes = random.Random(seed), 2 + seed % 2
    device, gaps = cuda_like("sm_90" if axes == 3 or seed % 4 else "sm_80"), [2, *rng.choices((1, 2, 3), k=axes - 1)]
    rng.shuffle(gaps)
    stride, taps = [gap * rng.randint(1, 2) for gap in gaps], [rng.randint(2, 3) for _ in gaps]
    padding, extra = [rng.randint(0, 2) for _ in gaps], [rng.randrange(n) for n in stride]
    groups = 4 if seed % 4 == 2 else 1
    layer = getattr(nn, f"ConvTranspose{axes}d")(32, 24 * groups, taps, stride, padding, extra, groups, dilation=gaps)
    model = nn.Sequential(layer, nn.LeakyReLU()).to(device, torch.float16)
    x = torch.randn(2, 32, *(rng.randint(4, 6) for _ in gaps)).to(device, torch.float16)
    with only_family("split_epilogue"):
        run = compile_and_run(model, x, tune="off")
    assert families(run) == ["split_epilogue"] and not run.fallbacks
    assert_as_accurate_as_eager(run.output, model, x)


@pytest.mark.usefixtures("without_tf32")
@pytest.mark.parametrize(
    ("layer", "shape"), [(lambda: nn.Conv2d(32, 24, 3), (2, 32, 9, 11)), slow(lambda: nn.Linear(64, 72), (300, 64))]
)
def test_a_slow_epilogue_runs_in_a_loop(cuda_like, layer, shape):
    device = cuda_like("sm_90")
    model, x = nn.Sequential(layer(), nn.Mish()).to(device), torch.randn(shape, device=device)
    with only_family("split_epilogue"):
        run = compile_and_run(model, x, tune="off")
    assert families(run) == ["split_epilogue"] and not run.fallbacks
    assert_as_accurate_as_eager(run.output, model, x)


@pytest.mark.usefixtures("without_tf32")
def test_a_cheap_epilogue_stays_in_its_template(cuda_like):
    device = cuda_like("sm_90")
    model = nn.Sequential(nn.Conv2d(32, 24, 3), nn.BatchNorm2d(24), nn.ReLU()).to(device).eval()
    run = compile_and_run(model, torch.randn(2, 32, 9, 11, device=device), tune="off")
    (conv,) = (each for each in run.choices if isinstance(each.step, Contraction))
    assert "hopper_exact" in conv.task.configs and "split_epilogue" not in conv.task.configs


def test_sizes_that_vary(cuda_like):
    device = cuda_like("sm_90")
    layer = nn.ConvTranspose2d(16, 16, 3, (2, 3), 1, dilation=(2, 3)).to(device, torch.float16)

    def draw(n, h, w):
        return [torch.empty(n, 16, h, w, device=device, dtype=torch.float16).normal_()]

    with only_family("split_epilogue"):
        run = assert_like_eager(layer, draw, [(2, 3), (9, 16), (9, 14)], tolerance=4e-3)
    assert families(run) == ["split_epilogue"] and not run.fallbacks
