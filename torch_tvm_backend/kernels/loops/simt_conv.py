"""Convs with short sums on the GPU's scalar units: in 2-d or 3-d, grouped, dilated or transposed, in any layout.

They serve where tensor cores would wait for a copy to channels-last, or may not round. A block keeps a few filters in
shared memory. A thread sums a column of outputs for all of them, and a warp's threads lie side by side along x.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, replace

from tvm import tirx

from ...ir import expr as E
from ...ir.size import hint
from ...ir.steps import Launch, Step
from ...ir.target import Target
from ...ir.view import FLOAT_TYPES, View, ceil_div, put
from ...ops.contraction import Conv
from ..codegen.code import GpuCode, Tir, convert, div, equal, every, lane, mod, select, vector_type, within
from ..codegen.emitter import Tile, constant, storage_type
from ..codegen.gpu_emitter import GpuEmitter
from ..family import VENDOR, Config, Family, distinct, largest_divisor
from ..gemm.implicit import check_conv_sizes, has_phases

_THREADS, _RESIDENT = 128, 3  # blocks on a multiprocessor, which leaves a thread 168 registers
_SUMS, _MOST_ROWS, _MOST_PRODUCTS = 96, 8, 1024  # of a thread; the last in one turn of its loop
_FILTERS = (16, 32, 8)  # of a block, at most
_SHARED_BYTES = 2**15
_FEW_CHANNELS = 16  # of a group; with more, a tensor-core template wins if there is one
_LEAST_OUTPUTS = 2**12  # for each multiprocessor


@dataclass(frozen=True)
class _Axis:
    """One spatial axis. An output's k-th product takes tap `first tap + k * tap_step` and likewise an input."""

    transposed: bool
    inputs: int
    outputs: int
    taps: int
    stride: int
    padding: int
    dilation: int

    @property
    def tap_step(self) -> int:
        return self.stride // math.gcd(self.stride, self.dilation) if self.transposed else 1

    @property
    def input_step(self) -> int:
        return -self.dilation * self.tap_step // self.stride if self.transposed else self.dilation

    @property
    def period(self) -> int:
        """Outputs so far apart take the same taps."""
        return self.stride if self.transposed else 1

    @property
    def most_products(self) -> int:
        return ceil_div(self.taps, self.tap_step)

    def start(self, code: GpuCode, output: Tir) -> tuple[Tir, Tir, Tir]:
        """An output's first input, its first tap and the number of its products."""
        if self.period == 1:
            sign = 1 if self.transposed else -1
            return code.let(output * self.stride + sign * self.padding), 0, self.taps
        shifted = code.let(convert(output, "int32") + self.padding)
        phase, tap = code.let(mod(shifted, self.stride)), self.taps
        for candidate in range(min(self.tap_step, self.taps)):
            tap = code.let(select(equal(phase, candidate * self.dilation % self.stride), candidate, tap))
        count = div(self.taps + self.tap_step - 1 - tap, self.tap_step)
        return code.let(div(shifted - tap * self.dilation, self.stride)), tap, code.let(count)


def _axes(conv: Conv) -> list[_Axis]:
    """Along z, y and x. A 2-d conv has one plane."""
    sizes = conv.x.shape[2:], conv.epilogue.shape[2:], conv.weight.shape[2:], conv.stride, conv.padding, conv.dilation
    axes = [_Axis(conv.transposed, *each) for each in zip(*sizes, strict=True)]
    return axes if conv.is_3d else [_Axis(False, 1, 1, 1, 1, 0, 1), *axes]


def _volume(view: View) -> View:
    return view if view.rank == 5 else view.unsqueeze(2)


