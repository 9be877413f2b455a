"""Checks of arguments that eager makes and fake tensors leave out. Without them a kernel would leave its tensor."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import fx
from torch.fx.experimental.symbolic_shapes import guard_or_false

aten = torch.ops.aten


class OutOfBounds(Exception):
    """Eager would raise an error for the traced call."""


def _check_index(x: torch.Tensor, dim: int, index: Any) -> None:
    if guard_or_false(index >= x.shape[dim]) or guard_or_false(index < -x.shape[dim]):
        raise OutOfBounds(f"the index {index} is out of range for axis {dim} of a tensor of shape {list(x.shape)}")


def _check_source(source: torch.Tensor, shape: Sequence[Any]) -> None:
    if source.dim() != len(shape) or any(guard_or_false(a != b) for a, b in zip(source.shape, shape, strict=True)):
        raise OutOfBounds(f"a tensor of shape {list(source.shape)} cannot replace a part of shape {list(shape)}")


def _check_select_scatter(x: torch.Tensor, source: torch.Tensor, dim: int, index: Any) -> None:
    _check_index(x, dim, index)
    _check_source(source, [size for axis, size in enumerate(x.shape) if axis != dim % x.dim()])


def _check_slice_scatter(x: torch.Tensor, source: torch.Tensor, *args: Any, **kwargs: Any) -> None:
    _check_source(source, aten.slice.Tensor(x, *args, **kwargs).shape)


_CHECKS: dict[Any, Callable[..., None]] = {
    aten.select.int: _check_index,  # torch 2.11 has no check of its own
    aten.select_copy.int: _check_index,
    aten.select_scatter.default: _check_select_scatter,
    aten.slice_scatter.default: _check_slice_scatter,
}


def guard_on_bounds(module: fx.GraphModule) -> None:
    """For an ATen graph, while it is being traced. Where sizes vary, each check becomes one of the trace's guards."""
    for target, check in _CHECKS.items():
        for node in module.graph.find_nodes(op="call_function", target=target):
            args, kwargs = fx.map_arg((node.args, node.kwargs), lambda source: source.meta["val"])
            check(*args, **kwargs)
