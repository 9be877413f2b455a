"""Made-up boxes, and torchvision's results for them."""

from __future__ import annotations

from collections.abc import Mapping

import torch

from ...ir.view import Buffer
from ...runtime.frame import torch_dtype, window
from . import RoiAlign, Suppression

_GRID = 8  # corners lie on eighths of a pixel, so that no rounding moves a sample across the image's edge


def shape_boxes(
    step: Suppression | RoiAlign, tensors: Mapping[Buffer, torch.Tensor], generator: torch.Generator
) -> None:
    """Boxes that overlap each other, of which some reach over an edge."""
    view = step.boxes if isinstance(step, Suppression) else step.regions
    rows = window(tensors[view.buffer], view.without_repeats())
    centres, sides = torch.rand(2, len(rows), 2, generator=generator, device=rows.device)
    boxes = torch.cat([centres - (sides + 1) / 16, centres + (sides + 1) / 16], 1)
    if isinstance(step, RoiAlign):
        boxes = (boxes * boxes.new_tensor(step.x.shape[:1:-1] * 2) * _GRID).round() / _GRID / (step.scale or 1)
        images = torch.randint(min(step.x.shape[0], 256), (len(rows), 1), generator=generator, device=rows.device)
        boxes = torch.cat([images, boxes], 1)
    rows.copy_(boxes[:, : rows.shape[1]])


def kept_boxes(step: Suppression, tensors: Mapping[Buffer, torch.Tensor]) -> torch.Tensor:
    boxes = window(tensors[step.boxes.buffer], step.boxes)
    scores = -torch.arange(len(boxes), dtype=boxes.dtype, device=boxes.device)
    kept = torch.ops.torchvision.nms(boxes, scores, step.threshold)
    return torch.zeros_like(scores, dtype=torch.bool).index_fill_(0, kept, True)


def aligned_regions(step: RoiAlign, tensors: Mapping[Buffer, torch.Tensor]) -> torch.Tensor:
    x, regions = (window(tensors[view.buffer], view).float() for view in (step.x, step.regions))
    bins = torch.ops.torchvision.roi_align(x, regions, step.scale, *step.out.shape[2:], step.samples, step.aligned)
    return bins.to(torch_dtype(step.out.dtype))
