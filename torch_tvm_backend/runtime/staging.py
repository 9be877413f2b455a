"""Copies of a section's tensors at fixed addresses, on which one CUDA graph serves calls wherever their own lie."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from operator import itemgetter
from typing import Any

import torch

from ..ir.view import round_up
from .capture import CudaGraph, copy_memory
from .executable import Executable
from .frame import flat, torch_dtype
from .recording import Recorder

_SMALL_BYTES = 2**20  # the allocator's small pool. Keeping each step's loss shifts all of its addresses
_STAGING_LAUNCHES, _BYTES_PER_LAUNCH = 5, 2**21  # what the copies cost, in launches by the host
_FEW_COPIES = 4  # for more, one launch of PyTorch's costs less than a driver call for each


def _are_alike(given: torch.Tensor, own: torch.Tensor) -> bool:
    """A tensor that only PyTorch handles need not have the strides that its fake announced."""
    same_order = given.stride() == own.stride() or (given.is_contiguous() and own.is_contiguous())
    return same_order and not given.is_conj() and not given.is_neg()


def _copy(destinations: list[torch.Tensor], sources: list[torch.Tensor], sizes: list[int], stream: int) -> None:
    """Between tensors of equal strides, which may repeat or overlap elements."""
    if len(sizes) <= _FEW_COPIES:
        for destination, source, nbytes in zip(destinations, sources, sizes, strict=True):
            copy_memory(destination.data_ptr(), source.data_ptr(), nbytes, stream)
        return
    into, out_of = ([t if t.is_contiguous() else flat(t) for t in tensors] for tensors in (destinations, sources))
    for dtype in {tensor.dtype for tensor in into}:  # mixed dtypes would take a launch for each tensor
        torch._foreach_copy_([t for t in into if t.dtype is dtype], [t for t in out_of if t.dtype is dtype])


class Staging:
    """Where over `limit` bytes would be copied, only small tensors are, and where plain launches cost less, none.

    `nbytes` is the memory that it needs. `key` leaves the staged tensors' addresses out of a call's key.
    """

    def __init__(self, section: Recorder, sized: Executable, limit: int, *, always: bool) -> None:
        sizes = {slot: sized.nbytes(slot) for slot in (*section.copyable, *section.fresh)}
        if sum(map(sizes.__getitem__, (*section.copyable, *section.written))) > limit:
            sizes = {slot: size for slot, size in sizes.items() if size <= _SMALL_BYTES}
        copied = sum(sizes.get(slot, 0) for slot in (*section.copyable, *section.written))
        pays = 0 < copied <= limit and section.launches > _STAGING_LAUNCHES + copied // _BYTES_PER_LAUNCH
        if not (pays or always):
            sizes = {}
        *offsets, self.nbytes = itertools.accumulate((round_up(size, 256) for size in sizes.values()), initial=0)
        self._section, self._sized, self._sizes, self._offsets = section, sized, sizes, offsets
        self.key = itemgetter(0, 1, *(2 + place for slot, place in section.places.items() if slot not in sizes))
        self.stand_ins: dict[int, torch.Tensor] = {}  # by slot

    def place_in(self, memory: torch.Tensor) -> None:
        """Makes the stand-ins, and for each direction the tensors' places in a call, their stand-ins and bytes."""
        section, own = self._section, {}
        with torch.inference_mode(False):  # they serve calls in either mode
            for slot, offset in zip(self._sizes, self._offsets, strict=True):
                layout = self._sized.layout(slot)
                own[slot] = memory[offset:].view(torch_dtype(layout.dtype)).as_strided(layout.shape, layout.strides)
        self.stand_ins = own
        tables: list[dict[int, Any]] = [section.places, own, self._sizes]
        self._into, self._out_of = (
            [[table[slot] for slot in slots if slot in own] for table in tables]
            for slots in (section.copyable, section.written)
        )
        self._opaque = [slot for slot in section.copyable if slot in own and self._sized.plan.slots[slot].opaque]

    def replay(self, graph: CudaGraph, tensors: Sequence[torch.Tensor], stream: int) -> bool:
        """Whether it could."""
        if not all(_are_alike(tensors[self._section.places[slot]], self.stand_ins[slot]) for slot in self._opaque):
            return False
        places, own, sizes = self._into
        _copy(own, [tensors[place] for place in places], sizes, stream)
        graph.launch()
        places, own, sizes = self._out_of
        _copy([tensors[place] for place in places], own, sizes, stream)
        return True
