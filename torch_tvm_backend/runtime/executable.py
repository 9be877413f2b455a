"""A plan, ready to run on the Relax VM."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch.utils._pytree import tree_leaves

from .. import launcher
from ..compat import torch_internals
from ..compat.tvm_internals import set_stream
from ..ir.view import ALIGNMENT, Layout, extent
from ..plan import relax_form
from ..plan.names import resolve
from ..plan.plan import Foreign, FunctionCall, KernelLaunch, Plan, Whole
from ..plan.sections import sections_of
from .formulas import Formula, Point, formula, locator
from .frame import Frame, conforming, copy_into, fetcher, flat, is_aligned, torch_dtype
from .vm_pool import VmPool

Kernels = Mapping[str, Callable[..., Any]]
Transform = Callable[[Any], Any]
_Stored = tuple[Layout, int, Callable[[], torch.Tensor]]  # with its bytes and its allocator
# A result that outlives a CUDA graph is allocated before it, since the capture's pool is every graph's. These write
# there, and other results are copied.
_OUT_VARIANTS = (torch.mm, torch.addmm, torch.bmm)
_CACHED_SIZES = 256
_address = torch.Tensor.data_ptr
_STREAM_OPS: Kernels = {
    relax_form.SWITCH_STREAM: lambda frame, number: frame.branches.switch(number),
    relax_form.AWAIT_STEP: lambda frame, number: frame.branches.wait_for(number),
    relax_form.MARK_STEP: lambda frame, number: frame.branches.mark(number),
}


class Executable:
    """`kernels` holds those that the plan names. `transform` is a Relax pass of the user's."""

    def __init__(self, plan: Plan, kernels: Kernels, transform: Transform | None = None) -> None:
        self.plan, self.kernels, self.transform = plan, kernels, transform
        self.device, self.sections = torch.device(plan.device), sections_of(plan)
        self._gpu = self.device.index if self.device.type == "cuda" else None
        self._size_arena(plan.arena_bytes)
        constants = dict(plan.constants)
        self._other_slots = [constants.get(slot) for slot in range(plan.arguments, len(plan.slots))]
        self._numbers: tuple[int, ...] = ()  # what the VM takes: the sizes, and the offsets that vary
        self._point: Point = ()
        self._locate, self._offsets = locator(plan), formula(plan.varying_offsets())
        self._copies: dict[tuple[int, ...], Executable] = {}
        self._formulas: dict[int, Formula] = {}  # of the slots' layouts; all sizes share them
        self._stored: dict[Formula | Layout, _Stored] = {}
        self._allocators = None if plan.symbols else self._output_allocators()
        self._whole_outputs = [output.slot if isinstance(output, Whole) else -1 for output in plan.outputs]
        others = ((n, each) for n, each in enumerate(plan.outputs) if not isinstance(each, Whole | None))
        self._other_outputs = [(n, fetcher(each)) for n, each in others]
        is_simple = len(self.sections) == 1 and all(isinstance(output, Whole) for output in plan.outputs)
        self._returned = [output.slot for output in plan.outputs] if is_simple else None
        self._vms: VmPool | None = None
        if plan.instructions:
            module, self._in_order, self._recorded = relax_form.emit(plan, self.sections)
            packed = {each.name: kernels[each.name] for each in plan.instructions if isinstance(each, KernelLaunch)}
            packed |= {relax_form.call_name(n, call): _packed_call(plan, n, call) for n, call in plan.calls().items()}
            names = [entry.name for entry in (*self._in_order, *self._recorded)]
            self._vms = VmPool(transform(module) if transform else module, names, {**packed, **_STREAM_OPS})

    @property
    def needs_no_capture(self) -> bool:
        """Whether a graph of its kernels can be built node by node. A user's pass may have added other work."""
        return self.transform is None and launcher.has_adopted(self.kernels.values())

    def _output_allocators(self) -> list[tuple[int, Callable[[], torch.Tensor]]]:
        return [(slot, self.allocator(slot)) for section in self.sections for slot in section.allocated]

    def at(self, sizes: Sequence[int]) -> Executable:
        """For one value of each of the plan's symbols. Only such a copy of a plan with symbols can run."""
        if not self.plan.symbols:
            return self
        if (sized := self._copies.get(sizes := tuple(sizes))) is None:
            sized, point = object.__new__(Executable), self._locate(sizes)
            numbers = (*sizes, *self._offsets(point))
            vars(sized).update(vars(self), _point=point, _numbers=numbers, _stored={}, _copies={})
            sized._size_arena(point[-1] if self.plan.places else self.plan.arena_bytes)
            if len(self._copies) >= _CACHED_SIZES:
                self._copies = {}
            self._copies[sizes] = sized
        return sized

    def _size_arena(self, nbytes: int) -> None:
        self.arena_bytes, self._new_arena = nbytes, torch_internals.allocator((nbytes,), (1,), torch.uint8, self.device)

    @property
    def relax_module(self) -> Any:
        return self._vms and self._vms.module

    def _stored_in(self, slot: int) -> _Stored:
        """A backward graph has hundreds of slots and few layouts, so each layout is worked out once."""
        kind: Any = self.plan.slots[slot].layout
        if self._point:
            kind = self._formulas.get(slot) or self._formulas.setdefault(slot, formula(kind))
        if (stored := self._stored.get(kind)) is None:
            layout = kind(self._point) if self._point else kind
            dtype = torch_dtype(layout.dtype)
            allocate = torch_internals.allocator(layout.shape, layout.strides, dtype, self.device)
            stored = self._stored[kind] = layout, extent(layout.shape, layout.strides) * dtype.itemsize, allocate
        return stored

    def layout(self, slot: int) -> Layout:
        return self._stored_in(slot)[0]

    def nbytes(self, slot: int) -> int:
        return self._stored_in(slot)[1]

    def allocator(self, slot: int) -> Callable[[], torch.Tensor]:
        return self._stored_in(slot)[2]

    def new_arena(self) -> torch.Tensor | None:
        return self._new_arena() if self.plan.arena_bytes else None

    def slots(self, args: Sequence[Any]) -> list[Any]:
        return [*args, *self._other_slots]

    def new_frame(self, args: Sequence[Any], arena: torch.Tensor | None) -> Frame:
        slots = [*args, *self._other_slots]
        if self._allocators is None:
            self._allocators = self._output_allocators()
        for slot, allocate in self._allocators:
            slots[slot] = allocate()
        return Frame(slots, arena)

    def run(self, number: int, frame: Frame) -> None:
        """One section, whose outputs have been allocated. Inside a capture it spreads over the frame's branches."""
        slots, gpu, branches, vms = frame.slots, self._gpu, frame.branches, self._vms
        entry = (self._recorded if branches else self._in_order)[number]
        assert vms is not None
        frame.point = self._point
        addresses = list(map(_address, map(slots.__getitem__, entry.slots)))
        may_be_unaligned = gpu is not None and functools.reduce(operator.or_, addresses, 0) % ALIGNMENT
        if may_be_unaligned and (unaligned := [slot for slot in entry.slots if not is_aligned(slots[slot])]):
            return self._run_on_aligned_copies(number, frame, unaligned)
        try:
            machine = vms.idle.pop()
        except IndexError:
            machine = vms.create()
        # Wrapping an object for the VM takes time, so the frame goes only where something calls back.
        context = frame if branches or self.sections[number].calls_pytorch else 0
        previous = 0 if gpu is None else set_stream(gpu, torch_internals.raw_stream(gpu))
        try:
            if branches:
                branches.fork()
            machine[entry.name](
                context, 0 if frame.arena is None else frame.arena.data_ptr(), *self._numbers, *addresses
            )
            if branches:
                branches.join()
        except Exception:
            error, frame.error = frame.error, None
            if error is None:
                raise
            raise error from None
        finally:
            if gpu is not None:
                set_stream(gpu, previous)
        vms.idle.append(machine)

    def _run_on_aligned_copies(self, number: int, frame: Frame, unaligned: list[int]) -> None:
        slots = frame.slots
        originals = {slot: slots[slot] for slot in unaligned}
        for slot, tensor in originals.items():
            slots[slot] = flat(tensor).clone().as_strided(tensor.shape, tensor.stride())
        self.run(number, frame)
        for slot, tensor in originals.items():
            if slot in self.sections[number].rewritten:
                copy_into(tensor, slots[slot])
            slots[slot] = tensor

    def results(self, frame: Frame) -> list[Any]:
        results = list(map([*frame.slots, None].__getitem__, self._whole_outputs))
        frame.point = self._point
        for number, fetch in self._other_outputs:
            results[number] = fetch(frame)
        return results

    def run_all(self, frame: Frame) -> list[Any]:
        for number in range(len(self.sections)):
            self.run(number, frame)
        return self.results(frame)

    def __call__(self, args: Sequence[Any]) -> list[Any]:
        frame = self.new_frame(args, self._new_arena() if self.plan.arena_bytes else None)
        if self._returned is None:
            return self.run_all(frame)
        self.run(0, frame)
        return list(map(frame.slots.__getitem__, self._returned))