def _filters_of(conv: Conv) -> View:
    """(group, channel, tap z, tap y, tap x, filter)"""
    weight = _volume(conv.weight).split(0, conv.groups, conv.weight.shape[0] // conv.groups)
    return weight.permute(0, 1, 3, 4, 5, 2) if conv.transposed else weight.permute(0, 2, 3, 4, 5, 1)


class _Kernel:
    def __init__(self, conv: Conv, filters: int, rows: int) -> None:
        self.conv, self.filters, self.rows, self.axes = conv, filters, rows, _axes(conv)
        self.x, self.weight, (deep, down, across) = _volume(conv.x), _filters_of(conv), self.axes
        columns = ceil_div(down.outputs, rows * down.period)
        self.grid = (self.x.shape[0], deep.outputs, columns, down.period, across.outputs)
        blocks = (ceil_div(math.prod(self.grid), _THREADS), conv.groups, self.weight.shape[5] // filters)
        code = self.code = GpuCode(conv, math.prod(blocks), _THREADS, min_blocks=_RESIDENT)
        self.emitter = GpuEmitter(code)
        block, self.group, self.chunk = code.unravel(code.block, blocks)  # those that read the same x run together
        self.number = code.let(convert(block, code.index_type) * _THREADS + convert(code.thread, code.index_type))

    def write(self) -> GpuCode:
        code, down = self.code, self.axes[1]
        code.grid_dependency_sync()
        self._load_filters()
        with code.when(self.number < math.prod(self.grid)):
            image, z, column, phase, x = (convert(n, "int32") for n in code.unravel(self.number, self.grid))
            y = code.let(column * (self.rows * down.period) + phase)
            self._store(image, (z, y, x), self._sums(image, (z, y, x)))
        return code

    def _load_filters(self) -> None:
        code, shape = self.code, (*self.weight.shape[1:5], self.filters)
        code.reserve_shared(math.prod(shape) * 4)
        with code.strided(math.prod(shape), code.thread, _THREADS) as number:
            *tap, own = code.unravel(number, shape)
            value = self.emitter.read(self.weight, self.group, *tap, code.let(self.chunk * self.filters + own))
            code.shared.store("float32", number, self.emitter.from_storage(value, self.weight.dtype))
        code.call("sync_block")

    def _factors(self, channel: Tir, *tap: Tir) -> list[Tir]:
        code, width, place = self.code, math.gcd(self.filters, 4), channel
        for at, axis in zip(tap, self.axes, strict=True):
            place = place * axis.taps + at
        count, dtype = self.filters // width, vector_type("float32", width)
        vectors = [code.let(code.shared.load(dtype, convert(place * count + n, "int32"))) for n in range(count)]
        return [lane(vector, n) for vector in vectors for n in range(width)]

    def _input(self, position: Tir, inside: Tir) -> Tir:
        raw = self.code.memory[self.x.buffer].load(storage_type(self.x.dtype), position)
        value = self.emitter.from_storage(raw, self.x.dtype)
        return self.code.let(value if inside is True else tirx.if_then_else(inside, value, constant(0, "float32")))

    def _sums(self, image: Tir, output: tuple[Tir, Tir, Tir]) -> Tir:
        """Row by row, each with all the filters. The taps along y are unrolled, so that the rows share their inputs."""
        code, (deep, down, across), channels = self.code, self.axes, self.weight.shape[1]
        starts = (axis.start(code, at) for axis, at in zip(self.axes, output, strict=True))
        (first_z, tap_z, count_z), (first_y, tap_y, count_y), (first_x, tap_x, count_x) = starts
        reads = [
            [row * down.stride // down.period + k * down.input_step for row in range(self.rows)]
            for k in range(down.most_products)
        ]
        rows_inside = {n: within(first_y + n, down.inputs) for each in reads for n in each}
        sums = code.filled(self.rows * self.filters)
        with code.loop(count_z) as k_z, code.loop(count_x) as k_x, code.loop(channels) as channel:
            z, x = code.let(first_z + k_z * deep.input_step), code.let(first_x + k_x * across.input_step)
            inside = every(within(z, deep.inputs), within(x, across.inputs))
            top = code.let(code.position(self.x, (image, self.group * channels + channel, z, first_y, x)))
            inputs = {n: self._input(top + n * self.x.strides[3], every(inside, ok)) for n, ok in rows_inside.items()}
            for k_y, offsets in enumerate(reads):
                with code.when(k_y < count_y):
                    tap = tap_z + k_z * deep.tap_step, tap_y + k_y * down.tap_step, tap_x + k_x * across.tap_step
                    for n, factor in enumerate(self._factors(channel, *tap)):
                        for row, offset in enumerate(offsets):
                            at = row * self.filters + n
                            code.store(sums, at, self.emitter.fma(inputs[offset], factor, sums[at]))
        return sums

    def _store(self, image: Tir, output: tuple[Tir, Tir, Tir], sums: Tir) -> None:
        code, epilogue, down, (z, top, x) = self.code, self.conv.epilogue, self.axes[1], output
        first = code.let(self.group * self.weight.shape[5] + self.chunk * self.filters)
        position = [image, first, *([z] if self.conv.is_3d else []), top, x]
        corner = Tile(position, put((1,) * len(position), 1, self.filters))
        for node in E.walk(epilogue.value):  # once for all the rows
            if node.op == "load" and E.varying_axes(node) <= {0, 1} and E.ACCUMULATOR not in E.walk(node):
                self.emitter.values(node, corner)
        for row in range(self.rows):
            y = code.let(top + row * down.period)
            with code.when(y < down.outputs):
                given = {E.ACCUMULATOR: [code.let(sums[row * self.filters + n]) for n in range(self.filters)]}
                self.emitter.evaluate(epilogue, replace(corner, position=[*position[:-2], y, x], given=given))


def generate(conv: Conv, config: Config, target: Target) -> GpuCode:
    return _Kernel(conv, config["filters"], config["rows"]).write()


def _rows(down: _Axis, filters: int) -> int:
    """Each row of a thread's column costs its products, and each column its loads of the filters."""
    most = max(1, min(_MOST_ROWS, _SUMS // filters, _MOST_PRODUCTS // (filters * down.most_products)))
    height = ceil_div(hint(down.outputs), down.period)
    return min(range(1, most + 1), key=lambda rows: ceil_div(height, rows) * (rows + 1))


def _lacks_a_template(conv: Conv) -> bool:
    return (conv.is_3d and conv.groups > 1) or (conv.transposed and not has_phases(conv))


def configs(step: Step, target: Target) -> list[Config]:
    if not target.is_gpu or not isinstance(step, Conv) or step.offsets or step.x.dtype not in FLOAT_TYPES:
        return []
    check_conv_sizes(step)
    _, channels, *taps, columns = _filters_of(step).shape
    is_short = step.x.dtype == "float32" and channels <= _FEW_CHANNELS and channels * columns > 1  # not depthwise
    if not (is_short or _lacks_a_template(step)) or hint(step.epilogue.out.numel) < _LEAST_OUTPUTS * target.cores:
        return []
    room = _SHARED_BYTES // (4 * channels * math.prod(taps))
    widths = (largest_divisor(columns, min(most, room)) for most in _FILTERS if room)
    return distinct([{"filters": filters, "rows": _rows(_axes(step)[1], filters)} for filters in widths])


def expand(conv: Conv, config: Config, target: Target) -> list[Step]:
    return [Launch("simt_conv", generate, conv, config)]


FAMILY = Family("simt_conv", configs, expand, quick=2, priority=lambda step, target: VENDOR + 0.2)
