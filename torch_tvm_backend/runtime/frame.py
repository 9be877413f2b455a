"""The memory of one run."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch

from ..ir.view import ALIGNMENT, Opaque, View, extent

Fetch = Callable[["Frame"], Any]


class Frame:
    """Temporaries lie in the arena. Everything else that PyTorch allocated has a numbered slot."""

    __slots__ = ("arena", "branches", "error", "kept", "slots")

    def __init__(self, slots: list[Any] | dict[int, Any], arena: torch.Tensor | None) -> None:
        self.slots, self.arena = slots, arena
        self.kept: list[torch.Tensor] = []
        self.branches: Any = None  # set while a CUDA graph is captured
        self.error: BaseException | None = None


def torch_dtype(name: str) -> torch.dtype:
    return getattr(torch, name)


def window(base: torch.Tensor, view: View) -> torch.Tensor:
    """`view` of the buffer that starts where `base` does."""
    return base.as_strided(view.shape, view.strides, base.storage_offset() + view.offset)


def flat(tensor: torch.Tensor) -> torch.Tensor:
    """All the memory from the tensor's first element to its last."""
    return tensor.as_strided((extent(tensor.shape, tensor.stride()),), (1,))


def fetch_from_slot(slot: int, operand: View | Opaque, stored: View | Opaque | None) -> Fetch:
    if isinstance(operand, Opaque) or operand == stored:
        return lambda frame: frame.slots[slot]
    return lambda frame: window(frame.slots[slot], operand)


def fetch_from_arena(byte_offset: int, view: View) -> Fetch:
    dtype, shape, strides, offset = (
        torch_dtype(view.dtype),
        view.shape,
        view.strides,
        byte_offset // view.itemsize + view.offset,
    )
    return lambda frame: frame.arena.view(dtype).as_strided(shape, strides, offset)  # type: ignore[union-attr]


def copy_with_strides(tensor: torch.Tensor, strides: Sequence[int]) -> torch.Tensor:
    """A new, aligned tensor. The strides may repeat or overlap elements."""
    result = torch.empty_strided(tensor.shape, strides, dtype=tensor.dtype, device=tensor.device)
    once = tuple(slice(None) if stride else slice(1) for stride in strides)
    result[once].copy_(tensor[once])
    return result


def conforming(tensor: torch.Tensor, view: View, name: str) -> torch.Tensor:
    """A PyTorch result as the kernels after it expect it: libraries do not always use the strides they announce."""
    if tensor.shape != view.shape or tensor.dtype != torch_dtype(view.dtype):
        raise RuntimeError(
            f"{name} returned {tensor.dtype}{list(tensor.shape)}, but its fake implementation promised "
            f"torch.{view.dtype}{list(view.shape)}"
        )
    if tensor.data_ptr() % ALIGNMENT or tensor.is_neg() or not view.has_strides(tensor.stride()):
        return copy_with_strides(tensor, view.strides)
    return tensor if tensor.stride() == view.strides else tensor.as_strided(view.shape, view.strides)
