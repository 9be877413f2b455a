"""Large ops in pieces. The float32 temporaries of a check are several times the size of the op's own tensors."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

import torch

from ..ir import domain
from ..ir.steps import Loop
from ..ir.view import ceil_div
from .contraction import Contraction, Conv, Matmul

PIECE = 2**23  # elements


@dataclass(frozen=True)
class Piece:
    """From `skip` on, the step's results along `axis` are `length` of the whole op's, from `start` on."""

    step: Loop | Contraction
    axis: int
    start: int
    length: int
    skip: int = 0


def spans(size: int, elements: int) -> list[tuple[int, int]]:
    """The starts and lengths that cut an axis of a tensor with so many elements."""
    length = max(1, size * PIECE // elements)
    return [(start, min(length, size - start)) for start in range(0, size, length)]


def _of_loop(loop: Loop) -> Iterator[Piece]:
    kept = [d for d, stride in enumerate(loop.out.strides) if stride and d not in loop.reduced]
    if kept:
        axis = max(kept, key=loop.shape.__getitem__)
        for start, length in spans(loop.shape[axis], loop.out.numel):
            yield Piece(domain.narrow(loop, axis, start, length), axis, start, length)


def _of_matmul(step: Matmul) -> Iterator[Piece]:
    out = step.epilogue.out
    by_axis = (
        max(out.numel, step.x.numel, step.weight.numel),
        max(out.numel, step.x.numel),
        max(out.numel, step.weight.numel),
    )
    axis = 0 if out.shape[0] * PIECE >= by_axis[0] else 1 if step.x.numel > step.weight.numel else 2
    for start, length in spans(out.shape[axis], by_axis[axis]):
        x = step.x if axis == 2 else step.x.narrow(axis, start, length)
        weight = step.weight if axis == 1 else step.weight.narrow(axis, start, length)
        epilogue = domain.narrow(step.epilogue, axis, start, length)
        yield Piece(replace(step, x=x, weight=weight, epilogue=epilogue), axis, start, length)


def _band(conv: Conv, start: int, length: int) -> Piece:
    """Rows of the output, from a band of the input with margins so wide that its own padding spoils none of them."""
    stride, rows, height = conv.stride[0], conv.epilogue.shape[2], conv.x.shape[2]
    down, up = (1, stride) if conv.transposed else (stride, 1)  # so many input rows make so many output rows
    margin = conv.dilation[0] * conv.weight.shape[2] + abs(conv.padding[0]) + stride
    above = max(0, start // up - margin)
    below = max(0, min((rows - start - length) // up - margin, (height - 1) // down - above))
    x = conv.x.narrow(2, above * down, height - (above + below) * down)
    epilogue = domain.narrow(conv.epilogue, 2, above * up, rows - (above + below) * up)
    return Piece(replace(conv, x=x, epilogue=epilogue), 2, start, length, start - above * up)


def _of_conv(conv: Conv) -> Iterator[Piece]:
    images, elements = conv.x.shape[0], max(conv.x.numel, conv.epilogue.out.numel)
    if images > 1:
        for start, length in spans(images, elements):
            x, epilogue = conv.x.narrow(0, start, length), domain.narrow(conv.epilogue, 0, start, length)
            yield Piece(replace(conv, x=x, epilogue=epilogue), 0, start, length)
    else:
        bands = (_band(conv, start, length) for start, length in spans(conv.epilogue.shape[2], elements))
        yield from (band for band in bands if band.step.outputs() != conv.outputs())


def pieces_of(step: Loop | Contraction) -> list[Piece]:
    """None for a small op, and for one that cannot be cut."""
    if isinstance(step, Loop):
        pieces = list(_of_loop(step))
    elif isinstance(step, Matmul):
        pieces = list(_of_matmul(step))
    else:
        pieces = list(_of_conv(step)) if isinstance(step, Conv) and not step.offsets else []
    (out,) = step.outputs()
    covers = len(pieces) > 1 and sum(piece.length for piece in pieces) == out.shape[pieces[0].axis]  # type: ignore[union-attr]
    return pieces if covers else []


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
