"""The gradient of a tensor that is sliced in two, as in a rotary embedding, or unpacked, as in `q, k, v = x`.

Before: slice_backward(a, 0:32) + slice_backward(b, 32:64)
After:  cat([a, b])

Before: select_backward(a, 0) + select_backward(b, 1) + select_backward(c, 2)
After:  stack([a, b, c])
"""

from __future__ import annotations

import sys

import torch
from torch import fx
from torch.fx.experimental.symbolic_shapes import statically_known_true

from .editing import InsertBefore, argument, calls, fake, has_shape, is_contiguous, replace

aten = torch.ops.aten


def _axis_of_partition(head: fx.Node, tail: fx.Node) -> int | None:
    """If the first slice starts an axis, the second ends it, and their lengths add up to its size."""
    shape, end = fake(head).shape, fx.map_arg(argument(tail, "end"), fake)
    axis, other_axis = (argument(each, "dim") % len(shape) for each in (head, tail))
    if axis != other_axis or argument(head, "start") != 0 or any(argument(each, "step") != 1 for each in (head, tail)):
        return None
    length = sum(fake(argument(each, "grad_output")).shape[axis] for each in (head, tail))
    reaches_end = statically_known_true(end == sys.maxsize) or statically_known_true(end >= shape[axis])
    return axis if reaches_end and statically_known_true(length == shape[axis]) else None


def concatenate_slice_gradients(graph: fx.Graph) -> None:
    """`slice_backward(a) + slice_backward(b)` becomes `cat([a, b])`, since nothing fuses through the zero padding."""
    for total in graph.find_nodes(op="call_function", target=aten.add.Tensor):
        terms = [term for term in total.all_input_nodes if calls(term, aten.slice_backward.default)]
        if len(terms) != 2 or total.kwargs or not is_contiguous(total):
            continue
        terms.sort(key=lambda term: argument(term, "start") != 0)
        if (
            all(has_shape(term, fake(total).shape) for term in terms)
            and (axis := _axis_of_partition(*terms)) is not None
        ):
            add = InsertBefore(total)
            joined = add(aten.cat.default, [argument(term, "grad_output") for term in terms], axis)
            replace(total, add(aten.clone.default, joined, memory_format=torch.contiguous_format))


def _addends(node: fx.Node) -> list[fx.Node]:
    """Of a chain of additions, each of which has a `select_backward` among its operands."""
    operands = node.all_input_nodes if calls(node, aten.add.Tensor) and not node.kwargs else []
    if len(operands) != 2 or not any(calls(each, aten.select_backward.default) for each in operands):
        return [node]
    return [term for each in operands for term in _addends(each)]


def stack_select_gradients(graph: fx.Graph) -> None:
    """Their producers can then write straight into the result."""
    for total in graph.find_nodes(op="call_function", target=aten.add.Tensor):
        terms = _addends(total)
        if not all(calls(term, aten.select_backward.default) and has_shape(term, fake(total).shape) for term in terms):
            continue
        shape = fake(total).shape
        axis, *others = {argument(term, "dim") % len(shape) for term in terms}
        pieces = {argument(term, "index"): argument(term, "grad_output") for term in terms}
        is_whole = statically_known_true(shape[axis] == len(terms)) and pieces.keys() == set(range(len(terms)))
        if is_whole and not others and is_contiguous(total) and len({fake(term).dtype for term in terms}) == 1:
            add = InsertBefore(total)
            joined = add(aten.stack.default, [pieces[n] for n in range(len(terms))], axis)
            replace(total, add(aten.clone.default, joined, memory_format=torch.contiguous_format))
