"""Large ops in pieces. The float32 temporaries of a check are several times the size of the op's own tensors."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, TypeVar

import torch

from ..ir.steps import Step, views_in
from ..ir.view import ceil_div
from ..runtime.frame import torch_dtype

PIECE = 2**23  # elements
StepT = TypeVar("StepT", bound=Step)


@dataclass(frozen=True)
class Piece:
    """From `skip` on, the step's results along `axis` are `length` of the whole op's, from `start` on."""

    step: Any
    axis: int
    start: int
    length: int
    skip: int = 0


def spans(size: int, elements: int) -> list[tuple[int, int]]:
    """The starts and lengths that cut an axis of a tensor with so many elements."""
    length = max(1, size * PIECE // elements)
    return [(start, min(length, size - start)) for start in range(0, size, length)]


def in_pieces(
    step: StepT, cut: Callable[[StepT], Iterator[Piece]], run: Callable[[StepT], torch.Tensor], device: torch.device
) -> torch.Tensor:
    """What `run` gives for a step with one output. A small op runs at once, and so does one that cannot be cut."""
    pieces, out = list(cut(step)), views_in(step.outputs())[0].without_repeats()
    if len(pieces) < 2 or sum(piece.length for piece in pieces) != out.shape[pieces[0].axis]:
        return run(step)
    result = torch.empty_permuted(out.shape, out.order(), dtype=torch_dtype(out.dtype), device=device)
    for piece in pieces:  # one image of a batch may still be too large
        values = in_pieces(piece.step, cut, run, device) if piece.length == 1 and not piece.skip else run(piece.step)
        result.narrow(piece.axis, piece.start, piece.length).copy_(values.narrow(piece.axis, piece.skip, piece.length))
    return result


def slabs(tensor: torch.Tensor) -> tuple[torch.Tensor, ...]:
    """Views that together make up the tensor. Tensors of one shape are cut alike."""
    if tensor.numel() <= PIECE:
        return (tensor,)
    return tensor.chunk(ceil_div(tensor.numel(), PIECE), tensor.shape.index(max(tensor.shape)))


def where_true(test: Callable[..., torch.Tensor], *tensors: torch.Tensor) -> torch.Tensor:
    """An element-wise test of tensors of one shape, slab by slab."""
    result = torch.empty_like(tensors[0], dtype=torch.bool)
    for place, *operands in zip(slabs(result), *map(slabs, tensors), strict=True):
        place.copy_(test(*operands))
    return result
