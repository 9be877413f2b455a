"""Float tensors that are known to be 8-bit integers times a scale, so that an op can work on the integers."""

from __future__ import annotations

from dataclasses import replace

from ..ir import domain
from ..ir import expr as E
from ..ir.steps import Loop
from ..ir.view import View, allocate_strided
from .builder import Builder, Dequantized


def dequantize(b: Builder, integers: View, scale: View, zero_point: int, dtype: str) -> View:
    """(integers - zero_point) * scale. The result is dead code if all of its readers take the integers."""
    if not integers.covers_buffer or integers.distinct != integers.numel:
        integers = b.compute(E.load(integers), integers, dtype=integers.dtype, shape=integers.shape)
    out, scale = allocate_strided(dtype, integers.shape, integers.strides), scale.expand(integers.shape)
    value = E.cast(E.load(integers), "float32")
    b.emit(Loop(out, (value - zero_point if zero_point else value) * E.load(scale)))
    if integers.dtype in ("int8", "uint8") and dtype == "float32":
        b.dequantized[out.buffer] = Dequantized(integers, scale, zero_point)
    return out


def integers_of(b: Builder, x: View, scale_axis: int | None = None) -> Dequantized | None:
    """What a view of a dequantized tensor is made of, if its scale varies along no other axis than `scale_axis`."""
    whole = b.dequantized.get(x.buffer)
    if whole is None:
        return None
    scale = View(whole.scale.buffer, x.shape, (0,) * x.rank, whole.scale.offset)
    if whole.scale.distinct > 1:
        mapping = domain.locate(x, whole.integers)
        if mapping is None:
            return None
        scale = View(scale.buffer, x.shape, *mapping.carry(whole.scale.strides, whole.scale.offset))
    if any(stride for axis, stride in enumerate(scale.strides) if axis != scale_axis):
        return None
    return Dequantized(replace(x, buffer=whole.integers.buffer), scale, whole.zero_point)
