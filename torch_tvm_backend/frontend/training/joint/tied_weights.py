"""The gradient of an embedding whose table is also the output layer's weight.

Before: index_put(zeros, tokens, rows, accumulate=True) + other
After:  index_put(other, tokens, rows, accumulate=True)
"""

from __future__ import annotations

import torch
from torch import fx

from .editing import InsertBefore, argument, calls, fake, has_shape, is_contiguous, replace

aten = torch.ops.aten


def _adds_into_zeros(node: object) -> bool:
    is_put = calls(node, aten._unsafe_index_put.default, aten.index_put.default) and argument(node, "accumulate")
    return bool(is_put) and calls(argument(node, "self"), aten.new_zeros.default, aten.zeros.default)


def scatter_into_other_gradient(graph: fx.Graph) -> None:
    for total in graph.find_nodes(op="call_function", target=aten.add.Tensor):
        terms = total.all_input_nodes
        if len(terms) != 2 or total.kwargs or not any(map(_adds_into_zeros, terms)):
            continue
        for put, other in (terms, terms[::-1]):
            if _adds_into_zeros(put) and len(put.users) == 1 and has_shape(other, fake(put).shape):
                if all(is_contiguous(each) and fake(each).dtype == torch.float32 for each in (put, other, total)):
                    replace(total, InsertBefore(total)(put.target, other, *put.args[1:], **put.kwargs))
                break
