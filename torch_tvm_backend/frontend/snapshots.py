"""What compiling needs of a call's arguments, apart from the caller's tensors."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import torch

from ..ir.view import extent
from .graph_info import is_strided


class Metadata(NamedTuple):
    shape: torch.Size
    strides: tuple[int, ...]
    offset: int
    dtype: torch.dtype
    device: torch.device
    is_neg: bool
    is_conj: bool

    @classmethod
    def of(cls, x: torch.Tensor) -> Metadata:
        return cls(x.shape, x.stride(), int(x.storage_offset()), x.dtype, x.device, x.is_neg(), x.is_conj())

    def empty(self) -> torch.Tensor:
        memory = torch.empty(self.offset + extent(self.shape, self.strides), dtype=self.dtype, device=self.device)
        tensor = memory.as_strided(self.shape, self.strides, self.offset)
        return torch._neg_view(tensor) if self.is_neg else tensor.conj() if self.is_conj else tensor


def snapshot(args: Sequence[Any], with_values: Collection[int]) -> list[Any]:
    """The arguments as they are now. Their owner may then convert, resize or free the tensors."""

    def stand_in(number: int, arg: Any) -> Any:
        if number in with_values:
            return arg.clone()
        return Metadata.of(arg) if is_strided(arg) else arg.detach() if isinstance(arg, torch.Tensor) else arg

    return [stand_in(number, arg) for number, arg in enumerate(args)]
