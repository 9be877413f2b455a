"""Passes a forward graph's activations through autograd as one empty tensor, which holds them in an attribute.

AOTAutograd and autograd spend microseconds on each saved tensor, and a model saves hundreds. So they get graphs that
save and take the handle, and we compile the original ones. The activations live for as long as autograd keeps it.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import fx

from ...compat.aot_autograd import boxed
from ..metadata import copy_of
from .joint.editing import InsertBefore

Boxed = Callable[[list[Any]], Sequence[Any]]
_ORIGINAL = "tvm_original"  # in a module's meta: the graph without the handle, the handle's index, and the activations'


def pack(tensors: list[torch.Tensor]) -> torch.Tensor:
    handle: Any = torch.empty(0, device="cpu")
    handle.activations = tensors
    return handle


def unpack(handle: Any) -> list[torch.Tensor]:
    if not hasattr(handle, "activations"):
        raise RuntimeError(
            "torch-tvm-backend saved this graph's activations as one tensor, which a hook has replaced. "
            "Use torch.autograd.graph.saved_tensors_hooks around the forward pass instead."
        )
    return handle.activations


def _swap(values: Sequence[Any], place: int, members: Sequence[int], handle: Any) -> list[Any]:
    """The values without the members, and with the handle at `place`, which none of those precedes."""
    kept = [value for n, value in enumerate(values) if n not in members]
    return [*kept[:place], handle, *kept[place:]]


def saving_handle(forward: fx.GraphModule, place: int, members: Sequence[int]) -> fx.GraphModule:
    """The indices are those of its results."""
    module = copy_of(forward)
    output = module.graph.output_node()
    results: Any = output.args[0]
    handle = InsertBefore(output)(pack, [results[n] for n in members])
    output.args = (tuple(_swap(results, place, members, handle)),)
    module.meta[_ORIGINAL] = forward, place, members
    module.recompile()
    return module


def taking_handle(backward: fx.GraphModule, place: int, members: Sequence[int], meta: torch.Tensor) -> fx.GraphModule:
    """The indices are those of its arguments. Only compiled autograd runs the result."""
    module = copy_of(backward)
    graph, inputs = module.graph, module.graph.find_nodes(op="placeholder")
    with graph.inserting_before(inputs[place]):
        handle = graph.placeholder("handle")
    handle.meta["val"] = meta
    with graph.inserting_before(inputs[-1].next):
        tensors = graph.call_function(unpack, (handle,))
        pieces = [graph.call_function(operator.getitem, (tensors, n)) for n in range(len(members))]
    for n, piece in zip(members, pieces, strict=True):
        inputs[n].replace_all_uses_with(piece, propagate_meta=True)
        graph.erase_node(inputs[n])
    module.meta[_ORIGINAL] = backward, place, members
    module.recompile()
    return module


def compile_forward(module: fx.GraphModule, compiler: Callable[[fx.GraphModule], Boxed]) -> Boxed:
    if _ORIGINAL not in module.meta:
        return compiler(module)
    original, place, members = module.meta[_ORIGINAL]
    compiled, order = compiler(original), _swap(range(len(original.graph.output_node().args[0])), place, members, -1)

    def run(args: list[Any]) -> Sequence[Any]:
        results = list(compiled(args))
        results.append(pack([results[n] for n in members]))
        return [results[n] for n in order]

    return boxed(run)


def compile_backward(module: fx.GraphModule, compiler: Callable[[fx.GraphModule], Boxed]) -> Boxed:
    """Returns a function, since Dynamo wraps it."""
    original, place, members = module.meta.get(_ORIGINAL, (module, 0, ()))
    compiled = compiler(original)

    def run(args: list[Any]) -> Sequence[Any]:
        if members:
            tensors = unpack(args.pop(place))[::-1]
            for n in members:
                args.insert(n, tensors.pop())  # a second reference would prevent its donation
        return compiled(args)

    return boxed(run)
