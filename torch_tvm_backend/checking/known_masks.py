"""Works out, with PyTorch, an attention mask that depends on no input."""

from __future__ import annotations

import math

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from ..ir import domain
from ..ir import expr as E
from ..ir.expr import Expr
from ..ir.steps import Call, Loop, Pair, Step
from ..ir.view import Buffer, Shape, View, allocate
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


def find_band(steps: list[Step], condition: Expr, shape: Shape, device: torch.device) -> Pair | None:
    """(low, high), if over (batch, head, query, key) the condition holds just where low <= key - query <= high."""
    tensors: dict[Buffer, torch.Tensor] = {}
    queries, keys = shape[2:]
    outer = [size if axis in E.varying_axes(condition) else 1 for axis, size in enumerate(shape[:2])]
    rows, low, high, count = max(1, _CHUNK // (math.prod(outer) * keys)), keys, -queries, 0
    try:
        for step in steps:
            _run(step, tensors, device)
        for top in range(0, queries, rows):
            out = allocate("bool", (*outer, min(rows, queries - top), keys))
            mapping = domain.Mapping(out.shape, ((0, 1), (1, 1), (2, 1), (3, 1)), (0, 0, top, 0))
            (seen,) = _run(Loop(out, domain.remap_value(condition, mapping)), dict(tensors), device)
            distances = (
                torch.arange(keys, device=device) - torch.arange(top, top + out.shape[2], device=device)[:, None]
            )
            low = min(low, int(distances.where(seen, keys).amin()))
            high = max(high, int(distances.where(seen, -queries).amax()))
            count += int(seen.count_nonzero())
    except IndexError:  # the program's own fault, which it reports when it runs
        return None
    inside = sum(len(range(max(row + low, 0), min(row + high + 1, keys))) for row in range(queries))
    return (low, high) if count and count == math.prod(outer) * inside else None
