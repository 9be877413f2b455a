"""Prefix sums, sampling at given points, bags of embeddings, and windows in 3-d."""

import math

import pytest
import torch
import torch.nn.functional as F
from support import assert_as_accurate_as_eager, compile_and_run

from torch_tvm_backend.lowering import sampling


@pytest.fixture(params=["cpu", "cuda_like"])
def device(request, cuda_like):
    return "cpu" if request.param == "cpu" else cuda_like()


def test_position_ids_are_one_scan(device):
    def positions(mask):
        return ((mask != 0).cumsum(1) - 1).clamp(min=0)

    mask = torch.randint(2, (3, 150), device=device)
    run = compile_and_run(positions, mask, tune="off")
    assert run.kernels == {"scan": 1} and torch.equal(run.output, positions(mask))


def test_a_scan_takes_the_loop_whose_result_is_then_changed_in_place():
    def function(state, places):
        state.copy_((state.cumsum(1) * 2).scatter(1, places, 0))

    state, places = torch.randint(9, (3, 20)), torch.randint(20, (3, 4))
    run = compile_and_run(function, ours := state.clone(), places, tune="off")
    function(state, places)
    assert "scan int64 3x20 [prefix_sum,mul]" in [choice.step.summary() for choice in run.choices]
    assert torch.equal(ours, state)


@pytest.mark.parametrize(("shape", "axis"), [((17001,), 0), ((2, 133, 4), 1)], ids=["a long row", "columns"])
def test_a_scan_in_parts(device, shape, axis):
    def function(x):
        return x.abs().cumsum(axis).sqrt()

    x = torch.randn(shape, device=device)
    run = compile_and_run(function, x, tune="off")
    assert run.kernels == {"scan": 1}
    assert run.choices[0].task.target.is_gpu == ("part" in run.choices[0].winner.config)
    assert_as_accurate_as_eager(run.output, function, x)


def test_a_warp_by_a_flow_is_one_kernel(device):
    def warp(x, grid, flow):
        return F.grid_sample(x, grid + flow, align_corners=False).relu()

    x = torch.randn(2, 5, 6, 4, device=device).permute(0, 3, 1, 2)
    grid, flow = torch.randn(2, 2, 4, 3, 2, device=device)
    grid[0, 0, :, 0] = torch.tensor([math.nan, math.inf, -1e30])
    run = compile_and_run(warp, x, grid, flow, tune="off")
    assert not run.fallbacks and len(run.choices) <= 2
    torch.testing.assert_close(run.output, warp(x, grid, flow), equal_nan=True)


@pytest.fixture
def device_for_bags(cuda_like, monkeypatch):
    monkeypatch.setattr(sampling, "_takes_bags", lambda b: True)  # the emulator's tensors are on the CPU
    return cuda_like()


def test_bags_of_one_size(device_for_bags):
    device = device_for_bags
    bag = torch.nn.EmbeddingBag(9, 16, padding_idx=2).to(device)
    indices = torch.tensor([[1, 2, 8], [2, 2, 2], [0, 5, 5]], device=device)
    run = compile_and_run(bag, indices, tune="off")
    assert not run.fallbacks
    assert_as_accurate_as_eager(run.output, bag, indices)


def test_a_volume_stays_channels_last(device):
    def block(x, weight):
        y = F.leaky_relu(F.instance_norm(x, weight=weight))
        pooled = F.interpolate(F.max_pool3d(y, 2), scale_factor=2.0, mode="trilinear")
        return torch.cat([y, pooled], 1).movedim(1, -1).contiguous()

    x, weight = torch.randn(2, 4, 4, 6, 8, device=device).movedim(-1, 1), torch.randn(8, device=device)
    run = compile_and_run(block, x, weight, tune="off")
    assert_as_accurate_as_eager(run.output, block, x, weight)
    if run.choices[0].task.target.is_gpu:
        large = [choice.step.out for choice in run.choices if choice.step.out.numel > 16]
        assert all(view.shape[view.strides.index(1)] in (8, 16) for view in large)


@pytest.mark.parametrize(("mode", "last"), [("sum", []), ("mean", [11])])
def test_bags_of_unequal_sizes(device_for_bags, mode, last):
    device, padding = device_for_bags, 2 if mode == "sum" else None
    bag = torch.nn.EmbeddingBag(9, 12, mode=mode, padding_idx=padding, include_last_offset=bool(last)).to(device)
    indices, offsets = torch.randint(9, (11,), device=device), torch.tensor([0, 6, 6, 7, *last], device=device)
    arguments = indices, offsets, *([torch.randn(11, device=device)] if mode == "sum" else [])
    run = compile_and_run(bag, *arguments, tune="off")
    assert run.kernels == {"bags": 1} and not run.fallbacks
    assert_as_accurate_as_eager(run.output, bag, *arguments)