def _packed_call(plan: Plan, number: int, step: FunctionCall) -> Callable[[Frame], Any]:
    function = step.function.function if isinstance(step.function, Foreign) else resolve(step.function)
    fetch_args, fetch_kwargs, name, released = fetcher(step.args), fetcher(step.kwargs), step.name, step.releases
    used = [(place, slot) for place, slot in enumerate(step.results) if slot is not None]
    results: list[tuple[int, int, Any]]  # the last is the layout that kernels expect, or with symbols its formula
    results = [(place, slot, None if plan.slots[slot].opaque else plan.slots[slot].layout) for place, slot in used]
    if plan.symbols:
        results = [(place, slot, layout and formula(layout)) for place, slot, layout in results]
    takes_out = function in _OUT_VARIANTS and bool(results)

    def call(frame: Frame) -> Any:
        slots, addresses = frame.slots, []
        try:
            for slot in released:
                slots[slot] = None
            args, kwargs = fetch_args(frame), fetch_kwargs(frame)
            if takes_out and (place_for_it := slots[results[0][1]]) is not None:
                kwargs = {**kwargs, "out": place_for_it}
            returned = function(*args, **kwargs)
            leaves = (returned,) if isinstance(returned, torch.Tensor) else tree_leaves(returned)
            if frame.after_call:
                frame.after_call(number, function, (args, kwargs), {place: leaves[place] for place, _ in used})
            for place, slot, layout in results:
                result = (
                    leaves[place]
                    if layout is None
                    else conforming(leaves[place], layout(frame.point) if frame.point else layout, name)
                )
                if frame.in_place and slots[slot] is not None and slots[slot] is not result:
                    result = copy_into(slots[slot], result)  # at once, so that the next call can use its memory
                slots[slot] = result
                if layout is not None:
                    addresses.append(result.data_ptr())
        except BaseException as error:
            frame.error = error  # on its way through the VM it would lose its class
            raise RuntimeError(f"{name} failed") from None
        return addresses[0] if len(addresses) == 1 else addresses or None

    return call
