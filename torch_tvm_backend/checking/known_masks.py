"""Recognizes a constant attention mask that is a band, such as a causal mask, by evaluating it with PyTorch."""

from __future__ import annotations

import math
from collections.abc import Callable

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from ..ir import domain
from ..ir import expr as E
from ..ir.expr import Expr
from ..ir.instances import symbols_of
from ..ir.size import highest, largest, smallest, surely_le
from ..ir.steps import Call, Loop, Pair, Step
from ..ir.view import Buffer, Shape, View, allocate
from ..ops.attention import HIDING, band_area
from ..ops.reference import expected
from ..runtime.frame import torch_dtype, window
from .corners import at_top_of_range

_CHUNK = 2**22  # points that are evaluated at once
_MAX_POINTS = 2**32  # that are evaluated for a range, whose top may never be reached
_MAX_OFFSET = 2**30  # of a position; a larger one might wrap around


def _run(step: Step, tensors: dict[Buffer, torch.Tensor], device: torch.device) -> list[torch.Tensor]:
    outputs = [view for view in step.outputs() if isinstance(view, View)]
    for view in outputs:
        tensors.setdefault(view.buffer, torch.empty(view.buffer.size, dtype=torch_dtype(view.dtype), device=device))
    if isinstance(step, Call):
        args, kwargs = tree_map_only(View, lambda view: window(tensors[view.buffer], view), (step.args, step.kwargs))
        returned = zip(tree_leaves(step.function(*args, **kwargs)), step.results, strict=False)
        results = [tensor for tensor, place in returned if isinstance(place, View)]
    else:
        results = expected(step, tensors)
    pairs = zip(outputs, results, strict=True)
    return [window(tensors[view.buffer], view.without_repeats()).copy_(result) for view, result in pairs]


def band_of(rows: Callable[[int, int], torch.Tensor], shape: Shape, hiding: float = HIDING) -> Pair | None:
    """(low, high), if a mask over (..., query, key) shows just the keys with low <= key - query <= high.

    `rows(first, count)` gives its values for some queries: True or 0 shows a key, False or at most `hiding` hides it.
    """
    *outer, queries, keys = shape
    chunk, low, high, count = max(1, _CHUNK // (math.prod(outer) * keys)), keys, -queries, 0
    for first in range(0, queries, chunk):
        mask = rows(first, min(chunk, queries - first))
        visible = mask == 0 if mask.is_floating_point() else mask
        if mask.is_floating_point() and not (visible | (mask <= hiding)).all():
            return None
        query, key = (torch.arange(size, device=mask.device) for size in mask.shape[-2:])
        distances = key - query[:, None] - first
        low = min(low, int(distances.where(visible, keys).amin()))
        high = max(high, int(distances.where(visible, -queries).amax()))
        count += int(visible.count_nonzero())
    return (low, high) if count and count == math.prod(outer) * band_area((low, high), queries, keys) else None


def _evaluated_band(steps: list[Step], mask: Loop, device: torch.device) -> Pair | None:
    tensors: dict[Buffer, torch.Tensor] = {}

    def rows(first: int, count: int) -> torch.Tensor:
        part = domain.narrow(mask, 2, first, count)
        return _run(Loop(allocate(mask.out.dtype, part.shape), part.value), dict(tensors), device)[0]

    try:
        for step in steps:
            _run(step, tensors, device)
        return band_of(rows, mask.shape)
    except IndexError:  # the program's own fault, which it reports when it runs
        return None


def _affine(value: Expr) -> list[int] | None:
    """An integer's step along each of the four axes, and then its first value."""
    if value.dtype not in ("int32", "int64"):
        return None
    if value.op in ("index", "const"):
        return [*value.attr[0], value.attr[1]] if value.op == "index" else [0, 0, 0, 0, value.attr]
    terms = [found for arg in value.args if (found := _affine(arg))]
    if len(terms) < len(value.args) or value.op not in ("cast", "add", "sub"):
        return None
    if value.op == "cast":
        return terms[0] if value.dtype == "int64" else None
    return [a + b if value.op == "add" else a - b for a, b in zip(*terms, strict=True)]


def _solved_band(mask: Expr, shape: Shape) -> Pair | None:
    """For a comparison of positions, which may be offset by a size, as they are after a growing cache."""
    gap = _affine(mask.args[0] - mask.args[1]) if mask.op in ("lt", "le") else None
    if gap is None or highest(abs(gap[4])) >= _MAX_OFFSET:
        return None
    batch, head, query, key, offset = gap
    if batch or head or key not in (1, -1) or (query != -key and shape[2] != 1):
        return None
    edge = (offset + (mask.op == "lt")) * -key
    low, high = 1 - shape[2], shape[3] - 1
    low, high = (low, smallest(high, edge)) if key == 1 else (largest(low, edge), high)
    return (low, high) if surely_le(low, high) else None


def find_band(steps: list[Step], mask: Expr, shape: Shape, device: torch.device) -> Pair | None:
    """`band_of` for an expression over (batch, head, query, key), which reads what `steps` compute.

    Where sizes vary, the band holds for their whole range.
    """
    outer = [size if axis in E.varying_axes(mask) else 1 for axis, size in enumerate(shape[:2])]
    out = allocate(mask.dtype, (*outer, *shape[2:]))
    loop = Loop(out, domain.remap_value(mask, domain.Mapping(out.shape, ((0, 1), (1, 1), (2, 1), (3, 1)), (0,) * 4)))
    if symbols_of(loop) and (band := _solved_band(mask, shape)):
        return band
    if (symbols_of(loop) and highest(out.numel) > _MAX_POINTS) or not (fixed := at_top_of_range([*steps, loop])):
        return None
    *producers, top = fixed
    assert isinstance(top, Loop)
    if (band := _evaluated_band(producers, top, device)) is None:
        return None
    low, high = band  # an edge that hides nothing at the top hides nothing at any size
    return (1 - shape[2] if low == 1 - top.shape[2] else low), (shape[3] - 1 if high == top.shape[3] - 1 else high)
