"""An op that no rule takes, as a graph of other ops."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Collection, Iterator
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import fx
from torch.fx.experimental.symbolic_shapes import free_symbols, has_free_unbacked_symbols
from torch.utils._pytree import tree_leaves

from ..compat.decompositions import aten_graph, pytorch_decomposition
from ..compat.shape_env import conditions, env_of
from ..decompositions import REGISTERED
from ..ir.view import ITEM_SIZES
from .builder import dtype_name
from .nodes import map_nodes
from .registry import DECOMPOSITIONS, NO_RULE, RULES, require, rule_name
from .sizes import known_truth

# What each trace assumed before any decomposition added its guards. The plans of several ranges share one trace.
_given_conditions: WeakKeyDictionary[Any, set[Any]] = WeakKeyDictionary()


def _traced(node: fx.Node, function: Callable[..., Any], used: Collection[int], symbolic: bool) -> fx.GraphModule:
    sources = node.all_input_nodes

    def call(*values: Any) -> list[Any]:
        args, kwargs = map_nodes((node.args, node.kwargs), dict(zip(sources, values, strict=True)).__getitem__)
        results = function(*args, **kwargs)
        flat = tree_leaves(results)
        require(results is not NotImplemented and all(flat[n] is not None for n in used), "not for this call")
        return [result if n in used else None for n, result in enumerate(flat)]

    return aten_graph(call, [source.meta["val"] for source in sources], REGISTERED, symbolic=symbolic)


def decompositions_of(node: fx.Node, used: Collection[int], *, ours: bool) -> Iterator[fx.GraphModule]:
    """Ours, then PyTorch's. Each takes the node's inputs, and returns its flat results, of which only `used` count."""
    varies = any(free_symbols(each.meta["val"]) for each in node.all_input_nodes)
    env = env_of(node.graph.owning_module) if varies else None  # type: ignore[arg-type]
    given = _given_conditions.setdefault(env, set(conditions(env))) if env else set()
    for function in filter(
        None, (DECOMPOSITIONS.get(rule_name(node.target)) if ours else None, pytorch_decomposition(node.target))
    ):
        module = None
        with contextlib.suppress(Exception):  # a decomposition refuses a call with an error of any class
            module = _traced(node, function, used, symbolic=varies)
        guards = set(conditions(env)) - given if env else ()
        require(all(map(known_truth, guards)), "its decomposition holds only for some of the sizes")
        if module:
            yield module


def obstacle(node: fx.Node, reason: str) -> str:
    """Why no kernel can run the op. `reason` is that of its rule or its decomposition."""
    op, results = node.target, tree_leaves(node.meta.get("val"))
    values = [*results, *(each.meta.get("val") for each in node.all_input_nodes)]
    namespace = getattr(op, "namespace", "aten")
    if namespace == "higher_order":
        return reason if rule_name(op) in RULES else "control flow is not exported"
    is_item = op is torch.ops.prims.convert_element_type.default and not results[0].dim()  # as AOTAutograd spells one
    if is_item or op is torch.ops.aten._local_scalar_dense.default:
        return "it reads a tensor's value into Python, as item() does"
    if any(torch.is_tensor(x) and has_free_unbacked_symbols(x) for x in results):
        return "the size of its result depends on the data"
    if dtypes := {dtype_name(x.dtype) for x in values if torch.is_tensor(x)} - ITEM_SIZES.keys():
        return f"no kernel computes in {min(dtypes)}"
    if reason != NO_RULE:
        return reason
    if torch.Tag.nondeterministic_seeded in getattr(op, "tags", ()):
        return "it draws random numbers"
    return "it has no kernel, and torch_tvm_backend.register_decomposition can express it in other ops"
