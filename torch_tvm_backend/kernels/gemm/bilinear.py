"""The gathering half of deformable convolution: 16 bytes of channels, sampled between pixels."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence

from ...ir.view import ALIGNMENT
from ...ops.contraction import Conv
from ..codegen.code import GpuCode, Tir, convert, div, every, extern, select, within
from ..codegen.emitter import constant, storage_type
from ..codegen.gpu_emitter import GpuEmitter
from ..cuda.mma_sync import read_channels
from .implicit import Gemm


def can_sample(conv: Conv) -> bool:
    """The channels of one vector must share their offsets."""
    assert conv.offsets is not None
    offset_groups = conv.offsets.shape[1] // (2 * conv.weight.shape[2] * conv.weight.shape[3])
    return offset_groups == 1 or conv.x.shape[1] // offset_groups * conv.x.itemsize % ALIGNMENT == 0


class BilinearSampler:
    """Serves `count` pixels for each thread. Offsets are read one step ahead of their use, to hide their latency."""

    def __init__(self, code: GpuCode, gemm: Gemm, count: int) -> None:
        assert gemm.offsets is not None
        self._code, self._gemm, self._emitter = code, gemm, GpuEmitter(code)
        self._fields = [gemm.offsets.select(3, 0), gemm.offsets.select(3, 1), *([gemm.mask] if gemm.mask else [])]
        self._held = [code.registers(storage_type(view.dtype), count) for view in self._fields]

    def read_offsets(self, number: int, pixel: Sequence[Tir], tap: Tir, group: Tir, channel: Tir) -> None:
        groups, channels, offset_groups = self._gemm.groups, self._gemm.x.shape[4], self._fields[0].shape[1]
        offset_group = div(group * channels + channel, groups * channels // offset_groups) if offset_groups > 1 else 0
        for view, held in zip(self._fields, self._held, strict=True):
            position = self._code.position(view, [pixel[0], offset_group, tap, *pixel[1:]])
            self._code.store(held, number, self._code.memory[view.buffer].load(storage_type(view.dtype), position))

    def _neighbours(self, whole: Tir, offset: Tir) -> list[tuple[Tir, Tir]]:
        """The two pixels along one axis, each with its weight."""
        code, far = self._code, constant(2.0**24, "float32")
        offset = code.let(extern("float32", "min_or_nan", extern("float32", "max_or_nan", offset, -far), far))
        floor = code.let(extern("float32", "floorf", offset))
        low, fraction = code.let(whole + convert(floor, "int32")), code.let(offset - floor)
        return [(low, code.let(1.0 - fraction)), (code.let(low + 1), fraction)]

    def sample(self, number: int, coordinates: Sequence[Tir], wanted: Tir) -> Callable[[], Tir]:
        """Start the four loads around (group, image, y, x, channel) plus its offset. The result blends them."""
        code, emitter, x = self._code, self._emitter, self._gemm.x
        group, image, whole_y, whole_x, channel = coordinates
        fields = [
            code.let(emitter.from_storage(held[number], v.dtype))
            for v, held in zip(self._fields, self._held, strict=True)
        ]
        width = ALIGNMENT // x.itemsize
        corners = []
        rows, columns = self._neighbours(whole_y, fields[0]), self._neighbours(whole_x, fields[1])
        for (row, row_weight), (column, column_weight) in itertools.product(rows, columns):
            inside = every(wanted, within(row, x.shape[2]), within(column, x.shape[3]))
            raw = read_channels(code, x, [group, image, row, column, channel], inside)
            weight = row_weight * column_weight
            corners.append((raw, code.let(select(wanted, weight * fields[2] if self._gemm.mask else weight, 0))))

        def blend() -> Tir:
            terms = [[emitter.unpack(raw, x, width, n) * weight for raw, weight in corners] for n in range(width)]
            return emitter.pack([code.let(sum(each[1:], each[0])) for each in terms], x)

        return blend
