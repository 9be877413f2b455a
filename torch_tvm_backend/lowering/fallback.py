"""Calls back to PyTorch, and what may be assumed of them."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import fx
from torch.utils._pytree import tree_map_only

_NORMS = ("aten._native_batch_norm", "aten.native_batch_norm", "aten.native_layer_norm", "aten.native_group_norm")
_KNOWN = ("aten", "prims", "torchvision", "torch_tvm", "torch_tvm")  # the namespaces whose ops have no hidden effects


def is_attention(node: fx.Node) -> bool:
    return str(node.target).startswith("aten._scaled_dot_product") and "backward" not in str(node.target)


def _is_random(node: fx.Node, op: torch._ops.OpOverload) -> bool:
    if torch.Tag.nondeterministic_seeded not in op.tags or "backward" in str(op):  # it is given its seed
        return False
    given = dict(zip((argument.name for argument in op._schema.arguments), node.args, strict=False)) | node.kwargs
    return not is_attention(node) or bool(given.get("dropout_p", 0) != 0)


def is_pure(node: fx.Node) -> bool:
    """Whether the call may be dropped, moved or done once only. A custom op may do anything."""
    op = node.target
    if not isinstance(op, torch._ops.OpOverload):
        return getattr(op, "__module__", None) in ("_operator", "math", "torch")
    return op.namespace in _KNOWN and bool(op._schema.returns) and not _is_random(node, op)


def updates_in(graph: fx.Graph) -> list[fx.Node]:
    """The copies by which AOTAutograd gives inputs their new values. They are the only writes in its graphs."""
    copies = graph.find_nodes(op="call_function", target=torch.ops.aten.copy_.default)
    return [node for node in copies if node.args[0].op == "placeholder"]


def correct_statistics_types(node: fx.Node) -> None:
    """With float32 parameters and a 16-bit input, the CPU's norms save float32 statistics; their fakes say 16-bit."""
    results = node.meta.get("val")
    if not str(node.target).startswith(_NORMS) or "backward" in str(node.target) or not isinstance(results, tuple):
        return
    if any(getattr(source.meta.get("val"), "dtype", None) == torch.float32 for source in node.all_input_nodes):
        _retype(node, (results[0], *(each.float() for each in results[1:3]), *results[3:]))


def _retype(node: fx.Node, meta: Any) -> None:
    node.meta["val"] = meta
    for user in node.users:
        if user.target is operator.getitem:
            _retype(user, meta[user.args[1]])
        elif str(user.target) in ("aten.detach.default", "aten.alias.default") and user.meta["val"].dtype != meta.dtype:
            _retype(user, meta)


def function_of(node: fx.Node) -> Callable[..., Any]:
    """The op. With mixed dtypes a norm's gradients are not of the types that its fake announces, so they are cast."""
    op: Any = node.target
    if not (str(op).startswith(_NORMS) and "backward" in str(op)):
        return op
    return partial(_casting_results, op, [getattr(meta, "dtype", None) for meta in node.meta["val"]])


def _casting_results(op: Callable[..., Any], dtypes: Sequence[torch.dtype | None], *args: Any, **kwargs: Any) -> Any:
    pairs = zip(op(*args, **kwargs), dtypes, strict=True)
    return [result if result is None else result.to(dtype=dtype) for result, dtype in pairs]


def needs_own_storage(node: fx.Node) -> bool:
    """Whether the call may address its arguments' whole storage, or keep them after it returns."""
    op = node.target
    if isinstance(op, torch._ops.OpOverload) and op.namespace in _KNOWN:
        return any(part in str(op) for part in ("as_strided", "_scatter.", "aten.copy.", "resize", "storage_offset"))
    return not is_pure(node)


def cloning_results(op: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """For an op that returns a view: our memory is reused, so nothing else may keep pointing into it."""
    return tree_map_only(torch.Tensor, torch.clone, op(*args, **kwargs))
