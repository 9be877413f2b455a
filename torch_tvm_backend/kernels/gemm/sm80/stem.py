"""Convolutions of 1 to 4 input channels on tensor cores, reading the image in whatever layout it has.

Each block keeps its weights in shared memory in the mma instruction's order, and walks over tiles of the output.
For each it loads the patch of the image below, from which threads pick their operands by a table of offsets.
"""

from __future__ import annotations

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
        self.patch = (gemm.x.shape[4], *((n - 1) * stride + (taps - 1) * gap + 1 for n, stride, taps, gap in reach))
        self.depth_shape = (gemm.x.shape[4], *gemm.taps)
        self.depth = math.prod(self.depth_shape)
        self.per_word = 4 // gemm.x.itemsize
        self.steps = ceil_div(self.depth, 8 * self.per_word)
        self.warp_scratch = scratch_bytes(gemm.epilogue, columns)
        self.region_bytes = [
            self.steps * columns * 32,
            self.steps * 32 * self.per_word,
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
        flops = 2 * gemm.epilogue.out.numel * layout.depth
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

    def _fill_weights(self) -> None:
        code, gemm, layout = self.code, self.gemm, self.layout
        shape = (layout.steps, layout.out_columns // 16, 8, 4)
        kind = "unrolled" if layout.steps <= 24 else "serial"
        with code.loop(ceil_div(math.prod(shape), code.threads), kind) as turn:
            slot = code.let(tirx.min(turn * code.threads + code.thread, math.prod(shape) - 1))
            step, pair, row, quad_lane = code.unravel(slot, shape)
            words = []
            for half in (0, 8):
                column = code.let(self.first_column + pair * 16 + half + row)
                for depths in self._depths(step, quad_lane):
                    elements = []
                    for depth in map(code.let, depths):
                        channel, tap_y, tap_x = code.unravel(depth, layout.depth_shape)
                        wanted = every(depth < layout.depth, column < gemm.columns)
                        elements.append(self._rounded(self._read(gemm.weight, [column, tap_y, tap_x, channel], wanted)))
                    words.append(self._word(elements))
            code.shared.store("uint32x4", self.weights // 16 + slot, pack(words))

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
        code, gemm, size = self.code, self.gemm, math.prod(self.layout.patch)
        turns = ceil_div(size, code.threads)
        batch = ceil_div(turns, ceil_div(turns, 24))  # loads in flight together
        first_y, first_x = gemm.input_pixel((top, left), (0, 0))
        with code.loop(ceil_div(turns, batch)) as outer:
            loaded = []
            for turn in range(batch):
                slot = code.let(tirx.min((outer * batch + turn) * code.threads + code.thread, size - 1))
                channel, row, column = code.unravel(slot, self.layout.patch)
                y, x = code.let(first_y + row), code.let(first_x + column)
                wanted = every(within(y, gemm.x.shape[2]), within(x, gemm.x.shape[3]))
                loaded.append((slot, self._read(gemm.x, [image, y, x, channel], wanted)))
            for slot, bits in loaded:
                code.shared.store(self.element, self.patch // gemm.x.itemsize + slot, self._rounded(bits))

    def _multiply(self, accumulators: Tir, step: Tir, windows: list[Tir], last: bool) -> None:
        code, layout = self.code, self.layout
        count, quad_lane = 2 * layout.per_word, mod(self.lane, 4)
        offsets = code.let(
            code.shared.load(vector_type("int32", count), self.table // (4 * count) + step * 4 + quad_lane)
        )
        lefts = []
        for block in range(layout.slices):
            words = []
            for half, depths in enumerate(self._depths(step, quad_lane)):
                for window in windows[2 * block : 2 * block + 2]:
                    places = enumerate(depths, half * layout.per_word)
                    loads = ((code.shared.load(self.element, window + lane(offsets, n)), at) for n, at in places)
                    elements = [select(not last or depth < layout.depth, value, 0) for value, depth in loads]
                    words.append(self._word(elements))
            lefts.append(Operand(code, words, round_to_tf32=self.exact, exact=self.exact))
        weights = (self._weight_fragment(step, pair) for pair in range(layout.out_columns // 16))
        multiply_tile(code, self.gemm.x.dtype, accumulators, lefts, weights)

    def _weight_fragment(self, step: Tir, pair: int) -> Operand:
        slot = self.weights // 16 + (step * (self.layout.out_columns // 16) + pair) * 32 + self.lane
        return Operand(self.code, shared_words(self.code, slot), round_to_tf32=self.exact, exact=self.exact)

    def _tile_row(self, block: int, row: Tir) -> Tir:
        return (self.warp * self.layout.slices + block) * 16 + row

    def write(self) -> GpuCode:
        code, gemm, layout = self.code, self.gemm, self.layout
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
            with code.loop(layout.steps - 1, "unrolled" if layout.steps <= 10 else "serial") as step:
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
