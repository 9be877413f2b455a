"""A scheduled graph, ready to run on the Relax VM."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.utils._pytree import tree_leaves

from ..ir.canonical import launch_form
from ..ir.graph import Graph
from ..ir.steps import Call, Launch, value_of
from ..ir.view import ALIGNMENT, Buffer, Opaque, Value, View
from ..passes.memory import plan_memory
from ..passes.schedule import Schedule
from ..plan.relax_program import Instruction, Machines, RelaxProgram, set_stream
from . import torch_internals
from .frame import Fetch, Frame, conforming, fetch_from_arena, fetch_from_slot, flat, torch_dtype

KernelLoader = Callable[[Launch], tuple[str, Callable[..., Any]]]


class Executable:
    """Its parts are "main", and for a schedule that is replayed also "head", "body", "branched_body" and "tail"."""

    def __init__(
        self,
        graph: Graph,
        schedule: Schedule,
        load: KernelLoader,
        device: torch.device,
        transform: Callable[[Any], Any] | None = None,
    ) -> None:
        self.graph, self.schedule, self.device = graph, schedule, device
        self._gpu = device.index if device.type == "cuda" else None
        self.plan = plan_memory(graph, schedule)
        self._new_arena = torch_internals.allocator((self.plan.size,), (1,), torch.uint8, device)
        self._assign_slots()
        self._outputs = [self.fetch(output) for output in graph.outputs]
        program = RelaxProgram()
        instructions = [self._instruction(program, number, load) for number in range(len(schedule.steps))]
        parts, body = {"main": instructions}, schedule.body
        if schedule.replayed:
            parts |= {"head": instructions[: body.start], "body": instructions[body.start : body.stop]}
            parts |= {"tail": instructions[body.stop :], "branched_body": self._branched(program, instructions)}
        self._address_slots = {
            name: [self.slot_of[buffer] for buffer in program.add(name, part)] for name, part in parts.items() if part
        }
        self._calling_back = {name for name, part in parts.items() if any(each.operands is None for each in part)}
        self._machines = Machines(program, transform) if instructions else None

    @property
    def relax_module(self) -> Any:
        return self._machines and self._machines.module

    def _assign_slots(self) -> None:
        graph = self.graph
        self.slot_of: dict[Value, int] = {}
        self.stored: dict[Value, View | Opaque] = {}  # how the tensor in a slot views its buffer
        for slot, operand in enumerate(graph.inputs):
            if operand is not None:
                self.slot_of[value_of(operand)], self.stored[value_of(operand)] = slot, operand
        results = [out for step in self.schedule.steps if isinstance(step, Call) for out in step.outputs()]
        if any(isinstance(out, View) and (out.offset or out.end != out.buffer.size) for out in results):
            raise ValueError("PyTorch allocates a call's result, which therefore cannot be a part of a buffer")
        self.stored |= {value_of(result): result for result in results}
        fresh = [
            v
            for v in graph.output_values()
            if isinstance(v, Buffer) and v not in self.stored and v not in graph.constants
        ]
        for buffer in fresh:
            views = [out for out in graph.outputs if isinstance(out, View) and out.buffer is buffer]
            whole = (view for view in views if view.offset == 0 and view.end == buffer.size)
            self.stored[buffer] = next(whole, View(buffer, (buffer.size,), (1,)))
        others = [value for value in {**graph.constants, **self.stored} if value not in self.slot_of]
        self.slot_of |= {value: slot for slot, value in enumerate(others, len(graph.inputs))}
        self._other_slots = [graph.constants.get(value) for value in others]
        self.allocators = {self.slot_of[buffer]: self.allocator(buffer) for buffer in fresh}

    def allocator(self, buffer: Buffer) -> Callable[[], torch.Tensor]:
        view = self.stored[buffer]
        assert isinstance(view, View)
        return torch_internals.allocator(view.shape, view.strides, torch_dtype(view.dtype), self.device)

    def slot_holding(self, item: Any) -> int | None:
        """The slot whose tensor is `item` itself, and not just its memory."""
        return self.slot_of[item.buffer] if isinstance(item, View) and self.stored.get(item.buffer) == item else None

    def fetch(self, item: Any) -> Fetch:
        """A function from a frame to `item`, with tensors in place of its views."""
        if isinstance(item, View) and item.buffer in self.plan.offsets and item.buffer not in self.slot_of:
            return fetch_from_arena(self.plan.offsets[item.buffer], item)
        if isinstance(item, View | Opaque):
            return fetch_from_slot(self.slot_of[value_of(item)], item, self.stored.get(value_of(item)))
        if isinstance(item, dict) and _mentions_values(item):
            named = {key: self.fetch(part) for key, part in item.items()}
            return lambda frame: {key: part(frame) for key, part in named.items()}
        if isinstance(item, list | tuple) and _mentions_values(item):
            parts, kind = [self.fetch(part) for part in item], type(item)
            return lambda frame: kind([part(frame) for part in parts])
        return lambda frame: item

    def _instruction(self, program: RelaxProgram, number: int, load: KernelLoader) -> Instruction:
        step = self.schedule.steps[number]
        if isinstance(step, Launch):
            name, kernel = load(step)
            program.packed[name] = kernel
            offsets = self.plan.offsets
            sources = launch_form(step).sources
            return Instruction(
                name, [(None, offsets[b] + start) if b in offsets else (b, start) for b, start in sources]
            )
        assert isinstance(step, Call)
        name = f"{step.name}_{number}"
        program.packed[name] = _packed_call(
            step,
            self.fetch(step.args),
            self.fetch(step.kwargs),
            [
                (n, self.slot_of[value_of(result)], result)
                for n, result in enumerate(step.results)
                if result is not None
            ],
            [self.slot_of[value] for value in self.plan.releases[number]],
        )
        return Instruction(name, results=[result.buffer for result in step.results if isinstance(result, View)])

    def _branched(self, program: RelaxProgram, instructions: list[Instruction]) -> list[Instruction]:
        schedule, result, current = self.schedule, [], None
        awaited = {need for waits in schedule.waits.values() for need in waits}
        for number in schedule.body:
            stream, waits = schedule.streams[number], schedule.waits[number]
            if waits or stream != current:
                program.packed[f"switch_stream_{number}"] = lambda frame, s=stream, w=waits: frame.branches.switch(s, w)
                result.append(Instruction(f"switch_stream_{number}"))
            result.append(instructions[number])
            if number in awaited:
                program.packed[f"record_event_{number}"] = lambda frame, n=number: frame.branches.record(n)
                result.append(Instruction(f"record_event_{number}"))
            current = stream
        return result

    def slots(self, args: Sequence[Any]) -> list[Any]:
        return [*args, *self._other_slots]

    def new_frame(self, args: Sequence[Any]) -> Frame:
        slots = self.slots(args)
        for slot, allocate in self.allocators.items():
            slots[slot] = allocate()
        return Frame(slots, self._new_arena() if self.plan.size else None)

    def run(self, part: str, frame: Frame) -> None:
        needed, machines, slots = self._address_slots.get(part), self._machines, frame.slots
        if needed is None or machines is None:
            return
        addresses = [slots[slot].data_ptr() for slot in needed]
        if functools.reduce(operator.or_, addresses, 0) % ALIGNMENT:
            addresses = [_aligned_address(slots[slot], frame) for slot in needed]
        try:
            machine = machines.idle.pop()
        except IndexError:
            machine = machines.create()
        gpu = self._gpu
        previous = 0 if gpu is None else set_stream(gpu, torch_internals.raw_stream(gpu))
        try:
            context = frame if part in self._calling_back else 0  # wrapping an object for the VM takes time
            machine[part](context, 0 if frame.arena is None else frame.arena.data_ptr(), *addresses)
        except Exception:
            error, frame.error = frame.error, None
            if error is None:
                raise
            raise error from None
        finally:
            if gpu is not None:
                set_stream(gpu, previous)
        machines.idle.append(machine)

    def results(self, frame: Frame) -> list[Any]:
        return [fetch(frame) for fetch in self._outputs]

    def __call__(self, args: Sequence[Any]) -> list[Any]:
        frame = self.new_frame(args)
        self.run("main", frame)
        return self.results(frame)


def _mentions_values(item: Any) -> bool:
    return any(isinstance(leaf, View | Opaque) for leaf in tree_leaves(item))


def _aligned_address(tensor: torch.Tensor, frame: Frame) -> int:
    if tensor.data_ptr() % ALIGNMENT:
        tensor = flat(tensor).clone()
        frame.kept.append(tensor)
    return tensor.data_ptr()


def _packed_call(
    step: Call, args: Fetch, kwargs: Fetch, results: list[tuple[int, int, View | Opaque]], released: list[int]
) -> Callable[[Frame], Any]:
    function, name = step.function, step.name

    def call(frame: Frame) -> Any:
        slots, addresses = frame.slots, []
        try:
            for slot in released:
                slots[slot] = None
            returned = function(*args(frame), **kwargs(frame))
            leaves = (returned,) if isinstance(returned, torch.Tensor) else tree_leaves(returned)
            for number, slot, result in results:
                if isinstance(result, View):
                    slots[slot] = conforming(leaves[number], result, name)
                    addresses.append(slots[slot].data_ptr())
                else:
                    slots[slot] = leaves[number]
        except BaseException as error:
            frame.error = error  # on its way through the VM it would lose its class
            raise RuntimeError(f"{name} failed") from None
        return addresses[0] if len(addresses) == 1 else addresses or None

    return call
