"""One exported function: its tensors, and its plans in terms of them, the weights and the state."""

from __future__ import annotations

import math
import operator
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch

from ..axes import Varying
from ..errors import ExportError
from ..executor.trees import Tree
from ..ir.size import Size, evaluate, highest, largest, smallest, symbol
from ..ir.view import ITEM_SIZES, Role, Shape
from ..lowering.builder import dtype_name
from ..lowering.indexing import INDEX_CHECK
from ..plan.plan import FunctionCall, Instruction, KernelLaunch, Plan, Slot, Whole, Window
from .compiling import Compiled
from .grid import Grid
from .padding import lengths_in
from .reference import Call
from .regions import Region
from .storage import Storage

_ON_SIZES = {"div": operator.floordiv, "min": smallest, "max": largest}


@dataclass(frozen=True)
class Operand:
    name: str
    dtype: str
    shape: tuple[int | Varying | None, ...]  # None for an output's axis that varies
    is_read: bool
    is_written: bool
    padded: dict[str, int] | None = None  # an output's `axis`, and the number of the one that holds its `length`

    @property
    def itemsize(self) -> int:
        return getattr(torch, self.dtype).itemsize

    def entry(self) -> dict[str, Any]:
        def listed(size: Any, extents: range) -> dict[str, int]:
            return {"size": size, "min": extents[0], "max": extents[-1], "step": extents.step}

        shape = [listed(*axis) if isinstance(axis, Varying) else axis for axis in self.shape]
        return {"name": self.name, "dtype": self.dtype, "shape": shape} | (
            {"padded": self.padded} if self.padded else {}
        )


@dataclass(frozen=True)
class Variant:
    """What runs in one region of a function's sizes. The plan's slots are the operands, all weights and all state."""

    plan: Plan
    symbols: list[tuple[Varying, int]]  # as in `Region`
    output_shapes: list[Shape]
    # At most, in the region. The plan's own ranges may reach further.
    arena_bytes: int
    operand_elements: list[int]


@dataclass(frozen=True)
class Function:
    name: str
    method: str  # which it shares with the functions for other examples
    inputs: list[Operand]
    outputs: list[Operand]
    binding: dict[str, Any]  # the manifest's account of `forward`'s parameters
    result: Tree
    variants: list[Variant]
    table: Any  # an array with an axis for each size, of the variants' numbers

    @property
    def operands(self) -> list[Operand]:
        return [*self.inputs, *self.outputs]

    @property
    def varies(self) -> bool:
        return bool(self.table.ndim)

    def signature(self) -> dict[str, Any]:
        tensors = {"inputs": list(map(Operand.entry, self.inputs)), "outputs": list(map(Operand.entry, self.outputs))}
        written = [each.name for each in self.inputs if each.is_written]
        names = {"name": self.name, "method": self.method}
        return {**names, **tensors, "writes": written, **self.binding, "result": self.result}


def _as_window(tensor: Whole | Window, plan: Plan) -> Window:
    if isinstance(tensor, Window):
        return tensor
    layout = plan.slots[tensor.slot].layout
    assert layout is not None
    return Window(tensor.slot, layout.dtype, layout.shape, layout.strides, 0)


def _index_check(call: FunctionCall, plan: Plan) -> KernelLaunch:
    assert call.name == INDEX_CHECK
    indices, (low, size) = _as_window(call.args[0], plan), call.args[1:3]
    item = ITEM_SIZES[indices.dtype]
    axes = [n for length, stride in zip(indices.shape, indices.strides, strict=True) for n in (length, stride * item)]
    operands = ((indices.slot, indices.offset * item),)
    return KernelLaunch(name=INDEX_CHECK, writes=(), operands=operands, numbers=(item, low, size, *axes))


