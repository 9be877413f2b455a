"""A conv's weight gradient on Hopper's tensor cores.

The sum runs over pixels, so both operands lie transposed in shared memory (MN-major), just as TMA brings them from
channels-last images. There are few results and many terms, so the pixels are dealt out to all multiprocessors
(split-K), and a loop adds up their float32 parts.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

from ....ir import domain
from ....ir import expr as E
from ....ir.dtypes import MMAS
from ....ir.size import largest, smallest
from ....ir.steps import Launch, Loop, Step
from ....ir.target import Feature, Target
from ....ir.view import Shape, View, allocate, ceil_div, channels_last
from ....ops.weight_gradient import WeightGradient
from ...codegen.code import GpuCode, Tir, div, mod
from ...cuda.epilogue import Epilogue, Located, WarpTile
from ...cuda.pipeline import BARRIER_BYTES, Pipeline
from ...cuda.schedulers import RoundRobinScheduler, Work
from ...cuda.tma import MAX_BOX, MAX_STRIDE, TensorMap
from ...cuda.warp_specialized import Consumer, Loader, Roles, warp_specialized
from ...cuda.wgmma import Instruction, WgmmaMainLoop
from ...family import TEMPLATE, Config, Family
from ..implicit import check_sizes
from ..ranges import mean_estimate, mean_tiles

_PANEL, _ROW_BYTES = 64, 128  # the channels of one TMA box
_MMA_DEPTH = 16  # pixels
_MAX_PIXELS = 128
_MAX_PANELS = 4  # of 64 by 64 sums in one warpgroup's registers
_MIN_STAGES, _MAX_STAGES = 3, 8
_CORE_RATE, _CACHE_RATE = 48, 2400  # bytes a cycle


def _over_rows(step: WeightGradient) -> WeightGradient:
    """Images as (y, z, image, x, channel), and the result as (filter, y, z, x, channel).

    With y outermost, a box that is shifted by one row of the image is again one piece of shared memory.
    """
    views = [view if view.rank == 5 else view.unsqueeze(2) for view in (step.x, step.grad, step.out)]
    x, grad = (view.permute(3, 2, 0, 4, 1) for view in views[:2])
    out = views[2].permute(0, 3, 2, 4, 1)
    stride, padding, dilation = (
        (values[-2], values[0] if len(values) == 3 else neutral, neutral, values[-1])
        for values, neutral in ((step.stride, 1), (step.padding, 0), (step.dilation, 1))
    )
    if x.shape[:4] == grad.shape[:4] and math.prod((*out.shape[1:4], *stride)) == 1:  # pointwise: one row of pixels
        x, grad = (
            View(view.buffer, (1, 1, 1, step.depth, view.shape[4]), (0, 0, 0, view.shape[4], 1), view.offset)
            for view in (x, grad)
        )
    return WeightGradient(x, grad, out, stride, padding, dilation, 1)


@functools.cache
def _best_box(pixels: Shape, stride: Shape, halo: int, most: int) -> Shape | None:
    """The one that covers the pixels with the least padding and halo. Each of its rows is whole swizzle patterns."""
    lengths = [1 << n for n in range(8)]
    rows = (row for row in itertools.product(lengths, repeat=3) if math.prod(row) % 8 == 0)
    boxes = ((down, *row) for row in rows for down in range(1, most // math.prod(row) + 1))

    def fits(box: Shape) -> bool:
        reach = (length * step for length, step in zip((box[0] + halo, *box[1:]), stride, strict=True))
        return math.prod(box) % _MMA_DEPTH == 0 and max(reach) <= MAX_BOX

    def cost(box: Shape) -> tuple[float, ...]:
        return mean_tiles(pixels, box) * ((2 * box[0] + halo) * math.prod(box[1:]) + 32), -box[3]

    return min(filter(fits, boxes), key=cost, default=None)


@dataclass
class _Tiling:
    step: WeightGradient  # over rows
    target: Target
    groups: int  # warpgroups, each with filters of its own
    slices: int  # panels of filters for each of them
    panels: int  # of the input: its neighbouring channels, or with `halo` the same ones for each tap along y
    halo: bool
    pixels: int  # the most in a stage

    def __post_init__(self) -> None:
        step, extra_rows = self.step, (self.panels - 1) * self.halo
        filters, taps_y, *taps, channels = step.out.shape
        self.box = _best_box(step.grad.shape[:4], step.stride, extra_rows, self.pixels) or (1, 1, 1, MAX_BOX + 1)
        self.counts = tuple(map(ceil_div, step.grad.shape, self.box))
        self.filters, self.channels = _PANEL * self.groups * self.slices, _PANEL * (1 if self.halo else self.panels)
        self.grid = (ceil_div(filters, self.filters), 1 if self.halo else taps_y, *taps)
        self.grid += (ceil_div(channels, self.channels),)
        self.tiles, self.boxes = math.prod(self.grid), math.prod(self.counts)
        self.split = largest(1, smallest(self.target.cores // self.tiles, self.boxes // _MIN_STAGES))
        self.box_bytes = math.prod(self.box) * _ROW_BYTES
        self.x_start = self.groups * self.slices * self.box_bytes
        self.panel_pitch = self.box_bytes // self.box[0] if self.halo else self.box_bytes
        self.stage_bytes = self.x_start + self.box_bytes + (self.panels - 1) * self.panel_pitch
        self.stages = min((self.target.shared_memory - BARRIER_BYTES) // self.stage_bytes, _MAX_STAGES)

    def is_valid(self) -> bool:
        filters, *_, channels = self.step.out.shape
        is_needed = self.filters < 2 * max(filters, _PANEL) and self.channels < channels + _PANEL
        fits = self.slices * self.panels <= _MAX_PANELS and self.stages >= _MIN_STAGES and max(self.box) <= MAX_BOX
        return is_needed and fits

    def estimate(self) -> float:
        """Cycles. It only has to rank tilings."""
        return mean_estimate(self._cycles, self.boxes, self.split)

    def _cycles(self, boxes: int, split: int) -> float:
        blocks, cores = self.tiles * split, self.target.cores
        multiply = self.x_start / _ROW_BYTES / _MMA_DEPTH * max(32 * self.panels, 16 + 16 * self.panels)
        load = self.stage_bytes / min(_CORE_RATE, 2 * _CACHE_RATE / min(blocks, cores))
        main = ceil_div(boxes, split) * math.hypot(multiply, load) * ceil_div(blocks, cores)
        return main + 2 * 4 * split * self.step.out.numel / _CACHE_RATE


class _PixelLoader(Loader[Work]):
    """A tile's corner is (part of the sum, filter, tap y, tap z, tap x, channel). A step is one box of pixels."""

    def __init__(self, tiling: _Tiling, pipeline: Pipeline) -> None:
        self._tiling, self._pipeline, self.pipelines, step = tiling, pipeline, [pipeline], tiling.step
        with_halo = (tiling.box[0] + (tiling.panels - 1) * tiling.halo, *tiling.box[1:], _PANEL)
        x = TensorMap(pipeline.code, step.x, with_halo, (*map(bool, step.padding), True), (*step.stride, 1))
        self.maps = [x, TensorMap(pipeline.code, step.grad, (*tiling.box, _PANEL))]

    def load(self, work: Work) -> None:
        code, tiling, conv, (x, grad) = self._pipeline.code, self._tiling, self._tiling.step, self.maps
        part, first_filter, tap_y, tap_z, tap_x, first_channel = work.corner
        with code.loop(work.steps) as step:
            stage = self._pipeline.producer_acquire(step)
            places = code.unravel(step * tiling.split + part, [tiling.counts[d] for d in (2, 1, 0, 3)])
            corner = [code.let(places[d] * length) for d, length in zip((2, 1, 0, 3), tiling.box, strict=True)]
            axes = zip(corner, conv.stride, conv.padding, (tap_y, tap_z, 0, tap_x), conv.dilation, strict=True)
            window = [code.let(at * stride - pad + tap * gap) for at, stride, pad, tap, gap in axes]
            self._pipeline.producer_expect(stage, tiling.stage_bytes)
            for n in range(tiling.groups * tiling.slices):
                grad.load(stage.address + n * tiling.box_bytes, stage.full, (*corner, first_filter + n * _PANEL))
            for n in range(tiling.channels // _PANEL):
                start = stage.address + tiling.x_start + n * tiling.box_bytes
                x.load(start, stage.full, (*window, first_channel + n * _PANEL))


class _PartialSums(Epilogue):
    """Its rows are (part, tap z, tap x, filter), and its columns (tap y, channel)."""

    def __init__(self, code: GpuCode, out: View, tiling: _Tiling, work: Work, consumer: Consumer) -> None:
        part, first_filter, self._tap_y, tap_z, tap_x, first_channel = work.corner
        first_filter = code.let(first_filter + consumer.group * (tiling.slices * _PANEL) + mod(code.warp, 4) * 16)

        def locate_row(block: int, row: Tir) -> Located:
            row = code.let(first_filter + block * _PANEL + row)
            return [part, tap_z, tap_x, row], out.shape[1] % tiling.filters == 0 or row < out.shape[1]

        self._halo = tiling.halo
        tile = WarpTile(tiling.slices, _PANEL * tiling.panels, first_channel, locate_row, tiling.channels)
        super().__init__(code, [Loop(out.permute(0, 3, 4, 1, 2, 5), E.ACCUMULATOR)], tile)

    def _locate_column(self, left: int, offset: Tir, shape: Sequence[int]) -> Located:
        tap_y, left = divmod(left, _PANEL) if self._halo else (self._tap_y, left)
        channel, valid = super()._locate_column(left, offset, shape[1:])
        return [tap_y, *channel], valid


def generate(step: WeightGradient, config: Config, target: Target) -> GpuCode:
    """The result has an outer axis for the parts of the sum."""
    tiling = _Tiling(replace(step, out=step.out.select(0, 0)), target, **config)
    roles, columns, split = Roles(tiling.groups, producers=32), _PANEL * tiling.panels, tiling.split
    code = GpuCode(step, tiling.tiles * split, roles.threads, min_blocks=1)
    stages = code.reserve_shared(tiling.stages * tiling.stage_bytes)
    pipeline = Pipeline(code, stages, tiling.stages, tiling.stage_bytes, 4 * tiling.groups)
    grid, pitch = (split, *tiling.grid), (1, tiling.filters, 1, 1, 1, tiling.channels)
    scheduler = RoundRobinScheduler(code, grid, pitch, lambda corner: div(tiling.boxes + split - 1 - corner[0], split))
    instructions = [
        Instruction(n * tiling.box_bytes + depth, depth, columns, n * columns // 2)
        for depth in range(0, tiling.box_bytes, _MMA_DEPTH * _ROW_BYTES)
        for n in range(tiling.slices)
    ]
    mma = MMAS[step.x.dtype, step.x.dtype]
    operands = (_ROW_BYTES, instructions, tiling.slices * math.prod(tiling.box), tiling.x_start)
    main_loop = WgmmaMainLoop(pipeline, mma, *operands, persistent=False, panel_pitch=tiling.panel_pitch)
    epilogue = functools.partial(_PartialSums, code, step.out, tiling)
    return warp_specialized(code, roles, scheduler, _PixelLoader(tiling, pipeline), main_loop, epilogue)


def _is_dense(view: View) -> bool:
    pixels = view.permute(*channels_last(view.rank)).reshape((view.numel // view.shape[1], view.shape[1]))
    return pixels is not None and pixels.has_strides((view.shape[1], 1)) and view.shape[1] % 8 == 0 == view.offset % 8


def configs(step: Step, target: Target) -> list[Config]:
    if not target.has(Feature.WGMMA) or not isinstance(step, WeightGradient) or max(step.stride) > MAX_STRIDE:
        return []
    check_sizes((step.out.shape, step.stride, step.padding, step.dilation), step.x, step.grad)
    if not (_is_dense(step.x) and _is_dense(step.grad)):
        return []
    step = _over_rows(step)
    loadings = [(panels, False) for panels in range(1, _MAX_PANELS + 1)]
    if step.out.shape[1] > 1 and step.stride[0] == step.dilation[0] == 1:
        loadings.append((step.out.shape[1], True))
    ranked = []
    for (groups, slices), (panels, halo) in itertools.product(((1, 1), (2, 1), (2, 2)), loadings):
        for pixels in (_MAX_PIXELS, _MAX_PIXELS // 2):
            config = {"groups": groups, "slices": slices, "panels": panels, "halo": halo, "pixels": pixels}
            if (tiling := _Tiling(step, target, **config)).is_valid():  # type: ignore[arg-type]
                ranked.append((tiling.estimate(), config))
                break
    return [config for _, config in sorted(ranked, key=lambda entry: entry[0])]


def expand(step: WeightGradient, config: Config, target: Target) -> list[Step]:
    step = _over_rows(step)
    parts = allocate("float32", (_Tiling(step, target, **config).split, *step.out.shape))
    total = Loop(step.out.expand(parts.shape), E.reduce("sum", E.load(parts)), (0,))
    return [Launch("hopper_weight_gradient", generate, replace(step, out=parts), config), domain.simplify(total)]


FAMILY = Family("hopper_weight_gradient", configs, expand, quick=3, priority=lambda step, target: TEMPLATE)
