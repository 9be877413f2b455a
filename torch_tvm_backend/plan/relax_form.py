"""A plan's Relax module.

Relax tensors have no strides, so its functions pass plain addresses. A kernel is called directly, with a base address
and a byte offset for each buffer. A call into PyTorch is a packed function of the frame, and returns the addresses of
its results.
"""

from __future__ import annotations

import itertools
from dataclasses import dataclass
from typing import Any

import tvm
from tvm import relax

from .plan import FunctionCall, Instruction, KernelLaunch, Plan
from .sections import Section

PREFIX = "torch_tvm."
SWITCH_STREAM, AWAIT_STEP, MARK_STEP = "switch_stream", "await_step", "mark_step"  # each takes the frame and a number


@dataclass(frozen=True)
class Entry:
    """A function of the frame, the arena's address, the plan's sizes and offsets, and these slots' addresses."""

    name: str
    slots: list[int]


def call_name(number: int, call: FunctionCall) -> str:
    return f"{call.name}_{number}"


def _number(value: int) -> Any:
    return tvm.tirx.const(value, "int64")


class _Function:
    def __init__(self, plan: Plan) -> None:
        self._plan, self._any, self._count = plan, relax.AnyType(), itertools.count()
        self._frame, self._arena = relax.Var("frame", self._any), relax.Var("arena", self._any)
        self._sizes = [relax.Var(f"s{each.number}", self._any) for each in plan.symbols]
        self._offsets = {at: relax.Var(f"offset{n}", self._any) for n, at in enumerate(plan.varying_offsets())}
        self._addresses: dict[int | None, Any] = {None: self._arena}
        self._bindings: list[Any] = []
        self.parameters: dict[int, Any] = {}

    def _bind(self, function: str, *arguments: Any) -> Any:
        result = relax.Var(f"v{next(self._count)}", self._any)
        call = relax.Call(relax.ExternFunc(function), arguments, ret_ty=self._any)
        self._bindings.append(relax.VarBinding(result, call))
        return result

    def _address(self, slot: int | None) -> Any:
        if slot is not None and slot not in self._addresses:
            self._addresses[slot] = self.parameters[slot] = relax.Var(f"slot{slot}", self._any)
        return self._addresses[slot]

    def _offset(self, at: int) -> Any:
        return self._offsets[at] if at in self._offsets else _number(at)

    def steer(self, action: str, number: int) -> None:
        self._bind(PREFIX + action, self._frame, _number(number))

    def run(self, number: int, instruction: Instruction) -> None:
        if isinstance(instruction, KernelLaunch):
            pairs = ((self._address(slot), self._offset(at)) for slot, at in instruction.operands)
            numbers = [*(self._sizes[n] for n in instruction.symbols), *map(self._offset, instruction.numbers)]
            self._bind(PREFIX + instruction.name, *itertools.chain(*pairs), *numbers)
            return
        assert isinstance(instruction, FunctionCall)
        returned = self._bind(PREFIX + call_name(number, instruction), self._frame)
        slots = [slot for slot in instruction.results if slot is not None and not self._plan.slots[slot].opaque]
        for place, slot in enumerate(slots):
            self._addresses[slot] = (
                returned if len(slots) == 1 else self._bind("vm.builtin.tuple_getitem", returned, _number(place))
            )

    def finish(self, name: str) -> Any:
        body = relax.SeqExpr([relax.BindingBlock(self._bindings)], self._arena)
        parameters = [self._frame, self._arena, *self._sizes, *self._offsets.values(), *self.parameters.values()]
        return relax.Function(parameters, body, self._any, is_pure=False).with_attr("global_symbol", name)


def _function(plan: Plan, section: Section, *, branched: bool) -> _Function:
    function, stream = _Function(plan), 0
    waits = {n: [need for need in plan.instructions[n].waits if need in section.numbers] for n in section.numbers}
    awaited = set().union(*waits.values())
    for number in section.numbers:
        instruction = plan.instructions[number]
        if branched and instruction.stream != stream:
            function.steer(SWITCH_STREAM, stream := instruction.stream)
        for need in waits[number] if branched else ():
            function.steer(AWAIT_STEP, need)
        function.run(number, instruction)
        if branched and number in awaited:
            function.steer(MARK_STEP, number)
    return function


def emit(plan: Plan, sections: list[Section]) -> tuple[Any, list[Entry], list[Entry]]:
    """The module; for each section, the function that runs it in order; and the one that a CUDA graph records."""
    functions: dict[str, Any] = {}

    def define(name: str, section: Section, *, branched: bool) -> Entry:
        function = _function(plan, section, branched=branched)
        functions[name] = function.finish(name)
        return Entry(name, list(function.parameters))

    in_order = [define(f"main_{n}" if n else "main", each, branched=False) for n, each in enumerate(sections)]
    recorded = [
        define(f"{entry.name}_branched", section, branched=True)
        if any(plan.instructions[number].stream for number in section.numbers)
        else entry
        for entry, section in zip(in_order, sections, strict=True)
    ]
    return relax.transform.Normalize()(tvm.IRModule(functions)), in_order, recorded
