"""Large depthwise convs on the GPU, with the mean of each output plane if a squeeze-and-excitation wants it.

A thread keeps the filters of a few channels in registers, and works through patches of pixels. It loads each row of a
patch's input once, one row ahead, and adds it to the output rows that are open.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, replace

from ...ir import domain
from ...ir import expr as E
from ...ir.expr import Expr
from ...ir.instances import sizes_in, typical
from ...ir.size import hint, surely_le
from ...ir.steps import Launch, Loop, Pair, Step
from ...ir.target import Target
from ...ir.view import Opaque, View, allocate, ceil_div, round_up
from ...ops.contraction import Conv
from ...ops.group import pattern_of
from ...ops.group.pooled import Pooled, is_depthwise
from ..codegen.code import GpuCode, Tir, div, every, mod
from ..codegen.emitter import Tile, constant
from ..codegen.gpu_emitter import GpuEmitter
from ..cuda.fast_math import with_fast_activations
from ..family import FIRST, Config, Family, distinct, largest_divisor
from ..gemm.implicit import copied

_MAX_TAPS = 49
_LEAST_OUTPUTS = 2**13  # for each multiprocessor; with fewer, latency counts and smaller tiles win
_BLOCK = 128
_LEAST_LANES = 4
_SLAB = 64  # channels of a block
# (channels of a thread, its patch, threads on a multiprocessor)
_FOR_SMALL_FILTERS = ((4, (6, 4), 512), (4, (6, 3), 512), (2, (6, 6), 512), (4, (12, 2), 512))
_FOR_LARGE_FILTERS = ((2, (4, 4), 256), (2, (8, 2), 256), (1, (4, 8), 512))


@dataclass(frozen=True, eq=False)
class _Op(Step):
    conv: Conv  # with the channels innermost in its weight
    pooling: Loop | None  # over (image, channel, share)

    def outputs(self) -> list[View | Opaque]:
        return [self.conv.epilogue.out, *([self.pooling.out] if self.pooling else [])]


class _Kernel:
    """A block has `lanes` vectors of channels of one image, and one of `shares` shares of its patches."""

    def __init__(self, op: _Op, config: Config) -> None:
        self.conv, self.pooling, self.epilogue = op.conv, op.pooling, with_fast_activations(op.conv.epilogue)
        self.width, self.lanes, self.workers = config["width"], config["lanes"], config["workers"]
        self.patch = config["patch"]
        images, channels, *pixels = self.epilogue.shape
        self.patches = [ceil_div(size, length) for size, length in zip(pixels, self.patch, strict=True)]
        self.rounds = ceil_div(math.prod(self.patches), config["shares"] * self.workers)
        grid = (images, config["shares"], channels // (self.lanes * self.width))
        threads = round_up(self.lanes * self.workers, 32)
        code = self.code = GpuCode(op, math.prod(grid), threads, min_blocks=config["resident"] // threads)
        self.emitter = GpuEmitter(code)
        self.image, self.share, slab = code.unravel(code.block, grid)
        self.first_channel = code.let(slab * self.lanes * self.width)
        self.channel = code.let(self.first_channel + mod(code.thread, self.lanes) * self.width, "channel")
        self.worker = code.let(div(code.thread, self.lanes), "worker")

    def _tile(self, y: Tir, x: Tir) -> Tile:
        return Tile([self.image, self.channel, y, x], (1, self.width, 1, 1))

    def write(self) -> GpuCode:
        code, weight, origin = self.code, self.conv.weight, self._tile(0, 0)
        code.grid_dependency_sync()
        taps = [(y, x) for y in range(weight.shape[2]) for x in range(weight.shape[3])]
        planes = (weight.narrow(2, y, 1).narrow(3, x, 1).permute(1, 0, 2, 3) for y, x in taps)
        filters = {tap: self.emitter.values(E.load(plane), origin) for tap, plane in zip(taps, planes, strict=True)}
        for node in E.walk(self.epilogue.value):  # once for all patches
            if E.ACCUMULATOR not in E.walk(node) and E.varying_axes(node) <= {0, 1}:
                self.emitter.values(node, origin)
        totals = code.filled(self.width)
        with code.loop(self.rounds) as number:
            patch = code.let((self.share * self.rounds + number) * self.workers + self.worker, "patch")
            with code.when(every(self.worker < self.workers, patch < math.prod(self.patches))):
                self._patch(code.unravel(patch, self.patches), filters, totals)
        if self.pooling:
            self._pool(self.pooling, totals)
        return code

    def _readers(self, axis: int) -> dict[int, list[tuple[int, int]]]:
        """For each input position that a patch needs along an axis, the outputs that read it and by which tap."""
        conv, readers = self.conv, dict[int, list[tuple[int, int]]]()
        for output in range(self.patch[axis]):
            for tap in range(conv.weight.shape[2 + axis]):
                position = output * conv.stride[axis] + tap * conv.dilation[axis] - conv.padding[axis]
                readers.setdefault(position, []).append((output, tap))
        return dict(sorted(readers.items()))

    def _pixel(self, *position: int) -> Expr:
        """A load over (image, channel, patch row, patch column)."""
        steps = (length * stride for length, stride in zip(self.patch, self.conv.stride, strict=True))
        indices = {2 + d: E.position(2 + d, 4, step, position[d]) for d, step in enumerate(steps)}
        return E.gather(self.conv.x, (*self.epilogue.shape[:2], *self.patches), indices)

    def _patch(self, place: list[Tir], filters: dict[tuple[int, int], list[Tir]], totals: Tir) -> None:
        code, emitter, tile = self.code, self.emitter, self._tile(*place)
        down, across = self._readers(0), self._readers(1)
        sums: dict[tuple[int, int], list[Tir]] = {}
        for number, y in enumerate(down):
            for coming in list(down)[number : number + 2]:
                for x in across:
                    emitter.start_load(self._pixel(coming, x), tile)
            for x in across:
                values = emitter.values(self._pixel(y, x), tile)
                for row, tap_y in down[y]:
                    for column, tap_x in across[x]:
                        before = sums.get((row, column), [constant(0, "float32")] * self.width)
                        terms = zip(values, filters[tap_y, tap_x], before, strict=True)
                        sums[row, column] = [code.let(emitter.fma(*term)) for term in terms]
            for row in (row for row, tap_y in down[y] if tap_y == self.conv.weight.shape[2] - 1):
                for column in range(self.patch[1]):
                    self._finish(place, (row, column), sums.pop((row, column)), totals)

    def _finish(self, place: list[Tir], within: tuple[int, int], sums: list[Tir], totals: Tir) -> None:
        code, position, inside = self.code, [], []
        for at, offset, length, size in zip(place, within, self.patch, self.epilogue.shape[2:], strict=True):
            position.append(code.let(at * length + offset))
            inside.append(surely_le(offset, (size - 1) % length) or position[-1] < size)
        with code.when(every(*inside)):
            tile = replace(self._tile(*position), given={E.ACCUMULATOR: sums})
            results = self.emitter.values(self.epilogue.value, tile)
            self.emitter.store(self.epilogue.out, tile, results)
            for n, result in enumerate(results if self.pooling else ()):
                code.store(totals, n, totals[n] + result)

    def _pool(self, pooling: Loop, totals: Tir) -> None:
        code, span = self.code, self.lanes * self.width
        code.reserve_shared(code.threads * self.width * 4)
        for n in range(self.width):
            code.shared.store("float32", code.thread * self.width + n, totals[n])
        code.call("sync_block")
        with code.strided(span, code.thread, code.threads) as channel:
            shares = [code.let(code.shared.load("float32", channel + n * span)) for n in range(self.workers)]
            position = [self.image, code.let(self.first_channel + channel), self.share]
            tile = Tile(position, (1, 1, 1), {E.ACCUMULATOR: [code.let(sum(shares[1:], shares[0]))]})
            self.emitter.evaluate(pooling, tile)


def generate(op: _Op, config: Config, target: Target) -> GpuCode:
    return _Kernel(op, config).write()


def _matched(step: Step) -> tuple[Conv, Loop | None] | None:
    pooled = pattern_of(step, Pooled)
    conv = step.members[0] if pooled else step
    if not isinstance(conv, Conv) or not is_depthwise(conv) or math.prod(conv.weight.shape[2:]) > _MAX_TAPS:
        return None
    if sizes_in(conv.weight):
        return None
    return conv, pooled.pooling if pooled else None


def _patch_length(size: int, wanted: int) -> int:
    """Up to `wanted`, or one more where that saves much. Each patch pays for its whole length, and for a halo."""

    def cost(length: int) -> float:
        return ceil_div(size, length) * (length + 1) + (size / 8 if length > wanted else 0)

    return min(range(1, min(size, wanted + 1) + 1), key=cost)


def _shares(blocks: int, rounds: int, room: int) -> int:
    """More shares fill the last wave better, but each loads the filters, and their sums need a second launch."""

    def cost_in_rounds(shares: int) -> float:
        return ceil_div(blocks * shares, room) * (ceil_div(rounds, shares) + 0.2) + 0.3 * (shares > 1)

    return min(range(1, rounds + 1), key=cost_in_rounds)


def arranged(conv: Conv, target: Target, width: int, wanted: Pair, resident: int) -> Config:
    """`resident` threads are to fit on a multiprocessor, which limits their registers."""
    images, channels, *pixels = conv.epilogue.shape
    patch = list(map(_patch_length, pixels, wanted))
    patches, vectors = math.prod(map(ceil_div, pixels, patch)), channels // width
    lanes = largest_divisor(vectors, max(_SLAB // width, _BLOCK // patches))
    workers = ceil_div(patches, ceil_div(patches, _BLOCK // lanes))
    room = target.cores * (resident // round_up(lanes * workers, 32))
    shares = _shares(images * vectors // lanes, ceil_div(patches, workers), room)
    return {"width": width, "patch": patch, "lanes": lanes, "workers": workers, "shares": shares, "resident": resident}


def configs(step: Step, target: Target) -> list[Config]:
    matched = _matched(step) if target.is_gpu else None
    if matched is None or hint(matched[0].epilogue.out.numel) < _LEAST_OUTPUTS * target.cores:
        return []
    conv = typical(matched[0])
    shapes = _FOR_SMALL_FILTERS if math.prod(conv.weight.shape[2:]) <= 9 else _FOR_LARGE_FILTERS
    offered = [arranged(conv, target, *shape) for shape in shapes if conv.columns % shape[0] == 0]
    return distinct([config for config in offered if config["lanes"] >= _LEAST_LANES])


def expand(step: Step, config: Config, target: Target) -> list[Step]:
    matched = _matched(step)
    assert matched is not None
    (conv, pooling), steps, finish = matched, list[Step](), list[Step]()
    weight = copied(conv.weight, steps, (1, 2, 3, 0))
    if pooling:
        shape = (*pooling.shape, config["shares"])
        pooling = domain.remap(pooling, domain.Mapping(shape, ((0, 1), (1, 1), None), (0, 0)))
        if config["shares"] > 1:
            partial = allocate("float32", shape, (0, 2, 1))
            value = E.substitute(pooling.value, {E.ACCUMULATOR: E.reduce("sum", E.load(partial))})
            pooling, finish = Loop(partial, E.ACCUMULATOR), [Loop(pooling.out, value, (2,))]
    return [*steps, Launch("depthwise", generate, _Op(replace(conv, weight=weight), pooling), config), *finish]


FAMILY = Family("depthwise", configs, expand, quick=3, priority=lambda step, target: FIRST - 0.5)
