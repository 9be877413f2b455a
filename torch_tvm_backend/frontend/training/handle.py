"""Passes a forward graph's activations through autograd as one empty tensor, which holds them in an attribute.

AOTAutograd and autograd spend microseconds on each saved tensor, and a model saves hundreds. So they get graphs that
save and take the handle, and we compile the original ones. The activations live for as long as autograd keeps it.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import Any

import torch
from torch import fx

from ...compat.aot_autograd import boxed
from ...passes.memory.slabs import Slabs
from ...runtime.formulas import formula
from ..metadata import copy_of
from .joint.editing import InsertBefore

Boxed = Callable[[list[Any]], Sequence[Any]]
Packing = tuple[Slabs, tuple[int, ...]]  # with the sizes of the forward call
_ORIGINAL = "tvm_original"  # in a module's meta: the graph without the handle, and the indices that relate the two


def pack(tensors: Iterable[Any], indices: Iterable[int], packing: Packing | None = None) -> torch.Tensor:
    """The indices are those of the backward graph's arguments."""
    handle: Any = torch.empty(0, device="cpu")
    handle.activations, handle.packing = dict(zip(indices, tensors, strict=True)), packing
    return handle


@torch.compiler.disable
def members_of(values: Any, packing: Packing | None) -> dict[int, torch.Tensor]:
    """The tensors in the slabs among the values, by index."""
    if packing is None:
        return {}
    slabs, sizes = packing
    return {n: values[slab].as_strided(*formula(tuple(place))(sizes)) for n, (slab, *place) in slabs.members.items()}


def unpack(handle: Any) -> dict[int, torch.Tensor]:
    return handle.activations | members_of(handle.activations, handle.packing) if handle.packing else handle.activations


def _swap(values: Sequence[Any], place: int, members: Collection[int], handle: Any) -> list[Any]:
    """The values without the members, and with the handle at `place`, which none of those precedes."""
    kept = [value for n, value in enumerate(values) if n not in members]
    return [*kept[:place], handle, *kept[place:]]


def saving_handle(forward: fx.GraphModule, place: int, members: dict[int, int]) -> fx.GraphModule:
    """`members` has the activations' indices among its results, and among the backward graph's arguments."""
    module = copy_of(forward)
    output = module.graph.output_node()
    results: Any = output.args[0]
    handle = InsertBefore(output)(pack, [results[n] for n in members], list(members.values()))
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
        pieces = [graph.call_function(operator.getitem, (tensors, n)) for n in members]
    for n, piece in zip(members, pieces, strict=True):
        inputs[n].replace_all_uses_with(piece, propagate_meta=True)
        graph.erase_node(inputs[n])
    module.meta[_ORIGINAL] = backward, place
    module.recompile()
    return module


def without_handle(module: fx.GraphModule) -> fx.GraphModule:
    return module.meta.get(_ORIGINAL, (module,))[0]


def packing_forward(module: fx.GraphModule, compiled: Boxed) -> Boxed:
    """A function that stands for `module`, from one that stands for it without the handle."""
    if _ORIGINAL not in module.meta:
        return compiled
    original, place, members = module.meta[_ORIGINAL]
    count = len(original.graph.output_node().args[0])
    order = _swap(range(count), place, members, -1)

    def run(args: list[Any]) -> Sequence[Any]:
        results = list(compiled(args))
        results.append(pack(map(results.__getitem__, members), members.values(), *results[count:]))
        return [results[n] for n in order]

    return boxed(run)


def _open(args: list[Any], place: int) -> Packing | None:
    """Replaces the handle by its activations. Unless autograd retains it, the list then holds the only references."""
    handle = args.pop(place)
    if not hasattr(handle, "activations"):
        raise RuntimeError(
            "torch-tvm-backend saved this graph's activations as one tensor, which a hook has replaced. "
            "Use torch.autograd.graph.saved_tensors_hooks around the forward pass instead."
        )
    for n, tensor in handle.activations.items():
        args.insert(n, tensor)
    return handle.packing


def unpacking_backward(module: fx.GraphModule, run: Callable[[list[Any], Packing | None], Sequence[Any]]) -> Boxed:
    _, place = module.meta.get(_ORIGINAL, (module, None))
    return boxed(lambda args: run(args, None if place is None else _open(args, place)))
