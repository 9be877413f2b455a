"""`flatten_dense_tensors` and `split_with_sizes_copy`: many tensors copied into one, and out of it again."""

from __future__ import annotations

from itertools import accumulate

from ..ir.steps import Loop, copy
from ..ir.view import View, allocate
from ..ops.group.bundle import bundled, is_small
from .builder import Builder
from .registry import lowers


def _emit_together(b: Builder, copies: list[Loop]) -> None:
    """Passes leave a bundle alone, so the steps around it keep their own buffers and fuse as usual."""
    for step in bundled(copies) if b.settings.bundles and all(map(is_small, copies)) else copies:
        b.emit(step)


@lowers("flatten_dense_tensors")
def pack(b: Builder, pieces: list[View]) -> View:
    out, flat = allocate(b.dtype, b.shape), [b.reshape(piece, (piece.numel,)) for piece in pieces]
    starts = accumulate((piece.numel for piece in pieces), initial=0)
    _emit_together(b, [copy(piece, out.narrow(0, at, piece.numel)) for piece, at in zip(flat, starts, strict=False)])
    return out


@lowers("split_with_sizes_copy")
def unpack(b: Builder, x: View, sizes: list[int], dim: int = 0) -> list[View]:
    pieces = [x.narrow(dim % x.rank, at, size) for size, at in zip(sizes, accumulate(sizes, initial=0), strict=False)]
    results = [allocate(x.dtype, piece.shape) for piece in pieces]
    _emit_together(b, list(map(copy, pieces, results)))
    return results
