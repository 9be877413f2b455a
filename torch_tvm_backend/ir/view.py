"""Memory: buffers, and strided views of them."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from enum import StrEnum

from .dtypes import DTYPES
from .size import Size, highest, hint, largest, lowest

Shape = tuple[int, ...]  # here and wherever a size, a stride or an offset stands, an int may be a `Size`

ITEM_SIZES = {name: dtype.bits // 8 for name, dtype in DTYPES.items()}
HALF_TYPES = ("float16", "bfloat16")
FLOAT_TYPES = (*HALF_TYPES, "float32")  # those that PyTorch has arithmetic for
ALIGNMENT = 16  # bytes; kernels may assume that every buffer starts on such a boundary


class Role(StrEnum):
    INPUT = "input"
    WEIGHT = "weight"  # a weight or a constant, or something computed from those alone
    STATE = "state"  # an input that the graph writes in place
    TEMPORARY = "temporary"
    OUTPUT = "output"


@dataclass(frozen=True)
class Layout:
    """How a tensor lies in memory. The dtype is any of PyTorch's."""

    dtype: str
    shape: Shape
    strides: Shape


@dataclass(eq=False)
class Buffer:
    """A flat array."""

    dtype: str
    size: int
    role: Role = Role.TEMPORARY

    @property
    def static(self) -> bool:
        return self.role is Role.WEIGHT

    @property
    def nbytes(self) -> int:
        return self.size * ITEM_SIZES[self.dtype]


@dataclass(eq=False)
class Opaque:
    """A value that only PyTorch handles: a scalar, or a tensor of another dtype, device or of unknown size."""

    role: Role = Role.TEMPORARY
    layout: Layout | None = None  # of a tensor of known size on the graph's device, which a CUDA graph can address

    @property
    def static(self) -> bool:
        return self.role is Role.WEIGHT


Value = Buffer | Opaque


@dataclass(frozen=True)
class View:
    buffer: Buffer
    shape: Shape
    strides: Shape
    offset: int = 0

    @property
    def dtype(self) -> str:
        return self.buffer.dtype

    @property
    def itemsize(self) -> int:
        return ITEM_SIZES[self.dtype]

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def numel(self) -> int:
        return math.prod(self.shape)

    @property
    def distinct(self) -> int:
        """The number of elements, not counting repeats made by broadcasting."""
        return math.prod(size for size, stride in zip(self.shape, self.strides, strict=True) if stride)

    @property
    def end(self) -> int:
        """One past the last element touched."""
        return self.offset + extent(self.shape, self.strides)

    @property
    def covers_buffer(self) -> bool:
        """Whether it reaches each element of the buffer once, broadcasting aside."""
        expected = 1
        axes = ((t, n) for n, t in zip(self.shape, self.strides, strict=True) if n != 1 and t)
        for stride, size in sorted(axes, key=lambda axis: hint(axis[0])):
            if stride != expected:
                return False
            expected *= size
        return self.offset == 0 and expected == self.buffer.size

    @property
    def can_be_allocated(self) -> bool:
        """Whether a library's own result can stand in for the buffer."""
        return self.covers_buffer and self.buffer.role is not Role.STATE

    def without_repeats(self) -> View:
        return replace(self, shape=tuple(n if t else 1 for n, t in zip(self.shape, self.strides, strict=True)))

    def has_strides(self, strides: Sequence[int]) -> bool:
        return all(n == 1 or a == b for n, a, b in zip(self.shape, self.strides, strides, strict=True))

    def is_laid_out_as(self, other: View) -> bool:
        """Whether it takes the same places in its buffer, which is of the same type and size."""
        same = (self.dtype, self.buffer.size, self.shape) == (other.dtype, other.buffer.size, other.shape)
        return same and self.offset == other.offset and self.has_strides(other.strides)

    def rows_are_aligned(self) -> bool:
        """Whether the last axis is contiguous and each row starts on an ALIGNMENT boundary."""
        starts = [self.offset, *(t for n, t in zip(self.shape[:-1], self.strides[:-1], strict=True) if n != 1)]
        contiguous = self.shape[-1] == 1 or self.strides[-1] == 1
        return contiguous and all(start * self.itemsize % ALIGNMENT == 0 for start in starts)

    def order(self) -> Shape:
        """Axes from the outermost in memory to the innermost."""
        return tuple(sorted(range(self.rank), key=lambda d: -hint(self.strides[d])))

    def permute(self, *axes: int) -> View:
        return replace(self, shape=tuple(self.shape[d] for d in axes), strides=tuple(self.strides[d] for d in axes))

    def expand(self, shape: Sequence[int]) -> View:
        new = len(shape) - self.rank
        strides = (0,) * new + tuple(t if n != 1 else 0 for n, t in zip(self.shape, self.strides, strict=True))
        return View(self.buffer, tuple(shape), strides, self.offset)

    def narrow(self, axis: int, start: int, length: int, step: int = 1) -> View:
        stride = self.strides[axis]
        shape, strides = put(self.shape, axis, length), put(self.strides, axis, stride * step)
        return View(self.buffer, shape, strides, self.offset + start * stride)

    def unsqueeze(self, axis: int) -> View:
        shape, strides = (*self.shape[:axis], 1, *self.shape[axis:]), (*self.strides[:axis], 0, *self.strides[axis:])
        return replace(self, shape=shape, strides=strides)

    def select(self, axis: int, position: int) -> View:
        rest = [d for d in range(self.rank) if d != axis]
        return self.narrow(axis, position, 1).permute(*rest)

    def split(self, axis: int, *sizes: int) -> View:
        strides = (step * self.strides[axis] for step in dense_strides(sizes))
        return View(self.buffer, put(self.shape, axis, *sizes), put(self.strides, axis, *strides), self.offset)

    def reshape(self, shape: Sequence[int]) -> View | None:
        """The same elements in another shape, or None if strides cannot express that."""
        strides = reshape_strides(self.shape, self.strides, shape)
        return None if strides is None else replace(self, shape=tuple(shape), strides=strides)


