"""Checks of arguments that eager makes and fake tensors leave out. Without them a kernel would leave its tensor."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import fx
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols, guard_or_false

from ..ir.view import put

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
    _check_source(source, put(x.shape, dim % x.dim()))


def _check_slice_scatter(x: torch.Tensor, source: torch.Tensor, *args: Any, **kwargs: Any) -> None:
    _check_source(source, aten.slice.Tensor(x, *args, **kwargs).shape)


def _check_rows(x: torch.Tensor, dim: int, index: torch.Tensor, source: torch.Tensor, **_: Any) -> None:
    if x.dim() and source.dim():
        _check_source(source, put(x.shape, dim % x.dim(), index.numel()))


def _check_index_put(x: torch.Tensor, indices: Sequence[Any], values: torch.Tensor, *_: Any, **__: Any) -> None:
    """A mask's count depends on its data, so PyTorch runs that op."""
    if any(each is not None and each.dtype in (torch.bool, torch.uint8) for each in indices):
        return
    shape = aten.index.Tensor(x, indices).shape
    pairs = itertools.zip_longest(reversed(values.shape), reversed(shape), fillvalue=1)
    if any(guard_or_false(given != 1) and guard_or_false(given != wanted) for given, wanted in pairs):
        raise OutOfBounds(f"values of shape {list(values.shape)} cannot be broadcast to {list(shape)}")


def _check_scales(_: torch.Tensor, weight: torch.Tensor, scales: torch.Tensor) -> None:
    if guard_or_false(scales.numel() != weight.shape[0]):
        raise OutOfBounds(f"{scales.numel()} scales do not fit a weight of {weight.shape[0]} rows")


_CHECKS: dict[Any, Callable[..., None]] = {
    aten.select.int: _check_index,  # torch 2.11 has no check of its own
    aten.select_copy.int: _check_index,
    aten.select_scatter.default: _check_select_scatter,
    aten.slice_scatter.default: _check_slice_scatter,
    aten.index_add.default: _check_rows,
    aten.index_copy.default: _check_rows,
    aten.index_put.default: _check_index_put,
    aten._weight_int8pack_mm.default: _check_scales,
}


def guard_on_bounds(module: fx.GraphModule) -> None:
    """For an ATen graph, while it is being traced. Where sizes vary, each check becomes one of the trace's guards."""
    for target, check in _CHECKS.items():
        for node in module.graph.find_nodes(op="call_function", target=target):
            args, kwargs = fx.map_arg((node.args, node.kwargs), lambda source: source.meta["val"])
            if not free_unbacked_symbols(args):  # PyTorch runs an op that is sized by data
                check(*args, **kwargs)
