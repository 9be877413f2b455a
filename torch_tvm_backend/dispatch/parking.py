"""Room for checks and races in a backward pass, which is compiled while the activations fill the GPU.

Saved tensors that nobody else holds wait in the host's memory meanwhile.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Iterator
from contextvars import ContextVar
from dataclasses import dataclass, field

import torch


@dataclass
class _Lot:
    idle: list[torch.UntypedStorage]  # the smallest first
    parked: list[tuple[torch.UntypedStorage, torch.UntypedStorage]] = field(default_factory=list)  # with their copies


_lot: ContextVar[_Lot | None] = ContextVar("lot", default=None)


@contextlib.contextmanager
def may_park(tensors: Iterable[torch.Tensor]) -> Iterator[None]:
    """Their values must not be used meanwhile. They have them again afterwards, perhaps at other addresses."""
    lot = _Lot(sorted((each.untyped_storage() for each in tensors if each.is_cuda), key=len))
    token = _lot.set(lot)
    try:
        yield
    finally:
        _lot.reset(token)
        for storage, copy in lot.parked:
            storage.resize_(len(copy))
            storage.copy_(copy)


def make_room(nbytes: int) -> None:
    """Until so many bytes are parked in all, as far as there are any."""
    lot = _lot.get()
    while lot and lot.idle and sum(len(copy) for _, copy in lot.parked) < nbytes:
        storage = lot.idle.pop()
        lot.parked.append((storage, storage.cpu()))
        storage.resize_(0)
