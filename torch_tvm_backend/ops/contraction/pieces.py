"""Cuts a large matmul or conv into pieces for its reference."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from ...ir import domain
from .. import pieces
from ..pieces import Piece, spans
from . import Contraction, Conv, Matmul


def _of_matmul(step: Matmul) -> Iterator[Piece]:
    out = step.epilogue.out
    by_axis = (
        max(out.numel, step.x.numel, step.weight.numel),
        max(out.numel, step.x.numel),
        max(out.numel, step.weight.numel),
    )
    axis = 0 if out.shape[0] * pieces.PIECE >= by_axis[0] else 1 if step.x.numel > step.weight.numel else 2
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


def cut(step: Contraction) -> Iterator[Piece]:
    if isinstance(step, Matmul):
        yield from _of_matmul(step)
    elif isinstance(step, Conv) and not step.offsets:
        yield from _of_conv(step)
