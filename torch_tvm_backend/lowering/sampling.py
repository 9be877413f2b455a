"""`grid_sample` and `embedding_bag`."""

from __future__ import annotations

from ..ir import expr as E
from ..ir.expr import Expr
from ..ir.steps import Loop
from ..ir.view import FLOAT_TYPES, View, allocate
from ..ops.bags import Bags
from .builder import Builder
from .indexing import checked_index
from .registry import lowers, require
from .windows import interpolate

_LINEAR, _NEAREST = 0, 1
_ZEROS, _REFLECTION = 0, 2
_SUM, _MEAN, _MAX = 0, 1, 2
_FAR_OUTSIDE = -100.0
_CPU_CHANNELS = 4
_LONGEST_SIDE = 2**24  # float32 holds every position up to it


def _reflected(at: Expr, low: float, span: float) -> Expr:
    distance = E.apply("abs", at - low)
    extra, flips = E.apply("fmod", distance, span), E.apply("floor", distance / span)
    return E.where(E.apply("eq", E.apply("fmod", flips, 2), 0), extra, span - extra) + low


def _in_pixels(at: Expr, size: int, padding: int, align_corners: bool) -> Expr:
    at = (at + 1) * ((size - 1) / 2) if align_corners else ((at + 1) * size - 1) * 0.5
    if padding == _REFLECTION and size > 1:
        at = _reflected(at, 0, size - 1) if align_corners else _reflected(at, -0.5, size)
    return at if padding == _ZEROS else E.apply("min", E.where(at > 0, at, 0), size - 1)  # NaN becomes 0


@lowers("grid_sampler_2d", "grid_sampler_3d")
def grid_sample(b: Builder, x: View, grid: View, mode: int, padding: int, align_corners: bool) -> View:
    require(mode in (_LINEAR, _NEAREST), "bicubic interpolation")
    require(x.dtype == grid.dtype and x.dtype in FLOAT_TYPES, "integer or mixed operands")
    require(max(x.shape[2:]) < _LONGEST_SIDE, "a very long side")
    # At a point that is not finite, PyTorch's vectorized 2-d kernel for the CPU gives NaN, and its others give 0.
    passes_nan = not b.settings.on_gpu and x.rank == 4
    is_worth_it = b.settings.standalone or not passes_nan or x.shape[1] <= _CPU_CHANNELS
    require(is_worth_it, "PyTorch's CPU kernel finds a point once for all channels")
    nearest, neighbours = {}, []
    for axis in range(2, x.rank):
        given = b.read(grid.select(x.rank - 1, x.rank - 1 - axis).unsqueeze(1), "float32")
        at = _in_pixels(given, x.shape[axis], padding, align_corners)
        near = E.where(E.apply("abs", at) <= _LONGEST_SIDE, at, _FAR_OUTSIDE) if padding == _ZEROS else at
        if mode == _NEAREST:
            nearest[axis] = E.cast(E.apply("nearbyint", near), "int32")
        else:
            low, at = E.cast(E.apply("floor", near), "int32"), at if passes_nan else near
            fraction = at - E.apply("floor", at)
            neighbours.append([(low, 1 - fraction), (low + 1, fraction)])
    return b.compute(E.gather(x, b.shape, nearest), x) if mode == _NEAREST else interpolate(b, x, neighbours)


@lowers("cudnn_grid_sampler")
def cudnn_grid_sample(b: Builder, x: View, grid: View) -> View:
    return grid_sample(b, x, grid, _LINEAR, _ZEROS, True)


def _bag_size(b: Builder, offsets: View) -> int | None:
    """The size of every bag, if the offsets come from `arange`, as they do for a matrix of indices."""
    producer = next((step for step in reversed(b.steps) if offsets.buffer in step.writes()), None)
    if not isinstance(producer, Loop) or producer.out != offsets or not offsets.covers_buffer:
        return None
    value = producer.value.args[0] if producer.value.op == "cast" else producer.value
    return value.attr[0][0] if value.op == "index" and value.attr[1] == 0 else None


def _takes_bags(b: Builder) -> bool:
    """On the CPU, PyTorch's kernel is several times faster."""
    return b.settings.on_gpu


@lowers("_embedding_bag", "_embedding_bag_forward_only")
def embedding_bag(
    b: Builder,
    table: View,
    indices: View,
    offsets: View,
    scale_grad_by_freq: bool = False,
    mode: int = _SUM,
    sparse: bool = False,
    per_sample_weights: View | None = None,
    include_last_offset: bool = False,
    padding_idx: int = -1,
) -> tuple[View | None, ...]:
    require(_takes_bags(b), "PyTorch's CPU kernel is faster")
    require(b.dtype in FLOAT_TYPES and mode != _MAX, "integers, or the largest of each bag")
    (bags, features), size, out = b.shape, _bag_size(b, offsets), allocate(b.dtype, b.shape)
    is_even = size is not None and indices.shape == (bags * size,)
    shape = (bags, indices.numel // bags, features) if is_even else (indices.numel, features)

    def by_item(vector: View) -> View:
        return vector.split(0, *shape[:-1]).unsqueeze(len(shape) - 1).expand(shape)

    if not is_even:
        require(indices.numel < 2**30 and (mode == _SUM or padding_idx < 0), "many items, or a mean with padding")
    row = checked_index(b, by_item(indices), table.shape[0], error=RuntimeError)
    term = E.gather(table.unsqueeze(0) if is_even else table, shape, {len(shape) - 2: row})
    term = term * E.load(by_item(per_sample_weights)) if per_sample_weights else term
    count: Expr | int = shape[-2]
    if padding_idx >= 0:
        counts = E.apply("ne", row, padding_idx)
        term, count = E.where(counts, term, 0), E.apply("max", E.reduce("sum", E.cast(counts, "float32")), 1)
    if is_even:
        total = E.reduce("sum", term)
        b.emit(Loop(out.unsqueeze(1).expand(shape), total / count if mode == _MEAN else total, (1,)))
    else:
        b.emit(Bags(term, indices.numel, offsets, out, mode == _MEAN))
    return out, None, None, None
