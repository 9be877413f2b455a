"""What lowering reads off the nodes of an ATen graph."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import fx

from ..compat.torch_internals import storage_id
from ..ir.steps import Origin, map_nested

MARK_PREFIX = "tvm_"  # of our keys in a node's meta, all of which are part of a saved program's key
ANY_STRIDES = "tvm_any_strides"  # in an output node's meta: whoever reads it does not need eager's strides
GIVEN_STRIDES = "tvm_given_strides"  # in a placeholder's meta: those of the argument, where they are not eager's
VIEW_OF_INPUT = "tvm_view_of_input"  # in an output node's meta: the number of the mutated input that it is a view of
ALL_ZEROS = "tvm_all_zeros"  # in the meta of a weight's zero points: whether the weight is symmetric
TRAINING = "tvm_training"  # in the meta of the nodes of a forward or a backward graph
SIZES = "tvm_sizes"  # in a module's meta: for each of Dynamo's symbols, an int or a Size
SLABS = "tvm_slabs"  # in an output node's meta: the `Graph`'s `activations` and `input_slabs`
UNREAD = "tvm_unread"  # in a node's meta: its users need some tensor, and ignore its value
DONATED = "tvm_donated"  # in a placeholder's meta: nothing but this call holds the argument


def map_nodes(arguments: Any, change: Callable[[fx.Node], Any]) -> Any:
    """As `fx.map_arg`, but the containers are ordinary ones and not FX's immutable ones."""
    return map_nested(fx.map_arg(arguments, change), lambda leaf: leaf)


def is_strided(meta: Any) -> bool:
    return isinstance(meta, torch.Tensor) and meta.layout == torch.strided


def is_empty(meta: Any) -> bool:
    """Whatever the sizes that vary."""
    return is_strided(meta) and any(isinstance(size, int) and not size for size in meta.shape)


def storage_of(meta: Any) -> int | None:
    return storage_id(meta) if is_strided(meta) else None


def trains(node: fx.Node) -> bool:
    """An optimizer's step is known by its foreach ops."""
    return TRAINING in node.meta or str(node.meta.get("original_aten")).startswith("aten._foreach_")


def origin_of(node: fx.Node) -> Origin:
    modules = list((node.meta.get("nn_module_stack") or {}).values())
    path = modules[-1][0] if modules else ""
    for noise in ("L['self']", "L['fn']", "_modules", "['", "']"):
        path = path.replace(noise, ".")
    places = [
        line.strip() for line in (node.meta.get("stack_trace") or "").splitlines() if line.strip().startswith("File ")
    ]
    own = [place for place in places if "/torch/" not in place] or places or [""]
    return Origin(node.name, str(node.target), ".".join(filter(None, path.split("."))), own[-1])
