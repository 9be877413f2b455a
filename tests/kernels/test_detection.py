"""Non-maximum suppression and RoIAlign, against torchvision's."""

import math

import pytest
import torch
from support import assert_as_accurate_as_eager, compile_and_run, only_family, slow
from torchvision import ops

from torch_tvm_backend.lowering import detection


@pytest.fixture
def device(cuda_like, monkeypatch):
    monkeypatch.setattr(detection, "_has_kernels", lambda b: True)  # the emulator's tensors are on the CPU
    with torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True):
        yield cuda_like()


def boxes_within(count, size, device):
    centres, sides = torch.rand(2, count, 2, device=device) * size
    return torch.cat([centres - sides / 4, centres + sides / 4], 1)


@pytest.mark.parametrize("count", [slow(9), slow(32), 150, slow(1100)])
def test_nms_keeps_the_same_boxes_in_the_same_order(device, count):
    def best(boxes, scores):
        kept = ops.nms(boxes * 2, scores, 0.25)
        return kept, boxes[kept]

    boxes, scores = boxes_within(count, 64, device).round(), torch.randint(20, (count,), device=device).float()
    run = compile_and_run(best, boxes, scores, tune="off")
    assert run.kernels["nms"] == 1 and "torchvision.nms.default" not in run.fallbacks
    for _ in range(4):  # later calls replay a CUDA graph, and keep another number of boxes
        boxes[-1] = boxes[count // 2] * 0
        with torch.no_grad():
            torch.testing.assert_close(run.function(boxes, scores), best(boxes, scores), rtol=0, atol=0)
        boxes.copy_(boxes_within(count, 64, device).round())
    assert 0 < len(run.output[0]) < count


@pytest.mark.gpu
def test_nms_rounds_an_iou_at_the_threshold_as_torchvision_does(device):
    pairs = 4000
    first = boxes_within(pairs, 1, device) + torch.tensor([0, 0, 1.0, 1.0], device=device)
    first[:, 1::2] += 4 * torch.arange(pairs, device=device)[:, None]
    second = first.clone()
    second[:, 2] = first[:, 0] + 0.7 * (first[:, 2] - first[:, 0])
    boxes, scores = torch.cat([first, second]), torch.rand(2 * pairs, device=device)
    boxes[5, 2], scores[7] = math.nan, math.nan
    run = compile_and_run(lambda boxes, scores: ops.nms(boxes, scores, 0.7), boxes, scores)
    assert run.kernels["nms"] == 1 and 1.1 * pairs < len(run.output) < 1.9 * pairs
    assert torch.equal(run.output, ops.nms(boxes, scores, 0.7))


@pytest.mark.parametrize(
    ("samples", "aligned", "channels", "copies", "dtype"),
    [
        (2, False, 8, True, torch.float32),
        (-1, True, 3, False, torch.float32),
        slow(3, True, 16, True, torch.float16),
        slow(0, False, 4, False, torch.float32),
    ],
)
def test_roi_align(device, samples, aligned, channels, copies, dtype):
    def pooled(x, regions):
        return ops.roi_align(x, regions, (3, 2), 0.5, samples, aligned)

    x = torch.randn(2, channels, 9, 11, device=device, dtype=dtype)
    regions = torch.cat([torch.randint(2, (12, 1), device=device), boxes_within(12, 24, device) - 2], 1).to(dtype)
    regions[0, 3:], regions[1, 1:] = regions[0, 1:3], 100  # an empty region, and one outside the image
    with only_family("roi_align", lambda configs: [each for each in configs if each["copy"] == copies]):
        run = compile_and_run(pooled, x, regions, tune="off")
    assert run.kernels["roi_align"] == 1 and not run.fallbacks
    assert_as_accurate_as_eager(run.output, pooled, x, regions)
