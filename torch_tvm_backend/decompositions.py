"""`torch_tvm_backend.register_decomposition`: a user's op in terms of PyTorch's, which AOTAutograd then traces."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch.fx.experimental.symbolic_shapes import statically_known_true, sym_eq
from torch.utils._pytree import tree_flatten, tree_leaves, tree_unflatten

from .compat.decompositions import disable_proxy_modes_tracing, functionalized, is_composite, operator_of

Function = TypeVar("Function", bound=Callable[..., Any])

REGISTERED: dict[torch._ops.OpOverload, Callable[..., Any]] = {}


def _overloads(op: Any) -> list[torch._ops.OpOverload]:
    op = operator_of(op)
    if isinstance(op, torch._ops.OpOverloadPacket):
        overloads = [getattr(op, name) for name in op.overloads()]
    elif isinstance(op, torch._ops.OpOverload):
        overloads = [op]
    else:
        raise TypeError(f"op must be from torch.ops or torch.library.custom_op, not a {type(op).__name__}")
    overloads = [each for each in overloads if not each._schema.is_mutable and not each.is_view]
    if not overloads:
        raise ValueError(f"{op} writes or views an argument, and only an op that returns new tensors is decomposed")
    if all(map(is_composite, overloads)):
        raise ValueError(f"PyTorch already replaces {op} with other ops; register decompositions for those")
    return overloads


def _described(results: list[Any]) -> str:
    return ", ".join(f"{x.dtype}{list(x.shape)} on {x.device}" if torch.is_tensor(x) else repr(x) for x in results)


def _like(result: Any, promised: Any) -> Any:
    """The graph was traced with a new tensor of these strides, and may view it or write it."""
    if not torch.is_tensor(result):
        return result
    if statically_known_true(sym_eq(result.stride(), promised.stride())):
        return result.clone()
    return torch.ops.aten.copy(result.new_empty_strided(promised.shape, promised.stride()), result)


def _decomposed(op: torch._ops.OpOverload, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    results = functionalized(function)(*args, **kwargs)
    if results is NotImplemented:
        return results
    with disable_proxy_modes_tracing():
        promised, structure = tree_flatten(op(*args, **kwargs))

    def kinds(values: list[Any]) -> list[Any]:
        return [(x.dtype, x.device, x.shape) if torch.is_tensor(x) else None for x in values]

    if kinds(results := tree_leaves(results)) != kinds(promised):
        raise ValueError(f"the decomposition of {op} returns {_described(results)}, and the op {_described(promised)}")
    return tree_unflatten(map(_like, results, promised), structure)


def register_decomposition(op: Any) -> Callable[[Function], Function]:
    """A decorator for a function that computes `op` with other ops, so that `op` fuses and exports.

    `op` is from `torch.ops` or `torch.library.custom_op`. The function takes its arguments, and returns its results,
    or NotImplemented to leave that call as it is. Graphs that are compiled already do not change.
    """
    overloads = _overloads(op)

    def register(function: Function) -> Function:
        REGISTERED.update({each: functools.partial(_decomposed, each, function) for each in overloads})
        return function

    return register
