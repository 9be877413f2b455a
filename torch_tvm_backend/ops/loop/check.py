"""A loop's reference."""

from __future__ import annotations

from collections.abc import Iterator

import torch

from ...ir import domain
from ...ir.steps import Loop
from ..comparison import compare
from ..pieces import Piece, in_pieces, spans
from ..reference import Noise, Tensors, device_of, expected
from .interpreter import Interpreter
from .scatters import compare_stores, scattered


def _cut(loop: Loop) -> Iterator[Piece]:
    kept = [d for d, stride in enumerate(loop.out.strides) if stride and d not in loop.reduced]
    if kept:
        axis = max(kept, key=loop.shape.__getitem__)
        for start, length in spans(loop.shape[axis], loop.out.numel):
            yield Piece(domain.narrow(loop, axis, start, length), axis, start, length)


@expected.register
def _(step: Loop, tensors: Tensors, noise: Noise = None) -> list[torch.Tensor]:
    if step.place:
        return [scattered(step, step, tensors, noise)]
    return [in_pieces(step, _cut, lambda loop: Interpreter(loop, tensors, None, noise).run(), device_of(tensors))]


compare.register(Loop, compare_stores)
