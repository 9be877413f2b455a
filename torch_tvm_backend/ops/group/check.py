"""A group's reference is that of its parts, one after another. A decomposition's is the op itself."""

from __future__ import annotations

from dataclasses import replace

import torch
from torch.utils._pytree import tree_leaves

from ...ir.dtypes import QUANTIZED_TYPES
from ...ir.steps import Call, map_nested, views_in
from ...ir.view import HALF_TYPES, Buffer, View
from ...runtime.frame import torch_dtype
from ..comparison import compare, compare_elements, compare_in_turn, precisions
from ..reference import Noise, Tensors, distinct, expected, read
from . import Group
from .bundle import Bundle
from .decomposed import Decomposed


@expected.register
def _(step: Call, tensors: Tensors, noise: Noise = None) -> list[torch.Tensor]:
    """An op that refuses these values counts as an index out of range, for which others are tried."""
    args, kwargs = map_nested((step.args, step.kwargs), lambda x: read(tensors, x) if isinstance(x, View) else x)
    try:
        results = tree_leaves(step.function(*args, **kwargs))
    except torch.OutOfMemoryError:
        raise
    except (RuntimeError, AssertionError, ValueError) as error:
        raise IndexError(f"{step.name} refuses these operands") from error
    return [result for result, view in zip(results, step.results, strict=False) if view]


@expected.register
def _(step: Group, tensors: Tensors, noise: Noise = None) -> list[torch.Tensor]:
    """16-bit values pass between the parts unrounded, unless the pattern rounds them."""
    written = {value for part in step.parts for value in part.writes() if isinstance(value, Buffer)}
    widens = () if step.pattern.rounds else HALF_TYPES
    wide = {old: Buffer("float32" if old.dtype in widens else old.dtype, old.size) for old in written}
    memory = {**tensors, **{new: tensors[old].to(torch_dtype(new.dtype), copy=True) for old, new in wide.items()}}

    def widened(view: View) -> View:
        return replace(view, buffer=wide.get(view.buffer, view.buffer))

    for part in (each.map_views(widened) for each in step.parts):
        for view, values in zip(views_in(part.outputs()), expected(part, memory, noise), strict=True):
            distinct(memory, view).copy_(values)
    if isinstance(step.pattern, Decomposed):  # the parts have shown that its indices are in range
        return expected(step.pattern.call, tensors)
    return [distinct(memory, widened(view)).to(torch_dtype(view.dtype)) for view in step.results]


@precisions.register
def _(step: Group, dtype: str) -> list[str]:
    handed_on = [view.dtype for part in step.parts for view in views_in(part.outputs())]
    own = [kind for part in step.parts if not isinstance(part, Group) for kind in precisions(part, dtype)]
    return own if dtype in QUANTIZED_TYPES else own + handed_on


@compare.register
def _(step: Group, tensors: Tensors, results: list[torch.Tensor], wanted: list[torch.Tensor]) -> None:
    if isinstance(step.pattern, Bundle):
        compare_in_turn(step.parts, tensors, results)
    else:
        compare_elements(step, tensors, results, wanted)
