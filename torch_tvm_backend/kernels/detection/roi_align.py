"""RoIAlign on the GPU. A thread averages the samples of one bin, for a few channels."""

from __future__ import annotations

import itertools
import math
from dataclasses import replace

from tvm import tirx

from ...ir import expr as E
from ...ir.size import gcd, hint
from ...ir.steps import Launch, Step, copy
from ...ir.target import Target
from ...ir.view import ALIGNMENT, allocate, ceil_div, channels_last
from ...ops.detection import RoiAlign
from ..codegen.code import GpuCode, Tir, convert, extern, select, within
from ..codegen.emitter import Tile, constant
from ..codegen.gpu_emitter import GpuEmitter
from ..family import Config, Family

_BLOCK = 128
_UNROLLED_SAMPLES = 2


def _float(value: float) -> Tir:
    return constant(value, "float32")


class _Axis:
    """Where one bin's samples lie along y or x."""

    def __init__(self, code: GpuCode, step: RoiAlign, axis: int, low: Tir, high: Tir, number: Tir) -> None:
        self._code, self._size = code, step.x.shape[axis]
        start, end = (code.let(edge * _float(step.scale) - _float(0.5 * step.aligned)) for edge in (low, high))
        length = end - start if step.aligned else extern("float32", "fmaxf", end - start, _float(1))
        self._bin = code.let(length / _float(step.out.shape[axis]))
        self._first = code.let(start + convert(number, "float32") * self._bin)
        self.samples = step.samples or code.let(convert(extern("float32", "ceilf", self._bin), "int32"))

    def neighbours(self, sample: Tir) -> tuple[Tir, list[tuple[Tir, Tir]]]:
        """Whether the sample is within a pixel of the image, and the two pixels that it blends, with their shares."""
        let, last = self._code.let, self._size - 1
        at = let(
            self._first + (convert(sample, "float32") + _float(0.5)) * self._bin / convert(self.samples, "float32")
        )
        inside = let(tirx.Not(tirx.Or(at < _float(-1), at > _float(self._size))))
        at = let(extern("float32", "min_or_nan", extern("float32", "max_or_nan", at, _float(0)), _float(last)))
        low = let(tirx.max(convert(at, "int32"), 0))
        fraction = let(at - convert(low, "float32"))
        return inside, [(low, let(_float(1) - fraction)), (let(tirx.min(low + 1, last)), fraction)]


def generate(step: RoiAlign, config: Config, target: Target) -> GpuCode:
    width, (regions, channels, height, across) = config["width"], step.out.shape
    counts = (regions, channels // width, height, across)
    order = channels_last(4) if step.x.strides[1] == 1 else range(4)
    code = GpuCode(step, ceil_div(math.prod(counts), _BLOCK), _BLOCK)
    emitter, number = GpuEmitter(code), code.let(convert(code.block, code.index_type) * _BLOCK + code.thread)
    code.grid_dependency_sync()
    with code.when(number < math.prod(counts)):
        place = dict(zip(order, code.unravel(number, [counts[axis] for axis in order]), strict=True))
        channel = code.let(place[1] * width)
        image, left, top, right, bottom = emitter.values(E.load(step.regions), Tile([place[0], 0], (1, 5)))
        image = code.let(convert(image, "int32"))
        code.call("assert_index", within(image, step.x.shape[0]))
        ys, xs = _Axis(code, step, 2, top, bottom, place[2]), _Axis(code, step, 3, left, right, place[3])
        sums, kind = code.filled(width), "unrolled" if 0 < step.samples <= _UNROLLED_SAMPLES else "serial"
        with code.loop(ys.samples, kind) as row, code.loop(xs.samples, kind) as column:
            (inside_y, rows), (inside_x, columns) = ys.neighbours(row), xs.neighbours(column)
            terms = []
            for (y, share_y), (x, share_x) in itertools.product(rows, columns):
                values = emitter.values(E.load(step.x), Tile([image, channel, y, x], (1, width, 1, 1)))
                terms.append([code.let(share_y * share_x) * value for value in values])
            for n, (first, *others) in enumerate(zip(*terms, strict=True)):
                code.store(sums, n, sums[n] + select(tirx.And(inside_y, inside_x), sum(others, first), _float(0)))
        count = code.let(convert(tirx.max(convert(ys.samples * xs.samples, "int32"), 1), "float32"))
        means = [code.let(sums[n] / count) for n in range(width)]
        emitter.store(step.out, Tile([place[0], channel, place[2], place[3]], (1, width, 1, 1)), means)
    return code


def configs(step: Step, target: Target) -> list[Config]:
    """A channels-last copy of x pays where the regions read much of it."""
    if not isinstance(step, RoiAlign) or not target.is_gpu:
        return []
    width = gcd(step.x.shape[1], ALIGNMENT // step.x.itemsize)
    as_it_lies = {"width": width, "copy": False}
    if step.x.strides[1] == 1:
        return [as_it_lies]
    both = [{"width": width, "copy": True}, as_it_lies]
    return both if 8 * hint(step.out.numel) > hint(step.x.numel) and width > 1 else both[::-1]


def expand(step: RoiAlign, config: Config, target: Target) -> list[Step]:
    if not config["copy"]:
        return [Launch("roi_align", generate, step, config)]
    x = allocate(step.x.dtype, step.x.shape, channels_last(4))
    return [copy(step.x, x), Launch("roi_align", generate, replace(step, x=x), config)]


FAMILY = Family("roi_align", configs, expand, quick=2)
