"""One exported function: its tensors, and its plan in terms of them, the weights and the state."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from typing import Any

import torch

from ..errors import ExportError
from ..executor.trees import Tree
from ..ir.view import ITEM_SIZES, Role, Shape
from ..lowering.builder import dtype_name
from ..lowering.sizes import shape_of
from ..plan.plan import FunctionCall, Instruction, KernelLaunch, Plan, Slot, Whole, Window
from .compiling import INDEX_CHECK, Compiled
from .reference import Call
from .storage import Storage
from .tracing import Traced


@dataclass(frozen=True)
class Operand:
    name: str
    dtype: str
    shape: Shape
    is_read: bool
    is_written: bool

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * getattr(torch, self.dtype).itemsize


@dataclass(frozen=True)
class Function:
    """The plan's slots are the inputs, the outputs, all weights and all state."""

    name: str
    inputs: list[Operand]
    outputs: list[Operand]
    binding: dict[str, Any]  # the manifest's account of `forward`'s parameters
    result: Tree
    plan: Plan

    @property
    def operands(self) -> list[Operand]:
        return [*self.inputs, *self.outputs]

    def signature(self) -> dict[str, Any]:
        def listed(operands: list[Operand]) -> list[dict[str, Any]]:
            return [{"name": each.name, "dtype": each.dtype, "shape": each.shape} for each in operands]

        tensors = {"inputs": listed(self.inputs), "outputs": listed(self.outputs)}
        written = [each.name for each in self.inputs if each.is_written]
        return {"name": self.name, **tensors, "writes": written, **self.binding, "result": self.result}


def function_name(number: int) -> str:
    return f"main_{number}" if number else "main"


def _index_check(call: FunctionCall, plan: Plan) -> KernelLaunch:
    assert call.name == INDEX_CHECK
    indices, low, size = call.args[:3]
    if isinstance(indices, Whole):
        layout = plan.slots[indices.slot].layout
        assert layout is not None
        indices = Window(indices.slot, layout.dtype, layout.shape, layout.strides, 0)
    item = ITEM_SIZES[indices.dtype]
    axes = [n for length, stride in zip(indices.shape, indices.strides, strict=True) for n in (length, stride * item)]
    operands = ((indices.slot, indices.offset * item),)
    return KernelLaunch(name=INDEX_CHECK, writes=(), operands=operands, numbers=(item, low, size, *axes))


def _operand(name: str, tensor: torch.Tensor, *, is_read: bool, is_written: bool) -> Operand:
    return Operand(name, dtype_name(tensor.dtype), shape_of(tensor), is_read, is_written)


def make_function(
    name: str, traced: Traced, compiled: Compiled, binding: dict[str, Any], eager: Call, storage: Storage
) -> Function:
    plan = compiled.plan
    given = {slot: each for slot, each in enumerate(traced.arguments) if each.is_input}
    inputs = [_operand(each.name, each.value, is_read=True, is_written=each.is_written) for each in given.values()]
    outputs = [_operand(name, tensor, is_read=False, is_written=True) for name, tensor in eager.outputs.items()]
    if len(outputs) != len(plan.outputs) or not (plan.instructions and (inputs or outputs)):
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
    return Function(name, inputs, outputs, binding, eager.result, flat)
