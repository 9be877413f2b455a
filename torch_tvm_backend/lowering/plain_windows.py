"""For export: pooling over any window, antialiased resizing and RoIAlign, as lookups and reductions."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ..ir.view import Shape
from .registry import decomposes, require
from .windows import average_settings, pool_geometry

aten = torch.ops.aten
# Along one axis, counted from the end: each window's positions in the input, and which of them belong to it.
Windows = tuple[int, Tensor, Tensor]


def _sliding(x: Tensor, geometry: Sequence[Shape], ceil_mode: bool, margins: Shape = (0, 0, 0)) -> Iterator[Windows]:
    for axis, taps, stride, padding, dilation in zip(range(-len(geometry[0]), 0), *geometry, strict=True):
        last = x.shape[axis] + 2 * padding - (taps - 1) * dilation - 1  # where a whole window can start
        if ceil_mode:  # the last one may overhang, if it starts within the input
            last += min(stride - 1, (taps - 1) * dilation - padding)
        starts = torch.arange(last // stride + 1, device=x.device) * stride - padding
        at = starts[:, None] + torch.arange(taps, device=x.device) * dilation
        yield axis, at, (at >= -margins[axis]) & (at < x.shape[axis] + margins[axis])


def _adaptive(x: Tensor, out: Sequence[int]) -> Iterator[Windows]:
    for axis in range(-len(out), 0):
        size, count = x.shape[axis], out[axis]
        number = torch.arange(count, device=x.device)[:, None]
        at = number * size // count + torch.arange(size // count + 2, device=x.device)
        yield axis, at, at * count < (number + 1) * size


def _gathered(x: Tensor, windows: Windows, fill: float) -> Tensor:
    """The taps lie along `axis`, and the windows along the axis before it."""
    axis, at, inside = windows
    values = aten._unsafe_index(x, [*[None] * (x.dim() + axis), at.clamp(0, x.shape[axis] - 1)])
    return values.masked_fill(~inside.view(*inside.shape, *[1] * (-axis - 1)), fill)


def _averages(x: Tensor, summed: Iterator[Windows], counted: Iterator[Windows], divisor: int | None = None) -> Tensor:
    require(x.is_floating_point(), "integers")
    total, count = x.float(), torch.ones((), device=x.device)
    for windows, (*_, inside) in zip(summed, counted, strict=True):
        total, count = _gathered(total, windows, 0).sum(windows[0]), count[..., None] * inside.sum(1)
    return (total / (divisor or count)).to(x.dtype)


def _maxima(x: Tensor, every: Sequence[Windows]) -> tuple[Tensor, Tensor]:
    """As in eager, the first of equal maxima wins, or else the last NaN."""
    plane = x.shape[-len(every) :]
    end = math.prod(plane)
    places = torch.arange(end, device=x.device).view(plane).expand(x.shape)
    for windows in every:
        axis = windows[0]
        values = _gathered(x, windows, -math.inf if x.is_floating_point() else torch.iinfo(x.dtype).min)
        places, x = _gathered(places, windows, end), values.amax(axis)
        first = places.masked_fill(values != x.unsqueeze(axis), end).amin(axis)
        places = torch.where(x.isnan(), places.masked_fill(~values.isnan(), 0).amax(axis), first)
    return x, places


def _average_pool(axes: int, x: Tensor, *args: Any) -> Tensor:
    (geometry, margins, divisor), ceil_mode = average_settings(axes, *args), any(args[3:4])
    return _averages(x, _sliding(x, geometry, ceil_mode), _sliding(x, geometry, ceil_mode, margins), divisor)


def _max_pool(axes: int, results: int, x: Tensor, *args: Any) -> tuple[Tensor, ...]:
    return _maxima(x, list(_sliding(x, pool_geometry(axes, *args), any(args[4:5]))))[:results]


for _axes in (2, 3):
    decomposes(f"avg_pool{_axes}d")(partial(_average_pool, _axes))
    decomposes(f"max_pool{_axes}d")(partial(_max_pool, _axes, 1))
    decomposes(f"max_pool{_axes}d_with_indices")(partial(_max_pool, _axes, 2))
    decomposes(f"_adaptive_avg_pool{_axes}d")(lambda x, out: _averages(x, _adaptive(x, out), _adaptive(x, out)))
    decomposes(f"adaptive_max_pool{_axes}d")(lambda x, out: _maxima(x, list(_adaptive(x, out))))


def _antialiased(op: Any, x: Tensor, out: Sequence[int], align_corners: bool, *scales: float | None) -> Tensor:
    """The weights are PyTorch's own: while exporting, it resizes an identity matrix."""
    require(x.is_floating_point(), "integers")
    result = x.float()
    for count, scale in zip(out, (*scales, None, None), strict=False):
        size = result.shape[2]
        identity = torch.eye(size, device=x.device)[None, None]
        weights = op(identity, (size, count), align_corners, None, scale)[0, 0].T
        reach = min(size, 4 * (size // count + 2))
        starts = (weights != 0).int().argmax(1, keepdim=True).clamp(max=size - reach)
        at = starts + torch.arange(reach, device=x.device)
        weights = weights.gather(1, at)
        result = (_gathered(result, (-2, at, weights != 0), 0) * weights[..., None]).sum(-2).mT
    return result.to(x.dtype)


for _name in ("_upsample_bilinear2d_aa", "_upsample_bicubic2d_aa"):
    decomposes(_name)(partial(_antialiased, getattr(aten, _name)))


@decomposes("torchvision::roi_align")
def roi_align(x: Tensor, regions: Tensor, scale: float, height: int, width: int, samples: int, aligned: bool) -> Tensor:
    require(samples > 0, "the number of samples depends on the regions")

    def neighbours(low: Tensor, high: Tensor, bins: int, size: int) -> tuple[Tensor, Tensor]:
        """The pixels that each bin of each region blends, and their shares."""
        length = high - low if aligned else (high - low).clamp(min=1)
        steps = (torch.arange(bins * samples, device=x.device).view(bins, samples) + 0.5) / (bins * samples)
        at = low[:, None, None] + steps * length[:, None, None]
        inside, at = (at >= -1) & (at <= size), at.clamp(0, size - 1)
        pixels = torch.cat([at.floor(), at.floor() + 1], 2)
        shares = (1 - (pixels - at.repeat(1, 1, 2)).abs()) * inside.repeat(1, 1, 2) / samples
        return pixels.long().clamp(0, size - 1), shares

    left, top, right, bottom = (regions[:, 1:].float() * scale - 0.5 * aligned).unbind(1)
    rows, row_shares = (each[:, :, None, :, None] for each in neighbours(top, bottom, height, x.shape[2]))
    columns, column_shares = (each[:, None, :, None, :] for each in neighbours(left, right, width, x.shape[3]))
    values = x.permute(0, 2, 3, 1)[regions[:, 0].long().view(-1, 1, 1, 1, 1), rows, columns]
    return (values * (row_shares * column_shares)[..., None]).sum((3, 4)).permute(0, 3, 1, 2).to(x.dtype)
