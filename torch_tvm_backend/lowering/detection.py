"""torchvision's non-maximum suppression and RoIAlign, on the GPU."""

from __future__ import annotations

import torch

from ..ir import expr as E
from ..ir.size import highest
from ..ir.steps import Call, Loop
from ..ir.view import FLOAT_TYPES, Opaque, View, allocate, channels_last
from ..ops.detection import RoiAlign, Suppression
from ..ops.sort import Sort
from .builder import Builder
from .registry import lowers, lowers_plainly, require

_MOST_BOXES = 2**15  # their overlaps take a bit for each pair
_LONGEST_SIDE = 2**24  # float32 holds every position up to it


def _has_kernels(b: Builder) -> bool:
    return b.settings.on_gpu


@lowers("torchvision::nms", sized_by_data=True)
def nms(b: Builder, boxes: View, scores: View, threshold: float) -> Opaque:
    require(_has_kernels(b), "on the CPU, torchvision's kernel skips the boxes that it has dropped")
    require(boxes.dtype == scores.dtype == "float32", "torchvision rounds the sides of 16-bit boxes")
    require((count := boxes.shape[0]) <= _MOST_BOXES, f"over {_MOST_BOXES} boxes")
    order, ranked, kept = allocate("int64", (count,)), allocate("float32", (count, 4)), allocate("bool", (count,))
    b.emit(Sort(scores.unsqueeze(0), allocate("float32", (1, count)), order.unsqueeze(0), True, True))
    b.emit(Loop(ranked, E.gather(boxes, ranked.shape, {0: E.load(order.unsqueeze(1).expand(ranked.shape))})))
    b.emit(Suppression(ranked, kept, float(threshold)))
    b.emit(Call("masked_select", torch.masked_select, (order, kept), (indices := Opaque(),), capturable=False))
    return indices


@lowers_plainly("torch_tvm::survivors")
def survivors(b: Builder, boxes: View, threshold: float) -> View:
    """The part of `nms` that export cannot spell in ATen's ops."""
    require(not b.settings.on_gpu or highest(boxes.shape[0]) <= _MOST_BOXES, f"nms of over {_MOST_BOXES} boxes")
    b.emit(Suppression(b.dense(boxes), kept := allocate("bool", b.shape), float(threshold)))
    return kept


@lowers("torchvision::roi_align")
def roi_align(
    b: Builder, x: View, regions: View, scale: float, height: int, width: int, samples: int, aligned: bool
) -> View:
    require(_has_kernels(b), "on the CPU, torchvision's kernel finds each sample once for all channels")
    require(x.dtype in FLOAT_TYPES and max(map(highest, x.shape[2:])) < _LONGEST_SIDE, "integers, or a very long side")
    out = allocate(b.dtype, b.shape, channels_last(4))
    b.emit(RoiAlign(x, regions, out, float(scale), max(samples, 0), bool(aligned)))
    return out
