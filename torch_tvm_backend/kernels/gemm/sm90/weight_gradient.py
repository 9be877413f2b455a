"""A conv's weight gradient on Hopper's tensor cores.

The sum runs over pixels, so both operands lie transposed in shared memory (MN-major), just as TMA brings them from
channels-last images. There are few results and many terms, so the pixels are dealt out to all multiprocessors
(split-K), and a loop adds up their float32 parts.
"""

from __future__ import annotations

import functools
import itertools
import math
from dataclasses import dataclass, replace

from ....ir import domain
from ....ir import expr as E
from ....ir.dtypes import MMAS
from ....ir.steps import Launch, Loop, Step
from ....ir.target import Feature, Target
from ....ir.view import Shape, View, allocate, ceil_div, channels_last
from ....ops.weight_gradient import WeightGradient
from ...codegen.code import GpuCode, Tir, div, equal, every, extern, mod
from ...codegen.emitter import Tile
from ...codegen.gpu_emitter import GpuEmitter
from ...cuda.mma_sync import zeroed_accumulators
from ...cuda.pipeline import BoxLoader, Instruction, MainLoop, Ring
from ...family import TEMPLATE, Config, Family
from .hopper import MAX_STRIDE
from .tiling import MAX_BOX

_PANEL, _ROW_BYTES = 64, 128  # the channels of one TMA box
_MMA_DEPTH = 16  # pixels
_MAX_PIXELS = 128
_MAX_PANELS = 4  # of 64 by 64 sums in one warpgroup's registers
_MIN_STAGES, _MAX_STAGES, _BARRIER_BYTES = 3, 8, 256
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

    def cost(box: Shape) -> tuple[int, ...]:
        return math.prod(map(ceil_div, pixels, box)) * ((2 * box[0] + halo) * math.prod(box[1:]) + 32), -box[3]

    return min(filter(fits, boxes), key=cost, default=None)


