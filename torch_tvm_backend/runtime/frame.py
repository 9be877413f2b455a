"""The memory of one run."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch

from ..ir.size import Size
from ..ir.view import ALIGNMENT, Layout, View, extent
from ..plan.names import resolve
from ..plan.plan import Named, Whole, Window
from ..plan.sections import Section
from .formulas import Point, formula

Fetch = Callable[["Frame"], Any]


class Frame:
    """Temporaries lie in the arena. Everything else that PyTorch allocated has a numbered slot."""

    __slots__ = ("after_call", "arena", "branches", "error", "in_place", "point", "slots")

    def __init__(self, slots: list[Any], arena: torch.Tensor | None) -> None:
        self.slots, self.arena = slots, arena
        self.branches: Any = None  # set while a CUDA graph is captured
        self.in_place = False  # whether a call's result is copied to a tensor that its slot already has
        self.point: Point = ()
        self.after_call: Callable[..., None] | None = None
        self.error: BaseException | None = None

    def fill(self, slots: Iterable[int], tensors: Iterable[torch.Tensor]) -> None:
        for slot, tensor in zip(slots, tensors, strict=True):
            self.slots[slot] = tensor

    def release(self, section: Section, args: Sequence[Any]) -> None:
        """After the section. Donated arguments leave the caller's list too."""
        for slot in section.finished:
            self.slots[slot] = None
        for slot in section.released:
            self.slots[slot] = args[slot] = None  # type: ignore[index]


def torch_dtype(name: str) -> torch.dtype:
    return getattr(torch, name)


def window(base: torch.Tensor, view: View | Window) -> torch.Tensor:
    """`view` of the buffer that starts where `base` does."""
    return base.as_strided(view.shape, view.strides, base.storage_offset() + view.offset)


def flat(tensor: torch.Tensor) -> torch.Tensor:
    """All the memory from the tensor's first element to its last."""
    return tensor.as_strided((extent(tensor.shape, tensor.stride()),), (1,))


def _resolved(item: Any) -> Any:
    if isinstance(item, dict):
        return {key: _resolved(part) for key, part in item.items()}
    if isinstance(item, list | tuple):
        return type(item)(map(_resolved, item))
    return resolve(item) if isinstance(item, Named) else item


def _needs_frame(item: Any) -> bool:
    parts = item.values() if isinstance(item, dict) else item if isinstance(item, list | tuple) else ()
    return isinstance(item, Whole | Window | Size) or any(map(_needs_frame, parts))


def _sized_window(item: Window) -> Fetch:
    geometry, dtype, slot = formula((item.shape, item.strides, item.offset)), torch_dtype(item.dtype), item.slot

    def fetch(frame: Frame) -> torch.Tensor:
        shape, strides, offset = geometry(frame.point)
        base = frame.arena.view(dtype) if slot is None else frame.slots[slot]  # type: ignore[union-attr]
        return base.as_strided(shape, strides, base.storage_offset() + offset)

    return fetch


def fetcher(item: Any) -> Fetch:
    """A function from a frame to what a plan's `item` stands for."""
    if not _needs_frame(item):
        value = _resolved(item)
        return lambda frame: value
    if isinstance(item, Size):
        evaluate = formula(item)
        return lambda frame: evaluate(frame.point)
    if isinstance(item, Window) and _needs_frame((item.shape, item.strides, item.offset)):
        return _sized_window(item)
    if isinstance(item, Whole):
        slot = item.slot
        return lambda frame: frame.slots[slot]
    if isinstance(item, Window) and item.slot is not None:
        slot = item.slot
        return lambda frame: window(frame.slots[slot], item)
    if isinstance(item, Window):
        dtype, geometry = torch_dtype(item.dtype), (item.shape, item.strides, item.offset)
        return lambda frame: frame.arena.view(dtype).as_strided(*geometry)  # type: ignore[union-attr]
    if isinstance(item, dict):
        named = {key: fetcher(part) for key, part in item.items()}
        return lambda frame: {key: part(frame) for key, part in named.items()}
    parts, kind = [fetcher(part) for part in item], type(item)
    return lambda frame: kind([part(frame) for part in parts])


def copy_into(destination: torch.Tensor, source: torch.Tensor) -> torch.Tensor:
    """The destination's strides may repeat or overlap elements."""
    once = tuple(slice(None) if stride else slice(1) for stride in destination.stride())
    destination[once].copy_(source[once])
    return destination


def copy_with_strides(tensor: torch.Tensor, strides: Sequence[int]) -> torch.Tensor:
    """A new, aligned tensor."""
    return copy_into(torch.empty_strided(tensor.shape, strides, dtype=tensor.dtype, device=tensor.device), tensor)


def is_aligned(tensor: torch.Tensor) -> bool:
    """As kernels need it. A CPU's take any address, and a single element is never read as a vector."""
    return not tensor.is_cuda or tensor.data_ptr() % ALIGNMENT == 0 or tensor.dim() == 0


def conforming(tensor: torch.Tensor, wanted: Layout | View, name: str) -> torch.Tensor:
    """A PyTorch result as the kernels after it expect it: libraries do not always use the strides they announce."""
    if tensor.shape != wanted.shape or tensor.dtype != torch_dtype(wanted.dtype):
        raise RuntimeError(
            f"{name} returned {tensor.dtype}{list(tensor.shape)}, but its fake implementation promised "
            f"torch.{wanted.dtype}{list(wanted.shape)}"
        )
    strides, usable = tensor.stride(), is_aligned(tensor) and not tensor.is_neg()
    if usable and strides == wanted.strides:
        return tensor
    if usable and all(n == 1 or a == b for n, a, b in zip(wanted.shape, strides, wanted.strides, strict=True)):
        return tensor.as_strided(wanted.shape, wanted.strides)
    return copy_with_strides(tensor, wanted.strides)