def put(values: Sequence[int], axis: int, *new: int) -> Shape:
    return (*values[:axis], *new, *values[axis + 1 :])


def extent(shape: Sequence[int], strides: Sequence[int]) -> int:
    if 0 in shape:
        return 0
    return 1 + sum((size - 1) * largest(stride, 0) for size, stride in zip(shape, strides, strict=True))


def dense_strides(shape: Sequence[int], order: Sequence[int] | None = None) -> Shape:
    strides, step = [0] * len(shape), 1
    for axis in reversed(range(len(shape)) if order is None else order):
        strides[axis] = step
        step *= largest(shape[axis], 1)
    return tuple(strides)


def reshape_strides(shape: Sequence[int], strides: Sequence[int], new_shape: Sequence[int]) -> Shape | None:
    pending = [(size, stride) for size, stride in zip(shape, strides, strict=True) if size != 1]
    result, size, stride = [], 1, 0
    for wanted in reversed(new_shape):
        while size % wanted:
            if not pending:  # sizes that vary may be equal in a way that they do not show
                return None
            outer_size, outer_stride = pending.pop()
            if size == 1:
                stride = outer_stride
            elif outer_stride != stride * size:
                return None
            size *= outer_size
        result.append(stride if wanted != 1 else 0)
        size, stride = size // wanted, stride * wanted
    return tuple(reversed(result))


def allocate(dtype: str, shape: Sequence[int], order: Sequence[int] | None = None) -> View:
    """A dense view of a new buffer."""
    return allocate_strided(dtype, shape, dense_strides(shape, order))


def allocate_strided(dtype: str, shape: Sequence[int], strides: Sequence[int]) -> View:
    return View(Buffer(dtype, extent(shape, strides)), tuple(shape), tuple(strides))


def allocate_rows(dtype: str, shape: Sequence[int]) -> View:
    """A view of a new buffer, with each row padded to start on an ALIGNMENT boundary."""
    pitch = round_up(shape[-1], ALIGNMENT // ITEM_SIZES[dtype])
    return allocate(dtype, (*shape[:-1], pitch)).narrow(len(shape) - 1, 0, shape[-1])


def whole(buffer: Buffer) -> View:
    return View(buffer, (buffer.size,), (1,))


def channels_last(rank: int) -> Shape:
    return (0, *range(2, rank), 1)


def dimensions(shape: Sequence[int]) -> str:
    return "x".join(f"{lowest(n)}..{highest(n)}" if isinstance(n, Size) else str(n) for n in shape) or "scalar"


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def round_up(a: int, multiple: int) -> int:
    return ceil_div(a, multiple) * multiple
