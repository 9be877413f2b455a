"""Made-up boxes, and torchvision's results for them."""

from __future__ import annotations

import torch

from ..reference import Noise, Tensors, distinct, expected, prepare_inputs, read, rounded
from . import RoiAlign, Suppression

_GRID = 8  # corners lie on eighths of a pixel, so that no rounding moves a sample across the image's edge


@prepare_inputs.register
def _(step: Suppression | RoiAlign, tensors: Tensors, generator: torch.Generator) -> None:
    """Boxes that overlap each other, of which some reach over an edge."""
    view = step.boxes if isinstance(step, Suppression) else step.regions
    rows = distinct(tensors, view)
    centres, sides = torch.rand(2, len(rows), 2, generator=generator, device=rows.device)
    boxes = torch.cat([centres - (sides + 1) / 16, centres + (sides + 1) / 16], 1)
    if isinstance(step, RoiAlign):
        boxes = (boxes * boxes.new_tensor(step.x.shape[:1:-1] * 2) * _GRID).round() / _GRID / (step.scale or 1)
        images = torch.randint(min(step.x.shape[0], 256), (len(rows), 1), generator=generator, device=rows.device)
        boxes = torch.cat([images, boxes], 1)
    rows.copy_(boxes[:, : rows.shape[1]])


@expected.register
def _(step: Suppression, tensors: Tensors, noise: Noise = None) -> list[torch.Tensor]:
    boxes = read(tensors, step.boxes)
    scores = -torch.arange(len(boxes), dtype=boxes.dtype, device=boxes.device)
    kept = torch.ops.torchvision.nms(boxes, scores, step.threshold)
    return [torch.zeros_like(scores, dtype=torch.bool).index_fill_(0, kept, True)]


@expected.register
def _(step: RoiAlign, tensors: Tensors, noise: Noise = None) -> list[torch.Tensor]:
    x, regions = (read(tensors, view).float() for view in (step.x, step.regions))
    bins = torch.ops.torchvision.roi_align(x, regions, step.scale, *step.out.shape[2:], step.samples, step.aligned)
    return [rounded(bins, step.out.dtype)]
