"""From a scheduled graph of launches and calls to its plan."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

from ..ir.canonical import launch_form
from ..ir.graph import Graph
from ..ir.instances import symbols_of
from ..ir.size import Size
from ..ir.steps import Call, Launch, Step, value_of
from ..ir.view import Buffer, Layout, Opaque, Role, Value, View, whole
from ..passes.memory.arena import plan_memory
from ..passes.memory.schedule import Schedule, may_be_captured
from ..passes.memory.slabs import with_slabs
from .names import name_of
from .plan import Foreign, FunctionCall, Instruction, KernelLaunch, Plan, Slot, Whole, Window


def _stored_forms(graph: Graph, steps: list[Step]) -> dict[Value, View | Opaque]:
    """For each value outside the arena, how the tensor in its slot views it."""
    results = [out for step in steps if isinstance(step, Call) for out in step.outputs()]
    if any(isinstance(out, View) and (out.offset or out.end != out.buffer.size) for out in results):
        raise ValueError("PyTorch allocates a call's result, which therefore cannot be a part of a buffer")
    stored = {value_of(operand): operand for operand in (*filter(None, graph.inputs), *results)}
    stored |= {value: whole(value) if isinstance(value, Buffer) else value for value in graph.constants}
    views = [out for out in graph.outputs if isinstance(out, View)]
    for view in views:
        if view.offset == 0 and view.end == view.buffer.size:
            stored.setdefault(view.buffer, view)
    return stored | {view.buffer: whole(view.buffer) for view in views if view.buffer not in stored}


def _slot(stored: View | Opaque | None) -> Slot:
    if isinstance(stored, View):
        return Slot(stored.buffer.role, Layout(stored.dtype, stored.shape, stored.strides))
    return Slot(stored.role, stored.layout, opaque=True) if stored else Slot(Role.INPUT, None, opaque=True)


class _Planner:
    def __init__(self, graph: Graph, schedule: Schedule, kernel_name: Callable[[Launch], str]) -> None:
        self.schedule, self.kernel_name, self.memory = schedule, kernel_name, plan_memory(graph, schedule)
        self.graph = graph = with_slabs(graph, self.memory)
        self.stored = _stored_forms(graph, schedule.steps)
        arguments = set(graph.input_values())
        self.slots = [*graph.inputs, *(form for value, form in self.stored.items() if value not in arguments)]
        self.slot_of = {value_of(form): slot for slot, form in enumerate(self.slots) if form}
        self.host_of = {buffer: self.slot_of[host] for buffer, host in self.memory.hosts.items()}

    def data(self, item: Any) -> Any:
        if isinstance(item, View) and item.buffer not in self.slot_of:
            start = self.memory.offsets[item.buffer] // item.itemsize
            return Window(self.host_of.get(item.buffer), item.dtype, item.shape, item.strides, start + item.offset)
        if isinstance(item, View) and (item != self.stored[item.buffer] or item.buffer in self.graph.constants):
            return Window(self.slot_of[item.buffer], item.dtype, item.shape, item.strides, item.offset)
        if isinstance(item, View | Opaque):
            return Whole(self.slot_of[value_of(item)])
        if isinstance(item, dict):
            return {key: self.data(part) for key, part in item.items()}
        if isinstance(item, list | tuple):
            return (list if isinstance(item, list) else tuple)(map(self.data, item))
        return item if isinstance(item, int | Size | float | str | None) else name_of(item) or item

    def instruction(self, number: int, step: Step) -> Instruction:
        slot_of, host_of, offsets = self.slot_of, self.host_of, self.memory.offsets
        written = (slot_of.get(value, host_of.get(value)) for value in step.writes())  # type: ignore[arg-type]
        common: dict[str, Any] = {
            "writes": tuple(dict.fromkeys(slot for slot in written if slot is not None)),
            "stream": self.schedule.streams.get(number, 0),
            "waits": tuple(self.schedule.waits.get(number, ())),
        }
        if isinstance(step, Launch):
            sources = launch_form(step).sources
            operands = tuple((slot_of.get(b, host_of.get(b)), offsets.get(b, 0) + at) for b, at in sources)
            symbols = tuple(each.number for each in symbols_of(launch_form(step).step))
            return KernelLaunch(name=self.kernel_name(step), operands=operands, symbols=symbols, **common)
        assert isinstance(step, Call)
        bound = partial(step.function, *step.args, **step.kwargs)  # which flattens a function that is itself partial
        return FunctionCall(
            name=step.name,
            function=name_of(bound.func) or Foreign(bound.func),
            args=self.data(bound.args),
            kwargs=self.data(bound.keywords),
            results=tuple(None if result is None else slot_of[value_of(result)] for result in step.results),
            releases=tuple(slot_of[value] for value in self.memory.releases[number]),
            capturable=may_be_captured(step),
            **common,
        )


def make_plan(graph: Graph, schedule: Schedule, device: str, kernel_name: Callable[[Launch], str]) -> Plan:
    planner = _Planner(graph, schedule, kernel_name)
    graph = planner.graph
    return Plan(
        device,
        len(graph.inputs),
        tuple(map(_slot, planner.slots)),
        tuple((planner.slot_of[value], constant) for value, constant in graph.constants.items()),
        planner.memory.size,
        tuple(planner.instruction(number, step) for number, step in enumerate(schedule.steps)),
        planner.data(tuple(graph.outputs)),
        tuple(slot for slot, form in enumerate(graph.inputs) if form and value_of(form) in graph.donated),
        graph.symbols,
        planner.memory.places,
    )
