"""All the sizes at which one exported function may be called, from `dynamic_shapes` or from an exported program."""

from __future__ import annotations

import contextlib
import inspect
import math
from collections.abc import Iterable, Mapping, Sequence
from types import MappingProxyType
from typing import Any

import sympy
import torch
from torch import nn
from torch.export import ShapesCollection
from torch.utils._pytree import tree_leaves, tree_map_only

from ..axes import Axes, Varying, axes_in, resized
from ..compat.shape_env import expression
from ..errors import ExportError
from ..input_errors import InputError
from ..ir.size import Symbol
from .padding import Paddings
from .tracing import Example, flat_inputs

Point = tuple[int, ...]  # for each size, a place in its range
_MAX_POINTS = 2**26  # each is assigned to a plan while exporting


def _tensors(value: Any) -> list[torch.Tensor]:
    return list(filter(torch.is_tensor, tree_leaves(value)))


class Grid:
    """`axes` has an entry for each input, whose `Varying`s are named by the numbers of their sizes.

    A function of fixed shapes has no sizes, and one point.
    """

    method, name = "main", "main"  # what the user calls it, and the file's function for this one of its examples
    paddings: Paddings = MappingProxyType({})  # known once it is traced

    def __init__(self, model: nn.Module, example: Example, declared: Iterable[tuple[torch.Tensor, Axes]] = ()) -> None:
        self.model, self.example, self.inputs = model, example, flat_inputs(model, example)[1]
        self.axes: dict[str, dict[int, Varying]] = {name: {} for name in self.inputs}
        by_tensor = {id(tensor): axes for tensor, axes in declared if axes}
        firsts: dict[Any, tuple[int, range, int, str]] = {}  # for each size: its number, and its first axis
        for name, tensor in self.inputs.items():
            for axis, (size, extents) in sorted(by_tensor.get(id(tensor), {}).items()):
                own, extent = f"axis {axis} of {name}", tensor.shape[axis]
                if extent not in extents:
                    allowed = f"{extents.start}..{extents.stop - 1}/{extents.step}".removesuffix("/1")
                    raise InputError(f"{own} is {extent} in the example, which is outside its range, {allowed}")
                if len(extents) == 1:
                    continue
                number, others, place, first = firsts.setdefault(
                    size, (len(firsts), extents, extents.index(extent), own)
                )
                if len(others) != len(extents):
                    raise InputError(f"dynamic_shapes has two Dims named {size!r}, with different ranges")
                if place != extents.index(extent):
                    raise InputError(f"{first} and {own} vary together, and do not agree in the example")
                self.axes[name][axis] = Varying(number, extents)
        self.ranges = [extents for _, extents, _, _ in firsts.values()]  # of each size's first axis
        self.shape = tuple(map(len, self.ranges))
        if math.prod(self.shape) > _MAX_POINTS:
            fix = "narrow them, or give them steps as in 16 * Dim('blocks', max=128)"
            raise InputError(f"the ranges hold over {_MAX_POINTS:,} combinations of sizes; {fix}")

    def ragged(self, size: int, places: range) -> int:
        """A typical one of these places, at which the size fills no tile."""
        extents = self.ranges[size]
        low, high = (extents[place] // extents.step for place in (places[0], places[-1]))
        return places[Symbol(0, low, high).example - low]

    def extents(self, name: str, point: Sequence[Any]) -> dict[int, Any]:
        """Of an input's varying axes. The point may be of arrays."""
        return {axis: each.start + each.step * point[size] for axis, (size, each) in self.axes[name].items()}

    def shape_at(self, name: str, point: Point) -> tuple[int, ...]:
        return tuple((dict(enumerate(self.inputs[name].shape)) | self.extents(name, point)).values())

    def example_at(self, point: Point, example: Example | None = None) -> Example:
        example = example or self.example
        extents = {id(x): self.extents(name, point) for name, x in flat_inputs(self.model, example)[1].items()}
        return tree_map_only(
            torch.Tensor, lambda x: resized(x, extents[id(x)]) if extents[id(x)] else x, example
        ).copy()

    def describe(self, point: Point) -> str:
        return ", ".join(f"{name}{list(self.shape_at(name, point))}" for name, axes in self.axes.items() if axes)


def axes_of_program(module: Any) -> list[Axes]:
    """For each input tensor of what `ExportedProgram.module()` gives."""
    nodes = module.graph.find_nodes(op="placeholder")
    shapes = {node.target: node.meta["val"].shape for node in nodes if torch.is_tensor(node.meta.get("val"))}
    constraints = module.range_constraints
    lines, roots = {}, dict[sympy.Symbol, range]()
    for name, shape in shapes.items():
        for axis, size in enumerate(map(expression, shape)):
            if size.is_Integer:
                continue
            root, *others = size.free_symbols
            offset, step = size.subs(root, 0), size.coeff(root)
            if others or size != offset + step * root or step < 1:
                cause = f"axis {axis} of {name} is {size}, and not a multiple of one size plus a constant"
                raise ExportError(f"cannot export the model, because {cause}")
            known = size if size in constraints else root
            low, high = constraints[known].lower, constraints[known].upper
            if not high.is_Integer:
                fix = "as in dynamic_shapes=[{0: Dim('batch', max=64)}] or --shape 1..64x3x224x224"
                fix += "; for a program's fixed shapes, give a list of inputs, or a --shape without ranges"
                raise ExportError(f"axis {axis} of {name} is dynamic and has no maximum; give it one, {fix}")
            low, high = (int(end if known == root else (end - offset) // step) for end in (low, high))
            before = roots.get(root, range(1, high + 1))
            roots[root] = range(max(low, before.start), min(high + 1, before.stop))
            lines[name, axis] = root, int(offset), int(step)
    found: dict[str, dict[int, Varying]] = {name: {} for name in shapes}
    for (name, axis), (root, offset, step) in lines.items():
        found[name][axis] = Varying(
            root, range(offset + step * roots[root][0], offset + step * roots[root][-1] + 1, step)
        )
    return list(found.values())


def grid_with(model: nn.Module, example: Example, axes: Sequence[Axes]) -> Grid:
    """`axes` has an entry for each of the example's tensors, in order."""
    if not any(axes):
        return Grid(model, example)
    if len(axes) != len(tensors := _tensors(example)):
        raise InputError(f"the model takes {len(axes)} tensors, and the example has {len(tensors)}")
    return Grid(model, example, zip(tensors, axes, strict=True))


def spelled_out(dynamic_shapes: Any, given: Any) -> Any:
    """A `ShapesCollection` knows tensors by identity, so it is read before the inputs that were `given` are copied."""
    if not isinstance(dynamic_shapes, ShapesCollection):
        return dynamic_shapes
    given = dict(given) if isinstance(given, Mapping) else (given,) if torch.is_tensor(given) else given
    return tree_map_only(torch.Tensor, dynamic_shapes.__getitem__, given)


def grid_of(model: nn.Module, example: Example, dynamic_shapes: Any) -> Grid:
    """Which axes of `Dim.AUTO` or `Dim.DYNAMIC` vary together, and how far, only `torch.export` can tell."""
    if not dynamic_shapes:
        return Grid(model, example)
    if any(
        getattr(getattr(dim, "type", None), "name", "") in ("AUTO", "DYNAMIC") for dim in tree_leaves(dynamic_shapes)
    ):
        try:
            program = torch.export.export(model, *example.copy(), dynamic_shapes=dynamic_shapes, strict=False)
        except Exception as error:
            raise ExportError(f"torch.export cannot trace the model: {error}") from error
        return grid_with(model, example, axes_of_program(program.module()))
    bound = inspect.signature(model.forward).bind_partial(*example.args, **example.kwargs).arguments
    # What `*args` and `**kwargs` take may be given as a whole, or one by one.
    if isinstance(dynamic_shapes, Mapping):
        value: Any = bound | example.kwargs
    else:
        value = (*example.args, *example.kwargs.values())
        with contextlib.suppress(InputError):
            if list(axes_in(whole := tuple(bound.values()), dynamic_shapes)):
                value = whole
    return Grid(model, example, zip(_tensors(value), axes_in(value, dynamic_shapes), strict=True))
