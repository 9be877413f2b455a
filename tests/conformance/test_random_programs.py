"""Random chains of ops against eager. TORCH_TVM_CONFORMANCE=all runs twenty times as many."""

import os
from functools import partial

import emulator
import pytest
import torch
from exact_programs import cancelling_program, integer_program
from judging import interpreted, on_kernels
from programs import ATTENDING, MULTIPLYING, STATEFUL, SUMMING, random_program, traced
from support import compile_and_run, slow_after

from torch_tvm_backend.kernels.sorting import sorted_scatter
from torch_tvm_backend.passes.fusion import siblings, summed_convs
from torch_tvm_backend.runtime.frame import flat

_SCALE = 20 if os.environ.get("TORCH_TVM_CONFORMANCE") == "all" else 1


def assert_like_eager(seeds, device, run):
    for seed in seeds:
        program, inputs = random_program(seed, device)
        before = [x.clone() for x in inputs]
        got, _ = run(traced(program, inputs), inputs, inputs[0].device)
        torch.testing.assert_close(got, program(*inputs), msg=lambda text, seed=seed: f"seed {seed}: {text}")
        assert all(map(torch.equal, inputs, before))


def test_lowering_and_fusion():
    assert_like_eager(range(150 * _SCALE), "cpu", interpreted)


@pytest.mark.parametrize("first", slow_after(2 * _SCALE, range(10_000, 10_000 + 40 * _SCALE, 10)))
def test_kernels(device, without_tf32, first):
    assert_like_eager(range(first, first + 10), device, on_kernels)


@pytest.mark.parametrize("seed", range(20_000, 20_000 + 3 * _SCALE))
def test_cuda_kernels(cuda_like, without_tf32, seed):
    assert_like_eager([seed], cuda_like(), on_kernels)


@pytest.mark.filterwarnings("ignore:flex_attention called")
@pytest.mark.parametrize("seed", slow_after(2 * _SCALE, range(30_000, 30_000 + 16 * _SCALE)))
def test_flex_and_paged_attention(device, without_tf32, seed):
    program, inputs = random_program(seed, device, 5, ATTENDING)
    run = compile_and_run(program, *inputs, tune="off")
    assert "flex_attention" not in run.fallbacks
    torch.testing.assert_close(run.output, program(*inputs))


def assert_state_like_eager(seeds, device, run, kinds=STATEFUL):
    """Against the ATen graph: PyTorch's functionalization is itself wrong for some writes through `unfold`."""
    for seed in seeds:
        (program, ours), (_, theirs) = (random_program(seed, device, 6, kinds) for _ in range(2))
        try:
            module = traced(program, ours)
        except RuntimeError as error:
            assert "internal overlap" in str(error)  # PyTorch refuses a write through overlapping windows
            continue
        got, _ = run(module, ours, ours[0].device)
        how = {"rtol": 1e-4, "atol": 1e-4, "msg": lambda text, seed=seed: f"seed {seed}: {text}"}
        torch.testing.assert_close((got, ours), (module(*theirs), theirs), **how)


@pytest.mark.parametrize(
    ("first", "target", "training"),
    [(0, None, False), (10**4, None, True), (10**5, emulator.small_gpu(), False), (10**6, emulator.small_gpu(), True)],
    ids=["cpu", "cpu_training", "gpu", "gpu_training"],
)
def test_state_through_the_passes(first, target, training):
    run = partial(interpreted, target=target, training=training)
    assert_state_like_eager(range(first, first + 40 * _SCALE), "cpu", run)


@pytest.mark.parametrize("first", range(70_000, 70_000 + 8 * _SCALE, 8))
def test_state_on_kernels(device, without_tf32, first):
    assert_state_like_eager(range(first, first + 8), device, on_kernels)


@pytest.mark.parametrize("target", [None, emulator.small_gpu()], ids=["cpu", "gpu"])
def test_rewritten_products_through_the_passes(target):
    first = 2 * 10**6 + 10**5 * bool(target)
    assert_state_like_eager(range(first, first + 8 * _SCALE), "cpu", partial(interpreted, target=target), MULTIPLYING)


@pytest.mark.parametrize("seed", slow_after(_SCALE, range(80_000, 80_000 + 12 * _SCALE)))
def test_rewritten_products_on_kernels(device, without_tf32, seed):
    assert_state_like_eager([seed], device, on_kernels, MULTIPLYING)


@pytest.fixture
def small_sums_are_joined(monkeypatch):
    monkeypatch.setattr(summed_convs, "_LEAST_SAVED", -(2**20))
    monkeypatch.setattr(sorted_scatter, "_LEAST_POINTS", 0)
    monkeypatch.setattr(siblings, "_LEAST_BYTES_IN_INFERENCE", 0)


@pytest.mark.usefixtures("small_sums_are_joined")
def test_joined_sums_through_the_passes():
    run = partial(interpreted, target=emulator.small_gpu())
    assert_state_like_eager(range(3 * 10**6, 3 * 10**6 + 12 * _SCALE), "cpu", run, SUMMING)


@pytest.mark.usefixtures("small_sums_are_joined", "without_tf32")
@pytest.mark.parametrize("seed", slow_after(0, range(90_000, 90_000 + 16 * _SCALE)))
def test_joined_sums_on_kernels(cuda_like, seed):
    def run(module, inputs, device):
        for x in inputs:  # the runtime aligns only a real GPU's tensors
            x.data = flat(x).clone().as_strided(x.shape, x.stride())
        return on_kernels(module, inputs, device)

    assert_state_like_eager([seed], cuda_like("sm_80"), run, SUMMING)


def assert_identical_to_eager(make, seeds, device):
    for seed in seeds:
        program, inputs = make(seed, device)
        got, _ = on_kernels(traced(program, inputs), inputs, inputs[0].device)
        how = {"rtol": 0, "atol": 0, "equal_nan": True}
        torch.testing.assert_close(got, program(*inputs), **how, msg=lambda text, seed=seed: f"seed {seed}: {text}")


@pytest.mark.parametrize("make", [integer_program, cancelling_program])
@pytest.mark.parametrize("first", range(0, 10 * _SCALE, 10))
def test_exact_answers(device, make, first):
    assert_identical_to_eager(make, range(first, first + 10), device)
