"""A model's inputs at any sizes within ranges, with their varying axes marked for Dynamo."""

from __future__ import annotations

import itertools
import math
import random
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch.utils._pytree import tree_map_only

from ...compat.dynamo import maybe_mark_dynamic
from ...input_errors import InputError
from .blueprint import Inputs, KeywordCall, signature_of, tensors_in

Choice = tuple[int, ...]  # for each name, a place in its ranges


class Varying(NamedTuple):
    name: Hashable  # axes of one name move through their ranges together
    sizes: range


Axes = Mapping[int, Varying]  # of one tensor


def marked(inputs: Inputs, axes: Sequence[Sequence[int]]) -> Inputs:
    """Copies. `axes` has those that vary, for each tensor."""
    remaining = iter(axes)

    def copy(tensor: torch.Tensor) -> torch.Tensor:
        if not (varying := list(next(remaining))):
            return tensor
        maybe_mark_dynamic(tensor := tensor.detach().clone(), varying)
        return tensor

    return tree_map_only(torch.Tensor, copy, inputs)


def _tiled(tensor: torch.Tensor, axes: Axes) -> torch.Tensor:
    """At the top of its ranges. Repeating its own values keeps token ids and masks valid."""
    order = tensor.dim_order()
    for axis, (_, sizes) in axes.items():
        tensor = tensor.index_select(axis, torch.arange(sizes[-1], device=tensor.device) % tensor.shape[axis])
    return torch.empty_permuted(tensor.shape, order, dtype=tensor.dtype, device=tensor.device).copy_(tensor.detach())


class Traffic:
    def __init__(self, inputs: Inputs, axes: Sequence[Axes]) -> None:
        """`axes` has an entry for each tensor in `inputs`."""
        self._inputs, self._axes = inputs, axes
        self._largest = [_tiled(x, each) if each else x for x, each in zip(tensors_in(inputs), axes, strict=True)]
        self._ranges = {name: sizes for each in axes for name, sizes in each.values()}

    def __getitem__(self, choice: Choice) -> Inputs:
        places, remaining = dict(zip(self._ranges, choice, strict=True)), zip(self._largest, self._axes, strict=True)

        def cut(_: torch.Tensor) -> torch.Tensor:
            tensor, axes = next(remaining)
            for axis, (name, sizes) in axes.items():
                tensor = tensor.narrow(axis, 0, sizes[places[name]])
            return tensor

        return marked(tree_map_only(torch.Tensor, cut, self._inputs), [list(each) for each in self._axes])

    @property
    def typical(self) -> Choice:
        return tuple(max(len(sizes) // 4, len(sizes) > 1) for sizes in self._ranges.values())

    @property
    def corners(self) -> list[Choice]:
        return list(itertools.product(*({0, len(sizes) - 1} for sizes in self._ranges.values())))

    def drawn(self, count: int) -> list[Choice]:
        """Different sizes, the same in every run, or all if there are no more. Small ones are the common ones."""
        rng, spans = random.Random(0), list(self._ranges.values())
        if math.prod(map(len, spans)) <= count:
            everything = list(itertools.product(*(range(len(sizes)) for sizes in spans)))
            return rng.sample(everything, len(everything))

        def place(sizes: range) -> int:
            size = math.exp(rng.uniform(math.log(sizes[0]), math.log(sizes[-1] + sizes.step)))
            return min(int(size - sizes[0]) // sizes.step, len(sizes) - 1)

        found: dict[Choice, None] = {}
        while len(found) < count:
            found[tuple(map(place, spans))] = None
        return list(found)


def axes_of_ranges(inputs: Inputs, shapes: Sequence[Sequence[range]]) -> list[Axes]:
    """For `--shape`, from inputs at the top. A range that two inputs spell alike has one size in both."""
    tensors = tensors_in(inputs)
    if len(shapes) != len(tensors):  # a tokenizer's mask takes the shape of the ids
        by_top = {tuple(sizes[-1] for sizes in shape): shape for shape in shapes}
        shapes = [by_top.get(tuple(tensor.shape), ()) for tensor in tensors]
    return [
        {d: Varying((sizes, shape[:d].count(sizes)), sizes) for d, sizes in enumerate(shape) if len(sizes) > 1}
        for shape in shapes
    ]


def _varying(dim: Any, place: Hashable) -> Varying | None:
    if dim is None or isinstance(dim, int) or getattr(getattr(dim, "type", None), "name", "") == "STATIC":
        return None
    root, scaled = getattr(dim, "root", dim), getattr(dim, "fn", int)  # a Dim may be derived, as in `16 * blocks`
    if not isinstance(getattr(root, "max", None), int):
        raise InputError(f"dynamic_shapes needs a Dim with a maximum, as in Dim('batch', max=64), and got {dim!r}")
    low = max(root.min or 0, 1)
    sizes = range(int(scaled(low)), int(scaled(root.max)) + 1, int(scaled(low + 1) - scaled(low)))
    return Varying(getattr(root, "__name__", place), sizes)


def _axes_in(value: Any, spec: Any, place: tuple[Hashable, ...]) -> Iterator[Axes]:
    if spec is None or not tensors_in(value):
        yield from ({} for _ in tensors_in(value))
    elif isinstance(value, torch.Tensor) and isinstance(spec, Mapping | list | tuple):
        dims = dict(spec.items() if isinstance(spec, Mapping) else enumerate(spec))
        if not all(isinstance(d, int) and -value.dim() <= d < value.dim() for d in dims):
            raise InputError(f"dynamic_shapes names the axes {list(dims)} of a tensor of shape {list(value.shape)}")
        yield {d % value.dim(): axis for d, dim in dims.items() if (axis := _varying(dim, (*place, d)))}
    elif isinstance(value, Mapping) and isinstance(spec, Mapping) and spec.keys() <= value.keys():
        for key, each in value.items():
            yield from _axes_in(each, spec.get(key), (*place, key))
    elif isinstance(value, list | tuple) and isinstance(spec, list | tuple) and len(value) == len(spec):
        for number, pair in enumerate(zip(value, spec, strict=True)):
            yield from _axes_in(*pair, (*place, number))
    else:
        given = f"{list(value)}" if isinstance(value, Mapping) else f"a {type(value).__name__}"
        raise InputError(f"dynamic_shapes must mirror the inputs, as in torch.export, but has {spec!r} for {given}")


def axes_of_dynamic_shapes(model: Callable[..., Any], inputs: Inputs, dynamic_shapes: Any) -> list[Axes]:
    """As `torch.export` takes them: for each argument, by name or in order, its axes' `Dim`s."""
    if not isinstance(dynamic_shapes, Mapping):
        return list(_axes_in(inputs, dynamic_shapes, ()))
    function, keywords = (model.module, model.names) if isinstance(model, KeywordCall) else (model, ())
    split = len(inputs) - len(keywords)
    positional = signature_of(function).bind_partial(*inputs[:split]).arguments
    return list(_axes_in({**positional, **dict(zip(keywords, inputs[split:], strict=True))}, dynamic_shapes, ()))
