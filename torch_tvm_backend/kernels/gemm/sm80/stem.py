"""Convolutions of 1 to 4 input channels on tensor cores, reading the image in whatever layout it has.

Each block keeps its weights in shared memory in the mma instruction's order, and walks over tiles of the output.
For each it loads the patch of the image below, from which threads pick their operands: at constant offsets if a row of
taps fills the instruction's runs of 8, and otherwise by a table.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence

from tvm import tirx

from ....ir.size import hint, lowest, smallest, surely_le
from ....ir.steps import Step
from ....ir.target import Feature, Target
from ....ir.view import View, ceil_div, round_up
from ....ops.contraction import Conv
from ...codegen.code import GpuCode, Tir, convert, div, every, extern, lane, mod, pack, select, vector_type, within
from ...cuda.epilogue import Located, WarpTile, scratch_bytes
from ...cuda.mma_sync import Operand, multiply_tile, shared_words
from ...cuda.schedulers import RoundRobinScheduler
from ...family import FIRST, TEMPLATE, VENDOR, Config, Family, even_tile, launches
from ..fusions import tile_epilogues
from ..implicit import Gemm, from_conv, has_tensor_cores, is_thin
from ..ranges import mean_tiles
from ..tiles import Place, Tiling

_LOADS_IN_FLIGHT = 24  # of one thread
_MOST_UNROLLED = 11  # steps of the sum: those of a 16-bit 7x7 filter
_SHORT_SUM = 256  # a patch embedding with longer sums is better off as a plain product
_EXACT_BELOW_FLOPS = 10**9  # cuDNN runs so small a conv in full float32 even where TF32 is allowed


class StemTiling(Tiling):
    teams, skips_checks = 1, False

    def __init__(self, gemm: Gemm, target: Target, warps: int, slices: int, columns: int) -> None:
        self.gemm, self._target, self.warps, self.slices = gemm, target, (warps, 1), slices
        self.rows, self.out_columns = warps * slices * 16, columns
        boxes = [(1, self.rows // across, across) for across in (32, 16, 8)]
        self.cut(min(boxes, key=lambda box: mean_tiles(gemm.pixels[1:], box[1:])))
        reach = zip(self.box[1:], gemm.stride, gemm.taps, gemm.dilation, strict=True)
        height, width = ((n - 1) * stride + (taps - 1) * gap + 1 for n, stride, taps, gap in reach)
        self.per_word, across = 4 // gemm.x.itemsize, gemm.taps[1]
        is_dense = gemm.dilation[1] == 1 and gemm.stride[1] % self.per_word == 0
        padding = is_dense and across == 7 and self.per_word == 2  # an eighth tap; in TF32 it costs more than it saves
        self.in_runs = is_dense and (across + padding) % 8 == 0
        self.patch = (gemm.x.shape[4], height, width + padding)
        self.depth_shape = (gemm.x.shape[4], gemm.taps[0], across + padding)
        self.depth = math.prod(self.depth_shape)
        self.steps = ceil_div(self.depth, 8 * self.per_word)
        self.warp_scratch = scratch_bytes(gemm.epilogue, columns)
        self.region_bytes = [
            self.steps * columns * 32,
            0 if self.in_runs else self.steps * 32 * self.per_word,
            round_up(math.prod(self.patch) * gemm.x.itemsize, 16),
            self.warp_scratch * warps,
        ]
        self.is_staged, self._shared_bytes = self.warp_scratch > 0, sum(self.region_bytes) + self.kept_bytes
        self.resident = max(1, min(3 if warps <= 4 else 2, target.shared_memory // (self._shared_bytes + 1024)))
        across = self.grid[4]  # a block keeps to its columns, so the blocks are a multiple of the tiles across
        self.blocks = across * smallest(math.prod(self.grid[:4]), max(1, target.cores * self.resident // across))
        self.persistent = not surely_le(self.tiles, self.blocks)

    def is_valid(self) -> bool:
        return self._shared_bytes <= self._target.shared_memory and super().is_valid()


class _Kernel:
    def __init__(self, gemm: Gemm, config: Config, target: Target) -> None:
        self.gemm = gemm
        layout = self.layout = StemTiling(gemm, target, **config)
        code = self.code = GpuCode(gemm, layout.blocks, layout.warps[0] * 32, min_blocks=layout.resident)
        self.weights, self.table, self.patch, self.scratch = map(code.reserve_shared, layout.region_bytes)
        self.element = f"uint{gemm.x.itemsize * 8}"
        flops = 2 * gemm.epilogue.out.numel * gemm.x.shape[4] * math.prod(gemm.taps)
        self.exact = gemm.x.dtype == "float32" and (not gemm.tf32 or lowest(flops) < _EXACT_BELOW_FLOPS)
        self.first_column = code.let(mod(code.block, layout.grid[4]) * layout.out_columns, "first_column")
        self.warp, self.lane = code.let(code.warp, "warp"), code.let(code.lane, "lane")

    def _read(self, view: View, coordinates: Sequence[Tir], wanted: Tir) -> Tir:
        """An element's bits, ready for the tensor cores, or zero."""
        code = self.code
        value = code.memory[view.buffer].load(self.element, code.position(view, [0, *coordinates]))
        return code.let(value if wanted is True else tirx.if_then_else(wanted, value, convert(0, self.element)))

    def _rounded(self, bits: Tir) -> Tir:
        if self.gemm.x.dtype != "float32" or self.exact:
            return bits
        return extern("uint32", "to_tf32", extern("float32", "__uint_as_float", bits))

    def _word(self, elements: Sequence[Tir]) -> Tir:
        word = convert(elements[0], "uint32")
        return word | convert(elements[1], "uint32") << convert(16, "uint32") if len(elements) > 1 else word

    def _depths(self, step: Tir, quad_lane: Tir) -> list[list[Tir]]:
        """The positions in the sum that make up each of a thread's two words."""
        per_word = self.layout.per_word
        return [[(step * 8 + quad_lane + half) * per_word + n for n in range(per_word)] for half in (0, 4)]

    def _weight(self, column: Tir, start: Tir, distance: Tir) -> Tir:
        """At `distance` into the run of the sum from `start`. Its load has no branch, which would hold up the next."""
        code, gemm, layout = self.code, self.gemm, self.layout
        depth = start if layout.in_runs else code.let(start + distance)
        channel, tap_y, tap_x = code.unravel(tirx.min(depth, layout.depth - 1), layout.depth_shape)
        tap_x = code.let(tap_x + distance) if layout.in_runs else tap_x
        place = tirx.min(column, gemm.columns - 1), tap_y, tirx.min(tap_x, gemm.taps[1] - 1), channel
        wanted = every(depth < layout.depth, tap_x < gemm.taps[1], column < gemm.columns)
        return code.let(select(wanted, self._rounded(self._read(gemm.weight, place, True)), 0))

    def _fill_weights(self) -> None:
        code, layout, warps = self.code, self.layout, self.layout.warps[0]
        shape, per_word = (layout.steps, layout.out_columns // 16), layout.per_word
        with code.loop(ceil_div(math.prod(shape), warps), "unrolled" if layout.steps <= 24 else "serial") as turn:
            slot = code.let(tirx.min(turn * warps + self.warp, math.prod(shape) - 1))
            step, pair = code.unravel(slot, shape)
            columns = [code.let(self.first_column + pair * 16 + half + div(self.lane, 4)) for half in (0, 8)]
            distances = [code.let(mod(self.lane, 4) * per_word + n) for n in range(per_word)]
            words = [
                self._word([self._weight(column, start, distance) for distance in distances])
                for column in columns
                for start, *_ in self._depths(step, 0)
            ]
            code.shared.store("uint32x4", self.weights // 16 + slot * 32 + self.lane, pack(words))

    def _fill_table(self) -> None:
        code, gemm, layout = self.code, self.gemm, self.layout
        with code.loop(ceil_div(layout.steps * 4, code.threads)) as turn:
            slot = code.let(tirx.min(turn * code.threads + code.thread, layout.steps * 4 - 1))
            offsets = []
            for depths in self._depths(div(slot, 4), mod(slot, 4)):
                for depth in depths:
                    channel, tap_y, tap_x = code.unravel(tirx.min(depth, layout.depth - 1), layout.depth_shape)
                    row = channel * layout.patch[1] + tap_y * gemm.dilation[0]
                    offset = row * layout.patch[2] + tap_x * gemm.dilation[1]
                    offsets.append(convert(offset, "int32"))
            code.shared.store(
                vector_type("int32", len(offsets)), self.table // (4 * len(offsets)) + slot, pack(offsets)
            )

    def _fill_patch(self, image: Tir, top: Tir, left: Tir) -> None:
        """A thread keeps to its columns, so that its addresses differ by constants."""
        code, gemm, (channels, height, width) = self.code, self.gemm, self.layout.patch
        across = ceil_div(width, ceil_div(width, code.threads))
        down, starts = min(code.threads // across, height), range(0, width, across)
        turns = ceil_div(height, down)
        batch = ceil_div(turns, ceil_div(turns, max(1, _LOADS_IN_FLIGHT // (channels * len(starts)))))
        first_row, first_column = code.unravel(code.thread, (max(down, 2), across))
        first_y, first_x = gemm.input_pixel((top, left), (0, 0))
        with code.when(first_row < down), code.loop(ceil_div(turns, batch)) as outer:
            loaded = []
            for turn, start in itertools.product(range(batch), starts):
                row, column = code.let(first_row + (outer * batch + turn) * down), code.let(first_column + start)
                y, x = code.let(first_y + row), code.let(first_x + column)
                in_patch = code.let(every(row < height, column < width))
                wanted = code.let(every(in_patch, within(y, gemm.x.shape[2]), within(x, gemm.x.shape[3])))
                pixel = [self._read(gemm.x, [image, y, x, channel], wanted) for channel in range(channels)]
                loaded.append((in_patch, self.patch // gemm.x.itemsize + row * width + column, pixel))
            for in_patch, place, pixel in loaded:
                with code.when(in_patch):
                    for channel, bits in enumerate(pixel):
                        code.shared.store(self.element, place + channel * height * width, self._rounded(bits))

    def _words_by_table(self, step: Tir, windows: list[Tir], last: bool) -> list[list[Tir]]:
        """For each half of the step's depth, each window's word."""
        code, layout = self.code, self.layout
        count, quad_lane = 2 * layout.per_word, mod(self.lane, 4)
        offsets = code.let(
            code.shared.load(vector_type("int32", count), self.table // (4 * count) + step * 4 + quad_lane)
        )

        def word(window: Tir, places: list[tuple[int, Tir]]) -> Tir:
            loads = ((code.shared.load(self.element, window + lane(offsets, n)), at) for n, at in places)
            return self._word([select(not last or depth < layout.depth, value, 0) for value, depth in loads])

        halves = (list(enumerate(each, n * layout.per_word)) for n, each in enumerate(self._depths(step, quad_lane)))
        return [[word(window, places) for window in windows] for places in halves]

    def _words_in_runs(self, step: Tir, windows: list[Tir], last: bool) -> list[list[Tir]]:
        """The same. The eighth of seven taps reads a real pixel, whose NaN a weight of zero would not cancel."""
        code, layout, quad_lane, halves = self.code, self.layout, mod(self.lane, 4), []
        for depth, *_ in self._depths(step, 0):
            channel, tap_y, tap_x = code.unravel(depth, layout.depth_shape)
            offset = (channel * layout.patch[1] + tap_y * self.gemm.dilation[0]) * layout.patch[2] + tap_x
            starts = (div(window, layout.per_word) + quad_lane for window in windows)
            words = [code.shared.load("uint32", start + div(offset, layout.per_word)) for start in starts]
            if last and depth >= layout.depth:
                words = [convert(0, "uint32")] * len(words)
            elif self.gemm.taps[1] == 7:
                mask = code.let(select(quad_lane < 3, convert(2**32 - 1, "uint32"), 2**16 - 1))
                words = [each & mask for each in words]
            halves.append(words)
        return halves

    def _multiply(self, accumulators: Tir, step: Tir, windows: list[Tir], last: bool) -> None:
        code, layout = self.code, self.layout
        low, high = (self._words_in_runs if layout.in_runs else self._words_by_table)(step, windows, last)
        words = (low[n : n + 2] + high[n : n + 2] for n in range(0, len(windows), 2))
        lefts = [Operand(code, each, round_to_tf32=self.exact, exact=self.exact) for each in words]
        weights = (self._weight_fragment(step, pair) for pair in range(layout.out_columns // 16))
        multiply_tile(code, self.gemm.x.dtype, accumulators, lefts, weights)

    def _weight_fragment(self, step: Tir, pair: int) -> Operand:
        slot = self.weights // 16 + (step * (self.layout.out_columns // 16) + pair) * 32 + self.lane
        return Operand(self.code, shared_words(self.code, slot), round_to_tf32=self.exact, exact=self.exact)

    def _tile_row(self, block: int, row: Tir) -> Tir:
        return (self.warp * self.layout.slices + block) * 16 + row

    def write(self) -> GpuCode:
        code, gemm, layout = self.code, self.gemm, self.layout
        if not layout.in_runs:
            self._fill_table()
        code.grid_dependency_sync()
        self._fill_weights()
        windows = []  # where the windows of this thread's pixels start
        for block in range(layout.slices):
            for half in (0, 8):
                row, used = self._tile_row(block, div(self.lane, 4) + half), math.prod(layout.box)
                _, y, x = code.unravel(row if used == layout.rows else tirx.min(row, used - 1), layout.box)
                windows.append(
                    code.let(self.patch // gemm.x.itemsize + y * gemm.stride[0] * layout.patch[2] + x * gemm.stride[1])
                )
        epilogues = tile_epilogues(code, layout)
        pitch, origin = (1, *layout.pitch, layout.out_columns), (0, *layout.origin, 0)
        with RoundRobinScheduler(code, layout.grid, pitch, 1, origin).tiles() as work:
            self._fill_patch(*work.corner[1:4])
            code.call("sync_block")
            accumulators = code.filled(layout.slices * layout.out_columns // 2)
            with code.loop(layout.steps - 1, "unrolled" if layout.steps <= _MOST_UNROLLED else "serial") as step:
                self._multiply(accumulators, step, windows, last=False)
            self._multiply(accumulators, layout.steps - 1, windows, last=True)
            code.call("sync_block")

            def locate_row(block: int, row: Tir) -> Located:
                pixel, valid = layout.locate(code, work.corner[1:4], self._tile_row(block, row))
                return [0, *pixel], valid

            scratch = code.let(self.scratch + self.warp * layout.warp_scratch)
            tile = WarpTile(layout.slices, layout.out_columns, self.first_column, locate_row, scratch=scratch)
            epilogues(tile, Place(work, self._tile_row)).finish(accumulators)
        return code


def generate(gemm: Gemm, config: Config, target: Target) -> GpuCode:
    return _Kernel(gemm, config, target).write()


def configs(step: Step, target: Target) -> list[Config]:
    if not isinstance(step, Conv) or not has_tensor_cores(step.x.dtype, target):
        return []
    if not is_thin(step) or step.groups > 1 or step.transposed or step.is_quantized or step.is_3d:
        return []
    gemm = from_conv(step)
    small = hint(math.prod(gemm.pixels)) < target.cores * 256
    shapes = (
        [(4, 1, 64), (4, 1, 32), (8, 1, 32), (8, 1, 64)] if small else [(4, 2, 64), (8, 2, 64), (8, 1, 64), (4, 1, 32)]
    )
    offered = []
    for warps, slices, limit in [*shapes, (2, 1, 16)]:
        config = {"warps": warps, "slices": slices, "columns": even_tile(gemm.columns, limit)}
        if StemTiling(gemm, target, **config).is_valid() and config not in offered:
            offered.append(config)
    return offered


def priority(step: Conv, target: Target) -> float:
    if step.depth <= _SHORT_SUM:  # bound by memory
        return FIRST
    return VENDOR + 0.5 if target.has(Feature.TCGEN05) else TEMPLATE + 0.5


FAMILY = Family(
    "stem", configs, launches("stem", generate, lambda conv, steps: [from_conv(conv)]), quick=3, priority=priority
)
