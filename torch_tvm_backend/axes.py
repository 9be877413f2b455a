"""The axes that a user declares to vary, for a warm-up or an export."""

from __future__ import annotations

from collections.abc import Hashable, Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch.utils._pytree import tree_leaves

from .input_errors import InputError


class Varying(NamedTuple):
    name: Any  # axes of one name move through their ranges together
    sizes: range


Axes = Mapping[int, Varying]  # of one tensor


def resized(tensor: torch.Tensor, extents: Mapping[int, int]) -> torch.Tensor:
    """A copy with these axes cut or repeated. Its own values keep token ids and masks valid."""
    order = tensor.dim_order()
    for axis, extent in extents.items():
        tensor = tensor.index_select(axis, torch.arange(extent, device=tensor.device) % tensor.shape[axis])
    return torch.empty_permuted(tensor.shape, order, dtype=tensor.dtype, device=tensor.device).copy_(tensor.detach())


def _varying(dim: Any, place: Hashable) -> Varying | None:
    if dim is None or isinstance(dim, int) or getattr(getattr(dim, "type", None), "name", "") == "STATIC":
        return None
    root, scaled = getattr(dim, "root", dim), getattr(dim, "fn", int)  # a Dim may be derived, as in `16 * blocks`
    if not isinstance(getattr(root, "max", None), int):
        raise InputError(f"dynamic_shapes needs a Dim with a maximum, as in Dim('batch', max=64), and got {dim!r}")
    low = max(root.min or 0, 1)
    sizes = range(int(scaled(low)), int(scaled(root.max)) + 1, int(scaled(low + 1) - scaled(low)))
    return Varying(getattr(root, "__name__", place), sizes)


def axes_in(value: Any, spec: Any, place: tuple[Hashable, ...] = ()) -> Iterator[Axes]:
    """For each tensor in the value. `spec` mirrors it, with `Dim`s for the tensors' axes."""
    tensors = list(filter(torch.is_tensor, tree_leaves(value)))
    if spec is None or not tensors:
        yield from ({} for _ in tensors)
    elif isinstance(value, torch.Tensor) and isinstance(spec, Mapping | list | tuple):
        dims = dict(spec.items() if isinstance(spec, Mapping) else enumerate(spec))
        if not all(isinstance(d, int) and -value.dim() <= d < value.dim() for d in dims):
            raise InputError(f"dynamic_shapes names the axes {list(dims)} of a tensor of shape {list(value.shape)}")
        yield {d % value.dim(): axis for d, dim in dims.items() if (axis := _varying(dim, (*place, d)))}
    elif isinstance(value, Mapping) and isinstance(spec, Mapping) and spec.keys() <= value.keys():
        for key, each in value.items():
            yield from axes_in(each, spec.get(key), (*place, key))
    elif isinstance(value, list | tuple) and isinstance(spec, list | tuple) and len(value) == len(spec):
        for number, pair in enumerate(zip(value, spec, strict=True)):
            yield from axes_in(*pair, (*place, number))
    else:
        given = f"{list(value)}" if isinstance(value, Mapping) else f"a {type(value).__name__}"
        raise InputError(f"dynamic_shapes must mirror the inputs, as in torch.export, but has {spec!r} for {given}")