def _at_most(region: Region, plan: Plan, sizes: Sequence[int]) -> list[int]:
    point: list[int] = []

    def most(size: int) -> int:
        known = {each: point[each.number] for each in size.symbols} if isinstance(size, Size) else {}
        return highest(evaluate(size, known, _ON_SIZES))

    for (size, extents), divisor in region.symbols:
        places = region.bounds[size]
        point.append(symbol(len(point), extents[places[0]] // divisor, extents[places[-1]] // divisor))
    point += (max(map(most, ends)) for ends in plan.places)  # each may name those before it
    return [min(point[-1], plan.arena_bytes) if plan.places else plan.arena_bytes, *map(most, sizes)]


def make_variant(region: Region, grid: Grid, compiled: Compiled, storage: Storage) -> Variant:
    plan, traced = compiled.plan, region.traced
    given = [slot for slot, each in enumerate(traced.arguments) if each.is_input]
    if not (plan.instructions and (given or plan.outputs)):
        raise ExportError("cannot export the model, because it computes no tensors that tracing can follow")
    places = {slot: (number, 0) for number, slot in enumerate([*given, *(out.slot for out in plan.outputs)])}
    weights, state = len(places), len(places) + 1
    values = dict(enumerate([*(each.value for each in traced.arguments), *compiled.prepared])) | dict(plan.constants)

    def place(slot: int) -> tuple[int, int]:
        own = traced.arguments[slot].name if slot < len(traced.arguments) else "prepared"
        if plan.slots[slot].role in (Role.STATE, Role.INPUT):
            return state, storage.add_state(own, values[slot])
        return weights, storage.add_weight(own, values[slot])

    def moved(instruction: Instruction) -> KernelLaunch:
        launch = _index_check(instruction, plan) if isinstance(instruction, FunctionCall) else instruction
        assert isinstance(launch, KernelLaunch)
        places.update({slot: place(slot) for slot in launch.slots() if slot not in places})
        operands = tuple((s, at) if s is None else (places[s][0], places[s][1] + at) for s, at in launch.operands)
        writes = tuple(places[slot][0] for slot in launch.writes)
        assert weights not in writes
        return replace(launch, operands=operands, writes=writes)

    slots = (Slot(Role.INPUT, None),) * (state + 1)
    flat = Plan(plan.device, len(slots), slots, (), plan.arena_bytes, tuple(map(moved, plan.instructions)), ())
    shapes, top = [_as_window(out, plan).shape for out in plan.outputs], tuple(each[-1] for each in region.bounds)
    arena_bytes, *outputs = _at_most(region, plan, list(map(math.prod, shapes)))
    elements = [*(math.prod(grid.shape_at(name, top)) for name in grid.inputs), *outputs]
    return Variant(
        replace(flat, symbols=plan.symbols, places=plan.places), region.symbols, shapes, arena_bytes, elements
    )


def _operand(name: str, tensor: torch.Tensor, shape: Sequence[Any], *, is_read: bool, is_written: bool) -> Operand:
    return Operand(name, dtype_name(tensor.dtype), tuple(shape), is_read, is_written)


def make_function(
    grid: Grid,
    regions: Sequence[Region],
    variants: list[Variant],
    table: Any,
    binding: dict[str, Any],
    eager: Call,
) -> Function:
    written = {each.name for region in regions for each in region.traced.arguments if each.is_input and each.is_written}
    inputs, outputs = [], []
    for own, tensor in grid.inputs.items():
        shape: list[Any] = [grid.axes[own].get(axis, extent) for axis, extent in enumerate(tensor.shape)]
        inputs.append(_operand(own, tensor, shape, is_read=True, is_written=own in written))
    if all(len(each.output_shapes) != len(eager.outputs) for each in variants):
        raise ExportError("cannot export the model, because it computes no tensors that tracing can follow")
    for region, variant in zip(regions, variants, strict=True):
        if list(map(len, variant.output_shapes)) != [tensor.dim() for tensor in eager.outputs.values()]:
            cause = f"at {grid.describe(region.points[0])} it returns other numbers of tensors or of axes"
            raise ExportError(f"cannot export the model, because {cause} than for the example")
    for number, (own, tensor) in enumerate(eager.outputs.items()):
        axes = zip(tensor.shape, *(each.output_shapes[number] for each in variants), strict=True)
        shape = [extents[0] if len(set(extents)) == 1 else None for extents in axes]
        outputs.append(_operand(own, tensor, shape, is_read=False, is_written=True))
    lengths = lengths_in(grid.paddings)
    for number, (axis, length) in grid.paddings.items():
        padded = {"axis": axis, "length": len(outputs) - len(lengths) + lengths.index(length)}
        outputs[number] = replace(outputs[number], padded=padded)
    return Function(grid.name, grid.method, inputs, outputs, binding, eager.result, variants, table)
