"""A model's inputs at any sizes within ranges, with their varying axes marked for Dynamo."""

from __future__ import annotations

import itertools
import math
import random
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch.utils._pytree import tree_map_only

from ...axes import Axes, Varying, axes_in, resized
from ...compat.dynamo import maybe_mark_dynamic
from .blueprint import Inputs, KeywordCall, signature_of, tensors_in

Choice = tuple[int, ...]  # for each name, a place in its ranges


def marked(inputs: Inputs, axes: Sequence[Sequence[int]]) -> Inputs:
    """Copies. `axes` has those that vary, for each tensor."""
    remaining = iter(axes)

    def copy(tensor: torch.Tensor) -> torch.Tensor:
        if not (varying := list(next(remaining))):
            return tensor
        maybe_mark_dynamic(tensor := tensor.detach().clone(), varying)
        return tensor

    return tree_map_only(torch.Tensor, copy, inputs)


class Traffic:
    def __init__(self, inputs: Inputs, axes: Sequence[Axes]) -> None:
        """`axes` has an entry for each tensor in `inputs`."""
        self._inputs, self.axes = inputs, axes
        tops = ({axis: sizes[-1] for axis, (_, sizes) in each.items()} for each in axes)
        self._largest = [resized(x, top) if top else x for x, top in zip(tensors_in(inputs), tops, strict=True)]
        self._ranges = {name: sizes for each in axes for name, sizes in each.values()}

    def __getitem__(self, choice: Choice) -> Inputs:
        places, remaining = dict(zip(self._ranges, choice, strict=True)), zip(self._largest, self.axes, strict=True)

        def cut(_: torch.Tensor) -> torch.Tensor:
            tensor, axes = next(remaining)
            for axis, (name, sizes) in axes.items():
                tensor = tensor.narrow(axis, 0, sizes[places[name]])
            return tensor

        return marked(tree_map_only(torch.Tensor, cut, self._inputs), [list(each) for each in self.axes])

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


def axes_of_dynamic_shapes(model: Callable[..., Any], inputs: Inputs, dynamic_shapes: Any) -> list[Axes]:
    """As `torch.export` takes them: for each argument, by name or in order, its axes' `Dim`s."""
    if not isinstance(dynamic_shapes, Mapping):
        return list(axes_in(inputs, dynamic_shapes))
    function, keywords = (model.module, model.names) if isinstance(model, KeywordCall) else (model, ())
    split = len(inputs) - len(keywords)
    positional = signature_of(function).bind_partial(*inputs[:split]).arguments
    return list(axes_in({**positional, **dict(zip(keywords, inputs[split:], strict=True))}, dynamic_shapes))
