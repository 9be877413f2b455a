"""PyTorch's tile-packed int4 weights, as `_convert_weight_to_int4pack` lays them out for CUDA (tinygemm).

`words` is int32 of shape (columns / 8, depth / 128, 32, 4): for 8 columns and 128 of depth, the 16 bytes of each lane
of a warp, already in the order of mma.sync's fragments. `scales` is (groups, columns, 2): a scale and an offset for
each group along the depth. A weight is (nibble - 8) * scale + offset.
"""

from __future__ import annotations

from . import expr as E
from .steps import Loop
from .view import View, allocate, dense_strides

TILE_COLUMNS, TILE_DEPTH = 8, 128
GROUP_SIZES = (32, 64, 128, 256)


def matrix_shape(words: View) -> tuple[int, int]:
    """(depth, columns)"""
    return words.shape[1] * TILE_DEPTH, words.shape[0] * TILE_COLUMNS


def group_size(words: View, scales: View) -> int:
    return matrix_shape(words)[0] // scales.shape[0]


def unpacked(words: View, scales: View) -> tuple[Loop, View]:
    """A loop that dequantizes dense operands, and its result as (depth, columns)."""
    (depth, columns), group = matrix_shape(words), group_size(words, scales)
    word_steps, tile_steps = min(group, TILE_DEPTH) // 32, max(group // TILE_DEPTH, 1)
    groups_in_tile = 4 // word_steps
    # For each axis: its size, and its stride among the words, among the scales and in the bits of a word.
    axes = [
        (columns // TILE_COLUMNS, depth, 2 * TILE_COLUMNS, 0),
        (TILE_COLUMNS, 16, 2, 0),
        (words.shape[1] // tile_steps, 128 * tile_steps, 2 * columns * groups_in_tile, 0),
        (tile_steps, 128, 0, 0),
        (groups_in_tile, word_steps, 2 * columns, 0),
        (word_steps, 1, 0, 0),
        (4, 0, 0, 4),  # pairs of nibbles in a word, 8 of depth apart
        (4, 4, 0, 0),  # lanes that share a column
        (2, 0, 0, 16),
    ]
    shape, word_strides, scale_strides, bit_strides = zip(*axes, strict=True)
    word = E.load(View(words.buffer, shape, word_strides, words.offset))
    scale, offset = (E.load(View(scales.buffer, shape, scale_strides, scales.offset + n)) for n in range(2))
    nibble = E.apply("shift_right", word, E.index(bit_strides)) & 15
    out = allocate(scales.dtype, shape)
    loop = Loop(out, E.cast(nibble - 8, "float32") * scale + offset)
    return loop, View(out.buffer, (depth, columns), (1, depth))


def packed_operands(loop: Loop, matrix: View) -> tuple[View, View] | None:
    """The words and scales, if `loop` and `matrix` are what `unpacked` gives for them."""
    views = [node.attr for node in E.loads(loop.value)]
    if len(views) != 3 or views[0].dtype != "int32" or loop.out.rank != 9:
        return None
    (depth, columns), sizes = matrix.shape, loop.shape
    shapes = (sizes[0], sizes[2] * sizes[3], 32, 4), (sizes[2] * sizes[4], sizes[0] * TILE_COLUMNS, 2)
    words, scales = (
        View(view.buffer, shape, dense_strides(shape), view.offset) for view, shape in zip(views, shapes, strict=False)
    )
    if matrix_shape(words) != (depth, columns) or matrix.strides != (1, depth) or matrix.offset:
        return None
    again = unpacked(words, scales)[0]
    return (words, scales) if again.value is loop.value and loop.out.has_strides(again.out.strides) else None