@dataclass
class Plan:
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
        self.split = max(1, min(self.target.cores // self.tiles, self.boxes // _MIN_STAGES))
        self.box_bytes = math.prod(self.box) * _ROW_BYTES
        self.x_start = self.groups * self.slices * self.box_bytes
        self.panel_pitch = self.box_bytes // self.box[0] if self.halo else self.box_bytes
        self.stage_bytes = self.x_start + self.box_bytes + (self.panels - 1) * self.panel_pitch
        self.stages = min((self.target.shared_memory - _BARRIER_BYTES) // self.stage_bytes, _MAX_STAGES)

    def is_valid(self) -> bool:
        filters, *_, channels = self.step.out.shape
        is_needed = self.filters < 2 * max(filters, _PANEL) and self.channels < channels + _PANEL
        fits = self.slices * self.panels <= _MAX_PANELS and self.stages >= _MIN_STAGES and max(self.box) <= MAX_BOX
        return is_needed and fits

    def estimate(self) -> float:
        """Cycles. It only has to rank plans."""
        blocks, cores = self.tiles * self.split, self.target.cores
        multiply = self.x_start / _ROW_BYTES / _MMA_DEPTH * max(32 * self.panels, 16 + 16 * self.panels)
        load = self.stage_bytes / min(_CORE_RATE, 2 * _CACHE_RATE / min(blocks, cores))
        main = ceil_div(self.boxes, self.split) * math.hypot(multiply, load) * ceil_div(blocks, cores)
        return main + 2 * 4 * self.split * self.step.out.numel / _CACHE_RATE


class _Kernel:
    """Consumer warpgroups come first, then the producer's warp."""

    def __init__(self, step: WeightGradient, plan: Plan) -> None:
        """`step` is the plan's, with an outer axis of the result for the parts."""
        self.step, self.plan, self.consumers = step, plan, 128 * plan.groups
        code = self.code = GpuCode(step, plan.tiles * plan.split, self.consumers + 32, min_blocks=1)
        code.reserve_shared(plan.stages * plan.stage_bytes)
        self.ring = Ring(code, plan.stages, plan.stage_bytes)
        with_halo = (plan.box[0] + (plan.panels - 1) * plan.halo, *plan.box[1:], _PANEL)
        shifted = [pad != 0 for pad in step.padding]
        self.x = BoxLoader(code, step.x, with_halo, (*step.stride, 1), (*shifted, True))
        self.grad = BoxLoader(code, step.grad, (*plan.box, _PANEL), (1,) * 5, (False,) * 5)
        self.part, filters, *self.taps, channels = code.unravel(code.block, (plan.split, *plan.grid))
        self.first_filter, self.first_channel = code.let(filters * plan.filters), code.let(channels * plan.channels)
        self.steps = code.let(div(plan.boxes + plan.split - 1 - self.part, plan.split))

    def write(self) -> GpuCode:
        code = self.code
        with code.when(equal(code.thread, self.consumers)):
            self.x.prefetch_map()
            self.grad.prefetch_map()
            self.ring.initialize(1, self.consumers // 32)
            code.call("publish_shared_writes")
        code.call("sync_block")
        code.follow_predecessors()
        warpgroup = code.let(extern("int32", "warp_uniform", div(code.thread, 128)), "warpgroup")
        with code.when(warpgroup < self.plan.groups):
            self._store(self._multiply(warpgroup), warpgroup)
        with code.otherwise(), code.when(equal(code.thread, self.consumers)), code.loop(self.steps) as number:
            self._load(number)
        return code

    def _load(self, number: Tir) -> None:
        code, plan, step = self.code, self.plan, self.step
        slot = self.ring.await_empty(number)
        full, start = code.let(self.ring.full + slot * 8), code.let(self.ring.base + slot * plan.stage_bytes)
        places = code.unravel(number * plan.split + self.part, [plan.counts[d] for d in (2, 1, 0, 3)])
        corner = [code.let(places[d] * length) for d, length in zip((2, 1, 0, 3), plan.box, strict=True)]
        taps = (*self.taps[:2], 0, self.taps[2])
        axes = zip(corner, step.stride, step.padding, taps, step.dilation, strict=True)
        window = [code.let(at * stride - pad + tap * gap) for at, stride, pad, tap, gap in axes]
        code.call("arrive_expecting", full, plan.stage_bytes)
        for n in range(plan.groups * plan.slices):
            self.grad.load(start + n * plan.box_bytes, full, (*corner, self.first_filter + n * _PANEL))
        for n in range(plan.channels // _PANEL):
            self.x.load(start + plan.x_start + n * plan.box_bytes, full, (*window, self.first_channel + n * _PANEL))

    def _multiply(self, warpgroup: Tir) -> Tir:
        plan, columns = self.plan, _PANEL * self.plan.panels
        instructions = [
            Instruction(n * plan.box_bytes + depth, depth, columns, n * columns // 2)
            for depth in range(0, plan.box_bytes, _MMA_DEPTH * _ROW_BYTES)
            for n in range(plan.slices)
        ]
        sums, mma = zeroed_accumulators(self.code, plan.slices * columns // 2), MMAS[(self.step.x.dtype,) * 2]
        main = MainLoop(self.code, self.ring, mma, _ROW_BYTES, instructions, sums, plan.panel_pitch)
        main.issue(0, self.steps, warpgroup * (plan.slices * plan.box_bytes), plan.x_start, release=True)
        main.finish()
        return sums

    def _store(self, sums: Tir, warpgroup: Tir) -> None:
        code, plan, out, emitter = self.code, self.plan, self.step.out, GpuEmitter(self.code)
        in_panel = mod(div(code.thread, 32), 4) * 16 + div(mod(code.thread, 32), 4)
        first_filter = code.let(self.first_filter + warpgroup * (plan.slices * _PANEL) + in_panel)
        first_channel = code.let(self.first_channel + mod(code.thread, 4) * 2)
        pairs = itertools.product(range(plan.slices), range(plan.panels), range(0, _PANEL, 8), (0, 8))
        for number, (block, panel, left, top) in enumerate(pairs):
            row = code.let(first_filter + (block * _PANEL + top))
            channel = code.let(first_channel + (left if plan.halo else panel * _PANEL + left))
            taps = [panel, *self.taps[1:]] if plan.halo else self.taps
            has_row = out.shape[1] % plan.filters == 0 or row < out.shape[1]
            with code.when(every(has_row, out.shape[5] % plan.channels == 0 or channel < out.shape[5])):
                tile = Tile([self.part, row, *taps, channel], (1, 1, 1, 1, 1, 2))
                emitter.store(out, tile, [code.let(sums[2 * number + n]) for n in range(2)])


def generate(step: WeightGradient, config: Config, target: Target) -> GpuCode:
    return _Kernel(step, Plan(replace(step, out=step.out.select(0, 0)), target, **config)).write()


def _is_dense(view: View) -> bool:
    pixels = view.permute(*channels_last(view.rank)).reshape((view.numel // view.shape[1], view.shape[1]))
    return pixels is not None and pixels.has_strides((view.shape[1], 1)) and view.shape[1] % 8 == 0 == view.offset % 8


def configs(step: Step, target: Target) -> list[Config]:
    if not target.has(Feature.WGMMA) or not isinstance(step, WeightGradient) or max(step.stride) > MAX_STRIDE:
        return []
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
            if (plan := Plan(step, target, **config)).is_valid():  # type: ignore[arg-type]
                ranked.append((plan.estimate(), config))
                break
    return [config for _, config in sorted(ranked, key=lambda entry: entry[0])]


def expand(step: WeightGradient, config: Config, target: Target) -> list[Step]:
    step = _over_rows(step)
    parts = allocate("float32", (Plan(step, target, **config).split, *step.out.shape))
    total = Loop(step.out.expand(parts.shape), E.reduce("sum", E.load(parts)), (0,))
    return [Launch("hopper_weight_gradient", generate, replace(step, out=parts), config), domain.simplify(total)]


FAMILY = Family("hopper_weight_gradient", configs, expand, quick=3, priority=lambda step, target: TEMPLATE)
