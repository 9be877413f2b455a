"""Recognizes a constant attention mask that is a band, such as a causal mask, by evaluating it with PyTorch."""

from __future__ import annotations

import math
from collections.abc import Callable

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from ..ir import domain
from ..ir import expr as E
from ..ir.expr import Expr
from ..ir.steps import Call, Loop, Pair, Step
from ..ir.view import Buffer, Shape, View, allocate
from ..ops.attention import HIDING
from ..ops.reference import expected
from ..runtime.frame import torch_dtype, window

_CHUNK = 2**22  # points that are evaluated at once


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
    inside = sum(len(range(max(row + low, 0), min(row + high + 1, keys))) for row in range(queries))
    return (low, high) if count and count == math.prod(outer) * inside else None


def find_band(steps: list[Step], mask: Expr, shape: Shape, device: torch.device) -> Pair | None:
    """`band_of` for an expression over (batch, head, query, key), which reads what `steps` compute."""
    tensors: dict[Buffer, torch.Tensor] = {}
    outer = [size if axis in E.varying_axes(mask) else 1 for axis, size in enumerate(shape[:2])]

    def rows(first: int, count: int) -> torch.Tensor:
        out = allocate(mask.dtype, (*outer, count, shape[3]))
        mapping = domain.Mapping(out.shape, ((0, 1), (1, 1), (2, 1), (3, 1)), (0, 0, first, 0))
        return _run(Loop(out, domain.remap_value(mask, mapping)), dict(tensors), device)[0]

    try:
        for step in steps:
            _run(step, tensors, device)
        return band_of(rows, (*outer, *shape[2:]))
    except IndexError:  # the program's own fault, which it reports when it runs
        return None
