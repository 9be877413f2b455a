"""The gradient of a tensor that is sliced in two, as in a rotary embedding.

Before: slice_backward(a, 0:32) + slice_backward(b, 32:64)
After:  cat([a, b])
"""

from __future__ import annotations

import torch
from torch import fx

from ...graph_info import is_strided, is_symbolic
from .editing import InsertBefore, argument, calls, fake, replace

aten = torch.ops.aten


def _span(gradient: fx.Node) -> tuple[int, range] | None:
    """The axis, and the part of it that the slice covers."""
    meta, bounds = fake(gradient), [argument(gradient, name) for name in ("start", "end", "step")]
    if not is_strided(meta) or is_symbolic(meta) or not all(isinstance(bound, int) for bound in bounds):
        return None
    axis = argument(gradient, "dim") % meta.dim()
    span = range(meta.shape[axis])[slice(*bounds)]
    return (axis, span) if span and span.step == 1 else None


def concatenate_slice_gradients(graph: fx.Graph) -> None:
    """`slice_backward(a) + slice_backward(b)` becomes `cat([a, b])`, since nothing fuses through the zero padding."""
    for total in graph.find_nodes(op="call_function", target=aten.add.Tensor):
        terms = [term for term in total.all_input_nodes if calls(term, aten.slice_backward.default)]
        spans = {term: span for term in terms if (span := _span(term)) and fake(term).shape == fake(total).shape}
        if len(spans) != 2 or total.kwargs or not fake(total).is_contiguous():
            continue
        terms.sort(key=lambda term: spans[term][1].start)
        (axis, first), (other_axis, second) = (spans[term] for term in terms)
        if (other_axis, first.start, first.stop, second.stop) == (axis, 0, second.start, fake(total).shape[axis]):
            add = InsertBefore(total)
            joined = add(aten.cat.default, [argument(term, "grad_output") for term in terms], axis)
            replace(total, add(aten.clone.default, joined, memory_format=torch.contiguous_format))
